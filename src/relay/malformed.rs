//! Answers that the child wrote but nobody could parse. Their requests must not hang unexplained.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use memchr::memmem::find;

use super::outbox::Ticket;
use super::report::Observer;
use super::stray::shown;
use super::{Books, Direction, Warning};
use crate::dialect::Reason;
use crate::wire::{Deframer, ERROR, Envelope, ID, Key, METHOD, RESULT, Value};

/// How long a request stays open after a broken answer. That may have been a shortened copy in a log.
const SECOND_CHANCE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Malformed {
    /// An answer broke before it said its id, which may yet follow as text.
    pub id_pending: bool,
    /// Requests with a broken answer, and when each will fail, the earliest first.
    suspects: VecDeque<(Instant, Key, Ticket)>,
    /// When a good answer was last kept from arriving, or may have been on its way.
    pub hindered: Option<Instant>,
}

impl Malformed {
    pub fn deadline(&self) -> Option<Instant> {
        self.suspects
            .front()
            .map(|&(due, ..)| self.hindered.map_or(due, |hindered| due.max(hindered + SECOND_CHANCE)))
    }
}

impl<O: Observer> Books<O> {
    /// Looks at what the scanner found before the fault.
    pub(super) fn suspect_broken(&mut self, input: &Deframer, glued: bool, now: Instant) {
        self.suspect_answers(input, glued, now);
        let lacks_id = |envelope: Envelope<'_>| {
            envelope.mentions(&[RESULT, ERROR]) && !envelope.has(ID) && !envelope.has(METHOD)
        };
        self.malformed.id_pending |= !glued && input.envelopes().iter().any(lacks_id);
    }

    /// Looks for the rest of a broken answer, and for one printed as a Python `dict`.
    pub(super) fn suspect_text(&mut self, text: &[u8], at_line_start: bool, now: Instant) {
        let is_python = at_line_start
            && text.starts_with(b"{'")
            && [&b"'result':"[..], b"'error':"].iter().any(|key| find(text, key).is_some());
        if is_python || self.malformed.id_pending {
            let as_json: Vec<u8> =
                text.iter().map(|&byte| if is_python && byte == b'\'' { b'"' } else { byte }).collect();
            if let Some(id) = id_in_text(&as_json) {
                self.malformed.id_pending = false;
                self.suspect(id, false, now);
            }
        }
    }

    pub(super) fn suspect_answers(&mut self, input: &Deframer, may_be_log: bool, now: Instant) {
        for envelope in input.envelopes().iter().filter(|envelope| envelope.mentions(&[RESULT, ERROR])) {
            let heading = self.dialect.heading(&envelope);
            if let Some(id) = heading.id.filter(|_| heading.kind.is_answer()) {
                self.suspect(id, may_be_log, now);
            }
        }
    }

    /// Fails the requests whose broken answer was not followed by a good one.
    pub(super) fn fail_suspects(&mut self, now: Instant) {
        while self.malformed.deadline().is_some_and(|due| due <= now)
            && let Some((_, key, ticket)) = self.malformed.suspects.pop_front()
        {
            let ledger = &mut self.lanes[Direction::ToChild].ledger;
            if ledger.get_mut(&key).is_some_and(|work| work.ticket == ticket)
                && let Some(work) = self.close(Direction::ToChild, &key, now)
            {
                let cause = self.cause(Reason::Malformed, "the child's answer is not valid JSON-RPC, so it went to stderr. It may be cut short, or have other output in the middle of it");
                tracing::warn!(
                    "the child's answer to request {} is not valid JSON-RPC, so the request failed",
                    shown(&work.id)
                );
                self.fail(Direction::ToChild, work, &cause, true);
            }
        }
    }

    /// Starts the wait for a good answer. What `may_be_log` costs a warning only, since the real answer
    /// may still be minutes away.
    fn suspect(&mut self, id: Value<'_>, may_be_log: bool, now: Instant) {
        let key = Key::of(id);
        let Some(work) = self.lanes[Direction::ToChild].ledger.get_mut(&key).filter(|work| !work.suspect)
        else {
            return;
        };
        if !may_be_log {
            work.suspect = true;
            self.malformed.suspects.push_back((now + SECOND_CHANCE, key, work.ticket));
        } else if self.first_time(Warning::Doubtful) {
            tracing::warn!(
                "the child printed what looks like an answer to request {}, but is not valid JSON-RPC. It went to stderr, and the request stays open",
                shown(id.0)
            );
        }
    }
}

/// The id in text that has a JSON-RPC envelope's keys in it, and is no request.
fn id_in_text(text: &[u8]) -> Option<Value<'_>> {
    let after_key = &text[memchr::memmem::rfind(text, b"\"id\"")? + 4..];
    let value = after_key.trim_ascii_start().strip_prefix(b":")?;
    let id = value[..memchr::memchr2(b',', b'}', value)?].trim_ascii();
    (find(text, b"\"jsonrpc\"").is_some() && find(text, b"\"method\"").is_none()).then_some(Value(id))
}
