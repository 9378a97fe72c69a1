//! JSON-RPC of no known kind, such as LSP. A request is open until it is answered.

use std::sync::LazyLock;

use super::{Dialect, Kind, Profile, rpc};
use crate::wire::{Fields, JSONRPC};

pub static PROFILE: Profile = Profile {
    name: "jsonrpc",
    fields: LazyLock::new(|| Fields::new(&[])),
    opened_by: |envelope| envelope.has(JSONRPC) && rpc::heading(envelope).kind != Kind::Other,
    announced_by: None,
    needs_envelope: false,
    serves_gateway: false,
    start: || Box::new(JsonRpc),
};

struct JsonRpc;

impl Dialect for JsonRpc {}
