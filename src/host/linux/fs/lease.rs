//! Finds a file's writers by asking for a lease.

use crate::fs::last_errno;
use rustix::io::Errno;
use std::fs::File;
use std::os::fd::AsRawFd;

/// See [`crate::fs::has_writer`].
#[allow(unsafe_code)]
pub fn refuses_read_lease(file: &File) -> Option<bool> {
    static IGNORE_SIGIO: std::sync::Once = std::sync::Once::new();
    // A writer who comes in the instant for which the lease is held would end this process with that signal.
    // SAFETY: to ignore a signal runs no code.
    IGNORE_SIGIO.call_once(|| _ = unsafe { libc::signal(libc::SIGIO, libc::SIG_IGN) });
    // SAFETY: the command takes a number, and touches no memory.
    let set_lease = |kind: i32| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) } == 0;
    // The kernel grants a read lease only if there is no writer.
    if set_lease(libc::F_RDLCK) {
        set_lease(libc::F_UNLCK).then_some(false)
    } else {
        (last_errno() == Errno::AGAIN).then_some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_is_found_until_it_closes_the_file() {
        let (writer, path) = tempfile::NamedTempFile::new().unwrap().into_parts();
        let reader = File::open(&path).unwrap();
        assert_eq!(refuses_read_lease(&reader), Some(true));
        drop(writer);
        assert_eq!(refuses_read_lease(&reader), Some(false));
    }
}
