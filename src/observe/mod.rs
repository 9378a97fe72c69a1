//! Watching a relay: metrics, events, the journal and stderr. Nothing here can hold up a message.

mod endpoint;
mod history;
mod journal;
pub mod log;
mod metrics;
mod record;
mod spool;
mod stderr;
mod tally;

use std::path::Path;
use std::time::Duration;

pub use self::endpoint::{Page, serve};
use self::history::History;
use self::journal::Journal;
use self::record::{Event, Findings, StampRecord, Status, to_line};
pub use self::stderr::Stderr;
use self::tally::Tally;
use crate::relay::{Diagnosis, Direction, Obituary, Observer, Reason, Snapshot, Stall, Stamp};
use crate::sys::Usage;

/// Takes an event as a line of JSON, and whether it is the last.
pub type Hook = Box<dyn Fn(Vec<u8>, bool)>;

/// Passes what one relay reports on to all that want it.
pub struct Watch {
    name: String,
    /// Events may show the child's stderr.
    share_stderr: bool,
    tally: Tally,
    history: History,
    journal: Option<Journal>,
    hook: Option<Hook>,
    stderr: Stderr,
    /// The exit event. The journal gets it last, after the stamps of the failure answers.
    epilogue: Option<Vec<u8>>,
}

impl Watch {
    pub fn new(
        name: &str,
        journal: Option<&Path>,
        hook: Option<Hook>,
        share_stderr: bool,
        stderr: Stderr,
    ) -> Self {
        let journal = journal.and_then(Journal::open);
        Self {
            name: name.into(),
            share_stderr,
            tally: Tally::default(),
            history: History::default(),
            journal,
            hook,
            stderr,
            epilogue: None,
        }
    }

    pub fn started(&mut self) {
        self.publish(self.line(Event::start()));
    }

    /// The page at `path`. `usage` is called only for those that show it.
    pub fn page(
        &mut self,
        path: &str,
        snapshot: &Snapshot,
        child_pid: Option<i32>,
        usage: impl FnOnce() -> Usage,
    ) -> Option<Page> {
        let verdict = |ok| {
            let body = format!(
                "{}{}\n",
                snapshot.state.as_str(),
                snapshot.stall.map_or(String::new(), |cause| format!(": {}", cause.as_str()))
            );
            Page { ok, content_type: "text/plain; charset=utf-8", body }
        };
        Some(match path {
            "/healthz" => verdict(snapshot.healthy),
            "/readyz" => verdict(snapshot.ready),
            "/metrics" => {
                let usage = self.tally.never_falling(usage());
                Page {
                    ok: true,
                    content_type: prometheus::TEXT_FORMAT,
                    body: metrics::render(&self.name, &self.tally, snapshot, usage),
                }
            }
            "/status" => {
                let usage = self.tally.never_falling(usage());
                let status = Status::new(&self.name, snapshot, child_pid, usage, &self.history);
                Page {
                    ok: true,
                    content_type: "application/json",
                    body: String::from_utf8_lossy(&to_line(&status)).into_owned(),
                }
            }
            _ => return None,
        })
    }

    /// Completes the journal.
    pub fn finish(&mut self) {
        if let Some((journal, line)) = self.journal.as_mut().zip(self.epilogue.take()) {
            journal.write(&line);
        }
    }

    /// Waits a short while for the journal to be written.
    pub fn flush(&self) {
        if let Some(journal) = &self.journal {
            journal.flush();
        }
    }

    fn findings<'a>(&'a self, diagnosis: &'a Diagnosis) -> Findings<'a> {
        Findings::new(&self.name, diagnosis, &self.history, self.share_stderr)
    }

    fn line(&self, event: Event<'_>) -> Vec<u8> {
        to_line(&event.about(&self.name))
    }

    fn publish(&mut self, line: Vec<u8>) {
        if let Some(journal) = &mut self.journal {
            journal.write(&line);
        }
        if let Some(hook) = &self.hook {
            hook(line, false);
        }
    }
}

impl Observer for Watch {
    #[inline]
    fn stamp(&mut self, stamp: Stamp) {
        self.tally.stamp(&stamp);
        if let Some(journal) = &mut self.journal {
            journal.write(&to_line(&StampRecord::new(&self.name, &stamp)));
        }
        tracing::debug!(
            "{}",
            serde_json::to_string(&StampRecord::new(&self.name, &stamp)).unwrap_or_default()
        );
        self.history.push(stamp);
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

    fn stalled(&mut self, stall: &Stall) {
        self.tally.stalls[stall.cause as usize] += 1;
        self.publish(self.line(Event::stall(stall, self.findings(&stall.diagnosis))));
    }

    fn recovered(&mut self, stalled_for: Duration) {
        self.publish(self.line(Event::Recover { stalled_ms: stalled_for.as_millis() }));
    }

    fn exited(&mut self, obituary: &Obituary) {
        self.tally.exits[obituary.cause as usize] += 1;
        let line = self.line(Event::exit(obituary, self.findings(&obituary.diagnosis)));
        // Before the gateway hears of it, since some kill pipeward the moment they do.
        if let Some(hook) = &self.hook {
            hook(line.clone(), true);
        }
        self.epilogue = Some(line);
    }
}
