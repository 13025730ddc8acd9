//! What a channel's streams share, and the task that reads its port.

use super::outbox::Outbox;
use super::table::Table;
use super::wire::{Header, Kind, STREAMS_PER_SIDE, Side, Violation};
use super::{Incoming, Port, Stream};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::thread::ThreadId;
use tokio::io::{AsyncReadExt, BufReader, ReadHalf};
use tokio::sync::{Semaphore, mpsc};
use tracing::{debug, warn};

/// For headers and small frames. Most of a large one is read straight into its own buffer.
const READ_BUFFER: usize = 8 << 10;

pub struct Connection {
    state: Mutex<State>,
    slots: Arc<Semaphore>,
}

pub struct State {
    pub table: Table,
    /// Absent once the channel has ended. Nothing is written after that, since a restored guest uses the port again.
    pub outbox: Option<Outbox>,
    /// The thread that will flush once its ready tasks have run.
    flusher: Option<ThreadId>,
}

enum Ending {
    Io(io::Error),
    Violation(Violation),
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Violation> for Ending {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

pub fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the channel is closed")
}

impl State {
    /// Queues a frame with no data, unless the channel has ended.
    pub fn push(&mut self, header: Header) {
        if let Some(outbox) = &mut self.outbox {
            outbox.push(&mut self.table, header);
        }
    }

    /// Has the channel's task end it.
    pub fn fail(&mut self, error: &io::Error) {
        debug!("cannot write to the channel: {error}");
        if let Some(outbox) = self.outbox.take() {
            outbox.on_room.wake();
        }
    }
}

/// Ends the channel, also if its task is dropped.
struct EndGuard(Arc<Connection>);

impl Drop for EndGuard {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.outbox = None;
        let tasks = state.table.take_wakers();
        drop(state);
        self.0.slots.close();
        tasks.into_iter().for_each(Waker::wake);
    }
}

impl Connection {
    pub fn start(port: Box<dyn Port>, side: Side) -> (Arc<Self>, Incoming) {
        let (reader, writer) = tokio::io::split(port);
        let state = State { table: Table::new(side), outbox: Some(Outbox::new(writer)), flusher: None };
        let connection = Arc::new(Self { state: state.into(), slots: Semaphore::new(STREAMS_PER_SIDE).into() });
        let (arrived, incoming) = mpsc::unbounded_channel();
        let guard = EndGuard(connection.clone());
        tokio::spawn(async move {
            let connection = &guard.0;
            let Err(ending) = tokio::select! {
                biased;
                ended = poll_fn(|cx| connection.poll_room(cx)) => ended,
                ended = connection.read_frames(reader, &arrived) => ended,
            };
            match ending {
                // A guest that is stopped or restored ends its channel like this, also in the middle of a frame.
                Ending::Io(error) => debug!("the channel ended: {error}"),
                Ending::Violation(how) => warn!("the channel ended, because its other side broke the protocol: {how}"),
            }
            drop(guard);
            drop(arrived);
        });
        (connection, incoming)
    }

    /// Tasks are woken only once it is released, or they would preempt its holder and then wait for it.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn open(self: &Arc<Self>) -> io::Result<Stream> {
        let slot = self.slots.clone().acquire_owned().await.map_err(|_| closed())?;
        let mut state = self.state();
        let id = state.table.open(slot).ok_or_else(closed)?;
        state.push(Header { id, kind: Kind::Open });
        self.flush_soon(state);
        Ok(Stream::new(self.clone(), id))
    }

    /// Sends the small frames once this thread's ready tasks have added theirs. It relies on no other thread, which may be busy.
    pub fn flush_soon(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if !state.outbox.as_ref().is_some_and(Outbox::needs_flush) {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return Self::flush(state) };
        let thread = std::thread::current().id();
        if state.flusher.replace(thread) != Some(thread) {
            drop(state);
            let flush = PendingFlush(self.clone());
            runtime.spawn(async move { drop(flush) });
        }
    }

    pub fn flush(mut guard: MutexGuard<'_, State>) {
        let state = &mut *guard;
        match state.outbox.as_mut().map(|outbox| outbox.flush(&mut state.table)) {
            Some(Ok(writers)) => {
                drop(guard);
                writers.into_iter().for_each(Waker::wake);
            }
            Some(Err(error)) => state.fail(&error),
            None => {}
        }
    }

    /// Writes what found the port full.
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<Result<Infallible, Ending>> {
        let mut state = self.state();
        let Some(outbox) = &mut state.outbox else { return Poll::Ready(Err(closed().into())) };
        outbox.on_room.clone_from(cx.waker());
        if outbox.is_full {
            Self::flush(state);
        }
        Poll::Pending
    }

    async fn read_frames(
        self: &Arc<Self>,
        port: ReadHalf<Box<dyn Port>>,
        arrived: &mpsc::UnboundedSender<Stream>,
    ) -> Result<Infallible, Ending> {
        let mut port = BufReader::with_capacity(READ_BUFFER, port);
        loop {
            let mut header = [0; Header::SIZE];
            port.read_exact(&mut header).await?;
            let header = Header::decode(header)?;
            let length = if let Kind::Data(length) = header.kind { length as usize } else { 0 };
            let mut data = Vec::with_capacity(length);
            let mut rest = (&mut port).take(length as u64);
            while data.len() < length {
                if rest.read_buf(&mut data).await? == 0 {
                    return Err(Ending::Io(io::ErrorKind::UnexpectedEof.into()));
                }
            }
            let tasks = {
                let mut state = self.state();
                if state.outbox.as_ref().is_some_and(Outbox::is_overgrown) {
                    return Err(Violation::NotReading.into());
                }
                state.table.receive(header, data)?
            };
            tasks.into_iter().flatten().for_each(Waker::wake);
            if header.kind == Kind::Open {
                // A stream that nobody is there to accept is dropped, which closes it.
                drop(arrived.send(Stream::new(self.clone(), header.id)));
            }
        }
    }
}

/// Flushes when it is dropped, so also if its runtime shuts down before it has run.
struct PendingFlush(Arc<Connection>);

impl Drop for PendingFlush {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.flusher = None;
        Connection::flush(state);
    }
}
