//! What is left of a message that is too large to hold: its shape, with long strings and arrays cut.

mod build;
mod fit;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use self::build::{SKETCH_SIZE, Sketcher};
use super::Value;

/// About what the remark at the end of a cut string takes.
const REMARK_SIZE: usize = 150;

/// A JSON value. Words, strings and keys are the bytes they came as, escapes included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    /// A number or a literal.
    Word(Vec<u8>),
    /// `kept` has no quotes, and ends between two characters. `lost` bytes came after it.
    Text { kept: Vec<u8>, lost: u64 },
    /// If `cut`, more items followed these.
    Array { items: Vec<Node>, cut: bool },
    /// Keys have their quotes. If `cut`, there were other members.
    Object { members: Vec<(Vec<u8>, Node)>, cut: bool },
}

impl Node {
    pub fn word(word: impl ToString) -> Self {
        Self::Word(word.to_string().into_bytes())
    }

    pub fn text(text: &str) -> Self {
        let quoted = quote(text);
        Self::Text { kept: quoted[1..quoted.len() - 1].to_vec(), lost: 0 }
    }

    pub fn array(items: Vec<Self>) -> Self {
        Self::Array { items, cut: false }
    }

    pub fn object<const N: usize>(members: [(&str, Self); N]) -> Self {
        Self::Object { members: members.map(|(key, value)| (quote(key), value)).into(), cut: false }
    }

    /// As in every JSON parser in use, the last of two equal keys wins.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Object { members, .. } = self else { return None };
        members.iter().rfind(|(name, _)| is_key(name, key)).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        let Self::Object { members, .. } = self else { return None };
        members.iter_mut().rfind(|(name, _)| is_key(name, key)).map(|(_, value)| value)
    }

    pub fn remove(&mut self, key: &str) -> Option<Self> {
        let Self::Object { members, .. } = self else { return None };
        members.extract_if(.., |(name, _)| is_key(name, key)).last().map(|(_, value)| value)
    }

    /// Does nothing unless this is an object.
    pub fn set(&mut self, key: &str, value: Self) {
        if let Some(old) = self.get_mut(key) {
            *old = value;
        } else if let Self::Object { members, .. } = self {
            members.push((quote(key), value));
        }
    }

    pub fn items_mut(&mut self) -> Option<&mut Vec<Self>> {
        if let Self::Array { items, .. } = self { Some(items) } else { None }
    }

    /// Each item of an array, or each member of an object with its key.
    pub fn children_mut(&mut self) -> Vec<(Cow<'_, [u8]>, &mut Self)> {
        match self {
            Self::Array { items, .. } => items.iter_mut().map(|item| (Cow::default(), item)).collect(),
            Self::Object { members, .. } => members
                .iter_mut()
                .map(|(key, value)| (Value(key).text().unwrap_or_default(), value))
                .collect(),
            _ => Vec::new(),
        }
    }

    /// How many items or members it has.
    fn count(&self) -> usize {
        match self {
            Self::Array { items, .. } => items.len(),
            Self::Object { members, .. } => members.len(),
            _ => 0,
        }
    }

    pub fn is_object(&self) -> bool {
        matches!(self, Self::Object { .. })
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Word(word) if word == b"null")
    }

    /// Whether the member `key` is this string, which must be one that JSON has no need to escape.
    pub fn says(&self, key: &str, text: &str) -> bool {
        matches!(self.get(key), Some(Self::Text { kept, lost: 0 }) if kept == text.as_bytes())
    }

    /// Whether anything is missing from it, at any depth.
    pub fn is_cut(&self) -> bool {
        match self {
            Self::Word(_) => false,
            Self::Text { lost, .. } => *lost > 0,
            Self::Array { items, cut } => *cut || items.iter().any(Self::is_cut),
            Self::Object { members, cut } => *cut || members.iter().any(|(_, value)| value.is_cut()),
        }
    }

    /// About how long it is when written.
    pub fn size(&self) -> usize {
        match self {
            Self::Word(word) => word.len(),
            Self::Text { kept, lost } => kept.len() + 2 + if *lost > 0 { REMARK_SIZE } else { 0 },
            Self::Array { items, .. } => 2 + items.iter().map(|item| item.size() + 1).sum::<usize>(),
            Self::Object { members, .. } => {
                2 + members.iter().map(|(key, value)| key.len() + value.size() + 2).sum::<usize>()
            }
        }
    }

    /// As JSON on one line. A cut string ends with the `remark` for the number of bytes that it lost.
    pub fn to_json(&self, remark: &dyn Fn(u64) -> String) -> Vec<u8> {
        let mut out = Vec::new();
        self.write(&mut out, remark);
        out
    }

    fn write(&self, out: &mut Vec<u8>, remark: &dyn Fn(u64) -> String) {
        match self {
            Self::Word(word) => out.extend(word),
            Self::Text { kept, lost } => {
                out.push(b'"');
                out.extend(kept);
                if *lost > 0 { out.extend(&quote(&remark(*lost))[1..]) } else { out.push(b'"') }
            }
            Self::Array { items, .. } => {
                out.push(b'[');
                for (index, item) in items.iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    item.write(out, remark);
                }
                out.push(b']');
            }
            Self::Object { members, .. } => {
                out.push(b'{');
                for (index, (key, value)) in members.iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    out.extend(key);
                    out.push(b':');
                    value.write(out, remark);
                }
                out.push(b'}');
            }
        }
    }
}

fn quote(text: &str) -> Vec<u8> {
    serde_json::Value::from(text).to_string().into_bytes()
}

fn is_key(quoted: &[u8], key: &str) -> bool {
    Value(quoted).text().is_some_and(|name| *name == *key.as_bytes())
}
