//! The files of `--on-oversize spill`.
//!
//! Sidecars share the directory with no lock on it, since one that is stopped must not hold up the others.
//! Each gives its file the length that it is about to write, and only then adds up the directory. So of
//! two that race, at least one sees the other, and the cap holds.

mod folder;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;

use self::folder::{Entry, Folder, Name};
use crate::relay::{Draft, Store};

/// The directory is listed for each spill, so it must stay quick to list.
const MAX_FILES: usize = 4096;
/// A file claims this part of its length ahead, so that a large one lists the directory only now and then.
const CLAIM_AHEAD: u64 = 8;

#[derive(Clone, Debug)]
pub struct Directory {
    /// Absolute, since the reader of a message has another working directory.
    path: PathBuf,
    cap: u64,
    expiry: Duration,
}

impl Directory {
    /// Touches nothing on disk.
    pub fn new(path: &Path, cap: u64, expiry: Duration) -> Self {
        // With a slash at its end, the path of a symbolic link would be followed.
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into()).components().collect();
        Self { path, cap, expiry }
    }

    /// Deletes what has expired or was abandoned, and returns the rest, oldest first.
    fn tidy(&self, folder: &Folder) -> io::Result<Vec<Entry>> {
        let mut entries = folder.list()?;
        entries.retain(|entry| {
            let is_over =
                if entry.name.partial { folder.is_abandoned(entry) } else { entry.age >= self.expiry };
            !(is_over && folder.remove(entry.name))
        });
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.age));
        Ok(entries)
    }

    /// Deletes the oldest files until the directory is within its cap. If that cannot be, it deletes none.
    fn make_room(&self, folder: &Folder) -> io::Result<()> {
        let entries = self.tidy(folder)?;
        let (mut size, mut count) = (entries.iter().map(|entry| entry.size).sum::<u64>(), entries.len());
        let (partial, finished): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.name.partial);
        if partial.iter().map(|entry| entry.size).sum::<u64>() <= self.cap {
            for entry in finished {
                if (size > self.cap || count > MAX_FILES) && folder.remove(entry.name) {
                    (size, count) = (size - entry.size, count - 1);
                }
            }
        }
        if size > self.cap { Err(self.full()) } else { Ok(()) }
    }

    fn full(&self) -> io::Error {
        io::Error::other(format!(
            "it has no room within {} (--spill-max)",
            ByteSize(self.cap).display().iec()
        ))
    }

    fn explain(&self, error: io::Error) -> io::Error {
        io::Error::other(format!("{} cannot take it: {error}", self.path.display()))
    }
}

impl Store for Directory {
    fn create(&self) -> io::Result<Box<dyn Draft>> {
        let create = || {
            self.path.to_str().ok_or(io::Error::other("its path is not UTF-8"))?;
            let folder = Folder::create(&self.path)?;
            let (name, file) = folder.create_file()?;
            Ok(Partial { directory: self.clone(), folder, name, file, written: 0, claimed: 0, kept: false })
        };
        Ok(Box::new(create().map_err(|error| self.explain(error))?))
    }

    fn sweep(&self) -> Option<Duration> {
        let entries = self.tidy(&Folder::open(&self.path).ok()?).ok()?;
        let waits = entries.iter().filter(|entry| !entry.name.partial);
        waits.filter_map(|entry| self.expiry.checked_sub(entry.age)).min()
    }

    fn expiry(&self) -> Duration {
        self.expiry
    }
}

struct Partial {
    directory: Directory,
    folder: Folder,
    name: Name,
    file: File,
    written: u64,
    /// The file's length, for which the directory has room. What is not written yet is a hole.
    claimed: u64,
    kept: bool,
}

impl Partial {
    fn claim(&mut self, length: u64) -> io::Result<()> {
        if length > self.directory.cap {
            return Err(self.directory.full());
        }
        self.file.set_len(length)?;
        self.directory.make_room(&self.folder)?;
        self.claimed = length;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let end = self.written + bytes.len() as u64;
        if end > self.claimed {
            let ahead = (end + self.written / CLAIM_AHEAD).min(self.directory.cap).max(end);
            self.claim(ahead).or_else(|_| self.claim(end))?;
        }
        self.written = end;
        self.file.write_all(bytes)
    }
}

impl Draft for Partial {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write(bytes).map_err(|error| self.directory.explain(error))
    }

    fn finish(&mut self) -> io::Result<String> {
        let finished = self.file.set_len(self.written).and_then(|()| self.folder.publish(self.name));
        self.name = finished.map_err(|error| self.directory.explain(error))?;
        Ok(self.directory.path.join(self.name.to_string()).to_string_lossy().into_owned())
    }

    fn keep(mut self: Box<Self>) {
        self.kept = true;
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.kept {
            self.folder.remove(self.name);
        }
    }
}
