//! The state of each open stream, and what the other side may do to it. There is no I/O here.

use super::wire::{Header, Kind, Side, StreamId, Violation, WINDOW};
use std::collections::VecDeque;
use std::task::Waker;
use tokio::sync::OwnedSemaphorePermit;

/// Smaller frames are joined, so that a window of one-byte frames takes no more memory than any other.
const MIN_CHUNK: usize = 4 << 10;
/// Credit is returned in steps of at least this.
const CREDIT_STEP: u32 = WINDOW / 4;

#[derive(Default)]
pub struct Entry {
    received: VecDeque<Vec<u8>>,
    /// What the other side has sent, and has not been given credit for again.
    used_window: u32,
    /// The part of that which has been read.
    taken: u32,
    /// What this side may still send.
    pub credit: u32,
    /// Frames that wait for their turn at the port. At most one has data.
    pub waiting: Vec<u8>,
    pub sent: Progress,
    pub peer: Progress,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    _slot: Option<OwnedSemaphorePermit>,
}

/// The frames that end one direction.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub has_ended: bool,
    pub has_closed: bool,
}

impl Entry {
    /// The next bytes for the reader, and the credit to send for them, if any is due.
    pub fn take(&mut self) -> Option<(Vec<u8>, Option<u32>)> {
        let chunk = self.received.pop_front()?;
        self.taken += chunk.len() as u32;
        if self.taken < CREDIT_STEP || self.peer.has_ended || self.peer.has_closed {
            return Some((chunk, None));
        }
        let credit = std::mem::take(&mut self.taken);
        self.used_window -= credit;
        Some((chunk, Some(credit)))
    }

    pub fn close(&mut self) {
        self.sent.has_closed = true;
        self.received = VecDeque::new();
    }

    fn store(&mut self, data: Vec<u8>) {
        match self.received.back_mut() {
            _ if self.sent.has_closed => {}
            Some(last) if last.len() + data.len() <= MIN_CHUNK => last.extend(data),
            _ => self.received.push_back(data),
        }
    }
}

pub struct Table {
    side: Side,
    /// By id.
    entries: Vec<Option<Entry>>,
}

impl Table {
    pub fn new(side: Side) -> Self {
        Self { side, entries: Vec::new() }
    }

    pub fn get(&mut self, id: StreamId) -> Option<&mut Entry> {
        self.entries.get_mut(usize::from(id))?.as_mut()
    }

    fn insert(&mut self, id: StreamId, slot: Option<OwnedSemaphorePermit>) {
        let index = usize::from(id);
        if index >= self.entries.len() {
            self.entries.resize_with(index + 1, || None);
        }
        self.entries[index] = Some(Entry { credit: WINDOW, _slot: slot, ..Entry::default() });
    }

    /// There is an id for each slot.
    pub fn open(&mut self, slot: OwnedSemaphorePermit) -> Option<StreamId> {
        let id = self.side.ids().find(|id| self.get(*id).is_none())?;
        self.insert(id, Some(slot));
        Some(id)
    }

    /// Frees its id, once no frame for it can follow in either direction.
    pub fn remove_if_done(&mut self, id: StreamId) {
        if self.get(id).is_some_and(|entry| entry.sent.has_closed && entry.peer.has_closed && entry.waiting.is_empty())
        {
            self.entries[usize::from(id)] = None;
        }
    }

    /// Applies a frame from the other side, and returns the tasks that it concerns.
    pub fn receive(&mut self, Header { id, kind }: Header, data: Vec<u8>) -> Result<[Option<Waker>; 2], Violation> {
        let is_ours = self.side.has_opened(id);
        let Some(entry) = self.get(id) else {
            match kind {
                Kind::Open if is_ours => return Err(Violation::CannotOpen),
                Kind::Open => self.insert(id, None),
                _ => return Err(Violation::NotOpen),
            }
            return Ok([None, None]);
        };
        match kind {
            Kind::Open => Err(Violation::CannotOpen),
            _ if entry.peer.has_closed => Err(Violation::NotOpen),
            Kind::Data(_) | Kind::End if entry.peer.has_ended => Err(Violation::DataAfterEnd),
            Kind::Data(count) if count > WINDOW - entry.used_window => Err(Violation::DataWithoutCredit),
            Kind::Data(count) => {
                entry.used_window += count;
                entry.store(data);
                Ok([entry.reader.take(), None])
            }
            Kind::Credit(count) if count > WINDOW - entry.credit => Err(Violation::TooMuchCredit),
            Kind::Credit(count) => {
                entry.credit += count;
                Ok([None, entry.writer.take()])
            }
            Kind::End => {
                entry.peer.has_ended = true;
                Ok([entry.reader.take(), None])
            }
            Kind::Close => {
                entry.peer.has_closed = true;
                let tasks = [entry.reader.take(), entry.writer.take()];
                self.remove_if_done(id);
                Ok(tasks)
            }
        }
    }

    pub fn take_wakers(&mut self) -> Vec<Waker> {
        let entries = self.entries.iter_mut().flatten();
        entries.flat_map(|entry| [entry.reader.take(), entry.writer.take()]).flatten().collect()
    }
}
