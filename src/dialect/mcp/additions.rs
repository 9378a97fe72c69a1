//! What pipeward may add to an MCP session, when it is asked to.

use crate::dialect::{Heading, Kind, rpc};
use crate::wire::{Edit, Value, locate, set_member, value_at};

/// A longer `message` of the child's is not repeated.
const MAX_REPEATED: usize = 1024;

pub const PING: &[u8] = b"ping";

pub fn pong(id: Value<'_>) -> Vec<u8> {
    rpc::fill(r#"{"jsonrpc":"2.0","id":@,"result":{}}"#, &[id.0])
}

/// Only the `_meta` of a result or of parameters may have it. Clients drop a message with any other new member.
pub fn stamp_edit(message: &[u8], kind: Kind, stamp: &[u8]) -> Option<Edit> {
    let body = match kind {
        Kind::Response => "result",
        Kind::Request | Kind::Notification => "params",
        Kind::Error | Kind::Other => return None,
    };
    set_member(message, locate(message, &[body])?, &["_meta", "dev.pipeward/stamp"], stamp)
}

/// Where a message names a request that its sender made, or that it answers.
pub fn request_id_in(message: &[u8], heading: &Heading<'_>) -> Option<std::ops::Range<usize>> {
    match heading.method.and_then(Value::text).as_deref() {
        Some(b"notifications/cancelled") => locate(message, &["params", "requestId"]),
        _ => locate(message, &["id"]),
    }
}

/// The progress that the gateway has been told of on one token.
#[derive(Debug, Default)]
pub struct Progress {
    value: Option<f64>,
    /// The child's last `total` and `message`, as members to repeat.
    context: Vec<u8>,
}

impl Progress {
    /// Returns the edit that keeps the child's own notification above those that pipeward has sent.
    pub fn merge(&mut self, notification: &[u8]) -> Option<Edit> {
        let span = locate(notification, &["params", "progress"])?;
        let own = str::from_utf8(&notification[span.clone()])
            .ok()?
            .parse::<f64>()
            .ok()
            .filter(|value| value.is_finite())?;
        self.context.clear();
        for member in ["total", "message"] {
            if let Some(value) =
                value_at(notification, &["params", member]).filter(|value| value.0.len() <= MAX_REPEATED)
            {
                self.context.extend(rpc::fill(r#","@":@"#, &[member.as_bytes(), value.0]));
            }
        }
        if self.value.is_none_or(|last| own > last) {
            self.value = Some(own);
            return None;
        }
        Some(Edit { span, text: self.rise()? })
    }

    /// A notification that says nothing new, and still rises.
    pub fn keepalive(&mut self, token: &[u8]) -> Option<Vec<u8>> {
        let template = r#"{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":@,"progress":@@}}"#;
        Some(rpc::fill(template, &[token, &self.rise()?, &self.context]))
    }

    /// The step is too small to show, and far more than any reader's rounding.
    fn rise(&mut self) -> Option<Vec<u8>> {
        let next = self.value.map_or(0.0, |last| last + (last.abs() * 1e-12).max(1e-6));
        self.value = Some(Some(next).filter(|next| next.is_finite())?);
        Some(rpc::json(&next))
    }
}
