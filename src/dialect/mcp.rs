//! The Model Context Protocol: the legacy era, which opens with `initialize`, and the modern one,
//! where each request names its version.

use std::sync::LazyLock;

use super::{Dialect, Direction, Effect, Effects, Heading, Kind, Profile, rpc};
use crate::wire::{Envelope, Fields, JSONRPC, METHOD, watch};

watch! {
    LEGACY_VERSION = ["params", "protocolVersion"];
    MODERN_VERSION = ["params", "_meta", "io.modelcontextprotocol/protocolVersion"];
    REQUEST_ID = ["params", "requestId"];
}

pub static PROFILE: Profile = Profile {
    name: "mcp",
    fields: LazyLock::new(|| Fields::new(PATHS)),
    opened_by,
    needs_envelope: true,
    serves_gateway: true,
    start: || Box::new(Mcp),
};

/// How the methods begin that a client may send first, if it skips the handshake.
const OWN_METHODS: [&str; 9] = [
    "server/discover",
    "tools/",
    "resources/",
    "prompts/",
    "subscriptions/",
    "completion/complete",
    "logging/setLevel",
    "notifications/initialized",
    "notifications/cancelled",
];

fn opened_by(envelope: &Envelope<'_>) -> bool {
    match envelope.text(METHOD).as_deref() {
        None => false,
        // ACP's version is a number, and LSP has none.
        Some(b"initialize") => envelope.text(LEGACY_VERSION).is_some(),
        Some(b"ping") => envelope.has(JSONRPC),
        Some(method) => {
            envelope.has(MODERN_VERSION) || OWN_METHODS.iter().any(|own| method.starts_with(own.as_bytes()))
        }
    }
}

struct Mcp;

impl Dialect for Mcp {
    fn heading<'a>(&self, envelope: &Envelope<'a>) -> Heading<'a> {
        rpc::heading(envelope)
    }

    fn effects<'a>(
        &mut self,
        direction: Direction,
        envelope: &Envelope<'a>,
        heading: &Heading<'a>,
        effects: &mut Effects<'a>,
    ) {
        let Some(method) = heading.method.and_then(|method| method.text()) else { return };
        match (heading.kind, &*method) {
            (Kind::Request, b"subscriptions/listen") => effects.push(Effect::Standing),
            (Kind::Notification, b"notifications/cancelled") => {
                effects.extend(envelope.get(REQUEST_ID).map(Effect::Cancel))
            }
            (Kind::Notification, b"notifications/progress") if direction == Direction::ToGateway => {
                effects.push(Effect::Progress)
            }
            _ => {}
        }
    }
}
