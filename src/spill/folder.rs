//! A private directory, and the files in it that pipeward made.
//!
//! All goes through the descriptor that was checked, so a path that is swapped meanwhile changes nothing.

use std::fmt;
use std::fs::{DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

const PREFIX: &str = "pipeward-spill-";
/// A new file is empty until it is locked. One that has been empty this long never will be.
const LOCK_WAIT: Duration = Duration::from_secs(60);

/// The name of one of pipeward's files. No file with another name is counted or deleted.
#[derive(Clone, Copy, Debug)]
pub struct Name {
    number: u64,
    pub partial: bool,
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let (digits, ending) = text.strip_prefix(PREFIX)?.split_once('.')?;
        let name = Self { number: u64::from_str_radix(digits, 16).ok()?, partial: ending == "part" };
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{PREFIX}{:016x}.{}", self.number, if self.partial { "part" } else { "json" })
    }
}

#[derive(Debug)]
pub struct Entry {
    pub name: Name,
    pub size: u64,
    /// Since it was last written.
    pub age: Duration,
}

#[derive(Debug)]
pub struct Folder(File);

impl Folder {
    pub fn create(path: &Path) -> io::Result<Self> {
        check_parent(path)?;
        match DirBuilder::new().recursive(true).mode(0o700).create(path) {
            // Opening it tells better what is in the way.
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Self::open(path),
        }
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        check_parent(path)?;
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = File::from(fs::open(path, flags, Mode::empty()).map_err(|error| {
            if path.is_symlink() { io::Error::other("it is a symbolic link") } else { error.into() }
        })?);
        let facts = folder.metadata()?;
        if facts.uid() != user() {
            Err(io::Error::other("it belongs to another user"))
        } else if facts.mode() & 0o022 != 0 {
            Err(io::Error::other("others can write to it"))
        } else {
            Ok(Self(folder))
        }
    }

    /// The file is locked for as long as it is open, which tells others that its writer lives.
    pub fn create_file(&self) -> io::Result<(Name, File)> {
        let name = Name { number: RandomState::new().hash_one(std::process::id()), partial: true };
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = fs::openat(&self.0, name.to_string(), flags, Mode::RUSR | Mode::WUSR)?;
        // Where locks do not work, nobody else can take this one either.
        let _ = fs::flock(&file, FlockOperation::NonBlockingLockExclusive);
        Ok((name, file.into()))
    }

    pub fn publish(&self, partial: Name) -> io::Result<Name> {
        let finished = Name { partial: false, ..partial };
        fs::renameat(&self.0, partial.to_string(), &self.0, finished.to_string())?;
        Ok(finished)
    }

    /// Returns whether it is gone.
    pub fn remove(&self, name: Name) -> bool {
        matches!(fs::unlinkat(&self.0, name.to_string(), AtFlags::empty()), Ok(()) | Err(Errno::NOENT))
    }

    pub fn list(&self) -> io::Result<Vec<Entry>> {
        let mut names = Vec::new();
        for entry in fs::Dir::read_from(&self.0)? {
            names.extend(entry?.file_name().to_str().ok().and_then(Name::parse));
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // A partial file may have been finished since it was listed.
        let find = |name| self.entry(name, now).or_else(|| self.entry(Name { partial: false, ..name }, now));
        Ok(names.into_iter().filter_map(find).collect())
    }

    /// Whether the writer of a partial file was killed.
    pub fn is_abandoned(&self, entry: &Entry) -> bool {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        (entry.size > 0 || entry.age > LOCK_WAIT)
            && fs::openat(&self.0, entry.name.to_string(), flags, Mode::empty())
                .is_ok_and(|file| fs::flock(file, FlockOperation::NonBlockingLockShared).is_ok())
    }

    fn entry(&self, name: Name, now: Duration) -> Option<Entry> {
        let facts = fs::statat(&self.0, name.to_string(), AtFlags::SYMLINK_NOFOLLOW).ok()?;
        let written = Duration::new(facts.st_mtime.try_into().unwrap_or(0), facts.st_mtime_nsec as u32);
        let is_own = FileType::from_raw_mode(facts.st_mode).is_file() && facts.st_uid == user();
        is_own.then(|| Entry { name, size: facts.st_size as u64, age: now.saturating_sub(written) })
    }
}

/// Whoever owns the parent can swap the directory, and anyone can be the first to make `/tmp/pipeward-UID`.
fn check_parent(path: &Path) -> io::Result<()> {
    let owners = path.parent().into_iter().flat_map(|parent| [parent.symlink_metadata(), parent.metadata()]);
    if owners.flatten().any(|facts| ![0, user()].contains(&facts.uid())) {
        return Err(io::Error::other("its parent belongs to another user"));
    }
    Ok(())
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}
