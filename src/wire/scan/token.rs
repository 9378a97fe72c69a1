//! Where strings, numbers and literals end.

/// This much of a string is searched in place, eight bytes at a time.
const SHORT_STRING: usize = 24;

/// Finds the end of the string whose content continues at `from`: the offset after its closing quote.
///
/// `escaped` carries from one piece to the next whether the last byte was an unpaired backslash.
#[inline(always)]
pub fn string_end(bytes: &[u8], from: usize, escaped: &mut bool) -> Option<usize> {
    // Most strings are a few plain bytes, too short to repay a call to memchr.
    let mut at = from;
    while !*escaped
        && at < from + SHORT_STRING
        && let Some(word) = word_at(bytes, at)
    {
        let stops = matches(word, b'"') | matches(word, b'\\');
        if stops != 0 {
            at += stops.trailing_zeros() as usize / 8;
            if bytes[at] == b'"' {
                return Some(at + 1);
            }
            break;
        }
        at += 8;
    }
    any_string_end(bytes, at, escaped)
}

fn any_string_end(bytes: &[u8], from: usize, escaped: &mut bool) -> Option<usize> {
    let mut at = from + usize::from(std::mem::take(escaped));
    loop {
        let rest = bytes.get(at..)?;
        let quote = find_quote(rest);
        let before = &rest[..quote.unwrap_or(rest.len())];
        let unpaired = before.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
        let Some(quote) = quote else {
            *escaped = unpaired;
            return None;
        };
        at += quote + 1;
        if !unpaired {
            return Some(at);
        }
    }
}

/// In text full of escaped quotes, the next one is near too.
#[inline]
fn find_quote(bytes: &[u8]) -> Option<usize> {
    let mut at = 0;
    while at < SHORT_STRING
        && let Some(word) = word_at(bytes, at)
    {
        match matches(word, b'"') {
            0 => at += 8,
            quotes => return Some(at + quotes.trailing_zeros() as usize / 8),
        }
    }
    memchr::memchr(b'"', &bytes[at..]).map(|found| at + found)
}

#[inline(always)]
fn word_at(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().map(|word| u64::from_le_bytes(*word))
}

/// The lowest bit that is set lies in the first byte of `word` that equals `byte`.
#[inline(always)]
fn matches(word: u64, byte: u8) -> u64 {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let differences = word ^ (ONES * u64::from(byte));
    differences.wrapping_sub(ONES) & !differences & (ONES << 7)
}

/// The literals, each ended by a space. [`Word::Literal`] holds an offset into this.
const LITERALS: &[u8] = b"true false null NaN Infinity ";

/// How far a number or literal has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    Minus,
    Zero,
    Integer,
    Point,
    Fraction,
    Exponent,
    ExponentSign,
    ExponentDigits,
    Literal(u8),
}

impl Word {
    #[inline]
    pub fn start(byte: u8) -> Option<Self> {
        Some(match byte {
            b'-' => Self::Minus,
            b'0' => Self::Zero,
            b'1'..=b'9' => Self::Integer,
            b't' => Self::Literal(1),
            b'f' => Self::Literal(6),
            b'n' => Self::Literal(12),
            b'N' => Self::Literal(17),
            b'I' => Self::Literal(21),
            _ => return None,
        })
    }

    /// The word after `byte`, or `None` if `byte` is no part of it.
    #[inline]
    pub fn next(self, byte: u8) -> Option<Self> {
        Some(match (self, byte) {
            (Self::Integer, b'0'..=b'9') => Self::Integer,
            (Self::Minus, b'0'..=b'9' | b'I') => Self::start(byte)?,
            (Self::Zero | Self::Integer, b'.') => Self::Point,
            (Self::Point | Self::Fraction, b'0'..=b'9') => Self::Fraction,
            (Self::Zero | Self::Integer | Self::Fraction, b'e' | b'E') => Self::Exponent,
            (Self::Exponent, b'+' | b'-') => Self::ExponentSign,
            (Self::Exponent | Self::ExponentSign | Self::ExponentDigits, b'0'..=b'9') => Self::ExponentDigits,
            (Self::Literal(at), _) if byte != b' ' && LITERALS[usize::from(at)] == byte => {
                Self::Literal(at + 1)
            }
            _ => return None,
        })
    }

    #[inline]
    pub fn is_complete(self) -> bool {
        match self {
            Self::Zero | Self::Integer | Self::Fraction | Self::ExponentDigits => true,
            Self::Literal(at) => LITERALS[usize::from(at)] == b' ',
            Self::Minus | Self::Point | Self::Exponent | Self::ExponentSign => false,
        }
    }
}
