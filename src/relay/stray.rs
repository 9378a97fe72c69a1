//! What the child writes to stdout that is not a clean message.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::outbox::Ticket;
use super::report::Observer;
use super::{Books, Direction, Warning};
use crate::dialect::{Kind, Reason};
use crate::wire::{
    Deframer, ERROR, Envelope, Frame, Framing, ID, JSONRPC, Key, METHOD, Message, RESULT, Value, printable,
};

/// How long a request stays open after a broken answer. That may have been a shortened copy in a log.
const SECOND_CHANCE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Stray {
    /// The last text that was diverted did not end its line.
    mid_line: bool,
    /// An answer broke before it said its id, which may yet follow as text.
    id_pending: bool,
    /// Requests with a broken answer, and when each will fail, the earliest first.
    suspects: VecDeque<(Instant, Key, Ticket)>,
    /// The last read from the child had text for stderr in it.
    pub flowing: bool,
}

impl Stray {
    pub fn deadline(&self) -> Option<Instant> {
        self.suspects.front().map(|&(due, ..)| due)
    }
}

impl<O: Observer> Books<O> {
    /// Whether a JSON value is meant for the other end.
    #[inline]
    pub(super) fn is_message(&mut self, direction: Direction, input: &Deframer, message: &Message) -> bool {
        if direction == Direction::ToChild {
            return !message.glued;
        }
        let needs_envelope = self.profile.is_some_and(|profile| profile.needs_envelope);
        let mut envelopes = input.envelopes().iter();
        if message.glued {
            let wanted = envelopes.any(|envelope| {
                (envelope.has(JSONRPC) || !needs_envelope) && self.answers_open_request(&envelope)
            });
            if wanted && self.stray.mid_line {
                self.divert(b"\n");
            }
            return wanted;
        }
        let has_envelope = |envelope: &Envelope<'_>| {
            envelope.has(JSONRPC) && [ID, METHOD, ERROR].iter().any(|&field| envelope.has(field))
        };
        !needs_envelope
            || envelopes.any(|envelope| has_envelope(&envelope) || self.answers_open_request(&envelope))
    }

    fn answers_open_request(&mut self, envelope: &Envelope<'_>) -> bool {
        let heading = self.dialect.heading(envelope);
        let says_outcome = envelope.has(RESULT) || envelope.has(ERROR) || !envelope.has(JSONRPC);
        let id = heading.id.filter(|_| heading.kind.is_answer() && says_outcome);
        id.and_then(|id| self.lanes[Direction::ToChild].ledger.get_mut(&Key::of(id)))
            .is_some_and(|work| !work.ambiguous)
    }

    pub(super) fn take_stray(&mut self, input: &mut Deframer, frame: Frame, now: Instant) {
        match frame {
            Frame::Text(span) | Frame::Message(Message { whole: span, .. }) => {
                let text = input.bytes(span);
                self.divert(text);
                if let Some(id) = self.stray.id_pending.then(|| closing_id(text)).flatten() {
                    self.stray.id_pending = false;
                    self.suspect(id, now);
                }
                let is_header =
                    text.get(..15).is_some_and(|start| start.eq_ignore_ascii_case(b"content-length:"));
                if is_header && self.settings.child_framing == Framing::Lines {
                    input.expect_no_newlines();
                    if self.first_time(Warning::Headers) {
                        tracing::warn!(
                            "the child writes Content-Length headers where lines were expected. If it reads them too, add --child-framing content-length"
                        );
                    }
                }
            }
            Frame::Ending(span) if self.stray.mid_line => self.divert(input.bytes(span)),
            Frame::Broken => {
                for envelope in input.envelopes().iter() {
                    let heading = self.dialect.heading(&envelope);
                    match heading.id {
                        Some(id) if heading.kind.is_answer() && envelope.mentions(&[RESULT, ERROR]) => {
                            self.suspect(id, now)
                        }
                        None if envelope.mentions(&[RESULT, ERROR]) && heading.kind != Kind::Notification => {
                            self.stray.id_pending = true
                        }
                        _ => {}
                    }
                }
            }
            Frame::Fragment(span) => tracing::info!(
                "dropped {} bytes of a message that the child did not finish",
                span.end - span.start
            ),
            Frame::Ending(_) | Frame::Oversize(_) => {}
        }
    }

    /// Fails the requests whose broken answer was not followed by a good one.
    pub(super) fn fail_suspects(&mut self, now: Instant) {
        while let Some((_, key, ticket)) = self.stray.suspects.pop_front_if(|(due, ..)| *due <= now) {
            let ledger = &mut self.lanes[Direction::ToChild].ledger;
            if ledger.get_mut(&key).is_some_and(|work| work.ticket == ticket)
                && let Some(work) = self.close(Direction::ToChild, &key, now)
            {
                let cause = self.cause(Reason::Malformed, "the child's answer is not valid JSON, so it went to stderr. It may be cut short, or have other output in the middle of it");
                tracing::warn!(
                    "the child's answer to request {} is not valid JSON, so the request failed",
                    shown(&work.id)
                );
                self.fail(Direction::ToChild, work, &cause, true);
            }
        }
    }

    pub(super) fn warn_of_mismatch(&mut self, id: Value<'_>) {
        if self.lanes[Direction::ToChild].ledger.len() > 0
            && self.first_time(Warning::Mismatch)
            && let Some(oldest) = self.lanes[Direction::ToChild].ledger.iter().min_by_key(|work| work.ticket)
        {
            let (got, open) = (shown(id.0), shown(&oldest.id));
            tracing::warn!(
                "id mismatch: the child answered under id {got}, which no open request has. The answer was passed on, and request {open} stays open"
            );
        }
    }

    #[inline]
    pub(super) fn warn_if_empty(&mut self, answer: &Envelope<'_>) {
        if answer.has(JSONRPC)
            && !answer.has(RESULT)
            && !answer.has(ERROR)
            && self.first_time(Warning::EmptyAnswer)
        {
            tracing::warn!(
                "the child sent an answer with neither `result` nor `error`. It was passed on, but most clients ignore such an answer"
            );
        }
    }

    fn suspect(&mut self, id: Value<'_>, now: Instant) {
        let key = Key::of(id);
        if let Some(work) = self.lanes[Direction::ToChild]
            .ledger
            .get_mut(&key)
            .filter(|work| !work.suspect && !work.ambiguous)
        {
            work.suspect = true;
            self.stray.suspects.push_back((now + SECOND_CHANCE, key, work.ticket));
        }
    }

    fn divert(&mut self, text: &[u8]) {
        let Some((&last, body)) = text.split_last() else { return };
        let lines = u64::from(!self.stray.mid_line) + memchr::memchr_iter(b'\n', body).count() as u64;
        self.stray.mid_line = last != b'\n';
        self.stray.flowing = true;
        self.tail.push(text);
        self.observer.diverted(text, lines);
    }
}

/// The id in text that ends like an answer of the TypeScript SDK, which puts it last: `"id":7}`.
fn closing_id(text: &[u8]) -> Option<Value<'_>> {
    let body = text.trim_ascii_end().strip_suffix(b"}")?;
    let after_key = &body[memchr::memmem::rfind(body, b"\"id\"")? + 4..];
    let id = after_key.trim_ascii_start().strip_prefix(b":")?.trim_ascii();
    memchr::memmem::find(body, b"\"jsonrpc\"").map(|_| Value(id))
}

/// An id, fit for a log line.
fn shown(id: &[u8]) -> String {
    printable(&id[..id.len().min(64)])
}
