//! Shortened messages of agent executors. `interop/agents` shows them to the official SDKs.

use serde_json::json;

use super::{Spilling, bulk, names_file};

const AT_TOP: &str = "/pipeward/spill";

fn claude_in_turn() -> Spilling {
    let mut spilling = Spilling::new("claude");
    spilling.sim.gateway_sends(json!({"type": "user", "message": {"content": "go"}}));
    spilling
}

#[test]
fn claude_is_shortened_and_its_turn_ends() {
    let mut spilling = claude_in_turn();
    let image = json!({"type": "image", "source": {"type": "base64", "data": bulk()}});
    let block = json!({"type": "tool_result", "tool_use_id": "t", "content": [image]});
    let user =
        json!({"type": "user", "message": {"content": [block]}, "tool_use_result": {"base64": bulk()}});
    let short = spilling.shortened(user, AT_TOP);
    assert!(names_file(&short["message"]["content"][0]["content"][0]["text"]));
    assert_eq!((&short["tool_use_result"]["base64"], spilling.open()), (&json!(""), 1));

    let short =
        spilling.shortened(json!({"type": "result", "result": bulk(), "structured_output": [1]}), AT_TOP);
    assert!(names_file(&short["result"]));
    assert_eq!((&short["structured_output"], spilling.open()), (&json!([1]), 0));
}

#[test]
fn claudes_permission_request_and_structured_output_are_not() {
    let mut spilling = claude_in_turn();
    let request = json!({"subtype": "can_use_tool", "input": {"content": bulk()}});
    spilling.refused(json!({"type": "control_request", "request_id": "r", "request": request}), "act on");
    spilling.refused(json!({"type": "result", "structured_output": [bulk()]}), "act on");
    assert_eq!(spilling.open(), 0);
}

#[test]
fn codex_is_shortened_and_its_turn_ends() {
    let mut spilling = Spilling::new("codex");
    spilling.sim.gateway_sends(json!({"id": 1, "method": "turn/start", "params": {"threadId": "a"}}));
    spilling.sim.child_sends(json!({"id": 1, "result": {"turn": {"id": "t"}}}));
    spilling.sim.received();
    let turn =
        json!({"id": "t", "items": vec![json!({"id": "i", "text": "a"}); 9000], "status": "completed"});
    let short = spilling
        .shortened(json!({"method": "turn/completed", "params": {"threadId": "a", "turn": turn}}), AT_TOP);
    assert_eq!((&short["params"]["turn"]["status"], spilling.open()), (&json!("completed"), 0));

    spilling.sim.gateway_sends(json!({"id": 2, "method": "fs/readFile"}));
    spilling.refused(json!({"id": 2, "result": {"dataBase64": bulk()}}), "act on");
}

#[test]
fn acp_updates_are_shortened_and_a_write_is_not() {
    let mut spilling = Spilling::new("acp");
    let update = json!({"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": bulk()}});
    let message =
        json!({"jsonrpc": "2.0", "method": "session/update", "params": {"sessionId": "s", "update": update}});
    let short = spilling.shortened(message, "/params/_meta/dev.pipeward~1spill");
    assert!(names_file(&short["params"]["update"]["content"]["text"]));
    let write =
        json!({"jsonrpc": "2.0", "id": 1, "method": "fs/write_text_file", "params": {"content": bulk()}});
    spilling.refused(write, "act on");
}
