//! The incremental envelope scanner.
//!
//! It checks the grammar of one JSON object or array, fed in pieces of any size, and keeps the
//! watched members. Its memory does not grow with the message, so it also works on one that is being
//! discarded. Beyond JSON it accepts what real peers emit: `NaN`, `Infinity`, and any bytes in a
//! string.

mod nesting;
#[cfg(test)]
mod tests;
mod token;

use self::nesting::{Container, Nesting};
use self::token::Word;
pub(super) use self::token::string_end;
use super::envelope::{Envelopes, Value};
use super::fields::{BATCH, Field, Fields, MESSAGE};

/// No watched key is longer than this, even with every character escaped.
const MAX_KEY: usize = 512;

/// The outcome of one [`Scanner::feed`], with offsets into the piece it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    More,
    /// The value ended just before this offset.
    Done(usize),
    /// The byte at this offset cannot continue the value.
    Broken(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Value,
    ValueOrClose,
    Key,
    KeyOrClose,
    Colon,
    CommaOrClose,
    InKey,
    InString,
    InWord,
}

#[derive(Debug)]
pub struct Scanner {
    fields: &'static Fields,
    state: State,
    word: Word,
    nesting: Nesting,
    /// The fields of the open containers, from the outside in, as far as they are watched.
    watched: Vec<Field>,
    /// The field of the value that comes next, or is being read.
    field: Option<Field>,
    /// The last piece ended inside a string, on a backslash that escapes the next byte.
    escaped: bool,
    /// The start of a key that began in an earlier piece.
    key: Vec<u8>,
    /// Bytes fed before the current piece.
    offset: u64,
    found: Envelopes,
}

/// Scans `bytes` in one go. Returns what it found, also when the value is incomplete.
pub fn scan(bytes: &[u8], fields: &'static Fields) -> Envelopes {
    let mut scanner = Scanner::new(fields);
    scanner.feed(bytes);
    scanner.found
}

impl Scanner {
    pub fn new(fields: &'static Fields) -> Self {
        Self {
            fields,
            state: State::Value,
            word: Word::Zero,
            nesting: Nesting::default(),
            watched: Vec::new(),
            field: None,
            escaped: false,
            key: Vec::new(),
            offset: 0,
            found: Envelopes::default(),
        }
    }

    /// Gets ready for the next value.
    pub fn reset(&mut self) {
        self.state = State::Value;
        self.nesting.clear();
        self.watched.clear();
        self.field = None;
        self.escaped = false;
        self.key.clear();
        self.offset = 0;
        self.found.clear();
    }

    pub fn found(&self) -> &Envelopes {
        &self.found
    }

    pub fn in_string(&self) -> bool {
        matches!(self.state, State::InKey | State::InString)
    }

    /// Reads the next piece. After `Done` or `Broken` the scanner must be reset.
    pub fn feed(&mut self, bytes: &[u8]) -> Step {
        let mut at = 0;
        // Where the token being read begins in this piece.
        let mut mark = 0;
        let mut state = self.state;
        while let Some(&byte) = bytes.get(at) {
            if !matches!(state, State::InKey | State::InString | State::InWord) {
                let Some(next) = self.between_tokens(state, byte, at) else { return Step::Broken(at) };
                (state, mark, at) = (next, at, at + 1);
            }
            // A token and the punctuation that usually follows it are read in one round: it is the
            // rounds, with their unpredictable jumps, that cost.
            match state {
                State::InKey => {
                    let Some(end) = string_end(bytes, at, &mut self.escaped) else { break };
                    self.end_key(&bytes[mark..end]);
                    (state, at) = if bytes.get(end) == Some(&b':') {
                        (State::Value, end + 1)
                    } else {
                        (State::Colon, end)
                    };
                    continue;
                }
                State::InString => {
                    let Some(end) = string_end(bytes, at, &mut self.escaped) else { break };
                    at = end;
                }
                State::InWord => {
                    while let Some(next) = bytes.get(at).and_then(|&byte| self.word.next(byte)) {
                        (self.word, at) = (next, at + 1);
                    }
                    if at == bytes.len() {
                        break;
                    } else if !self.word.is_complete() {
                        return Step::Broken(at);
                    }
                }
                State::CommaOrClose if self.nesting.depth() == 0 => return Step::Done(at),
                _ => continue,
            }
            self.end_scalar(&bytes[mark..at]);
            let next_member =
                bytes.get(at) == Some(&b',') && self.nesting.innermost() == Some(Container::Object);
            (state, at) = if next_member { (State::Key, at + 1) } else { (State::CommaOrClose, at) };
        }
        self.state = state;
        self.offset += bytes.len() as u64;
        self.carry_over(&bytes[mark..]);
        Step::More
    }

    /// Takes a byte that is not inside a token. Returns `None` if it may not stand there.
    #[inline(always)]
    fn between_tokens(&mut self, state: State, byte: u8, at: usize) -> Option<State> {
        let offset = self.offset + at as u64;
        match (state, byte) {
            (State::Colon, b':') => Some(State::Value),
            (State::Key | State::KeyOrClose, b'"') => Some(State::InKey),
            (State::CommaOrClose, b',') => Some(match self.nesting.innermost() {
                Some(Container::Array) => self.begin_element(State::Value),
                Some(Container::Object) => State::Key,
                None => State::Value,
            }),
            (State::CommaOrClose | State::KeyOrClose, b'}') => self.close(Container::Object, offset),
            (State::CommaOrClose | State::ValueOrClose, b']') => self.close(Container::Array, offset),
            (_, b' ' | b'\t' | b'\r' | b'\n') => Some(state),
            (State::Value | State::ValueOrClose, b'{') => {
                self.open(Container::Object, offset);
                Some(State::KeyOrClose)
            }
            (State::Value | State::ValueOrClose, b'[') => {
                self.open(Container::Array, offset);
                Some(self.begin_element(State::ValueOrClose))
            }
            (State::Value | State::ValueOrClose, _) if self.nesting.depth() > 0 => {
                let next = if byte == b'"' {
                    State::InString
                } else {
                    self.word = Word::start(byte)?;
                    State::InWord
                };
                self.field = self.field.filter(|&field| field != MESSAGE);
                if let Some(field) = self.field {
                    self.found.begin_value(field);
                }
                Some(next)
            }
            (State::CommaOrClose, b':') if self.nesting.innermost().is_none() => Some(State::Value),
            _ => None,
        }
    }

    /// The field of the innermost container, if it is watched.
    #[inline]
    fn container(&self) -> Option<Field> {
        self.watched.last().copied().filter(|_| self.watched.len() as u64 == self.nesting.depth())
    }

    fn begin_element(&mut self, next: State) -> State {
        self.field = self.container().and_then(|array| self.fields.element(array));
        next
    }

    fn open(&mut self, container: Container, offset: u64) {
        let field = match (self.nesting.depth(), container) {
            (0, Container::Object) => Some(MESSAGE),
            (0, Container::Array) => Some(BATCH),
            _ => self.field,
        };
        let watch = field.filter(|&field| match field {
            MESSAGE => container == Container::Object && self.found.begin_message(offset),
            BATCH => {
                self.found.begin_batch();
                true
            }
            _ => {
                self.found.begin_value(field);
                self.found.end_value();
                true
            }
        });
        if let Some(field) = watch {
            self.watched.push(field);
        }
        self.field = None;
        self.nesting.push(container);
    }

    fn close(&mut self, container: Container, offset: u64) -> Option<State> {
        if self.nesting.innermost().is_some_and(|open| open != container) {
            return None;
        }
        if self.container().is_some() && self.watched.pop() == Some(MESSAGE) {
            self.found.end_message(offset + 1);
        }
        self.field = None;
        self.nesting.pop();
        Some(State::CommaOrClose)
    }

    #[inline]
    fn end_key(&mut self, last_part: &[u8]) {
        self.field = None;
        let Some(object) = self.container() else { return };
        let quoted = if self.key.is_empty() {
            last_part
        } else {
            self.keep_key(last_part);
            &self.key
        };
        let plain = quoted.get(1..quoted.len() - 1).unwrap_or_default();
        self.field = self.fields.member(object, plain).or_else(|| {
            let escaped = quoted.len() <= MAX_KEY && plain.contains(&b'\\');
            self.fields.member(object, &escaped.then(|| Value(quoted).text())??)
        });
        self.key.clear();
        match self.field {
            Some(field) => self.found.forget(field.bit() | self.fields.below(field)),
            None if object == MESSAGE => self.found.note_unwatched_key(),
            None => {}
        }
    }

    #[inline]
    fn end_scalar(&mut self, last_part: &[u8]) {
        if self.field.take().is_some() {
            self.found.extend_value(last_part);
            self.found.end_value();
        }
    }

    /// Saves the start of a token that the next piece will finish.
    fn carry_over(&mut self, part: &[u8]) {
        match self.state {
            State::InKey if self.container().is_some() => self.keep_key(part),
            State::InString | State::InWord if self.field.is_some() => self.found.extend_value(part),
            _ => {}
        }
    }

    fn keep_key(&mut self, part: &[u8]) {
        let room = (MAX_KEY + 1).saturating_sub(self.key.len());
        self.key.extend_from_slice(&part[..part.len().min(room)]);
    }
}
