//! Keeps a database whose connections share memory to one side of the share at a time: SQLite in WAL mode, and LMDB.
//!
//! They talk through a mapped file, and a mapping does not cross the share. Each connection holds a read lock for as
//! long as it is open. So the file server holds a write lock on the host for the guest's, and whichever side comes
//! second finds the database locked.

use sbx_protocol::lock_table::Span;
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
/// How the path of a mapped file ends, and the byte that each connection locks. The first is SQLite's, and also covers
/// databases with an encrypted header. The others are LMDB's.
const CONNECTION_LOCKS: [(&str, u64); 3] = [("-shm", 128), ("/lock.mdb", 0), ("-lock", 0)];
const SIDECARS: [&str; 3] = ["-journal", "-wal", "-shm"];

/// The bytes of a SQLite database that must not be locked on both sides at once, even for reading.
pub fn wal_locks(file: &File) -> Option<Span> {
    let mut header = [0; READ_VERSION_AT + 1];
    file.read_exact_at(&mut header, 0).ok()?;
    (header.starts_with(MAGIC) && header[READ_VERSION_AT] == WAL_VERSION).then_some(DATABASE_LOCKS)
}

/// The same of a mapped file, which is known by its name.
pub fn connection_lock(path: &Path) -> Option<Span> {
    let (_, byte) = CONNECTION_LOCKS.iter().find(|(end, _)| path.as_os_str().as_bytes().ends_with(end.as_bytes()))?;
    Some(Span { start: *byte, end: byte + 1 })
}

/// Such a file is guarded by its database's locks, and whether it exists says whether a transaction must be undone.
pub fn is_sidecar(name: &[u8]) -> bool {
    SIDECARS.iter().any(|suffix| name.ends_with(suffix.as_bytes()))
}

/// The path of the database that a sidecar or a lock file belongs to. Any other path is returned as it is.
pub fn database_of(path: &Path) -> Vec<u8> {
    if path.ends_with("lock.mdb") {
        return path.with_file_name("data.mdb").as_os_str().as_bytes().into();
    }
    let path = path.as_os_str().as_bytes();
    let mut suffixes = SIDECARS.iter().chain(&["-lock"]);
    suffixes.find_map(|suffix| path.strip_suffix(suffix.as_bytes())).unwrap_or(path).into()
}
