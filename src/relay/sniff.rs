//! Reading while `--dialect auto` has not decided, and reading raw bytes.

use std::time::{Duration, Instant};

use super::lane::Mode;
use super::report::Observer;
use super::{Direction, Relay};
use crate::dialect::{self, Profile};
use crate::wire::{Frame, JSONRPC};

/// How long the child's output waits for the gateway's first message.
const OUTPUT_WAIT: Duration = Duration::from_millis(100);
/// More output than this does not wait, or a child that streams would be throttled.
const MAX_HELD: u64 = 1 << 20;
/// How long the gateway may pause in something that has not yet shown itself to be JSON-RPC.
const INPUT_WAIT: Duration = Duration::from_secs(1);

impl<O: Observer> Relay<O> {
    /// Deals with all that has been read in `direction`.
    pub(super) fn digest(&mut self, direction: Direction, now: Instant) {
        let inlet = &mut self.inlets[direction];
        match (inlet.mode, direction) {
            (Mode::Framed, _) if inlet.passing_message => self.finish_passing(now),
            (Mode::Framed, _) => {
                self.books.take_frames(direction, &mut inlet.deframer, now);
                self.books.watch_discarding(direction, inlet, now);
            }
            (Mode::Raw, _) => self.pass_pending(direction, u64::MAX),
            (Mode::Undecided, Direction::ToChild) => self.sniff_gateway(now),
            (Mode::Undecided, Direction::ToGateway) => self.hold_output(now),
        }
    }

    /// When `digest` has to look again at what it held back.
    pub(super) fn sniff_deadline(&self, direction: Direction) -> Option<Instant> {
        let inlet = &self.inlets[direction];
        match direction {
            _ if inlet.mode != Mode::Undecided || inlet.deframer.pending().is_empty() => None,
            Direction::ToGateway => inlet.held_since.map(|since| since + OUTPUT_WAIT),
            Direction::ToChild if inlet.deframer.envelopes().iter().any(|envelope| envelope.has(JSONRPC)) => {
                None
            }
            Direction::ToChild => inlet.quiet_for(INPUT_WAIT),
        }
    }

    fn sniff_gateway(&mut self, now: Instant) {
        loop {
            let deframer = &mut self.inlets[Direction::ToChild].deframer;
            let first = match deframer.peek() {
                Some(Frame::Text(span)) if deframer.bytes(span.clone()).trim_ascii().is_empty() => {
                    let blank = deframer.take(span.end - span.start);
                    if !self.books.settings.translates() {
                        self.books.pass(Direction::ToChild, deframer.bytes(blank));
                    }
                    continue;
                }
                Some(Frame::Message(message)) if !message.glued => deframer.bytes(message.value),
                Some(Frame::Oversize(_)) => {
                    let pending = deframer.bytes(deframer.pending());
                    &pending[memchr::memchr2(b'{', b'[', pending).unwrap_or(0)..]
                }
                Some(_) => b"",
                None if self.sniff_deadline(Direction::ToChild).is_some_and(|due| due <= now) => b"",
                None => return self.hold_output(now),
            };
            let profile = dialect::detect(first);
            return self.decide(profile, now);
        }
    }

    /// Settles the dialect. `None` is `raw`.
    fn decide(&mut self, profile: Option<&'static Profile>, now: Instant) {
        let profile = profile.or(self.books.settings.translates().then_some(dialect::PLAINEST));
        tracing::info!("the dialect is {}", profile.map_or("raw", |profile| profile.name));
        self.books.speak(profile);
        for inlet in &mut self.inlets.0 {
            inlet.mode = if profile.is_some() { Mode::Framed } else { Mode::Raw };
            inlet.deframer.watch(&profile.unwrap_or(dialect::PLAINEST).fields);
        }
        for direction in Direction::BOTH {
            self.digest(direction, now);
        }
    }

    fn hold_output(&mut self, now: Instant) {
        let no_decision_will_come = self.inlets[Direction::ToChild].ended.is_some();
        let inlet = &mut self.inlets[Direction::ToGateway];
        let span = inlet.deframer.pending();
        if span.is_empty() {
            return;
        }
        let due = *inlet.held_since.get_or_insert(now) + OUTPUT_WAIT <= now;
        if !(due || no_decision_will_come || span.end - span.start >= MAX_HELD) {
            return;
        }
        if self.books.settings.translates() {
            // Untouched, it would be in the wrong framing.
            return self.decide(None, now);
        }
        let held = inlet.deframer.bytes(span);
        let line_start = memchr::memrchr(b'\n', held).map(|at| at + 1);
        if line_start.is_some() || !self.books.lanes[Direction::ToGateway].outbox.mid_line() {
            inlet.passing_message = held[line_start.unwrap_or(0)..].starts_with(b"{");
        }
        inlet.held_since = None;
        self.pass_pending(Direction::ToGateway, u64::MAX);
    }

    /// Lets the rest of a message follow its start, which passed untouched.
    fn finish_passing(&mut self, now: Instant) {
        let inlet = &mut self.inlets[Direction::ToGateway];
        let line_end = memchr::memchr(b'\n', inlet.deframer.bytes(inlet.deframer.pending()));
        inlet.passing_message = line_end.is_none();
        self.pass_pending(Direction::ToGateway, line_end.map_or(u64::MAX, |at| at as u64 + 1));
        if line_end.is_some() {
            self.digest(Direction::ToGateway, now);
        }
    }

    fn pass_pending(&mut self, direction: Direction, at_most: u64) {
        let deframer = &mut self.inlets[direction].deframer;
        let pending = deframer.pending();
        let span = deframer.take(at_most.min(pending.end - pending.start));
        self.books.pass(direction, deframer.bytes(span));
    }
}
