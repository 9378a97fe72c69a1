//! A connected socket, with or without TLS, as a source and a sink.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::{Duplex, Sink, Source};
use crate::sys::{self, Registered};

/// With these, a peer that has vanished or has closed a quiet connection is noticed in a minute or two.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 6;

pub trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

pub struct Socket {
    pub io: Box<dyn Io>,
    /// Registered only to hear of a hang-up, which is reported whatever the interest.
    watch: Registered,
}

impl Socket {
    pub fn new(stream: impl Io + AsFd + 'static) -> io::Result<Self> {
        let watch = sys::register(stream.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
        Ok(Self { io: Box::new(stream), watch })
    }

    pub fn tcp(stream: TcpStream) -> io::Result<Self> {
        // Or a small write would wait for the delayed acknowledgement of the one before.
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_IDLE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
        Self::new(stream)
    }

    pub fn into_duplex(self) -> Duplex {
        let io = Rc::new(RefCell::new(self.io));
        Duplex::new(
            Box::new(Reading(io.clone())),
            Box::new(Writing { io, watch: self.watch, state: State::Open }),
        )
    }
}

type Shared = Rc<RefCell<Box<dyn Io>>>;

struct Reading(Shared);

impl Source for Reading {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        Pin::new(&mut *self.0.borrow_mut()).poll_read(cx, &mut buffer).map_ok(|()| buffer.filled().len())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Closing,
    Closed,
}

struct Writing {
    io: Shared,
    watch: Registered,
    state: State,
}

impl Sink for Writing {
    fn poll_write(&mut self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let io = &mut *self.io.borrow_mut();
        match slices {
            [only] => Pin::new(io).poll_write(cx, only),
            _ => Pin::new(io).poll_write_vectored(cx, slices),
        }
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) {
        // A failure shows again as a hang-up, or at the next write.
        let _ = self.poll_flushed(cx);
    }

    fn poll_abandoned(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.watch.poll_write_ready(cx).map(drop)
    }

    fn close(&mut self) {
        if self.state == State::Open {
            self.state = State::Closing;
        }
    }

    fn poll_flushed(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let io = &mut *self.io.borrow_mut();
        match self.state {
            State::Open => Pin::new(io).poll_flush(cx),
            State::Closing => {
                let outcome = ready!(Pin::new(io).poll_shutdown(cx));
                self.state = State::Closed;
                Poll::Ready(outcome)
            }
            State::Closed => Poll::Ready(Ok(())),
        }
    }

    /// Closing with unread input resets the connection, and that destroys what the peer has not read.
    fn poll_parted(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if ready!(Reading(self.io.clone()).poll_read(cx, &mut [0; 16 << 10])).is_ok_and(|count| count > 0) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}
