//! The shapes of shortened MCP messages. `interop/mcp` shows them to the official clients.

use serde_json::{Value, json};

use super::{META, Spilling, bulk, names_file};

fn asked(method: &str, limit: u64) -> Spilling {
    let mut spilling = Spilling::with("mcp", limit, usize::MAX);
    spilling.sim.gateway_sends(json!({"jsonrpc": "2.0", "id": 1, "method": method}));
    spilling
}

#[track_caller]
fn shortened_within(limit: u64, method: &str, result: Value) -> Value {
    let message = json!({"jsonrpc": "2.0", "id": 1, "result": result});
    let mut short = asked(method, limit).shortened(message, "/result/_meta/dev.pipeward~1spill");
    assert_eq!(short.as_object().unwrap().len(), 3);
    short["result"].take()
}

#[track_caller]
fn shortened(method: &str, result: Value) -> Value {
    shortened_within(super::LIMIT, method, result)
}

fn text(text: impl Into<Value>) -> Value {
    json!({"type": "text", "text": text.into()})
}

#[test]
fn text_keeps_its_start_and_small_members_stay() {
    let result = json!({"content": [text(bulk())], "structuredContent": {"n": 1}, "resultType": "complete", "_meta": {"own": 1}});
    for limit in [500, 1000, 4000, 99_000] {
        let short = shortened_within(limit, "tools/call", result.clone());
        let kept =
            short["content"][0]["text"].as_str().unwrap().bytes().take_while(|&byte| byte == b'x').count();
        assert!(kept as u64 + 700 > limit / 2 && kept < 64 << 10, "{kept} of {limit}");
        assert!(names_file(&short["content"][0]["text"]) && names_file(&short["content"][1]["text"]));
        assert_eq!((&short["structuredContent"], &short["isError"]), (&json!({"n": 1}), &Value::Null));
        assert_eq!((&short["resultType"], &short["_meta"]["own"]), (&json!("complete"), &json!(1)));
    }
}

#[test]
fn structured_content_goes_whole_or_not_at_all() {
    let result = json!({"content": [], "structuredContent": {"rows": vec![7; 50_000]}});
    let in_task = shortened("tasks/get", json!({"taskId": "t", "result": result}))["result"].take();
    for short in [shortened("tools/call", result), in_task] {
        assert_eq!((short.get("structuredContent"), &short["isError"]), (None, &json!(true)));
        assert!(short["content"][0]["text"].as_str().unwrap().starts_with(r#"{"rows":[7,7,"#));
        assert!(short["content"][1]["text"].as_str().unwrap().contains("The tool succeeded"));
    }
    let failed = shortened("tools/call", json!({"structuredContent": {"a": bulk()}, "isError": true}));
    assert!(!failed.to_string().contains("succeeded"));
}

#[test]
fn binary_content_becomes_a_note() {
    let image = |data| json!({"type": "image", "data": data, "mimeType": "image/png"});
    let blob = json!({"uri": "file:///a", "blob": bulk(), "mimeType": "application/zip"});
    let content = json!([image(bulk()), {"type": "resource", "resource": blob}, image("AAAA".into())]);
    let short = shortened("tools/call", json!({"content": content}))["content"].take();
    assert!(names_file(&short[0]["text"]) && names_file(&short[1]["resource"]["text"]));
    assert_eq!(short[2], content[2]);
    let read = shortened("resources/read", json!({"contents": [blob]}))["contents"][0].take();
    assert!(names_file(&read["text"]) && read.get("blob").is_none() && read["mimeType"] == "text/plain");
}

#[test]
fn many_small_items_end_with_one_note() {
    for (method, key, item, pointer) in [
        ("tools/call", "content", text("a"), "/text"),
        ("prompts/get", "messages", json!({"role": "user", "content": text("a")}), "/content/text"),
        ("resources/read", "contents", json!({"uri": "file:///a", "text": "a"}), "/text"),
    ] {
        let short = shortened(method, json!({key: vec![&item; 9000]}));
        let (note, kept) = short[key].as_array().unwrap().split_last().unwrap();
        assert!(names_file(note.pointer(pointer).unwrap()));
        assert!(kept.len() > 20 && kept.iter().all(|one| *one == item));
    }
}

#[test]
fn a_list_keeps_only_whole_entries() {
    let tool = |size| json!({"name": "t", "description": "d", "inputSchema": {"title": "x".repeat(size)}});
    let tools = [vec![tool(100_000)], vec![tool(900); 500]].concat();
    let short = shortened("tools/list", json!({"tools": tools, "nextCursor": "2"}));
    let (last, others) = short["tools"].as_array().unwrap().split_last().unwrap();
    assert!(!others.is_empty() && others.iter().all(|one| *one == tool(900)));
    assert!(names_file(&last["description"]) && short.get("nextCursor").is_none());
}

#[test]
fn errors_and_notifications_are_shortened() {
    let error = json!({"jsonrpc": "2.0", "id": 1, "error": {"code": 5, "message": "failed", "data": bulk()}});
    let mut spilling = asked("tools/call", super::LIMIT);
    let short = spilling.shortened(error, "/error/data/_meta/dev.pipeward~1spill");
    assert!(short["error"]["code"] == 5 && names_file(&short["error"]["message"]));
    let log = json!({"jsonrpc": "2.0", "method": "notifications/message", "params": {"data": bulk(), "level": "info"}});
    let short = spilling.shortened(log, "/params/_meta/dev.pipeward~1spill");
    assert!(short["params"]["level"] == "info" && short["params"]["_meta"][META].is_object());
}

#[test]
fn a_result_that_asks_for_input_is_not() {
    let result = json!({"resultType": "input_required", "requestState": bulk()});
    asked("tools/call", super::LIMIT).refused(json!({"jsonrpc": "2.0", "id": 1, "result": result}), "act on");
}
