//! How things end: EOF, closed streams, the child's exit, stopping the child, and leaving.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::answers::{Backlog, Cause};
use super::lane::{Mode, Outlet};
use super::outbox::Ticket;
use super::report::{Diagnosis, Dropped, ExitCause, Obituary, Observer};
use super::work::PlainTurn;
use super::{Action, Direction, Probe, Relay};
use crate::dialect::{Exit, Reason};
use crate::sys::{Status, signal_name};

use Direction::{ToChild, ToGateway};

/// A child that exits closes its streams first. This is how long the exit gets to explain them.
const EXIT_WAIT: Duration = Duration::from_millis(500);
/// How long after the exit a descendant that holds stdout open is waited for.
const OUTPUT_WAIT: Duration = Duration::from_millis(200);
/// What the child left in its pipe, 1 MiB at most, is read in that time even if the gateway is slow.
const DRAIN_ALLOWANCE: usize = 2 << 20;
/// After the exit, requests are answered until the gateway has been quiet for this long.
const LINGER_QUIET: Duration = Duration::from_millis(100);
const LINGER_MAX: Duration = Duration::from_secs(1);
/// When the child is stopped, how long what the gateway sent last gets to reach it.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// A child that ends this soon after a signal to end was ended by it.
const SIGNAL_MEMORY: Duration = Duration::from_secs(30);

/// The end of the child, as the operating system tells it.
#[derive(Clone, Debug)]
pub struct Death {
    pub exit: Exit,
    /// Why it never started, if it did not.
    pub spawn_error: Option<String>,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Running,
    /// The child has ended, and the rest of its output is being read.
    Draining(Death),
    /// Its requests have failed, and new ones fail as they come.
    Lingering(Obituary),
    /// Waiting for the gateway to read. New requests are answered until this ticket is written.
    Flushing(Obituary, Ticket),
    Left,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum StopStep {
    CloseStdin,
    Terminate,
    Kill,
    Wait,
}

#[derive(Debug, Default)]
pub struct Ending {
    phase: Phase,
    exited_at: Option<Instant>,
    /// The next step of stopping the child, and when it is due.
    stop: Option<(StopStep, Instant)>,
    stop_reason: Option<String>,
    /// If that is a stall or a timeout: what was open then, and how much pipeward had failed before.
    pub given_up: Option<(Diagnosis, u64)>,
    abnormal: bool,
    reader_lost: bool,
    parent_exited: bool,
    /// When the last signal came that asks a process to end.
    told_to_end: Option<Instant>,
    /// How many requests pipeward had answered when it buried the child.
    unanswered_before: u64,
    pub last_write: Option<Instant>,
}

impl Ending {
    pub fn has_exited(&self) -> bool {
        self.exited_at.is_some()
    }

    pub fn exited_at(&self) -> Option<Instant> {
        self.exited_at
    }

    pub fn was_abnormal(&self) -> bool {
        self.abnormal
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_some()
    }
}

impl<O: Observer> Relay<O> {
    pub fn child_ended(&mut self, death: Death, now: Instant) {
        self.ending.exited_at = Some(now);
        self.ending.phase = Phase::Draining(death);
        self.inlets[ToGateway].allowance = DRAIN_ALLOWANCE;
        self.output_abandoned(ToChild, now);
    }

    pub fn parent_exited(&mut self) {
        self.ending.parent_exited = true;
    }

    /// pipeward got a signal that ends a process which does not handle it.
    pub fn told_to_end(&mut self, now: Instant) {
        self.ending.told_to_end = Some(now);
    }

    /// The end that `direction` writes to has no reader.
    pub fn output_abandoned(&mut self, direction: Direction, now: Instant) {
        let outlet = &mut self.books.lanes[direction].outlet;
        if *outlet == Outlet::Open {
            *outlet = Outlet::Abandoned(now);
        }
    }

    /// Takes every step that is due, and notes when the next one is.
    pub(super) fn review_ending(&mut self, probe: &mut dyn Probe, now: Instant) {
        self.review_gateway(now);
        if !self.ending.has_exited() {
            self.review_child_streams(probe, now);
            self.review_stop(now);
        }
        self.review_exit(probe, now);
        self.pass_eof_to_gateway(now);
    }

    fn review_gateway(&mut self, now: Instant) {
        if let Outlet::Abandoned(_) = self.books.lanes[ToGateway].outlet {
            self.close_output(ToGateway, now);
            if self.books.profile.is_none() {
                self.close_input(ToGateway, now);
            }
            self.ending.reader_lost = true;
        }
        if self.ending.reader_lost && !self.is_raw() {
            // With no input at all, a command that has printed something is most likely in a shell's pipeline.
            let in_pipeline = self.books.profile.is_none() && self.inlets[ToGateway].last_read.is_some();
            if !in_pipeline || self.ending.parent_exited {
                self.stop_child("its output has no reader", now);
            }
        }
        if self.ending.parent_exited && self.goes_with_parent() {
            self.stop_child("the parent process exited", now);
        }
    }

    fn goes_with_parent(&self) -> bool {
        self.books.settings.exit_with_parent || self.serves_gateway()
    }

    fn review_child_streams(&mut self, probe: &mut dyn Probe, now: Instant) {
        if let Outlet::Abandoned(since) = self.books.lanes[ToChild].outlet
            && (self.inlets[ToChild].mode == Mode::Raw || self.due(since + EXIT_WAIT, now))
        {
            // A plain prompt is one stream, which a child may close when it has read enough.
            if self.inlets[ToChild].mode == Mode::Framed || self.books.profile.is_none() && !self.is_raw() {
                let cause = self.refuse_from_now(
                    Reason::StdinClosed,
                    "the child closed its stdin and cannot take requests",
                );
                self.books.fail_open(&cause, true, probe, now);
            }
            self.close_output(ToChild, now);
        }
        let reported = self.books.lanes[ToChild]
            .refusing
            .as_ref()
            .is_some_and(|cause| cause.reason == Reason::StdoutClosed);
        if let Some(since) =
            self.inlets[ToGateway].ended.filter(|_| !reported && self.inlets[ToGateway].mode == Mode::Framed)
            && self.due(since + EXIT_WAIT, now)
        {
            let cause =
                self.refuse_from_now(Reason::StdoutClosed, "the child closed its stdout and cannot answer");
            self.books.fail_open(&cause, false, probe, now);
        }
        if let Some(since) =
            self.inlets[ToChild].ended.filter(|_| self.books.lanes[ToChild].outlet == Outlet::Open)
        {
            // After a plain prompt, EOF means begin.
            let awaited =
                self.books.lanes[ToChild].ledger.awaited() > 0 && self.inlets[ToChild].mode == Mode::Framed;
            let hold = self.books.settings.drain_timeout.filter(|_| awaited && self.ending.stop.is_none());
            if hold.is_none_or(|hold| self.due(since + hold, now)) && self.books.lanes[ToChild].is_drained() {
                self.close_output(ToChild, now);
            }
        }
    }

    fn refuse_from_now(&mut self, reason: Reason, text: &str) -> Rc<Cause> {
        tracing::info!("{text}");
        let cause = self.books.cause(reason, text);
        self.books.lanes[ToChild].refusing = Some(cause.clone());
        cause
    }

    pub(super) fn stop_child(&mut self, why: &str, now: Instant) {
        if self.ending.stop.is_none() && !self.ending.has_exited() {
            tracing::info!("stopping the child: {why}");
            self.ending.stop_reason = Some(why.into());
            self.ending.stop = Some((StopStep::CloseStdin, now + LAST_WORDS));
        }
    }

    fn review_stop(&mut self, now: Instant) {
        while let Some((step, at)) = self.ending.stop.filter(|&(step, _)| step != StopStep::Wait) {
            let already_done =
                step == StopStep::CloseStdin && self.books.lanes[ToChild].outlet == Outlet::Closed;
            if !already_done && !self.due(at, now) {
                return;
            }
            let next = match step {
                StopStep::CloseStdin => {
                    self.close_output(ToChild, now);
                    StopStep::Terminate
                }
                StopStep::Terminate => {
                    self.actions.push_back(Action::Terminate);
                    StopStep::Kill
                }
                StopStep::Kill | StopStep::Wait => {
                    self.actions.push_back(Action::Kill);
                    StopStep::Wait
                }
            };
            self.ending.stop = Some((next, now + self.books.settings.grace));
        }
    }

    fn review_exit(&mut self, probe: &mut dyn Probe, now: Instant) {
        let Some(exited_at) = self.ending.exited_at else { return };
        loop {
            self.ending.phase = match std::mem::take(&mut self.ending.phase) {
                Phase::Draining(death)
                    if self.inlets[ToGateway].ended.is_some() || self.due(exited_at + OUTPUT_WAIT, now) =>
                {
                    self.close_input(ToGateway, now);
                    Phase::Lingering(self.bury(death, exited_at, probe, now))
                }
                Phase::Lingering(obituary) if self.has_lingered(&obituary, exited_at, now) => {
                    let lane = &self.books.lanes[ToGateway];
                    Phase::Flushing(obituary, lane.outbox.next_ticket() + lane.backlog.len() as u64)
                }
                Phase::Flushing(obituary, mark) if self.has_flushed(mark, exited_at, now) => {
                    self.leave(obituary, now);
                    Phase::Left
                }
                unchanged => return self.ending.phase = unchanged,
            };
        }
    }

    /// Fails all that the child left open, and all that will come.
    fn bury(&mut self, death: Death, exited_at: Instant, probe: &mut dyn Probe, now: Instant) -> Obituary {
        let Death { exit, spawn_error } = death;
        let uptime = exited_at - self.started;
        let cause = match exit.status {
            _ if spawn_error.is_some() => ExitCause::SpawnFailed,
            _ if exit.oom => ExitCause::Oom,
            _ if self.ending.stop.is_some() => ExitCause::Stopped,
            Status::Code(0) => ExitCause::Clean,
            Status::Code(_) => ExitCause::Error,
            Status::Signal(_) => ExitCause::Signal,
        };
        let reason = if spawn_error.is_some() { Reason::SpawnFailed } else { Reason::ChildExited };
        let mut message = spawn_error.unwrap_or_else(|| describe(exit, uptime));
        if let Some(why) = &self.ending.stop_reason {
            message = format!("{message}; pipeward stopped it because {why}");
        }
        let failure = Rc::new(Cause {
            reason,
            message: format!("{}: {message}", self.books.settings.name),
            exit: Some(exit),
        });
        let (diagnosis, before) =
            self.ending.given_up.clone().unwrap_or_else(|| (self.diagnose(now), self.books.unanswered));
        if self.books.profile.is_none()
            || (self.books.plain_turn == PlainTurn::Presumed && cause == ExitCause::Clean)
        {
            self.books.abandon(ToChild, now);
        }
        self.books.lanes[ToChild].refusing = Some(failure.clone());
        self.books.fail_open(&failure, false, probe, now);
        self.close_output(ToChild, now);

        let failed = self.books.unanswered - before;
        self.ending.unanswered_before = self.books.unanswered;
        self.ending.abnormal =
            failed > 0 || self.ending.given_up.is_some() || !self.was_expected(cause, exit.status);
        let obituary =
            Obituary { cause, exit, message, uptime, failed, abnormal: self.ending.abnormal, diagnosis };
        self.books.observer.exited(&obituary);
        obituary
    }

    fn was_expected(&self, cause: ExitCause, status: Status) -> bool {
        match (cause, status) {
            (ExitCause::Clean | ExitCause::Stopped, _) => true,
            (ExitCause::Signal, Status::Signal(libc::SIGPIPE)) => self.books.profile.is_none(),
            (ExitCause::Signal, Status::Signal(libc::SIGTERM | libc::SIGINT | libc::SIGHUP)) => {
                self.ending.told_to_end.is_some()
            }
            _ => false,
        }
    }

    fn has_lingered(&mut self, obituary: &Obituary, exited_at: Instant, now: Instant) -> bool {
        let input = &self.inlets[ToChild];
        if input.ended.is_some()
            || self.books.lanes[ToGateway].outlet == Outlet::Closed
            || self.is_impatient(exited_at)
        {
            return true;
        }
        let failed_unasked =
            obituary.exit.status != Status::Code(0) && input.last_read.is_none() && input.mode != Mode::Raw;
        let mid_message = !input.deframer.pending().is_empty() || input.is_paused();
        let quiet = input.last_read.map_or(exited_at, |last| last.max(exited_at)) + LINGER_QUIET;
        let latest = exited_at + LINGER_MAX;
        self.due(if failed_unasked || mid_message { latest } else { quiet.min(latest) }, now)
    }

    fn has_flushed(&mut self, mark: Ticket, exited_at: Instant, now: Instant) -> bool {
        // While it has to stay, pipeward keeps reading: the gateway may not read until it has written.
        let lane = &self.books.lanes[ToGateway];
        if lane.is_drained() || lane.outbox.front_ticket() >= mark || self.inlets[ToChild].is_paused() {
            self.close_input(ToChild, now);
            self.books.phrase_answers(ToGateway, now);
        }
        let waiting_since = [self.ending.last_write, self.ending.told_to_end]
            .into_iter()
            .flatten()
            .fold(exited_at, Instant::max);
        self.books.lanes[ToGateway].is_drained()
            || (self.is_impatient(exited_at) && self.due(waiting_since + self.books.settings.grace, now))
    }

    /// Whether the gateway may be waiting for this process to end, rather than reading from it.
    fn is_impatient(&self, exited_at: Instant) -> bool {
        // If the gateway went on talking after the signal, that meant something else, such as a reload.
        let told = self.ending.told_to_end.is_some_and(|told| {
            told + SIGNAL_MEMORY > exited_at && self.inlets[ToChild].last_read.is_none_or(|last| last <= told)
        });
        told || (self.ending.parent_exited && self.goes_with_parent())
    }

    fn leave(&mut self, mut obituary: Obituary, now: Instant) {
        let unread = self.books.lanes[ToGateway].outbox.bytes();
        if unread > 0 {
            tracing::warn!(
                "{unread} bytes of output were lost: the gateway asked for the end, and read nothing more within --grace"
            );
        }
        self.close_input(ToChild, now);
        self.close_output(ToGateway, now);
        obituary.failed += self.books.unanswered - self.ending.unanswered_before;
        obituary.abnormal |= obituary.failed > 0;
        self.actions.push_back(Action::Leave(Box::new(obituary)));
    }

    /// The child's EOF goes on once no request can come that pipeward would have to answer.
    fn pass_eof_to_gateway(&mut self, now: Instant) {
        let (output, input) = (&self.inlets[ToGateway], &self.inlets[ToChild]);
        let nothing_owed = || {
            let all_answered = self.books.profile.is_none() || self.books.lanes[ToChild].ledger.len() == 0;
            self.is_raw() || (input.ended.is_some() && all_answered)
        };
        if output.ended.is_some() && nothing_owed() && self.books.lanes[ToGateway].is_drained() {
            self.close_output(ToGateway, now);
        }
    }

    fn close_input(&mut self, direction: Direction, now: Instant) {
        if self.inlets[direction].ended.is_none() {
            self.input_ended(direction, now);
            self.actions.push_back(Action::CloseInput(direction));
        }
    }

    fn close_output(&mut self, direction: Direction, now: Instant) {
        let lane = &mut self.books.lanes[direction];
        if std::mem::replace(&mut lane.outlet, Outlet::Closed) != Outlet::Closed {
            lane.backlog = Backlog::default();
            let mut stamps = Vec::new();
            lane.outbox.clear(|stamp| stamps.push(stamp));
            stamps.into_iter().for_each(|stamp| self.books.drop_message(stamp, Dropped::NoReader, now));
            self.actions.push_back(Action::CloseOutput(direction));
        }
    }
}

fn describe(exit: Exit, uptime: Duration) -> String {
    let how = match exit.status {
        Status::Code(code) => format!("exited with code {code}"),
        Status::Signal(signal) => format!("killed by {}", signal_name(signal)),
    };
    format!("child {how}{} after {}", if exit.oom { " (out of memory)" } else { "" }, super::spoken(uptime))
}
