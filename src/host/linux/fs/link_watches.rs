//! The kernel's events about new hard links to a file, which its folder's watch does not get.
//!
//! They come from fanotify, whose allowance is apart from the one that the user's editor needs for inotify.
#![allow(unsafe_code)]

use crate::fs::{LinkWatchId, last_errno};
use rustix::io::Result;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null;

const HEADER_SIZE: usize = size_of::<libc::fanotify_event_metadata>();
/// In an event, after its header, a record's header and the file system's id.
const HANDLE_AT: usize = HEADER_SIZE + 4 + 8;

impl LinkWatchId {
    /// `handle` begins with a `struct file_handle`: a length, a type, and so many bytes.
    fn of(handle: &[u8]) -> Option<Self> {
        let length = u32::from_ne_bytes(*handle.first_chunk()?) as usize;
        let mut hasher = DefaultHasher::new();
        hasher.write(handle.get(4..8 + length)?);
        Some(Self(hasher.finish()))
    }
}

pub struct LinkWatches {
    pub queue: OwnedFd,
    /// How many files it should be given: half of the user's allowance.
    pub limit: usize,
}

impl LinkWatches {
    /// Fails before Linux 5.13, and in most containers.
    pub fn new() -> Result<Self> {
        let allowance = std::fs::read_to_string("/proc/sys/fs/fanotify/max_user_marks").unwrap_or_default();
        let flags = libc::FAN_CLASS_NOTIF | libc::FAN_REPORT_FID | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK;
        // SAFETY: the call takes numbers.
        let queue = match unsafe { libc::fanotify_init(flags, 0) } {
            ..0 => return Err(last_errno()),
            // SAFETY: the descriptor is new, and ours.
            queue => unsafe { OwnedFd::from_raw_fd(queue) },
        };
        Ok(Self { queue, limit: allowance.trim().parse().unwrap_or(0) / 2 })
    }

    fn mark(&self, action: u32, file: &File) -> Result<()> {
        // SAFETY: the call takes numbers, and with no path reads nothing.
        match unsafe { libc::fanotify_mark(self.queue.as_raw_fd(), action, libc::FAN_ATTRIB, file.as_raw_fd(), null()) }
        {
            0 => Ok(()),
            _ => Err(last_errno()),
        }
    }

    pub fn add(&self, file: &File) -> Result<LinkWatchId> {
        let mut handle = [0_u32; 2 + libc::MAX_HANDLE_SZ as usize / 4];
        let mut mount = 0;
        // The first is unknown before Linux 6.5. Without it, overlayfs gives no handle.
        let is_named = [libc::AT_HANDLE_FID, 0].into_iter().any(|flag| {
            handle[0] = libc::MAX_HANDLE_SZ as u32;
            let (file, path, flags) = (file.as_raw_fd(), c"".as_ptr(), libc::AT_EMPTY_PATH | flag);
            // SAFETY: the call writes to `mount`, and to `handle` no more than its first word allows.
            unsafe {
                libc::syscall(libc::SYS_name_to_handle_at, file, path, &raw mut handle, &raw mut mount, flags) == 0
            }
        });
        let id = LinkWatchId::of(handle.map(u32::to_ne_bytes).as_flattened()).filter(|_| is_named);
        let id = id.ok_or_else(last_errno)?;
        self.mark(libc::FAN_MARK_ADD, file).map(|()| id)
    }

    pub fn remove(&self, file: &File) {
        // It fails only if there is none.
        let _ = self.mark(libc::FAN_MARK_REMOVE, file);
    }

    pub fn count(&self) -> std::io::Result<usize> {
        let marks = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.queue.as_raw_fd()))?;
        Ok(marks.matches("fanotify ino:").count())
    }

    pub fn read(&self, mut each: impl FnMut(LinkWatchId)) -> bool {
        let mut has_overflowed = false;
        let mut buffer = [0; 4096];
        // The error is `AGAIN`, once all are read.
        while let Ok(length @ 1..) = rustix::io::read(&self.queue, &mut buffer) {
            let mut rest = &buffer[..length];
            while let Some(size) = rest.first_chunk().map(|size| HEADER_SIZE.max(u32::from_ne_bytes(*size) as usize))
                && let Some((event, after)) = rest.split_at_checked(size)
            {
                // Only the event of an overflow names no file.
                match event.get(HANDLE_AT..).and_then(LinkWatchId::of) {
                    Some(id) => each(id),
                    None => has_overflowed = true,
                }
                rest = after;
            }
        }
        has_overflowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_link_is_told_of_until_the_watch_is_removed() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let files = ["a", "b"].map(|name| File::create(path(name)).unwrap());
        let watches = LinkWatches::new().unwrap();
        let [a, b] = files.each_ref().map(|file| watches.add(file).unwrap());
        assert_ne!(a, b);
        watches.remove(&files[0]);
        std::fs::hard_link(path("a"), path("c")).unwrap();
        std::fs::hard_link(path("b"), path("d")).unwrap();
        let mut told = Vec::new();
        assert!(!watches.read(|id| told.push(id)));
        assert_eq!(told, [b]);
    }
}
