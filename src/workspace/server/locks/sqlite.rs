//! Keeps a SQLite database in WAL mode to one side of the share at a time.
//!
//! Its connections talk through a mapped `-shm` file, and a mapping does not cross the share. Each connection holds
//! a read lock for as long as it is open. So the file server holds a write lock on the host for the guest's, and
//! whichever side comes second is told that the database is locked.

use super::table::Span;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

const MAGIC: &[u8] = b"SQLite format 3\0";
/// In the header: the format version that a reader needs.
const READ_VERSION_AT: usize = 19;
const WAL_VERSION: u8 = 2;
/// A database's pending, reserved and shared bytes.
const DATABASE_LOCKS: Span = Span { start: 0x4000_0000, end: 0x4000_0200 };
/// The byte of a `-shm` file that each connection locks. It also covers databases with an encrypted header.
const CONNECTION_LOCK: Span = Span { start: 128, end: 129 };
const SIDECARS: [&str; 3] = ["-journal", "-wal", "-shm"];

/// The bytes of a file that must not be locked on both sides at once, even for reading.
pub fn exclusive_span(file: &File, is_shm: bool) -> Option<Span> {
    if is_shm {
        return Some(CONNECTION_LOCK);
    }
    let mut header = [0; READ_VERSION_AT + 1];
    file.read_exact_at(&mut header, 0).ok()?;
    (header.starts_with(MAGIC) && header[READ_VERSION_AT] == WAL_VERSION).then_some(DATABASE_LOCKS)
}

pub fn is_shm(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"-shm")
}

/// Such a file is guarded by its database's locks, and whether it exists says whether a transaction must be undone.
pub fn is_sidecar(name: &[u8]) -> bool {
    SIDECARS.iter().any(|suffix| name.ends_with(suffix.as_bytes()))
}

/// The path of a sidecar's database. Any other path is returned as it is.
pub fn database_of(path: &Path) -> Vec<u8> {
    let path = path.as_os_str().as_bytes();
    SIDECARS.iter().find_map(|suffix| path.strip_suffix(suffix.as_bytes())).unwrap_or(path).into()
}
