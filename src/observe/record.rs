//! Stamps and events as JSON. Members may be added to these, but never changed or removed.

use std::borrow::Cow;
use std::time::{Instant, SystemTime};

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use crate::relay::{Direction, Exit, Kind, Obituary, Stamp};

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
    dropped: Option<&'static str>,
}

impl<'a> StampRecord<'a> {
    pub fn new(transport: &'a str, stamp: &'a Stamp) -> Self {
        Self {
            seq: stamp.seq,
            ts: Timestamp::of(stamp.at),
            transport,
            direction: stamp.direction,
            kind: stamp.kind,
            method: (!stamp.method.is_empty()).then(|| String::from_utf8_lossy(&stamp.method)),
            // An id that strict parsers would reject is left out, so that every line can be read.
            id: serde_json::from_slice(&stamp.id).ok(),
            bytes: stamp.bytes,
            progress: stamp.progress,
            queued_us: stamp.queued.as_micros(),
            latency_us: stamp.latency.map(|latency| latency.as_micros()),
            dropped: stamp.dropped.map(|why| why.as_str()),
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    Start { format: u32, version: &'static str },
    Exit { cause: &'static str, abnormal: bool, exit: Exit, message: &'a str, uptime_ms: u128, failed: u64 },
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

    pub fn exit(obituary: &'a Obituary) -> Self {
        Self::Exit {
            cause: obituary.cause.as_str(),
            abnormal: obituary.abnormal,
            exit: obituary.exit,
            message: &obituary.message,
            uptime_ms: obituary.uptime.as_millis(),
            failed: obituary.failed,
        }
    }

    pub fn about(self, transport: &'a str) -> EventRecord<'a> {
        EventRecord { event: self, ts: Timestamp::now(), transport, pid: std::process::id() }
    }
}
