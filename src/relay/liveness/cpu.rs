//! Whether the child's tree is computing.

use std::collections::VecDeque;

use super::clock::{Nanos, nanos};
use crate::relay::Probe;
use crate::sys::Usage;

/// A tree is busy from this fraction of one core.
const BUSY_DIVISOR: u64 = 20;
/// Samples closer together than this fraction of the window are not worth their cost.
const SPACING_DIVISOR: u64 = 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Verdict {
    /// `None` until a whole window has been seen.
    pub busy: Option<bool>,
    pub latest: Usage,
    /// How long until there is a new verdict.
    pub again_in: Nanos,
}

#[derive(Debug, Default)]
pub struct Meter {
    samples: VecDeque<(Nanos, Usage)>,
}

impl Meter {
    /// Takes a sample, and compares it with the one from a window ago.
    pub fn measure(&mut self, probe: &mut dyn Probe, now: Nanos, window: Nanos) -> Verdict {
        let spacing = window / SPACING_DIVISOR;
        self.samples.retain(|&(at, _)| now - at <= 3 * window);
        let (at, usage) = match self.samples.back() {
            Some(&(at, usage)) if now - at <= spacing => (at, usage),
            _ => *self.samples.push_back_mut((now, probe.usage())),
        };
        let is_old_enough = |then: Nanos| at - then + 2 * spacing >= window;
        while self.samples.get(1).is_some_and(|&(then, _)| is_old_enough(then)) {
            self.samples.pop_front();
        }
        let (then, before) = self.samples[0];
        let busy = is_old_enough(then)
            .then(|| nanos(usage.cpu.saturating_sub(before.cpu)) * BUSY_DIVISOR >= at - then);
        let again_in = if busy.is_some() { window } else { (then + window).saturating_sub(now) };
        Verdict { busy, latest: usage, again_in }
    }
}
