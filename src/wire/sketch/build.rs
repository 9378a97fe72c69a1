//! Sketches a value as it streams past. The scanner has checked its grammar, so this does not.

use super::Node;
use super::fit::boundary;
use crate::wire::scan::string_end;

/// About how much of a message is kept. More would crowd a model's context, and the file has the rest.
pub const SKETCH_SIZE: usize = 64 << 10;
/// Deeper containers are left empty. That bounds recursion, here and in the receiver's parser.
const MAX_DEPTH: usize = 32;
/// The protocols' own members lie no deeper. Below, the room halves at each level to bound the sum.
const FULL_DEPTH: usize = 8;
const MIN_ROOM: usize = 4 << 10;
/// A longer key or number cannot be cut and keep its meaning, so its member is left out.
const MAX_ATOM: usize = 1024;
/// The longest character is an escaped surrogate pair. Reading that far ahead shows where one ends.
const LOOKAHEAD: usize = 12;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Between,
    InString,
    InWord,
}

#[derive(Debug)]
struct Open {
    node: Node,
    size: usize,
    /// The key of the value being read, with its quotes.
    key: Option<Vec<u8>>,
    /// It takes no more children.
    full: bool,
}

#[derive(Debug, Default)]
pub struct Sketcher {
    /// From the outside in.
    open: Vec<Open>,
    /// How many containers are open inside a full one.
    skipped: u64,
    state: State,
    escaped: bool,
    /// The start of the string or word being read, and the length of all of it.
    token: Vec<u8>,
    length: u64,
    done: Option<Node>,
}

impl Sketcher {
    pub fn feed(&mut self, bytes: &[u8]) {
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            match self.state {
                State::InString => {
                    let end = string_end(bytes, at, &mut self.escaped);
                    self.extend_token(&bytes[at..end.map_or(bytes.len(), |end| end - 1)]);
                    let Some(end) = end else { return };
                    at = end;
                    self.end_token();
                }
                State::InWord => {
                    let length = bytes[at..].iter().take_while(|&&byte| is_in_word(byte)).count();
                    self.extend_token(&bytes[at..at + length]);
                    at += length;
                    if at < bytes.len() {
                        self.end_token();
                    }
                }
                State::Between if is_in_word(byte) && !self.is_skipping() => self.state = State::InWord,
                State::Between => {
                    at += 1;
                    match byte {
                        b'"' => self.state = State::InString,
                        b'{' | b'[' if self.is_skipping() => self.skipped += 1,
                        b'{' => self.begin(Node::object([])),
                        b'[' => self.begin(Node::array(Vec::new())),
                        b'}' | b']' => self.end(),
                        _ => {}
                    }
                }
            }
        }
    }

    /// The sketch, if the value has ended.
    pub fn finish(self) -> Option<Node> {
        self.done
    }

    fn is_skipping(&self) -> bool {
        self.open.last().is_some_and(|open| open.full)
    }

    fn room(&self) -> usize {
        (SKETCH_SIZE >> self.open.len().saturating_sub(FULL_DEPTH)).max(MIN_ROOM)
    }

    fn extend_token(&mut self, part: &[u8]) {
        if !self.is_skipping() {
            let wanted = (self.room() + LOOKAHEAD).saturating_sub(self.token.len());
            self.token.extend_from_slice(&part[..part.len().min(wanted)]);
            self.length += part.len() as u64;
        }
    }

    fn end_token(&mut self) {
        let (state, room) = (std::mem::take(&mut self.state), self.room());
        let Some(open) = self.open.last_mut().filter(|open| !open.full) else { return };
        let (mut token, length) = (std::mem::take(&mut self.token), std::mem::take(&mut self.length));
        if open.node.is_object() && open.key.is_none() {
            open.key = Some([b"\"", &token[..], b"\""].concat());
        } else if state == State::InWord {
            let word = (token.len() <= MAX_ATOM).then_some(Node::Word(token));
            self.add(word);
        } else {
            if token.len() > room {
                token.truncate(boundary(&token, room));
            }
            self.add(Some(Node::Text { lost: length - token.len() as u64, kept: token }));
        }
    }

    fn begin(&mut self, mut node: Node) {
        let full = self.open.len() == MAX_DEPTH;
        if let Node::Array { cut, .. } | Node::Object { cut, .. } = &mut node {
            *cut = full;
        }
        self.open.push(Open { node, size: 0, key: None, full });
    }

    fn end(&mut self) {
        if self.skipped > 0 {
            self.skipped -= 1;
        } else if let Some(open) = self.open.pop() {
            self.add(Some(open.node));
        }
    }

    /// `None` is a value that cannot be kept.
    fn add(&mut self, child: Option<Node>) {
        let room = self.room();
        let Some(open) = self.open.last_mut() else { return self.done = child };
        let key = open.key.take().unwrap_or_default();
        let child = child.filter(|_| key.len() <= MAX_ATOM);
        open.size += key.len() + 2 + child.as_ref().map_or(0, Node::size);
        match (&mut open.node, child) {
            (Node::Array { items, .. }, Some(child)) => items.push(child),
            (Node::Object { members, .. }, Some(child)) => members.push((key, child)),
            (Node::Array { cut, .. }, None) => (*cut, open.full) = (true, true),
            (Node::Object { cut, .. }, None) => *cut = true,
            _ => {}
        }
        // Letting it grow to twice its room keeps the work linear.
        if open.size > 2 * room {
            let before = open.node.count();
            open.node.fit_part(room);
            open.size = open.node.size();
            open.full |= open.node.count() < before;
        }
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}
