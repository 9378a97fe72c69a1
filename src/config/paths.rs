//! Paths in a config file. Clients start pipeward in any directory, so none may depend on that.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Expands a leading `~`, and takes a relative path from `base`.
pub fn resolve(text: &str, base: &Path) -> Result<OsString, String> {
    let path = match text.strip_prefix('~') {
        None if text.is_empty() => return Err("a path cannot be empty".into()),
        None => base.join(text),
        Some(rest) if rest.is_empty() || rest.starts_with('/') => home()?.join(rest.trim_start_matches('/')),
        Some(_) => return Err("only `~` and `~/` are expanded, not `~user`".into()),
    };
    Ok(PathBuf::from_iter(path.components()).into())
}

/// The same for the path in a `unix:` URL. Other URLs stay as they are.
pub fn resolve_url(text: &str, base: &Path) -> Result<OsString, String> {
    match text.split_once(':') {
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => {
            let mut url = OsString::from("unix:");
            url.push(resolve(path.strip_prefix("//").unwrap_or(path), base)?);
            Ok(url)
        }
        _ => Ok(text.into()),
    }
}

fn home() -> Result<PathBuf, String> {
    std::env::home_dir()
        .filter(|home| home.is_absolute())
        .ok_or("`~` stands for nothing here: set HOME, or give the full path".into())
}
