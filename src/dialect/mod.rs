//! What a message means, and how to phrase a failure so that the official client raises it.
//!
//! A dialect is one module with a [`Profile`] and a [`Dialect`], and one line in [`ALL`]. Everything
//! outside this module is blind to dialects.

mod failure;
mod jsonrpc;
mod mcp;
mod rpc;

use std::sync::LazyLock;

use smallvec::SmallVec;

pub use self::failure::{Exit, Failure, Reason};
use crate::wire::{self, Envelope, Fields, Value};

/// Every dialect that has messages, in the order in which `auto` tries them.
pub static ALL: &[&Profile] = &[&mcp::PROFILE, &jsonrpc::PROFILE];

/// The dialect that claims the least about a stream of JSON values.
pub static PLAINEST: &Profile = &jsonrpc::PROFILE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    ToChild,
    ToGateway,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::ToChild, Self::ToGateway];

    pub fn reverse(self) -> Self {
        match self {
            Self::ToChild => Self::ToGateway,
            Self::ToGateway => Self::ToChild,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::ToChild => "to_child",
            Self::ToGateway => "to_gateway",
        }
    }
}

/// What never changes about a dialect.
#[derive(Debug)]
pub struct Profile {
    pub name: &'static str,
    pub fields: LazyLock<Fields>,
    /// Whether this, as the gateway's first message, marks the dialect.
    pub opened_by: fn(&Envelope<'_>) -> bool,
    /// JSON from the child with no JSON-RPC envelope is not a message.
    pub needs_envelope: bool,
    /// The child exists only to serve its gateway: it goes when the parent does, and leaves nothing behind.
    pub serves_gateway: bool,
    pub start: fn() -> Box<dyn Dialect>,
}

/// The dialect that the gateway's first message belongs to. The message may be incomplete.
pub fn detect(first_message: &[u8]) -> Option<&'static Profile> {
    let marks = |profile: &&'static Profile| {
        wire::scan(first_message, &profile.fields).iter().any(|envelope| (profile.opened_by)(&envelope))
    };
    ALL.iter().copied().find(marks)
}

/// One conversation in a dialect.
pub trait Dialect {
    fn heading<'a>(&self, envelope: &Envelope<'a>) -> Heading<'a>;

    /// Adds what the message does, beyond opening a request or answering one.
    fn effects<'a>(&mut self, _: Direction, _: &Envelope<'a>, _: &Heading<'a>, _: &mut Effects<'a>) {}

    /// The message that fails the request whose id is the JSON text `id`.
    fn fail_request(&self, id: &[u8], failure: &Failure<'_>) -> Vec<u8> {
        rpc::error_response(id, failure)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Request,
    Response,
    Error,
    Notification,
    Other,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Request, Self::Response, Self::Error, Self::Notification, Self::Other];

    pub fn is_answer(self) -> bool {
        matches!(self, Self::Response | Self::Error)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Response => "response",
            Self::Error => "error",
            Self::Notification => "notification",
            Self::Other => "other",
        }
    }
}

/// What kind of message an envelope is, and what it is called.
#[derive(Clone, Copy, Debug)]
pub struct Heading<'a> {
    pub kind: Kind,
    pub method: Option<Value<'a>>,
    pub id: Option<Value<'a>>,
}

impl Heading<'_> {
    pub const OTHER: Self = Self { kind: Kind::Other, method: None, id: None };
}

pub type Effects<'a> = SmallVec<[Effect<'a>; 2]>;

#[derive(Clone, Copy, Debug)]
pub enum Effect<'a> {
    /// This request is open for as long as its sender likes, and nobody waits for its answer.
    Standing,
    /// The sender withdraws its request with this id, which will get no answer.
    Cancel(Value<'a>),
    /// The child is getting on with its work.
    Progress,
}
