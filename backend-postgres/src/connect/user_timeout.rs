//! Linux's TCP user timeout, kept from cutting a server that is merely not reading.
//!
//! The kernel applies the timeout to data that is not acknowledged, which is what it is for, but also
//! to a window that a healthy peer keeps shut. A `COPY` that waits for a lock does that. So while
//! much is unanswered, the timeout is left on only if the kernel is retransmitting.

use std::io;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Interval, MissedTickBehavior, interval};

/// Less than this fits any server's receive buffer, so it cannot shut the window.
const MUCH: usize = 32 << 10;
const LOOKS_PER_TIMEOUT: u32 = 8;

pub(super) struct Timed {
    stream: TcpStream,
    timeout: Duration,
    /// Bytes written since the server last sent any.
    unanswered: usize,
    /// Runs while that is much.
    looks: Option<Interval>,
}

impl Timed {
    pub(super) fn new(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        let timed = Self {
            stream,
            timeout,
            unanswered: 0,
            looks: None,
        };
        timed.switch(true).map(|()| timed)
    }

    fn switch(&self, on: bool) -> io::Result<()> {
        SockRef::from(&self.stream).set_tcp_user_timeout(on.then_some(self.timeout))
    }

    /// Called whenever the stream has to wait.
    fn look(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while (self.looks.as_mut()).is_some_and(|looks| looks.poll_tick(context).is_ready()) {
            self.switch(is_retransmitting(&self.stream))?;
        }
        Ok(())
    }

    fn start_looking(&mut self) {
        self.looks.get_or_insert_with(|| {
            let mut looks = interval(self.timeout / LOOKS_PER_TIMEOUT);
            looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            looks.reset();
            looks
        });
    }
}

impl AsyncRead for Timed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if read.is_pending() {
            self.look(context)?;
        } else {
            self.unanswered = 0;
            if self.looks.take().is_some() {
                self.switch(true)?;
            }
        }
        read
    }
}

impl AsyncWrite for Timed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes)?;
        if let Poll::Ready(count) = written {
            self.unanswered = self.unanswered.saturating_add(count);
        }
        if written.is_pending() || self.unanswered >= MUCH {
            self.start_looking();
            self.look(context)?;
        }
        written.map(Ok)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[expect(unsafe_code, reason = "socket2 has no safe way to read `TCP_INFO`")]
fn is_retransmitting(stream: &TcpStream) -> bool {
    // The start of `tcp_info`: the state, the congestion state, and the retransmissions in a row.
    let mut info = [0_u8; 3];
    let mut length = info.len() as libc::socklen_t;
    // SAFETY: the descriptor is open, and the kernel writes at most `length` bytes to `info`.
    let status = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    status != 0 || info[2] > 0
}
