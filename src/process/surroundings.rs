//! The environment and working directory of a child, and where its program is found from there.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

/// Where `execvp` looks when there is no PATH.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// What a child does not inherit from pipeward.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Surroundings {
    /// Set on top of the inherited variables. Each name occurs once.
    pub env: Vec<(String, String)>,
    /// An absolute path. As a `PathBuf` it could reach the guardian only if it were UTF-8.
    pub cwd: Option<OsString>,
}

impl Surroundings {
    /// `program` is looked up in the child's PATH, and from the child's directory.
    pub(super) fn command(&self, program: &OsStr) -> Command {
        let mut command = Command::new(program);
        if let Some(cwd) = &self.cwd {
            command.current_dir(cwd).env("PWD", cwd);
        }
        command.envs(self.env.iter().cloned());
        command
    }

    /// The PATH that replaces the inherited one.
    pub(super) fn own_path(&self) -> Option<&str> {
        self.env.iter().find(|(name, _)| name == "PATH").map(|(_, value)| value.as_str())
    }

    /// The files that `program` may name, in the order in which `execvp` tries them.
    pub(super) fn candidates(&self, program: &OsStr) -> Vec<PathBuf> {
        let cwd = Path::new(self.cwd.as_deref().unwrap_or(".".as_ref()));
        if program.as_bytes().contains(&b'/') {
            return Vec::from_iter(Some(cwd.join(program)).filter(|path| path.exists()));
        }
        let path = self.own_path().map(OsString::from).or_else(|| std::env::var_os("PATH"));
        std::env::split_paths(&path.unwrap_or(DEFAULT_PATH.into()))
            .map(|directory| cwd.join(directory).join(program))
            .filter(|path| path.is_file())
            .collect()
    }

    /// Says why the working directory cannot be entered.
    pub fn check_cwd(&self) -> Result<(), String> {
        let Some(cwd) = self.cwd.as_deref().map(Path::new) else { return Ok(()) };
        access(cwd.join("."), Access::EXEC_OK)
            .map_err(|error| format!("cannot enter its `cwd`, {}: {error}", cwd.display()))
    }
}
