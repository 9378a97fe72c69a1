//! The ends that the relay reads from and writes to.

mod bridge;
mod descriptor;
mod stdio;

use std::io::{self, IoSlice};
use std::task::{Context, Poll};

pub use descriptor::{pipe_sink, pipe_source};
pub use stdio::{stdin, stdout};

/// Where bytes come from. Dropping it tells the writer that nobody reads.
pub trait Source {
    /// Reads into `buffer`, which is not empty. Zero bytes is the end.
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>>;

    /// Makes the next read really look, even if the runtime has not heard of new bytes yet.
    fn look_again(&mut self) {}

    /// Reads what is there at this moment, if anything, outside the runtime's bookkeeping.
    fn read_now(&mut self, _: &mut [u8]) -> Option<usize> {
        None
    }
}

/// Where bytes go.
pub trait Sink {
    fn poll_write(&mut self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>>;

    /// Ready when nobody is left to read.
    fn poll_abandoned(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Sends EOF behind what was written.
    fn close(&mut self);

    /// After `close`: ready when all that was written has left this process.
    fn poll_flushed(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// How many of the last bytes written have not been read yet, if that can be known.
    fn unread(&self) -> u64 {
        0
    }

    /// How many of the last bytes written are certain never to be read.
    fn never_read(&mut self) -> u64 {
        0
    }
}
