//! The stack of open objects and arrays, one bit each.

/// Levels deeper than this are counted but not remembered, which bounds the stack at 128 KiB. There,
/// either kind of bracket closes a level.
const REMEMBERED: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    Object,
    Array,
}

#[derive(Debug, Default)]
pub struct Nesting {
    depth: u64,
    /// The innermost levels, with the innermost of all in the lowest bit. A set bit is an object.
    inner: u64,
    /// The other levels, 64 to a word.
    outer: Vec<u64>,
}

impl Nesting {
    pub fn clear(&mut self) {
        self.depth = 0;
        self.outer.clear();
    }

    #[inline]
    pub fn depth(&self) -> u64 {
        self.depth
    }

    /// The kind of the innermost level, if it is remembered.
    #[inline]
    pub fn innermost(&self) -> Option<Container> {
        let kind = if self.inner & 1 == 1 { Container::Object } else { Container::Array };
        (self.depth <= REMEMBERED).then_some(kind)
    }

    #[inline]
    pub fn push(&mut self, container: Container) {
        if self.depth < REMEMBERED {
            if self.depth > 0 && self.depth.is_multiple_of(64) {
                self.outer.push(self.inner);
            }
            self.inner = self.inner << 1 | u64::from(container == Container::Object);
        }
        self.depth += 1;
    }

    #[inline]
    pub fn pop(&mut self) {
        self.depth -= 1;
        if self.depth < REMEMBERED {
            self.inner >>= 1;
            if self.depth.is_multiple_of(64) {
                self.inner = self.outer.pop().unwrap_or(0);
            }
        }
    }
}
