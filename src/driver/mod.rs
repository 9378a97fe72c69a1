//! The I/O around a relay: it reads, writes and waits as the relay decides.

mod flagged;
mod stderr;
mod timer;

use std::io::IoSlice;
use std::task::{Context, Poll};
use std::time::Instant;

use self::flagged::Flagged;
pub use self::stderr::ChildStderr;
use self::timer::Timer;
use crate::observe::{Page, Watch};
use crate::process::{Child, Ended, Notice, Signals};
use crate::relay::{Action, Both, Death, Direction, Exit, Obituary, Probe, Reason, Relay};
use crate::sys::{self, Status, Usage};
use crate::transport::{Sink, Source};

/// How many reads one direction gets before the other has its turn.
const READS_PER_TURN: usize = 4;
/// How many turns pass before the runtime gets to look for events and run other tasks.
const TURNS_PER_POLL: usize = 8;
const SLICES_PER_WRITE: usize = 8;

/// The two streams of one direction. Each is `None` once it is closed, or if the child never started.
#[derive(Default)]
pub struct Stream {
    pub source: Option<Box<dyn Source>>,
    pub sink: Option<Box<dyn Sink>>,
}

pub struct Driver {
    pub relay: Relay<Watch>,
    pub streams: Both<Stream>,
    pub child: Option<Child>,
    pub stderr: ChildStderr,
    pub signals: Signals,
    abandoned: Both<bool>,
    /// Tells whether any of the sources of rare events needs polling.
    rare: Flagged,
    timer: Timer,
    deadline: Option<Instant>,
}

impl Driver {
    pub fn new(
        relay: Relay<Watch>,
        streams: Both<Stream>,
        child: Option<Child>,
        stderr: ChildStderr,
        signals: Signals,
    ) -> Self {
        Self {
            relay,
            streams,
            child,
            stderr,
            signals,
            abandoned: Both::default(),
            rare: Flagged::new(),
            timer: Timer::new(),
            deadline: None,
        }
    }

    /// Ready when the child has ended and the gateway has been told all.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Obituary> {
        for _ in 0..TURNS_PER_POLL {
            let now = Instant::now();
            if self.deadline.is_some_and(|deadline| deadline <= now) {
                self.look_again();
            }
            if self.stderr.deadline().is_some() {
                self.rare.raise();
            }
            let waiting = Direction::ALL.map(|direction| self.pump(direction, cx, now));
            if let Some(waker) = self.rare.take(cx) {
                self.poll_rare(&mut Context::from_waker(&waker), now);
            }
            self.deadline = self.relay.review(
                &mut ChildProbe { stdin: &mut self.streams[Direction::ToChild].sink, child: &self.child },
                now,
            );

            let mut again = false;
            while let Some(action) = self.relay.next_action() {
                again = true;
                match action {
                    Action::CloseInput(direction) => self.streams[direction].source = None,
                    Action::CloseOutput(direction) => {
                        self.streams[direction].sink.iter_mut().for_each(|sink| sink.close())
                    }
                    Action::Terminate => self.child.iter_mut().for_each(Child::terminate),
                    Action::Kill => self.child.iter_mut().for_each(Child::kill),
                    Action::Leave(obituary) => return Poll::Ready(*obituary),
                }
            }
            for direction in Direction::ALL {
                again |= self.write(direction, cx, now);
            }
            again |= Direction::ALL
                .iter()
                .any(|&direction| !waiting[direction as usize] && self.relay.wants_input(direction));
            let wake_at = self.deadline.into_iter().chain(self.stderr.deadline()).min();
            if !again && self.timer.poll(wake_at, cx).is_pending() {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    pub fn page(&mut self, path: &str) -> Option<Page> {
        let (snapshot, child) = (self.relay.snapshot(Instant::now()), self.child.as_ref());
        self.relay
            .observer()
            .page(path, &snapshot, child.and_then(Child::pid), || child.map(Child::usage).unwrap_or_default())
    }

    /// Forwards signals, and reaps.
    pub fn poll_signals(&mut self, cx: &mut Context<'_>, now: Instant) {
        while let Poll::Ready(notice) = self.signals.poll_next(cx) {
            let Notice::Signal { signal, forward } = notice else {
                self.relay.parent_exited();
                continue;
            };
            if let Some(child) = self.child.as_mut().filter(|_| forward) {
                child.forward(signal);
            }
            match signal {
                libc::SIGTERM | libc::SIGINT | libc::SIGHUP | libc::SIGQUIT => {
                    self.relay.told_to_end(now);
                }
                libc::SIGTSTP => {
                    sys::suspend_self();
                    // The kernel does not stop a session's leader for this, and would not have stopped the child.
                    if let Some(child) = self.child.as_mut().filter(|_| sys::leads_session()) {
                        child.forward(libc::SIGCONT);
                    }
                }
                _ => {}
            }
        }
    }

    pub fn child_ended(&mut self, ended: Ended, now: Instant) {
        self.stderr.drain(&mut self.relay);
        self.look_again();
        let death = match ended {
            Ended::Exited { status, oom } => Death { exit: Exit { status, oom }, account: None },
            Ended::NotStarted(error) => Death {
                exit: Exit { status: Status::Code(error.code), oom: false },
                account: Some((Reason::SpawnFailed, error.text)),
            },
        };
        self.relay.child_ended(death, now);
    }

    /// Moves bytes in one direction. Returns true if it stopped to wait for its source.
    #[inline]
    fn pump(&mut self, direction: Direction, cx: &mut Context<'_>, now: Instant) -> bool {
        for _ in 0..READS_PER_TURN {
            self.write(direction, cx, now);
            if !self.relay.wants_input(direction) {
                return false;
            }
            if direction == Direction::ToGateway
                && self.stderr.holds_up_stdout(self.relay.is_diverting(), cx, now)
            {
                self.relay.held_up(direction, now);
                return true;
            }
            let Some(source) = &mut self.streams[direction].source else {
                self.relay.input_ended(direction, now);
                return false;
            };
            match source.poll_read(cx, self.relay.room(direction)) {
                Poll::Pending => return true,
                Poll::Ready(Ok(count)) if count > 0 => {
                    self.relay.filled(direction, count, now);
                    if let Some(child) = self.child.as_mut().filter(|_| direction == Direction::ToGateway) {
                        child.seen_alive(now);
                    }
                }
                Poll::Ready(end) => {
                    if let Err(error) = end {
                        tracing::info!("a read error ends the stream {}: {error}", direction.as_str());
                    }
                    self.relay.input_ended(direction, now);
                }
            }
        }
        self.write(direction, cx, now);
        false
    }

    /// Writes until the queue is empty or the sink is full. Returns true if anything happened.
    #[inline]
    fn write(&mut self, direction: Direction, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut happened = false;
        loop {
            let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE];
            let count = self.relay.output(direction, &mut slices);
            let Some(sink) = self.streams[direction].sink.as_mut().filter(|_| count > 0) else {
                return happened;
            };
            match sink.poll_write(cx, &slices[..count]) {
                Poll::Pending => return happened,
                Poll::Ready(Ok(count)) if count > 0 => self.relay.written(direction, count, now),
                Poll::Ready(_) => self.relay.output_abandoned(direction, now),
            }
            happened = true;
        }
    }

    fn poll_rare(&mut self, cx: &mut Context<'_>, now: Instant) {
        self.poll_signals(cx, now);
        self.stderr.poll(cx, &mut self.relay, now);
        for direction in Direction::ALL {
            if !self.abandoned[direction]
                && self.streams[direction]
                    .sink
                    .as_mut()
                    .is_some_and(|sink| sink.poll_abandoned(cx).is_ready())
            {
                self.abandoned[direction] = true;
                self.relay.output_abandoned(direction, now);
            }
        }
        if let Some(Poll::Ready(ended)) = self.child.as_mut().map(|child| child.poll_ended(cx)) {
            self.child_ended(ended, now);
        }
    }

    fn look_again(&mut self) {
        self.streams
            .0
            .iter_mut()
            .filter_map(|stream| stream.source.as_mut())
            .for_each(|source| source.look_again());
    }
}

struct ChildProbe<'a> {
    stdin: &'a mut Option<Box<dyn Sink>>,
    child: &'a Option<Child>,
}

impl Probe for ChildProbe<'_> {
    fn never_read(&mut self) -> u64 {
        self.stdin.as_mut().map_or(0, |stdin| stdin.never_read())
    }

    fn unread(&mut self) -> u64 {
        self.stdin.as_ref().map_or(0, |stdin| stdin.unread())
    }

    fn usage(&mut self) -> Usage {
        self.child.as_ref().map(Child::usage).unwrap_or_default()
    }
}
