//! The Agent Client Protocol. In version 1 a turn lasts while `session/prompt` is open. In version 2 that
//! is answered at once, and the turn lasts until the state `idle`.

use std::sync::LazyLock;

use super::{Class, Dialect, Direction, Effect, Failure, Heading, Kind, Meaning, Profile, Turn, rpc};
use crate::wire::{Envelope, Fields, METHOD, watch};

watch! {
    VERSION = ["params", "protocolVersion"];
    SESSION = ["params", "sessionId"];
    ACCEPTED_MESSAGE = ["result", "messageId"];
    STOP_REASON = ["result", "stopReason"];
    UPDATE = ["params", "update", "sessionUpdate"];
    TOOL_CALL = ["params", "update", "toolCallId"];
    COMPACTION = ["params", "update", "compactionId"];
    STATUS = ["params", "update", "status"];
    STATE = ["params", "update", "state"];
}

pub static PROFILE: Profile = Profile {
    name: "acp",
    fields: LazyLock::new(|| Fields::new(PATHS)),
    opened_by: |envelope| match envelope.text(METHOD).as_deref() {
        Some(b"initialize") => {
            envelope.get(VERSION).is_some_and(|version| version.0.iter().all(u8::is_ascii_digit))
        }
        method => matches!(method, Some(b"session/new" | b"session/load" | b"session/prompt")),
    },
    announced_by: None,
    needs_envelope: false,
    serves_gateway: false,
    start: || Box::new(Acp),
};

struct Acp;

impl Dialect for Acp {
    fn meaning<'a>(
        &mut self,
        direction: Direction,
        envelope: &Envelope<'a>,
        heading: &Heading<'a>,
    ) -> Meaning<'a> {
        let mut meaning = Meaning { topic: envelope.get(SESSION), ..Meaning::default() };
        match (direction, heading.kind, envelope.text(METHOD).as_deref()) {
            (Direction::ToChild, Kind::Request, Some(b"session/prompt")) => meaning.class = Class::Prompt,
            (Direction::ToGateway, Kind::Response, _)
                if envelope.has(ACCEPTED_MESSAGE) && !envelope.has(STOP_REASON) =>
            {
                meaning.effects.push(Effect::TurnAccepted("session/prompt", None))
            }
            // A person logs in, for as long as that takes.
            (Direction::ToChild, Kind::Request, Some(b"authenticate")) => meaning.class = Class::Unhurried,
            (Direction::ToGateway, Kind::Notification, Some(b"session/update")) => {
                read_update(envelope, &mut meaning)
            }
            _ => {}
        }
        meaning
    }

    fn fail_turn(&self, turn: &Turn<'_>, failure: &Failure<'_>) -> Vec<u8> {
        let template = r#"{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":@,"update":{"sessionUpdate":"state_update","state":"idle","stopReason":"error","error":@}}}"#;
        rpc::fill(template, &[turn.topic, &rpc::error_object(failure)])
    }

    fn cancel(&self, id: &[u8], _: &[u8], _: &str) -> Option<Vec<u8>> {
        Some(rpc::fill(r#"{"jsonrpc":"2.0","method":"$/cancel_request","params":{"requestId":@}}"#, &[id]))
    }
}

fn read_update<'a>(envelope: &Envelope<'a>, meaning: &mut Meaning<'a>) {
    let effects = &mut meaning.effects;
    match envelope.text(UPDATE).as_deref().unwrap_or_default() {
        b"usage_update"
        | b"notice"
        | b"session_info_update"
        | b"available_commands_update"
        | b"config_option_update"
        | b"current_mode_update" => {}
        b"state_update" => match envelope.text(STATE).as_deref() {
            Some(b"running") => effects.push(Effect::Turn(None)),
            Some(b"idle") => effects.push(Effect::TurnEnded),
            _ => {}
        },
        update => {
            effects.push(Effect::Progress);
            let open = match envelope.text(STATUS).as_deref() {
                Some(status) => Some(!matches!(status, b"completed" | b"failed" | b"cancelled")),
                None => (update == b"tool_call").then_some(true),
            };
            let id = envelope.get(TOOL_CALL).or(envelope.get(COMPACTION));
            effects.extend(id.zip(open).map(|(id, open)| Effect::Tool(id, open)));
        }
    }
}
