//! What the dialects share in making a valid, marked message from the sketch of one that was spilled.

use super::{Dialect, Heading};
use crate::wire::{Node, SKETCH_SIZE};

/// The key of the mark in `_meta`.
const META_KEY: &str = "dev.pipeward/spill";
/// Marks and notes come on top of what is kept, so a first try may be too long. Each later one keeps less.
const TRIES: usize = 8;

/// Why a message is not shortened. It ends the sentence "it was not spilled because".
pub type Refusal = &'static str;

pub const ACTED_ON: Refusal = "its receiver would act on a shortened one";
pub const TOO_TIGHT: Refusal = "even its shortest form is too large";

/// A message that is whole in a file.
#[derive(Clone, Copy, Debug)]
pub struct Spilled<'a> {
    pub heading: Heading<'a>,
    /// For an answer, the method of its request, if that is open. Otherwise empty.
    pub request: &'a [u8],
    pub path: &'a str,
    pub size: u64,
}

impl Spilled<'_> {
    /// The message to send in its place, of `limit` bytes at most.
    pub fn shortened(&self, dialect: &dyn Dialect, sketch: &Node, limit: u64) -> Result<Vec<u8>, Refusal> {
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        let remark =
            |lost| format!("… [pipeward cut {lost} bytes here. The whole message is in {}]", self.path);
        let mut room = limit.min(SKETCH_SIZE);
        for tries_left in (0..TRIES).rev() {
            let mut message = sketch.clone();
            dialect.shorten(&mut message, self, room)?;
            let json = message.to_json(&remark);
            if json.len() <= limit {
                return Ok(json);
            }
            room = if tries_left > 1 { (room * limit / json.len()) * 7 / 8 } else { 0 };
        }
        Err(TOO_TIGHT)
    }

    pub(super) fn answers_any(&self, method_starts: &[&str]) -> bool {
        method_starts.iter().any(|start| self.request.starts_with(start.as_bytes()))
    }

    /// What a model or a person reads.
    pub(super) fn note(&self) -> String {
        format!("[pipeward shortened this message. All {} bytes of it are in {}]", self.size, self.path)
    }

    /// What a program reads.
    fn mark(&self) -> Node {
        Node::object([("path", Node::text(self.path)), ("bytes", Node::word(self.size))])
    }

    /// For dialects whose clients ignore a member that they do not know.
    pub(super) fn mark_at_top(&self, message: &mut Node) {
        message.set("pipeward", Node::object([("spill", self.mark())]));
    }

    /// Marks the `_meta` of the result, the parameters or the error's data. Returns false if that is no object.
    pub(super) fn mark_in_meta(&self, message: &mut Node) -> bool {
        let body = match message.get_mut("error").filter(|error| error.is_object()) {
            Some(error) => {
                let data = match error.remove("data").filter(|data| !data.is_null()) {
                    Some(data) if data.is_object() => data,
                    Some(other) => Node::object([("value", other)]),
                    None => Node::object([]),
                };
                error.set("data", data);
                error.get_mut("data")
            }
            None => message.get_mut(if self.heading.kind.is_answer() { "result" } else { "params" }),
        };
        let Some(body) = body.filter(|body| body.is_object()) else { return false };
        let mut meta = body.remove("_meta").filter(Node::is_object).unwrap_or_else(|| Node::object([]));
        meta.set(META_KEY, self.mark());
        body.set("_meta", meta);
        true
    }

    /// Cuts a message to about `room` bytes, and mends what a cut leaves invalid or unexplained.
    pub(super) fn cut(&self, message: &mut Node, room: usize) {
        message.fit(room);
        self.mend(message);
        if let Some(error) = message.get_mut("error") {
            self.add_note(error, "message");
        }
    }

    /// Ends the string under `key` with the note, unless it was cut and so names the file already.
    pub(super) fn add_note(&self, object: &mut Node, key: &str) {
        match (object.get_mut(key), Node::text(&self.note())) {
            (Some(Node::Text { lost: 1.., .. }), _) => {}
            (Some(Node::Text { kept, .. }), Node::Text { kept: note, .. }) => {
                kept.push(b' ');
                kept.extend(note);
            }
            (_, note) => object.set(key, note),
        }
    }

    /// Content blocks look alike in all dialects, and each dialect carries those of MCP.
    fn mend(&self, node: &mut Node) {
        let is_cut = |node: Option<&Node>| node.is_some_and(Node::is_cut);
        let left_out =
            |what| format!("[pipeward left out this {what}. The whole message is in {}]", self.path);
        // Half an image is worse than none: a model's API rejects the whole conversation for it.
        let media = ["image", "audio", "document"].into_iter().find(|kind| node.says("type", kind));
        if let Some(kind) = media.filter(|_| is_cut(node.get("data")) || is_cut(node.get("source"))) {
            *node = text_block(&left_out(kind));
        } else if node.get("uri").is_some() && is_cut(node.get("blob")) {
            node.remove("blob");
            node.set("mimeType", Node::text("text/plain"));
            node.set("text", Node::text(&left_out("binary content")));
        }
        for (key, child) in node.children_mut() {
            let is_base64 = key.ends_with(b"base64") || key.ends_with(b"Base64");
            match child {
                Node::Text { lost: 1.., .. } if is_base64 => *child = Node::text(""),
                _ => self.mend(child),
            }
            if let Node::Array { items, cut: true } = child
                && *key == *b"content"
            {
                let (has, note) = (|kind| items.iter().any(|item| item.says("type", kind)), self.note());
                if has("text") {
                    items.push(text_block(&note));
                } else if has("content") {
                    // That is how ACP wraps the blocks of a tool call.
                    items.push(Node::object([
                        ("type", Node::text("content")),
                        ("content", text_block(&note)),
                    ]));
                }
            }
        }
    }
}

pub(super) fn text_block(text: &str) -> Node {
    Node::object([("type", Node::text("text")), ("text", Node::text(text))])
}

/// Standard base64 of `text`, which spaces fill up so that it needs no padding.
pub(super) fn base64(text: &str) -> Vec<u8> {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let encode = |group: &[u8]| {
        let bits = group.iter().chain(b"  ").take(3).fold(0, |bits, &byte| bits << 8 | usize::from(byte));
        [18, 12, 6, 0].map(|shift| DIGITS[bits >> shift & 63])
    };
    text.as_bytes().chunks(3).flat_map(encode).collect()
}
