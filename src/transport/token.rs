//! The bearer token of `--token-file`.

use std::cell::RefCell;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use subtle::ConstantTimeEq;

/// Far more than any signed token, and less than what servers allow a header.
const MAX_TOKEN: usize = 8 << 10;

pub struct Token {
    path: PathBuf,
    last_good: RefCell<String>,
}

impl Token {
    pub fn load(path: &Path) -> Result<Self, String> {
        let token = read(path).map_err(|why| format!("cannot use --token-file {}: {why}", path.display()))?;
        Ok(Self { path: path.into(), last_good: token.into() })
    }

    /// The file is read for each connection, so that the token can be changed. A pipe can be read only once,
    /// and a file may be caught in the middle of being rewritten, so the last good token stands in for those.
    pub(super) fn current(&self) -> String {
        if let Some(token) = self.path.is_file().then(|| read(&self.path).ok()).flatten() {
            self.last_good.replace(token);
        }
        self.last_good.borrow().clone()
    }

    pub(super) fn matches(&self, offered: &[u8]) -> bool {
        self.current().as_bytes().ct_eq(offered).into()
    }
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(2 * MAX_TOKEN as u64).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    let text = String::from_utf8_lossy(&bytes);
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err("it is empty".into()),
        token if token.len() > MAX_TOKEN => Err("a token may be 8 KiB at most".into()),
        token if token.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(token.into()),
        _ => Err("it must hold only the token: one line of ASCII, with no spaces".into()),
    }
}
