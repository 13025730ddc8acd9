//! Decides in which order frames reach the port.
//!
//! Small frames, such as keys, go first and leave together, because each write costs an exit from the guest or wakes a process.
//! A large one goes straight from its writer's buffer. If the port is full, the streams take turns at one frame each.

use super::Port;
use super::table::Table;
use super::wire::{Header, Kind, StreamId};
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::pin;
use std::task::{Context, Poll, Waker, ready};
use tokio::io::{AsyncWrite, AsyncWriteExt, WriteHalf};
use tokio::task::coop::unconstrained;

const MAX_SMALL: usize = 4 << 10;
/// So much may go ahead of a stream that waits for its turn.
const MAX_BATCH: usize = 64 << 10;
/// Far more than the replies to a peer that waits for them, as it must before it uses a window or an id again.
const MAX_BACKLOG: usize = 1 << 20;

pub struct Outbox {
    port: WriteHalf<Box<dyn Port>>,
    /// What goes out next. It may begin in the middle of a frame.
    next: VecDeque<u8>,
    /// The bytes of small frames since that was last empty.
    batched: usize,
    /// The streams that have frames waiting. There are none unless the port is full.
    turns: VecDeque<StreamId>,
    pub is_full: bool,
    /// The task that goes on once the port has room.
    pub on_room: Waker,
}

/// The first `length` bytes of `pieces`.
fn first<'a>(mut length: usize, pieces: &'a [IoSlice<'_>]) -> impl Iterator<Item = &'a [u8]> {
    let cut = move |piece: &'a IoSlice<'_>| {
        let count = piece.len().min(length);
        length -= count;
        &piece[..count]
    };
    pieces.iter().map(cut).filter(|piece| !piece.is_empty())
}

/// The port must not seem full to all streams only because the calling task has used up its turn.
fn poll_once<F: Future>(write: F, on_room: &Waker) -> Poll<F::Output> {
    pin!(unconstrained(write)).poll(&mut Context::from_waker(on_room))
}

impl Outbox {
    pub fn new(port: WriteHalf<Box<dyn Port>>) -> Self {
        let on_room = Waker::noop().clone();
        Self { port, next: VecDeque::new(), batched: 0, turns: VecDeque::new(), is_full: false, on_room }
    }

    pub fn needs_flush(&self) -> bool {
        !self.is_full && !self.next.is_empty()
    }

    pub fn is_overgrown(&self) -> bool {
        self.next.len() > MAX_BACKLOG
    }

    /// For a frame with no data. The end of a stream stays behind that stream's data.
    pub fn push(&mut self, table: &mut Table, header: Header) {
        match table.get(header.id) {
            Some(entry) if !entry.waiting.is_empty() && matches!(header.kind, Kind::End | Kind::Close) => {
                entry.waiting.extend(header.encode());
            }
            _ => self.next.extend(&header.encode()),
        }
    }

    /// Takes the first `length` bytes of `pieces`, for a stream that has nothing `waiting`.
    pub fn push_data(
        &mut self,
        id: StreamId,
        waiting: &mut Vec<u8>,
        length: usize,
        pieces: &[IoSlice<'_>],
    ) -> io::Result<()> {
        let header = Header { id, kind: Kind::Data(length as u32) }.encode();
        let frame = std::iter::once(&header[..]).chain(first(length, pieces));
        if length <= MAX_SMALL && self.batched < MAX_BATCH {
            self.batched += Header::SIZE + length;
            frame.for_each(|piece| self.next.extend(piece));
        } else if self.is_full {
            waiting.reserve_exact(Header::SIZE + length);
            frame.for_each(|piece| waiting.extend_from_slice(piece));
            self.turns.push_back(id);
        } else {
            self.write_now(frame)?;
        }
        Ok(())
    }

    /// Copies only what the port does not take. One without vectored writes gets a copy, rather than a write for each piece.
    fn write_now<'a>(&mut self, frame: impl Iterator<Item = &'a [u8]>) -> io::Result<()> {
        let frame = Vec::from_iter(frame.map(IoSlice::new));
        let mut written = 0;
        if self.port.is_write_vectored() {
            let (front, back) = self.next.as_slices();
            let all = [&[IoSlice::new(front), IoSlice::new(back)][..], &frame].concat();
            if let Poll::Ready(count) = poll_once(self.port.write_vectored(&all), &self.on_room)? {
                let earlier = count.min(self.next.len());
                self.next.drain(..earlier);
                written = count - earlier;
            }
        }
        for piece in frame {
            let skipped = written.min(piece.len());
            written -= skipped;
            self.next.extend(&piece[skipped..]);
        }
        self.is_full = self.poll_write_next()?.is_pending();
        Ok(())
    }

    fn poll_write_next(&mut self) -> Poll<io::Result<()>> {
        while !self.next.is_empty() {
            match ready!(poll_once(self.port.write(self.next.as_slices().0), &self.on_room))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop(self.next.drain(..count)),
            }
        }
        self.batched = 0;
        poll_once(self.port.flush(), &self.on_room)
    }

    /// Writes until the port is full. Returns the writers that have had their turn.
    pub fn flush(&mut self, table: &mut Table) -> io::Result<Vec<Waker>> {
        let mut writers = Vec::new();
        loop {
            self.is_full = self.poll_write_next()?.is_pending();
            let turn = if self.is_full { None } else { self.turns.pop_front() };
            let Some(id) = turn else { return Ok(writers) };
            if let Some(entry) = table.get(id) {
                self.next = std::mem::take(&mut entry.waiting).into();
                writers.extend(entry.writer.take());
            }
            table.remove_if_done(id);
        }
    }
}
