//! One end of a pipe, socket or terminal. A read or write that is stuck fails the test.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::PATIENCE;

pub struct Stream {
    pub fd: OwnedFd,
    buffer: Vec<u8>,
    start: usize,
}

impl Stream {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        let fd = fd.into();
        rustix::io::ioctl_fionbio(&fd, true).unwrap();
        Self { fd, buffer: Vec::new(), start: 0 }
    }

    #[track_caller]
    pub fn write(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match rustix::io::write(&self.fd, bytes) {
                Err(Errno::AGAIN) => self.wait(PollFlags::OUT),
                written => bytes = &bytes[written.expect("the write succeeds")..],
            }
        }
    }

    /// The bytes up to and including `end`.
    #[track_caller]
    pub fn until(&mut self, end: &[u8]) -> Vec<u8> {
        let mut searched = 0;
        loop {
            let pending = &self.buffer[self.start..];
            if let Some(at) = memchr::memmem::find(&pending[searched..], end) {
                let found = pending[..searched + at + end.len()].to_vec();
                self.start += found.len();
                return found;
            }
            searched = pending.len().saturating_sub(end.len());
            assert!(
                self.fill(),
                "the stream ended with {:?}",
                String::from_utf8_lossy(&self.buffer[self.start..])
            );
        }
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        String::from_utf8_lossy(&self.until(b"\n")).trim_end_matches('\n').to_owned()
    }

    /// All that comes before EOF.
    pub fn rest(&mut self) -> Vec<u8> {
        while self.fill() {}
        std::mem::take(&mut self.buffer).split_off(std::mem::take(&mut self.start))
    }

    #[track_caller]
    fn fill(&mut self) -> bool {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let mut chunk = [0; 1 << 16];
        loop {
            match rustix::io::read(&self.fd, &mut chunk) {
                Err(Errno::AGAIN) => self.wait(PollFlags::IN),
                Ok(0) | Err(_) => return false,
                Ok(count) => {
                    self.buffer.extend_from_slice(&chunk[..count]);
                    return true;
                }
            }
        }
    }

    #[track_caller]
    fn wait(&self, flags: PollFlags) {
        let ready = rustix::event::poll(
            &mut [PollFd::new(&self.fd, flags)],
            Some(&Timespec::try_from(PATIENCE).unwrap()),
        );
        assert_ne!(ready, Ok(0), "stuck waiting for {flags:?}");
    }
}
