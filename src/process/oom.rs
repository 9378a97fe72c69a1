//! Whether the kernel killed the child for memory.
//!
//! The kernel counts such kills per cgroup and does not say whom they hit. So the evidence is a death
//! by SIGKILL together with a count that rose at about that time.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::sys::{OomCounter, Status};

/// The count is read again at most this often, and only when there is traffic.
const REFRESH: Duration = Duration::from_secs(1);
/// How long a victim may take to die. Freeing gigabytes takes seconds.
const DYING_TIME: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct OomWatch {
    counter: OomCounter,
    kills: u64,
    read_at: Instant,
    /// When the count was last seen to have risen.
    risen_at: Option<Instant>,
}

impl OomWatch {
    pub fn start(directory: Option<&Path>, now: Instant) -> Option<Self> {
        let counter = directory.map_or_else(OomCounter::of_own_cgroup, OomCounter::in_directory)?;
        Some(Self { kills: counter.kills()?, counter, read_at: now, risen_at: None })
    }

    /// Takes note of kills that the child has outlived, so that they are not blamed for its end.
    #[inline]
    pub fn refresh(&mut self, now: Instant) {
        if now >= self.read_at + REFRESH {
            self.read(now);
        }
    }

    pub fn explains(&mut self, status: Status, now: Instant) -> bool {
        // A launcher or shell reports the SIGKILL of its own child as 128 + 9.
        if status != Status::Signal(libc::SIGKILL) && status != Status::Code(128 + libc::SIGKILL) {
            return false;
        }
        self.read(now);
        self.risen_at.is_some_and(|risen| now < risen + DYING_TIME)
    }

    fn read(&mut self, now: Instant) {
        self.read_at = now;
        if let Some(kills) = self.counter.kills().filter(|&kills| kills > self.kills) {
            self.kills = kills;
            self.risen_at = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_that_the_child_outlived_is_not_its_cause() {
        let directory = tempfile::tempdir().unwrap();
        let set = |kills: u32| {
            std::fs::write(directory.path().join("memory.events"), format!("oom 9\noom_kill {kills}\n"))
                .unwrap()
        };
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        set(3);
        let mut watch = OomWatch::start(Some(directory.path()), start).unwrap();
        assert!(!watch.explains(Status::Signal(9), at(1)));
        set(4);
        watch.refresh(at(5));
        assert!(watch.explains(Status::Signal(9), at(6)));
        assert!(watch.explains(Status::Code(137), at(6)));
        assert!(!watch.explains(Status::Signal(15), at(6)));
        assert!(!watch.explains(Status::Signal(9), at(60)));
    }
}
