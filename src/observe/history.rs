//! The last few stamps, for events and the status page.

use std::collections::VecDeque;

use crate::relay::Stamp;

const LENGTH: usize = 8;

#[derive(Debug, Default)]
pub struct History {
    latest: VecDeque<Stamp>,
    /// The last stamp with progress that is no longer among the latest.
    earlier_progress: Option<Stamp>,
}

impl History {
    #[inline]
    pub fn push(&mut self, stamp: Stamp) {
        if self.latest.len() == LENGTH
            && let Some(oldest) = self.latest.pop_front().filter(|oldest| oldest.progress)
        {
            self.earlier_progress = Some(oldest);
        }
        self.latest.push_back(stamp);
    }

    pub fn latest(&self) -> impl Iterator<Item = &Stamp> {
        self.latest.iter()
    }

    pub fn last_progress(&self) -> Option<&Stamp> {
        self.latest.iter().rfind(|stamp| stamp.progress).or(self.earlier_progress.as_ref())
    }
}
