//! JSON-RPC of no known kind, such as LSP. A request is open until it is answered.

use std::sync::LazyLock;

use super::{Dialect, Kind, Profile, rpc};
use crate::wire::{Fields, JSONRPC, METHOD};

pub static PROFILE: Profile = Profile {
    name: "jsonrpc",
    fields: LazyLock::new(|| Fields::new(&[])),
    opened_by: |envelope| {
        // Two ends of a link count each other's records, so whatever carries them must add and drop none.
        let carries_link =
            matches!(envelope.text(METHOD).as_deref(), Some(b"pipeward/hello" | b"pipeward/auth"));
        envelope.has(JSONRPC) && rpc::heading(envelope).kind != Kind::Other && !carries_link
    },
    announced_by: None,
    needs_envelope: false,
    serves_gateway: false,
    start: || Box::new(JsonRpc),
};

struct JsonRpc;

impl Dialect for JsonRpc {}
