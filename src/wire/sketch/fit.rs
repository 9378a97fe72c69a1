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
    /// Cuts a message to about `room` bytes. It stays larger where cutting more would cost it its shape.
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
                items.shrink_to_fit();
                let punctuation = 2 + items.len();
                share(items.iter_mut().collect(), room.saturating_sub(punctuation));
            }
            Self::Object { members, cut } => {
                if members.len() > RECORD_MEMBERS {
                    let count = how_many(members.iter().map(|(key, value)| (key.len() + 2, value)), room);
                    *cut |= count < members.len();
                    members.truncate(count);
                    members.shrink_to_fit();
                }
                let keys = 2 + members.iter().map(|(key, _)| key.len() + 2).sum::<usize>();
                share(members.iter_mut().map(|(_, value)| value).collect(), room.saturating_sub(keys));
            }
        }
    }

    /// The same for a part of a message, which may be a tree of small objects with nothing long to cut.
    pub(super) fn fit_part(&mut self, room: usize) {
        self.fit(room);
        while self.size() > (2 * room).max(RECORD_SIZE)
            && let Some(largest) = self.largest_container()
        {
            largest.empty_bulk();
        }
    }

    fn largest_container(&mut self) -> Option<&mut Self> {
        let children = self.children_mut().into_iter().map(|(_, child)| child);
        children.filter(|child| child.count() > 0).max_by_key(|child| child.size())
    }

    /// Empties the container that makes this one large, and so spares those that merely hold it. An emptied
    /// value still has its key and its type.
    fn empty_bulk(&mut self) {
        let most = (self.size() / 2).max(RECORD_SIZE / 4);
        if let Some(bulk) = self.largest_container().filter(|child| child.size() > most) {
            return bulk.empty_bulk();
        }
        match self {
            Self::Array { items, cut } => (*items, *cut) = (Vec::new(), true),
            Self::Object { members, cut } => (*members, *cut) = (Vec::new(), true),
            _ => {}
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
        node.fit_part(room / left);
        room = room.saturating_sub(node.size());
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
