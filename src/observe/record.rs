//! Stamps, events and the status as JSON. Members may be added to these, but never changed or removed.

use std::borrow::Cow;
use std::time::{Instant, SystemTime};

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::history::History;
use crate::relay::{
    Diagnosis, Direction, Dropped, Exit, ExitCause, Kind, Obituary, OnStall, Snapshot, Stall, StallCause,
    Stamp, State, WorkReport,
};
use crate::sys::Usage;

/// The version of these records, told in each `start` event.
const FORMAT: u32 = 1;

/// Serialises as RFC 3339, in UTC.
#[derive(Clone, Copy, Debug)]
pub struct Timestamp(pub SystemTime);

impl Timestamp {
    pub fn now() -> Self {
        Self(SystemTime::now())
    }

    fn of(past: Instant) -> Self {
        let now = SystemTime::now();
        Self(now.checked_sub(past.elapsed()).unwrap_or(now))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_micros(self.0.max(SystemTime::UNIX_EPOCH)))
    }
}

#[derive(Debug, Serialize)]
pub struct StampRecord<'a> {
    seq: u64,
    ts: Timestamp,
    transport: &'a str,
    direction: Direction,
    kind: Kind,
    method: Option<Cow<'a, str>>,
    id: Option<&'a RawValue>,
    bytes: u64,
    progress: bool,
    queued_us: u128,
    latency_us: Option<u128>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dropped: Option<Dropped>,
}

impl<'a> StampRecord<'a> {
    pub fn new(transport: &'a str, stamp: &'a Stamp) -> Self {
        Self {
            seq: stamp.seq,
            ts: Timestamp::of(stamp.at),
            transport,
            direction: stamp.direction,
            kind: stamp.kind,
            method: method_of(&stamp.method),
            id: id_of(&stamp.id),
            bytes: stamp.bytes,
            progress: stamp.progress,
            queued_us: stamp.queued.as_micros(),
            latency_us: stamp.latency.map(|latency| latency.as_micros()),
            dropped: stamp.dropped,
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    Start {
        format: u32,
        version: &'static str,
    },
    Stall {
        cause: StallCause,
        action: OnStall,
        message: &'a str,
        #[serde(flatten)]
        findings: Findings<'a>,
    },
    Recover {
        stalled_ms: u128,
    },
    Exit {
        cause: ExitCause,
        abnormal: bool,
        exit: Exit,
        message: &'a str,
        uptime_ms: u128,
        failed: u64,
        #[serde(flatten)]
        findings: Findings<'a>,
    },
}

#[derive(Debug, Serialize)]
pub struct EventRecord<'a> {
    #[serde(flatten)]
    event: Event<'a>,
    ts: Timestamp,
    transport: &'a str,
    /// pipeward's own.
    pid: u32,
}

impl<'a> Event<'a> {
    pub fn start() -> Self {
        Self::Start { format: FORMAT, version: env!("CARGO_PKG_VERSION") }
    }

    pub fn stall(stall: &'a Stall, findings: Findings<'a>) -> Self {
        Self::Stall { cause: stall.cause, action: stall.action, message: &stall.message, findings }
    }

    pub fn exit(obituary: &'a Obituary, findings: Findings<'a>) -> Self {
        let &Obituary { cause, abnormal, exit, failed, .. } = obituary;
        Self::Exit {
            cause,
            abnormal,
            exit,
            message: &obituary.message,
            uptime_ms: obituary.uptime.as_millis(),
            failed,
            findings,
        }
    }

    pub fn about(self, transport: &'a str) -> EventRecord<'a> {
        EventRecord { event: self, ts: Timestamp::now(), transport, pid: std::process::id() }
    }
}

/// What it takes to diagnose a stall or an exit.
#[derive(Debug, Serialize)]
pub struct Findings<'a> {
    open: usize,
    work: Option<WorkRecord<'a>>,
    /// The child's last progress on any work.
    last_progress: Option<StampRecord<'a>>,
    stamps: Vec<StampRecord<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr: Option<&'a str>,
}

impl<'a> Findings<'a> {
    pub fn new(
        transport: &'a str,
        diagnosis: &'a Diagnosis,
        history: &'a History,
        with_stderr: bool,
    ) -> Self {
        let stderr = with_stderr.then_some(diagnosis.stderr.as_str());
        Self { stderr, ..Self::of_work(transport, diagnosis.open, diagnosis.work.as_ref(), history) }
    }

    fn of_work(transport: &'a str, open: usize, work: Option<&'a WorkReport>, history: &'a History) -> Self {
        let record = |stamp| StampRecord::new(transport, stamp);
        Self {
            open,
            work: work.map(WorkRecord::new),
            last_progress: history.last_progress().map(record),
            stamps: history.latest().map(record).collect(),
            stderr: None,
        }
    }
}

#[derive(Debug, Serialize)]
struct WorkRecord<'a> {
    method: Option<Cow<'a, str>>,
    id: Option<&'a RawValue>,
    open_ms: u128,
    progress_age_ms: u128,
    last_progress: Option<ProgressRecord<'a>>,
}

#[derive(Debug, Serialize)]
struct ProgressRecord<'a> {
    ts: Timestamp,
    method: Option<Cow<'a, str>>,
}

impl<'a> WorkRecord<'a> {
    fn new(work: &'a WorkReport) -> Self {
        Self {
            method: method_of(&work.method),
            id: id_of(&work.id),
            open_ms: work.open_for.as_millis(),
            progress_age_ms: work.progress_age.as_millis(),
            last_progress: work
                .last_progress
                .as_ref()
                .map(|(at, method)| ProgressRecord { ts: Timestamp::of(*at), method: method_of(method) }),
        }
    }
}

/// The page `/status`.
#[derive(Debug, Serialize)]
pub struct Status<'a> {
    format: u32,
    ts: Timestamp,
    transport: &'a str,
    pid: u32,
    child_pid: Option<i32>,
    dialect: Option<&'static str>,
    state: State,
    cause: Option<StallCause>,
    uptime_ms: u128,
    queue_bytes: usize,
    cpu_ms: u128,
    memory_bytes: u64,
    #[serde(flatten)]
    findings: Findings<'a>,
}

impl<'a> Status<'a> {
    pub fn new(
        transport: &'a str,
        snapshot: &'a Snapshot,
        child_pid: Option<i32>,
        usage: Usage,
        history: &'a History,
    ) -> Self {
        Self {
            format: FORMAT,
            ts: Timestamp::now(),
            transport,
            pid: std::process::id(),
            child_pid,
            dialect: snapshot.dialect,
            state: snapshot.state,
            cause: snapshot.stall,
            uptime_ms: snapshot.uptime.as_millis(),
            queue_bytes: snapshot.queue_bytes.iter().sum(),
            cpu_ms: usage.cpu.as_millis(),
            memory_bytes: usage.memory,
            findings: Findings::of_work(transport, snapshot.open, snapshot.work.as_ref(), history),
        }
    }
}

pub fn to_line(record: &impl Serialize) -> Vec<u8> {
    let mut line = Vec::with_capacity(256);
    // Nothing in these types can fail to serialise.
    let _ = serde_json::to_writer(&mut line, record);
    line.push(b'\n');
    line
}

fn method_of(label: &[u8]) -> Option<Cow<'_, str>> {
    (!label.is_empty()).then(|| String::from_utf8_lossy(label))
}

/// An id that strict parsers would reject is left out, so that every record can be read.
fn id_of(label: &[u8]) -> Option<&RawValue> {
    serde_json::from_slice(label).ok()
}
