//! What may stand in front of a message on its line: spaces, a BOM and terminal escapes.

pub const ESC: u8 = 0x1b;
pub const BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lead {
    /// `bytes` ended inside the lead.
    Unfinished,
    /// The first other byte is at `content`. The last BOM or escape ended at `clean`.
    Ends { clean: usize, content: usize },
}

#[inline]
pub fn measure(bytes: &[u8]) -> Lead {
    let (mut clean, mut at) = (0, 0);
    loop {
        let rest = &bytes[at..];
        match rest.first() {
            None => return Lead::Unfinished,
            Some(b' ' | b'\t' | b'\r') => at += 1,
            Some(&first) if first == ESC || first == BOM[0] => match junk_length(rest) {
                None => return Lead::Unfinished,
                Some(0) => return Lead::Ends { clean, content: at },
                Some(length) => {
                    at += length;
                    clean = at;
                }
            },
            Some(_) => return Lead::Ends { clean, content: at },
        }
    }
}

/// A peer's text with nothing left in it that a terminal would act on, but for newlines and tabs.
pub fn printable(mut bytes: &[u8]) -> String {
    let mut plain = Vec::with_capacity(bytes.len());
    while let Some(at) = memchr::memchr(ESC, bytes) {
        plain.extend_from_slice(&bytes[..at]);
        bytes = &bytes[at + junk_length(&bytes[at..]).unwrap_or(0).max(1)..];
    }
    plain.extend_from_slice(bytes);
    String::from_utf8_lossy(&plain).replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "")
}

/// The length of the BOM or ECMA-48 escape that starts `bytes`: 0 if there is none, `None` if that
/// cannot be told yet.
fn junk_length(bytes: &[u8]) -> Option<usize> {
    // Some bytes from `middle`, then one final byte.
    let sequence = |from: usize, middle: std::ops::RangeInclusive<u8>| {
        let last = from + bytes[from..].iter().position(|byte| !middle.contains(byte))?;
        Some(if (0x30..=0x7e).contains(&bytes[last]) { last + 1 } else { 0 })
    };
    match bytes {
        [ESC, b'[', ..] => sequence(2, 0x20..=0x3f),
        // A title or other control string runs to BEL or to ESC and a backslash.
        [ESC, b']' | b'P' | b'X' | b'^' | b'_' | b'k', text @ ..] => {
            let end = memchr::memchr3(0x07, ESC, b'\n', text)?;
            match text[end..] {
                [0x07, ..] => Some(end + 3),
                [ESC] => None,
                [ESC, b'\\', ..] => Some(end + 4),
                _ => Some(0),
            }
        }
        [ESC, b'{', ..] => Some(1),
        [ESC, ..] => sequence(1, 0x20..=0x2f),
        _ if bytes.starts_with(BOM) => Some(BOM.len()),
        _ if BOM.starts_with(bytes) => None,
        _ => Some(0),
    }
}
