//! Why pipeward, and not the peer, ends a piece of work.

use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::sys::{Status, signal_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    SpawnFailed,
    ChildExited,
    StdinClosed,
    StdoutClosed,
    TooLarge,
    Overloaded,
    /// The child's answer was not valid JSON.
    Malformed,
}

impl Reason {
    pub const ALL: [Self; 7] = [
        Self::SpawnFailed,
        Self::ChildExited,
        Self::StdinClosed,
        Self::StdoutClosed,
        Self::TooLarge,
        Self::Overloaded,
        Self::Malformed,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::SpawnFailed => "spawn_failed",
            Self::ChildExited => "child_exited",
            Self::StdinClosed => "stdin_closed",
            Self::StdoutClosed => "stdout_closed",
            Self::TooLarge => "too_large",
            Self::Overloaded => "overloaded",
            Self::Malformed => "malformed",
        }
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub status: Status,
    /// The kernel's evidence says that it ran out of memory.
    pub oom: bool,
}

impl Serialize for Exit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        match self.status {
            Status::Code(code) => map.serialize_entry("code", &code)?,
            Status::Signal(signal) => map.serialize_entry("signal", &signal_name(signal))?,
        }
        if self.oom {
            map.serialize_entry("oom", &true)?;
        }
        map.end()
    }
}

/// Serialises as the `data` of the failure answer.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Failure<'a> {
    #[serde(skip)]
    pub message: &'a str,
    pub reason: Reason,
    /// False is a promise that the peer did not and never will read the request.
    pub delivered: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit: Option<Exit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<&'a str>,
}
