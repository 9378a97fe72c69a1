//! What the dialects built on JSON-RPC share.

use serde::Serialize;

use super::{Failure, Heading, Kind};
use crate::wire::{ERROR, Envelope, ID, JSONRPC, METHOD, RESULT, Value};

/// Outside -32768 to -32000, where ACP and Codex give meanings to the codes that JSON-RPC leaves open.
const FAILURE_CODE: i32 = -31000;

#[inline]
pub fn heading<'a>(envelope: &Envelope<'a>) -> Heading<'a> {
    let id = envelope.get(ID);
    if let Some(method) = envelope.get(METHOD).filter(|method| method.0.starts_with(b"\"")) {
        let kind = if envelope.has(ID) { Kind::Request } else { Kind::Notification };
        return Heading { kind, method: Some(method), id };
    }
    let has_outcome = envelope.has(RESULT) || envelope.has(ERROR);
    let is_answer = if envelope.has(JSONRPC) {
        envelope.has(ID) || has_outcome
    } else {
        // A log line may have an `id` and an `error`, but hardly those alone.
        envelope.has(ID) && has_outcome && !envelope.has_unwatched_keys()
    };
    if !is_answer {
        return Heading::OTHER;
    }
    let failed = envelope.has(ERROR) && envelope.get(ERROR) != Some(Value(b"null"));
    Heading { kind: if failed { Kind::Error } else { Kind::Response }, method: None, id }
}

/// The `error` object of a failure.
#[derive(Serialize)]
pub struct ErrorObject<'a> {
    code: i32,
    message: &'a str,
    data: &'a Failure<'a>,
}

impl<'a> ErrorObject<'a> {
    pub fn new(failure: &'a Failure<'a>) -> Self {
        Self { code: FAILURE_CODE, message: failure.message, data: failure }
    }
}

pub fn error_response(id: &[u8], failure: &Failure<'_>) -> Vec<u8> {
    let error = serde_json::to_vec(&ErrorObject::new(failure)).unwrap_or_default();
    [br#"{"jsonrpc":"2.0","id":"#, id, br#","error":"#, &error, b"}"].concat()
}
