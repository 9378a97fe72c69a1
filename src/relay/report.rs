//! What the relay tells those who watch it. None of it holds a payload.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::dialect::{Direction, Exit, Heading, Kind, Reason};

/// A method name or an id, short enough as a rule to need no allocation.
pub type Label = SmallVec<[u8; 24]>;

/// The longest method or id in a stamp. A longer one is left out.
const MAX_LABEL: usize = 256;

/// The record of one message.
#[derive(Clone, Debug)]
pub struct Stamp {
    pub seq: u64,
    /// When pipeward had read all of it.
    pub at: Instant,
    pub direction: Direction,
    pub kind: Kind,
    /// For an answer, the method of its request. Empty if there is none.
    pub method: Label,
    /// As JSON text. Empty if there is none.
    pub id: Label,
    pub bytes: u64,
    pub progress: bool,
    /// From `at` until its last byte was written, or it was dropped.
    pub queued: Duration,
    /// For an answer, the time since its request.
    pub latency: Option<Duration>,
    pub dropped: Option<Dropped>,
}

impl Stamp {
    #[inline]
    pub(super) fn new(direction: Direction, heading: &Heading<'_>, bytes: u64, at: Instant) -> Self {
        let method = heading.method.and_then(|method| method.text());
        Self {
            seq: 0,
            at,
            direction,
            kind: heading.kind,
            method: label(method.as_deref()),
            id: label(heading.id.map(|id| id.0)),
            bytes,
            progress: false,
            queued: Duration::ZERO,
            latency: None,
            dropped: None,
        }
    }
}

#[inline]
fn label(text: Option<&[u8]>) -> Label {
    Label::from_slice(text.filter(|text| text.len() <= MAX_LABEL).unwrap_or_default())
}

/// Why a message was not passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    TooLarge,
    /// Its request had been answered already.
    Late,
    /// Its receiver had stopped reading.
    NoReader,
    /// It was a request that pipeward answered itself.
    Refused,
}

impl Dropped {
    pub const ALL: [Self; 4] = [Self::TooLarge, Self::Late, Self::NoReader, Self::Refused];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::TooLarge => "too_large",
            Self::Late => "late",
            Self::NoReader => "no_reader",
            Self::Refused => "refused",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitCause {
    Clean,
    Error,
    Signal,
    Oom,
    /// pipeward stopped it.
    Stopped,
    SpawnFailed,
}

impl ExitCause {
    pub const ALL: [Self; 6] =
        [Self::Clean, Self::Error, Self::Signal, Self::Oom, Self::Stopped, Self::SpawnFailed];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Clean => "clean",
            Self::Error => "error",
            Self::Signal => "signal",
            Self::Oom => "oom",
            Self::Stopped => "stopped",
            Self::SpawnFailed => "spawn_failed",
        }
    }
}

/// How the child's life ended.
#[derive(Clone, Debug)]
pub struct Obituary {
    pub cause: ExitCause,
    pub exit: Exit,
    /// One sentence, as in the failure answers.
    pub message: String,
    pub uptime: Duration,
    /// The requests that pipeward had to answer for it.
    pub failed: u64,
    pub abnormal: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Idle,
    Working,
    Blocked,
    Exited,
}

impl State {
    pub const ALL: [Self; 5] = [Self::Starting, Self::Idle, Self::Working, Self::Blocked, Self::Exited];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Idle => "idle",
            Self::Working => "working",
            Self::Blocked => "blocked",
            Self::Exited => "exited",
        }
    }
}

/// The relay at one moment. Arrays are indexed by `Direction`.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub state: State,
    pub requests_in_flight: usize,
    pub queue_bytes: [usize; 2],
    pub backpressure: [Duration; 2],
}

/// Watches one relay. No method may block.
pub trait Observer {
    /// A message was written or dropped.
    fn stamp(&mut self, stamp: &Stamp);
    fn written(&mut self, direction: Direction, bytes: usize);
    fn failure(&mut self, reason: Reason);
    /// Something from the gateway could not be written because the child's stdin had no reader.
    fn epipe(&mut self);
    /// Text from the child's stdout that belongs on stderr, and how many lines begin in it.
    fn diverted(&mut self, text: &[u8], lines: u64);
    fn exited(&mut self, obituary: &Obituary);
}
