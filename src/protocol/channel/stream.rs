//! One stream of the channel, which any thread may use.

use super::connection::{Connection, closed};
use super::wire::{Header, Kind, MAX_DATA, StreamId};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

/// What was written is still sent after it is dropped. It reads as ended once the other side, or the channel, has gone.
pub struct Stream {
    connection: Arc<Connection>,
    id: StreamId,
    chunk: Vec<u8>,
    /// How much of that has been read.
    position: usize,
}

impl Stream {
    pub(super) fn new(connection: Arc<Connection>, id: StreamId) -> Self {
        Self { connection, id, chunk: Vec::new(), position: 0 }
    }

    /// It is empty at the end of the stream.
    fn poll_chunk(&self, cx: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
        let budget = ready!(coop::poll_proceed(cx));
        let mut state = self.connection.state();
        let is_open = state.outbox.is_some();
        let entry = state.table.get(self.id).ok_or_else(closed)?;
        let Some((chunk, credit)) = entry.take() else {
            if !is_open || entry.peer.has_ended || entry.peer.has_closed {
                return Poll::Ready(Ok(Vec::new()));
            }
            entry.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        if let Some(count) = credit {
            state.push(Header { id: self.id, kind: Kind::Credit(count) });
            // The writer should not have to wait until this reader has run dry.
            Connection::flush(state);
        }
        budget.made_progress();
        Poll::Ready(Ok(chunk))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut state = self.connection.state();
        if let Some(entry) = state.table.get(self.id) {
            entry.close();
        }
        state.push(Header { id: self.id, kind: Kind::Close });
        state.table.remove_if_done(self.id);
        self.connection.flush_soon(state);
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.chunk.is_empty() {
            self.chunk = ready!(self.poll_chunk(cx))?;
        }
        let rest = &self.chunk[self.position..];
        let count = rest.len().min(buffer.remaining());
        buffer.put_slice(&rest[..count]);
        self.position += count;
        if self.position == self.chunk.len() {
            self.chunk = Vec::new();
            self.position = 0;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let offered = pieces.iter().map(|piece| piece.len()).sum::<usize>();
        let budget = ready!(coop::poll_proceed(cx));
        let mut guard = self.connection.state();
        let state = &mut *guard;
        let (outbox, entry) = state.outbox.as_mut().zip(state.table.get(self.id)).ok_or_else(closed)?;
        if entry.sent.has_ended || (entry.peer.has_closed && !entry.peer.has_ended) {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        // A peer that has responded in full and left causes no error, or its response might never be read.
        if entry.peer.has_closed || offered == 0 {
            budget.made_progress();
            return Poll::Ready(Ok(offered));
        }
        if entry.credit == 0 || !entry.waiting.is_empty() {
            entry.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let length = offered.min(entry.credit.min(MAX_DATA) as usize);
        entry.credit -= length as u32;
        if let Err(error) = outbox.push_data(self.id, &mut entry.waiting, length, pieces) {
            state.fail(&error);
            return Poll::Ready(Err(closed()));
        }
        self.connection.flush_soon(guard);
        budget.made_progress();
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.connection.state();
        if let Some(entry) = state.table.get(self.id).filter(|entry| !entry.sent.has_ended) {
            entry.sent.has_ended = true;
            state.push(Header { id: self.id, kind: Kind::End });
            self.connection.flush_soon(state);
        }
        Poll::Ready(Ok(()))
    }
}
