//! The bearer token of `--token-file`.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use subtle::ConstantTimeEq;

/// Far more than any signed token, and less than what servers allow a header.
const MAX_TOKEN: usize = 8 << 10;

pub struct Token {
    /// `None` for a pipe, which can be read only once. A file is read for each connection, so that the token
    /// can be changed.
    path: Option<PathBuf>,
    first: String,
    is_failing: Cell<bool>,
}

impl Token {
    pub fn load(path: &Path) -> Result<Self, String> {
        Ok(Self {
            first: read(path)?,
            path: path.is_file().then(|| path.into()),
            is_failing: Cell::new(false),
        })
    }

    pub fn current(&self) -> Result<String, String> {
        self.path.as_deref().map_or_else(|| Ok(self.first.clone()), read)
    }

    /// The token in the text of a file, or in the output of a command.
    pub fn parse(bytes: &[u8]) -> Result<String, String> {
        let text = String::from_utf8_lossy(bytes);
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Err("it is empty".into()),
            token if token.len() > MAX_TOKEN => Err("a token may be 8 KiB at most".into()),
            token if token.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(token.into()),
            _ => Err("it must hold only the token: one line of ASCII, with no spaces".into()),
        }
    }

    /// With a file that has gone bad, nothing matches: it may have been meant to revoke the token.
    pub fn matches(&self, offered: &[u8]) -> bool {
        let current = self.current();
        if let (false, Err(why)) = (self.is_failing.replace(current.is_err()), &current) {
            tracing::warn!("refusing everyone for now: {why}");
        }
        current.is_ok_and(|token| token.as_bytes().ct_eq(offered).into())
    }
}

fn read(path: &Path) -> Result<String, String> {
    read_bytes(path)
        .and_then(|bytes| Token::parse(&bytes))
        .map_err(|why| format!("cannot use --token-file {}: {why}", path.display()))
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(2 * MAX_TOKEN as u64).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    Ok(bytes)
}
