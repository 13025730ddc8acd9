//! Tells the file server which files have been closed after writing, many at a time. The kernel itself does not.
#![allow(unsafe_code)]

use super::device::{self, call, checked, node_of};
use crate::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sbx_protocol::shares::{Call, MAX_CLOSED};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

/// After some closes, more are gathered for this long.
const PAUSE: Duration = Duration::from_millis(20);

static EVENTS: OnceLock<OwnedFd> = OnceLock::new();
/// Held from reading events until the file server has them.
static REPORTING: Mutex<()> = Mutex::new(());
static IS_UNSETTLED: AtomicBool = AtomicBool::new(false);

fn mark(events: &OwnedFd, flags: u32, mask: u64, file: impl AsFd) -> io::Result<()> {
    let path = format!("/proc/self/fd/{}\0", file.as_fd().as_raw_fd());
    // SAFETY: the call only reads the path, which ends with a zero.
    checked(unsafe { libc::fanotify_mark(events.as_raw_fd(), flags, mask, libc::AT_FDCWD, path.as_ptr().cast()) })
        .map(drop)
}

pub(super) fn report() -> io::Result<()> {
    let flags = libc::FAN_CLASS_NOTIF | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_UNLIMITED_QUEUE;
    let open_flags = (libc::O_RDONLY | libc::O_NONBLOCK | libc::O_CLOEXEC) as u32;
    // SAFETY: the call takes numbers, and returns a new descriptor.
    let events = unsafe { OwnedFd::from_raw_fd(checked(libc::fanotify_init(flags, open_flags))?) };
    mark(&events, libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM, libc::FAN_CLOSE_WRITE, device::root()?)?;
    EVENTS.get_or_init(|| events);
    std::thread::spawn(|| {
        loop {
            if has_events(None) {
                report_now();
                std::thread::sleep(PAUSE);
            }
        }
    });
    Ok(())
}

/// Begins or ends watching a locked file for its other closes too, since any may end a lock.
pub fn watch_closes_of(file: impl AsFd, is_watched: bool) -> io::Result<()> {
    let action = if is_watched { libc::FAN_MARK_ADD } else { libc::FAN_MARK_REMOVE };
    EVENTS.get().map_or(Ok(()), |events| mark(events, action, libc::FAN_CLOSE_NOWRITE, file))
}

fn has_events(timeout: Option<&Timespec>) -> bool {
    EVENTS.get().is_some_and(|events| poll(&mut [PollFd::new(events, PollFlags::IN)], timeout) == Ok(1))
}

/// Whether [`settle`] has anything to do.
pub(super) fn has_news() -> bool {
    has_events(Some(&Timespec::default())) || IS_UNSETTLED.load(Ordering::SeqCst)
}

/// Each event brings an open descriptor, which keeps the kernel from forgetting the node.
fn read_events(events: &OwnedFd) -> io::Result<Vec<(OwnedFd, u64)>> {
    const SIZE: usize = size_of::<libc::fanotify_event_metadata>();
    let mut buffer = [0; MAX_CLOSED * SIZE];
    let length = rustix::io::read(events, &mut buffer)?;
    let read = buffer[..length].chunks_exact(SIZE).map(|bytes| {
        // SAFETY: the kernel wrote one of these, which is plain numbers, and nothing else as no more was asked for.
        unsafe { bytes.as_ptr().cast::<libc::fanotify_event_metadata>().read_unaligned() }
    });
    // SAFETY: the descriptor is new, and ours.
    Ok(read
        .filter(|event| event.fd >= 0)
        .map(|event| (unsafe { OwnedFd::from_raw_fd(event.fd) }, event.mask))
        .collect())
}

fn report_now() {
    let _reporting = lock(&REPORTING);
    IS_UNSETTLED.store(true, Ordering::SeqCst);
    let Some(events) = EVENTS.get() else { return };
    loop {
        let closed = match read_events(events) {
            Ok(closed) => closed,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            // The kernel could not open that one file, as when the host has deleted it.
            Err(_) if has_events(Some(&Timespec::default())) => continue,
            Err(_) => break,
        };
        let written = closed.iter().filter(|(_, mask)| mask & libc::FAN_CLOSE_WRITE != 0);
        let nodes = Vec::from_iter(written.filter_map(|(file, _)| node_of(file).ok()));
        if !nodes.is_empty()
            && let Err(error) = call(&Call::Closed(nodes))
        {
            tracing::warn!("cannot tell the file server of closed files: {error}");
        }
        if closed.len() < MAX_CLOSED {
            break;
        }
    }
    crate::locks::review_soon();
}

pub(super) fn settle() {
    report_now();
    let _reporting = lock(&REPORTING);
    match call(&Call::Settle) {
        Ok(answer) => super::sync_if(answer.has_more),
        Err(error) => tracing::warn!("the file server cannot finish the closed files: {error}"),
    }
    IS_UNSETTLED.store(false, Ordering::SeqCst);
}
