//! What the child writes to stdout that is not a clean message.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use memchr::memmem::find;

use super::outbox::Ticket;
use super::report::Observer;
use super::{Books, Direction, Warning};
use crate::dialect::{Kind, Reason};
use crate::wire::{
    Deframer, ERROR, Envelope, Frame, Framing, ID, JSONRPC, Key, METHOD, Message, RESULT, Span, Value,
    printable,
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
    /// When a good answer was last kept from arriving, or may have been on its way.
    pub hindered: Option<Instant>,
    /// The last read from the child had text for stderr in it.
    pub flowing: bool,
}

impl Stray {
    pub fn deadline(&self) -> Option<Instant> {
        self.suspects
            .front()
            .map(|&(due, ..)| self.hindered.map_or(due, |hindered| due.max(hindered + SECOND_CHANCE)))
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
        let mut envelopes =
            input.envelopes().iter().filter(|envelope| envelope.has(JSONRPC) || !needs_envelope);
        if message.glued {
            let wanted = envelopes
                .any(|envelope| self.answers_open_request(&envelope, input.bytes(message.value.clone())));
            if wanted && self.stray.mid_line {
                self.divert(b"\n");
            }
            wanted
        } else if needs_envelope {
            envelopes.any(|envelope| [ID, METHOD, ERROR].iter().any(|&field| envelope.has(field)))
        } else {
            !message.salvaged || envelopes.any(|envelope| self.dialect.heading(&envelope).kind != Kind::Other)
        }
    }

    /// Both sides count their ids from 0 or 1, so the gateway's answer to the child may bear the id of an
    /// open request. If the child logs that answer, the copy must not pass for its own.
    pub(super) fn note_gateway_answer(&mut self, envelope: &Envelope<'_>, bytes: &[u8]) {
        let heading = self.dialect.heading(envelope);
        if let Some(work) = heading
            .id
            .filter(|_| heading.kind.is_answer())
            .and_then(|id| self.lanes[Direction::ToChild].ledger.get_mut(&Key::of(id)))
        {
            work.lookalike = Some(fingerprint(bytes));
        }
    }

    fn answers_open_request(&mut self, envelope: &Envelope<'_>, bytes: &[u8]) -> bool {
        let heading = self.dialect.heading(envelope);
        let says_outcome = envelope.has(RESULT) || envelope.has(ERROR) || !envelope.has(JSONRPC);
        let id = heading.id.filter(|_| heading.kind.is_answer() && says_outcome);
        let work = id.and_then(|id| self.lanes[Direction::ToChild].ledger.get_mut(&Key::of(id)));
        work.is_some_and(|work| work.lookalike.is_none_or(|other| other != fingerprint(bytes)))
    }

    pub(super) fn take_stray(&mut self, input: &mut Deframer, frame: Frame, now: Instant) {
        match frame {
            Frame::Text(span) => self.take_stray_text(input, span, now),
            Frame::Message(message) => {
                self.divert(input.bytes(message.whole));
                if !message.glued && !message.salvaged {
                    // A log line, or an answer that lacks only its `jsonrpc` member.
                    self.suspect_answers(input, true, now);
                }
            }
            Frame::Ending(span) if self.stray.mid_line => self.divert(input.bytes(span)),
            Frame::Broken { glued } => {
                self.suspect_answers(input, glued, now);
                let lacks_id = |envelope: Envelope<'_>| {
                    envelope.mentions(&[RESULT, ERROR]) && !envelope.has(ID) && !envelope.has(METHOD)
                };
                self.stray.id_pending |= !glued && input.envelopes().iter().any(lacks_id);
            }
            Frame::Fragment(span) => tracing::info!(
                "dropped {} bytes of a message that the child did not finish",
                span.end - span.start
            ),
            Frame::Ending(_) | Frame::Oversize(_) => {}
        }
    }

    fn take_stray_text(&mut self, input: &mut Deframer, span: Span, now: Instant) {
        let text = input.bytes(span);
        let is_python = !self.stray.mid_line
            && text.starts_with(b"{'")
            && [&b"'result':"[..], b"'error':"].iter().any(|key| find(text, key).is_some());
        self.divert(text);
        if is_python || self.stray.id_pending {
            let as_json: Vec<u8> =
                text.iter().map(|&byte| if is_python && byte == b'\'' { b'"' } else { byte }).collect();
            if let Some(id) = id_in_text(&as_json) {
                self.stray.id_pending = false;
                self.suspect(id, false, now);
            }
        }
        let is_header = text.get(..15).is_some_and(|start| start.eq_ignore_ascii_case(b"content-length:"));
        if is_header && self.settings.child_framing == Framing::Lines {
            input.expect_no_newlines();
            if self.first_time(Warning::Headers) {
                tracing::warn!(
                    "the child writes Content-Length headers where lines were expected. If it reads them too, add --child-framing content-length"
                );
            }
        }
    }

    fn suspect_answers(&mut self, input: &Deframer, may_be_log: bool, now: Instant) {
        for envelope in input.envelopes().iter().filter(|envelope| envelope.mentions(&[RESULT, ERROR])) {
            let heading = self.dialect.heading(&envelope);
            heading
                .id
                .filter(|_| heading.kind.is_answer())
                .into_iter()
                .for_each(|id| self.suspect(id, may_be_log, now));
        }
    }

    /// Fails the requests whose broken answer was not followed by a good one.
    pub(super) fn fail_suspects(&mut self, now: Instant) {
        while self.stray.deadline().is_some_and(|due| due <= now)
            && let Some((_, key, ticket)) = self.stray.suspects.pop_front()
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

    pub(super) fn warn_of_mismatch(&mut self, id: Value<'_>) {
        if self.lanes[Direction::ToChild].ledger.len() > 0
            && self.first_time(Warning::Mismatch)
            && let Some(oldest) = self.lanes[Direction::ToChild].ledger.iter().min_by_key(|work| work.ticket)
        {
            let (got, open) =
                (shown(id.0), shown(if oldest.id.is_empty() { &oldest.method } else { &oldest.id }));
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
            self.stray.suspects.push_back((now + SECOND_CHANCE, key, work.ticket));
        } else if self.first_time(Warning::Doubtful) {
            tracing::warn!(
                "the child printed what looks like an answer to request {}, but is not valid JSON-RPC. It went to stderr, and the request stays open",
                shown(id.0)
            );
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

/// The id in text that has a JSON-RPC envelope's keys in it, and is no request.
fn id_in_text(text: &[u8]) -> Option<Value<'_>> {
    let after_key = &text[memchr::memmem::rfind(text, b"\"id\"")? + 4..];
    let value = after_key.trim_ascii_start().strip_prefix(b":")?;
    let id = value[..memchr::memchr2(b',', b'}', value)?].trim_ascii();
    (find(text, b"\"jsonrpc\"").is_some() && find(text, b"\"method\"").is_none()).then_some(Value(id))
}

/// The same for a message and for a copy of it with other spacing or key order.
fn fingerprint(bytes: &[u8]) -> u32 {
    let counted = bytes.iter().filter(|byte| !byte.is_ascii_whitespace());
    counted.fold(0, |sum: u32, &byte| {
        sum.wrapping_add(u32::from(byte).wrapping_mul(0x9e37_79b1).rotate_left(u32::from(byte)))
    })
}

/// An id, fit for a log line.
fn shown(id: &[u8]) -> String {
    printable(&id[..id.len().min(64)])
}
