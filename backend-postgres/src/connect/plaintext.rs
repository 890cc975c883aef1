//! The stream between the driver and any TLS, for what the driver has no way to do.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::tls::{ChannelBinding, TlsStream};

use crate::meter::Meter;

const PROTOCOL_3: [u8; 2] = [0, 3];

/// It adds parameters to the startup message, and shows the replies to the meter.
pub(crate) struct Plaintext<S> {
    pub(super) stream: S,
    /// Empty once they have been added.
    pub(super) parameters: Vec<u8>,
    pub(super) meter: Arc<Meter>,
    unsent: Vec<u8>,
}

impl<S: AsyncWrite + Unpin> Plaintext<S> {
    pub(super) fn new(stream: S, parameters: Vec<u8>, meter: Arc<Meter>) -> Self {
        Self {
            stream,
            parameters,
            meter,
            unsent: Vec::new(),
        }
    }

    fn poll_unsent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => drop(self.unsent.drain(..sent)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Plaintext<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        // The driver writes the message whole: a length, the version, the parameters and a NUL.
        if !self.parameters.is_empty()
            && let [_, _, _, _, body @ .., 0] = bytes
            && body.starts_with(&PROTOCOL_3)
        {
            let added = std::mem::take(&mut self.parameters);
            let length = u32::try_from(bytes.len() + added.len()).map_err(io::Error::other)?;
            self.unsent = [&length.to_be_bytes(), body, &added, &[0]].concat();
            return Poll::Ready(Ok(bytes.len()));
        }
        ready!(self.poll_unsent(context))?;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_unsent(context))?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_unsent(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Plaintext<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.meter.scan_received(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: TlsStream + Unpin> TlsStream for Plaintext<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.stream.channel_binding()
    }
}
