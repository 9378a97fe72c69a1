//! The last of what the child wrote to stderr, for the failure answer.

use std::collections::VecDeque;

use super::mask::mask;
use crate::wire::printable;

const SHOWN: usize = 2048;
/// More is kept than shown, so that a secret which straddles the cut is still seen whole.
const KEPT: usize = 4 * SHOWN;

#[derive(Debug, Default)]
pub struct Tail {
    bytes: VecDeque<u8>,
    masked: Option<String>,
    /// It is an earlier child's, and serves only until the present one writes or ends.
    is_outdated: bool,
}

impl Tail {
    pub fn outdate(&mut self) {
        self.is_outdated = true;
    }

    pub fn push(&mut self, text: &[u8]) {
        if std::mem::take(&mut self.is_outdated) {
            self.bytes.clear();
        }
        let text = &text[text.len().saturating_sub(KEPT)..];
        self.bytes.drain(..(self.bytes.len() + text.len()).saturating_sub(KEPT));
        self.bytes.extend(text);
        self.masked = None;
    }

    pub fn masked(&mut self, secrets: &[String]) -> &str {
        self.masked.get_or_insert_with(|| {
            let text = mask(&printable(self.bytes.make_contiguous()), secrets);
            let text = text.trim_end();
            text[text.ceil_char_boundary(text.len().saturating_sub(SHOWN))..].to_owned()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_straddles_the_cut_is_masked() {
        let mut tail = Tail::default();
        tail.push(&[b'.'; 20_000]);
        tail.push(format!("\x1b[31mpassword=\x1b[0mcorrect-horse-battery {}", "é".repeat(1020)).as_bytes());
        let masked = tail.masked(&[]);
        assert!(masked.len() <= SHOWN && masked.ends_with("éé"));
        assert!(!masked.contains("ery"), "{masked}");
    }
}
