//! Making a sketch smaller. What is small stays whole, and what is large shares the room that is left.

use super::{Node, REMARK_SIZE};

/// A string of up to this length is never cut. It may be an id, a tag or a path.
const SHORT_STRING: usize = 256;
/// A cut string keeps at least this much, so that a URL keeps its scheme.
const MIN_KEPT: usize = 32;
/// An object with up to this many members keeps them all, since a schema may require any of them.
const RECORD_MEMBERS: usize = 64;
/// An object that is larger than this when all in it has been cut is data, and no part of a protocol.
const RECORD_SIZE: usize = 4096;
/// An array drops its last items rather than cut any to less than this part of its room, or this size.
const MIN_SHARE: (usize, usize) = (16, 512);

impl Node {
    /// Cuts it to about `room` bytes. It stays larger where cutting more would cost it its shape.
    pub fn fit(&mut self, room: usize) {
        if self.size() <= room {
            return;
        }
        match self {
            Self::Word(_) => {}
            Self::Text { kept, lost: 0 } if kept.len() <= SHORT_STRING => {}
            Self::Text { kept, lost } => {
                let end = boundary(kept, room.saturating_sub(REMARK_SIZE + 2).max(MIN_KEPT));
                *lost += (kept.len() - end) as u64;
                kept.truncate(end);
                kept.shrink_to_fit();
            }
            Self::Array { items, cut } => {
                let count = how_many(items.iter().map(|item| (1, item)), room).max(1);
                *cut |= count < items.len();
                items.truncate(count);
                let punctuation = 2 + items.len();
                share(items.iter_mut().collect(), room.saturating_sub(punctuation));
            }
            Self::Object { members, cut } => {
                if members.len() > RECORD_MEMBERS {
                    let count = how_many(members.iter().map(|(key, value)| (key.len() + 2, value)), room);
                    *cut |= count < members.len();
                    members.truncate(count);
                }
                let keys = 2 + members.iter().map(|(key, _)| key.len() + 2).sum::<usize>();
                share(members.iter_mut().map(|(_, value)| value).collect(), room.saturating_sub(keys));
                let values = members.iter_mut().map(|(_, value)| value).collect();
                empty_largest(values, (2 * room).max(RECORD_SIZE).saturating_sub(keys));
            }
        }
    }
}

/// How many of the first children get a useful share of `room`. Each comes with the size of its punctuation.
fn how_many<'a>(children: impl Iterator<Item = (usize, &'a Node)>, room: usize) -> usize {
    let useful = (room / MIN_SHARE.0).max(MIN_SHARE.1);
    let mut used = 2;
    children
        .take_while(|(around, child)| {
            used += around + child.size().min(useful);
            used <= room
        })
        .count()
}

/// Gives each an equal share. What the smaller ones leave of theirs goes to the larger.
fn share(mut nodes: Vec<&mut Node>, mut room: usize) {
    nodes.sort_by_cached_key(|node| node.size());
    for (left, node) in (1..=nodes.len()).rev().zip(nodes) {
        node.fit(room / left);
        room = room.saturating_sub(node.size());
    }
}

/// The last resort for a tree of small objects. An emptied value still has its key and its type.
fn empty_largest(mut nodes: Vec<&mut Node>, room: usize) {
    let mut size: usize = nodes.iter().map(|node| node.size()).sum();
    nodes.sort_by_cached_key(|node| node.size());
    while size > room
        && let Some(node) = nodes.pop()
    {
        let emptied = match node {
            Node::Array { items, .. } if !items.is_empty() => Node::Array { items: Vec::new(), cut: true },
            Node::Object { members, .. } if !members.is_empty() => {
                Node::Object { members: Vec::new(), cut: true }
            }
            _ => continue,
        };
        size -= node.size() - emptied.size();
        *node = emptied;
    }
}

/// The last place up to `most` in a string's content that is not inside an escape, a surrogate pair or
/// a UTF-8 sequence.
pub(super) fn boundary(content: &[u8], most: usize) -> usize {
    let mut at = 0;
    loop {
        let length = match content.get(at..).unwrap_or_default() {
            [] => return content.len().min(at),
            [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', _, _, b'\\', b'u', ..] => 12,
            [b'\\', b'u', ..] => 6,
            [b'\\', ..] => 2,
            [_, rest @ ..] => 1 + rest.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count(),
        };
        if at + length > most {
            return at;
        }
        at += length;
    }
}
