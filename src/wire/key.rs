//! Equality of ids.

use std::hash::BuildHasher;

use smallvec::SmallVec;

use super::Value;

/// An id in a form that is equal for all its spellings.
///
/// Peers parse an id and print it again, so `"é"` comes back as `"\u00e9"` from Python and `1.0` as
/// `1` from JavaScript. `1` and `"1"` stay distinct, and integers are exact at any length.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key(SmallVec<[u8; 16]>);

/// Floats below this magnitude hold every integer exactly.
const EXACT_FLOATS: f64 = (1u64 << 53) as f64;

impl Key {
    #[inline]
    pub fn of(value: Value<'_>) -> Self {
        let raw = value.0;
        if raw.iter().all(u8::is_ascii_digit) {
            return Self(SmallVec::from_slice(raw));
        }
        if let Some(text) = value.text() {
            let mut key = SmallVec::from_slice(b"\"");
            key.extend_from_slice(&text);
            return Self(key);
        }
        let float = str::from_utf8(raw).ok().and_then(|text| text.parse::<f64>().ok());
        match float {
            Some(float) if float.fract() == 0.0 && float.abs() < EXACT_FLOATS => {
                Self(SmallVec::from_slice((float as i64).to_string().as_bytes()))
            }
            _ => Self(SmallVec::from_slice(raw)),
        }
    }

    /// A key that no id has, and that is equal only for equal keys.
    #[must_use]
    pub fn apart(mut self) -> Self {
        self.0.insert(0, b'#');
        self
    }

    /// Stands for the key where a rare mix-up is harmless.
    pub fn digest(&self) -> u64 {
        foldhash::quality::FixedState::default().hash_one(self)
    }

    /// Roughly how many bytes this key holds.
    pub fn weight(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(raw: &str) -> Key {
        Key::of(Value(raw.as_bytes()))
    }

    #[test]
    fn spellings_of_one_id_are_equal() {
        let pairs = [
            (r#""é""#, r#""\u00e9""#),
            (r#""a/b""#, r#""a\/b""#),
            ("1.0", "1"),
            ("1e2", "100"),
            ("-0", "0"),
            (r#""\uD800""#, r#""\ud800""#),
        ];
        for (a, b) in pairs {
            assert_eq!(key(a), key(b), "{a} and {b}");
        }
    }

    #[test]
    fn different_ids_are_distinct() {
        let ids = [
            "0",
            r#""""#,
            "1",
            r#""1""#,
            "-1",
            "1.5",
            "null",
            r#""null""#,
            "9007199254740992",
            "9007199254740993",
            "-9007199254740992",
            "-9007199254740993",
        ];
        let keys: std::collections::HashSet<Key> = ids.iter().map(|id| key(id)).collect();
        assert_eq!(keys.len(), ids.len());
    }
}
