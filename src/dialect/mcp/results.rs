//! Shortening MCP messages. A result is known by its shape, since a task's result comes under another
//! method, and the request may have been cancelled.

use crate::dialect::shorten::{ACTED_ON, Refusal, Spilled, TOO_TIGHT, text_block};
use crate::wire::Node;

const LISTS: [&str; 4] = ["tools", "prompts", "resources", "resourceTemplates"];

const NO_STRUCTURE: &str =
    "[The tool succeeded. This is marked as an error only because its structured content was left out.]";

pub fn shorten(message: &mut Node, spilled: &Spilled<'_>, room: usize) -> Result<(), Refusal> {
    let body = message.get("result").or(message.get("params"));
    // These are requests in all but name, and the state has to come back unchanged.
    if body.is_some_and(|body| ["inputRequests", "requestState"].iter().any(|key| body.get(key).is_some())) {
        return Err(ACTED_ON);
    }
    let list = LISTS.into_iter().find(|key| {
        spilled.request.ends_with(b"/list")
            && message.get("result").is_some_and(|result| result.get(key).is_some())
    });
    match list {
        Some(key) => shorten_list(message, key, spilled, room)?,
        None => shorten_content(message, spilled, room),
    }
    if spilled.mark_in_meta(message) { Ok(()) } else { Err("it is not valid MCP") }
}

/// Keeps only whole entries: a tool with half its schema would be called wrongly.
fn shorten_list(message: &mut Node, key: &str, spilled: &Spilled<'_>, room: usize) -> Result<(), Refusal> {
    let mut list = message.get_mut("result").and_then(|result| result.remove(key)).ok_or(TOO_TIGHT)?;
    let entries = list.items_mut().ok_or("it is not valid MCP")?;
    let mut left = room.saturating_sub(message.size());
    entries.retain(|entry| {
        let is_kept = !entry.is_cut() && entry.size() < left;
        left -= if is_kept { entry.size() + 1 } else { 0 };
        is_kept
    });
    spilled.add_note(entries.last_mut().ok_or("no entry of the list fits")?, "description");
    let result = message.get_mut("result").ok_or(TOO_TIGHT)?;
    // The next page would begin behind the entries that are missing, and hide the gap.
    result.remove("nextCursor");
    result.set(key, list);
    Ok(())
}

fn shorten_content(message: &mut Node, spilled: &Spilled<'_>, room: usize) {
    // Clients check it against the tool's schema, so it is set aside to go on whole or not at all.
    let structured = outcome(message).and_then(|result| result.remove("structuredContent"));
    let (kept, dropped) = match structured {
        Some(value) if value.is_cut() || value.size() > room / 2 => (None, Some(value)),
        whole => (whole, None),
    };
    if let (Some(value), Some(result)) = (&dropped, outcome(message)) {
        preview(result, value);
    }
    spilled.cut(message, room.saturating_sub(kept.as_ref().map_or(0, Node::size)));
    let Some(result) = outcome(message) else { return };
    let mut note = spilled.note();
    if let Some(value) = kept {
        result.set("structuredContent", value);
    }
    // Only an error may lack the structured content that a schema promised.
    if dropped.is_some() && result.get("isError") != Some(&Node::word(true)) {
        result.set("isError", Node::word(true));
        note = format!("{note} {NO_STRUCTURE}");
    }
    if let Some(blocks) = result.get_mut("content").and_then(Node::items_mut) {
        blocks.pop_if(|last| *last == text_block(&spilled.note()));
        blocks.push(text_block(&note));
    } else if let Some(Node::Array { items, cut: true }) = result.get_mut("messages") {
        items.push(Node::object([("role", Node::text("user")), ("content", text_block(&note))]));
    } else if let Some(Node::Array { items, cut: true }) = result.get_mut("contents")
        && let Some(uri) = items.last().and_then(|last| last.get("uri")).cloned()
    {
        items.push(Node::object([
            ("uri", uri),
            ("mimeType", Node::text("text/plain")),
            ("text", Node::text(&note)),
        ]));
    }
}

/// The result, or the one that a finished task has in it.
fn outcome(message: &mut Node) -> Option<&mut Node> {
    let body = if message.get("result").is_some() { "result" } else { "params" };
    match message.get_mut(body)? {
        task if task.get("taskId").is_some() && task.get("result").is_some() => task.get_mut("result"),
        result => (body == "result").then_some(result),
    }
}

/// Shows the start of the structured content as text, if the server gave nothing else to read.
fn preview(result: &mut Node, structured: &Node) {
    if result.get_mut("content").and_then(Node::items_mut).is_none_or(|blocks| blocks.is_empty()) {
        let json = structured.to_json(&|_| "…".into());
        result.set("content", Node::array(vec![text_block(&String::from_utf8_lossy(&json))]));
    }
}
