//! What all the relays of one process share: the counters, the journal, the hook and stderr.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use super::gauges::Gauges;
use super::journal::Journal;
use super::status::ServerStatus;
use super::tally::Tally;
use super::{Page, Reading, Stderr, metrics};

/// Takes an event as a line of JSON, and whether it is the last.
pub type Hook = Box<dyn Fn(Vec<u8>, bool)>;

pub struct Hub {
    pub(super) name: String,
    /// Events may show the child's stderr.
    pub(super) share_stderr: bool,
    pub(super) tally: RefCell<Tally>,
    pub(super) journal: Option<RefCell<Journal>>,
    pub(super) hook: Option<Hook>,
    pub stderr: Stderr,
}

impl Hub {
    pub fn new(
        name: &str,
        journal: Option<&Path>,
        hook: Option<Hook>,
        share_stderr: bool,
        stderr: Stderr,
    ) -> Rc<Self> {
        let journal = journal.and_then(Journal::open).map(RefCell::new);
        Rc::new(Self { name: name.into(), share_stderr, tally: RefCell::default(), journal, hook, stderr })
    }

    pub fn metrics(&self, readings: &[Reading]) -> Page {
        let body = metrics::render(&self.name, &self.tally.borrow(), &Gauges::of(readings));
        Page { ok: true, content_type: prometheus::TEXT_FORMAT, body }
    }

    pub fn server_status(&self, draining: bool, sessions: impl Iterator<Item = Page>) -> Page {
        Page::json(&ServerStatus::new(&self.name, draining, sessions.map(|page| page.body)))
    }

    /// Counts connections that got no session, and returns how many there have been for that cause.
    pub fn refused(&self, cause: &'static str, count: u64) -> u64 {
        let mut tally = self.tally.borrow_mut();
        let total = tally.refusals.entry(cause).or_default();
        *total += count;
        *total
    }

    /// Waits a short while for the journal to be written.
    pub fn flush(&self) {
        if let Some(journal) = &self.journal {
            journal.borrow().flush();
        }
        self.stderr.own_up();
    }

    pub(super) fn record(&self, line: &[u8]) {
        if let Some(journal) = &self.journal {
            journal.borrow_mut().write(line);
        }
    }
}
