//! What the server does between requests: it follows the host, finishes closed files, and tells init to fetch hints.

use super::Server;
use super::cache::Inbox;
use sbx_base::sync::lock;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

/// A change that raises no event is found within this time.
const TICK: Duration = Duration::from_millis(350);
/// A file that stays open counts as written once it has had no write for this long.
const WRITER_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// After some events, more are gathered for this long.
const PAUSE: Duration = Duration::from_millis(15);
/// The guest's requests wait for no longer than this.
const SLICE: Duration = Duration::from_micros(300);
/// If a request takes this long while the host makes edits, init is told, and keeps the guest from reading its cache.
const BLOCKED_TIMEOUT: Duration = Duration::from_millis(250);

/// Any byte on it has init fetch the hints.
pub struct Doorbell(UnixStream);

impl Doorbell {
    pub fn new(socket: UnixStream) -> std::io::Result<Self> {
        socket.set_nonblocking(true).map(|()| Self(socket))
    }

    fn ring(&self) {
        // If the socket is full, init has yet to hear an earlier one.
        let _ = (&self.0).write(&[1]);
    }
}

impl Server {
    pub(super) fn ring(&self) {
        self.doorbell.iter().for_each(|doorbell| doorbell.ring());
    }

    pub(super) fn tick(&mut self) {
        self.close_writers();
        self.review_cache();
        self.unpin_idle();
    }
}

fn lock_or_ring<'a>(server: &'a Mutex<Server>, inbox: Option<&Inbox>, doorbell: &Doorbell) -> MutexGuard<'a, Server> {
    let start = Instant::now();
    let mut has_edits = false;
    loop {
        match server.try_lock() {
            Ok(server) => return server,
            Err(TryLockError::Poisoned(_)) => return lock(server),
            Err(TryLockError::WouldBlock) => std::thread::sleep((start.elapsed() / 4).clamp(SLICE / 4, PAUSE)),
        }
        // The first events are mostly from the guest's own requests.
        has_edits |= inbox.is_some_and(Inbox::collect) && start.elapsed() > PAUSE;
        if start.elapsed() > BLOCKED_TIMEOUT && std::mem::take(&mut has_edits) {
            doorbell.ring();
        }
    }
}

/// Never returns.
pub fn run(server: &Mutex<Server>, doorbell: Doorbell) {
    let inbox = lock(server).cache.inbox.clone();
    let doorbell = Arc::new(doorbell);
    lock(server).doorbell = Some(doorbell.clone());
    let mut next_tick = Instant::now() + TICK;
    let mut next_flush = Instant::now() + WRITER_IDLE_TIMEOUT;
    loop {
        let mut server = lock_or_ring(server, inbox.as_deref(), &doorbell);
        let now = Instant::now();
        let mut outcome = server.overlay.recorder.catch_up();
        if now >= next_tick {
            next_tick = now + TICK;
            server.tick();
        }
        let is_followed = server.follow_host(Some(Instant::now() + SLICE));
        if !server.cache.hints.is_empty() {
            doorbell.ring();
        }
        // These may wait for an `undo`, whose edits the guest should hear of first.
        let can_record = (now >= next_flush || !server.closed.is_empty()) && server.overlay.recorder.is_unlocked();
        if can_record {
            outcome = outcome.and(server.finish_closed(Some(Instant::now() + SLICE)));
            if now >= next_flush {
                next_flush = now + WRITER_IDLE_TIMEOUT;
                outcome = outcome.and(server.flush_idle());
            }
        }
        if let Err(error) = outcome {
            tracing::warn!(%error, "cannot update the record of changes");
        }
        let is_done = is_followed && (server.closed.is_empty() || !can_record);
        drop(server);
        std::thread::sleep(if is_done { PAUSE } else { SLICE });
        let until_tick = next_tick.saturating_duration_since(Instant::now());
        if is_done && inbox.as_ref().is_none_or(|inbox| inbox.source.wait(until_tick).is_err()) {
            std::thread::sleep(until_tick);
        }
    }
}
