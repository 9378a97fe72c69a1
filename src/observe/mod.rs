//! Watching a relay: metrics, the journal and stderr. Nothing here can hold up a message.

mod endpoint;
mod journal;
pub mod log;
mod metrics;
mod record;
mod spool;
mod stderr;
mod tally;

use std::path::Path;

pub use self::endpoint::{Page, serve};
use self::journal::Journal;
use self::record::{Event, StampRecord};
pub use self::stderr::Stderr;
use self::tally::Tally;
use crate::relay::{Direction, Obituary, Observer, Reason, Snapshot, Stamp};

/// Passes what one relay reports on to all that want it.
pub struct Watch {
    name: String,
    tally: Tally,
    journal: Option<Journal>,
    stderr: Stderr,
}

impl Watch {
    pub fn new(name: &str, journal: Option<&Path>, stderr: Stderr) -> Self {
        let mut watch = Self {
            name: name.into(),
            tally: Tally::default(),
            journal: journal.and_then(Journal::open),
            stderr,
        };
        watch.event(Event::start());
        watch
    }

    /// The metrics in Prometheus's text format.
    pub fn metrics(&self, snapshot: &Snapshot) -> String {
        metrics::render(&self.name, &self.tally, snapshot)
    }

    /// Waits a short while for the journal to be written.
    pub fn finish(&self) {
        if let Some(journal) = &self.journal {
            journal.flush();
        }
    }

    fn event(&mut self, event: Event<'_>) {
        if let Some(journal) = &mut self.journal {
            journal.write(&event.about(&self.name));
        }
    }
}

impl Observer for Watch {
    #[inline]
    fn stamp(&mut self, stamp: &Stamp) {
        self.tally.stamp(stamp);
        if let Some(journal) = &mut self.journal {
            journal.write(&StampRecord::new(&self.name, stamp));
        }
        tracing::debug!(
            "{}",
            serde_json::to_string(&StampRecord::new(&self.name, stamp)).unwrap_or_default()
        );
    }

    fn written(&mut self, direction: Direction, bytes: usize) {
        self.tally.bytes[direction] += bytes as u64;
    }

    fn failure(&mut self, reason: Reason) {
        self.tally.failures[reason as usize] += 1;
    }

    fn epipe(&mut self) {
        self.tally.epipe += 1;
    }

    fn diverted(&mut self, text: &[u8], lines: u64) {
        self.tally.diverted_lines += lines;
        self.stderr.pass(text);
    }

    fn exited(&mut self, obituary: &Obituary) {
        self.tally.exits[obituary.cause as usize] += 1;
        self.event(Event::exit(obituary));
    }
}
