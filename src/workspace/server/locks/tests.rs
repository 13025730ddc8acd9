//! The file server's locks, against the host's kernel and against a second file server.

use super::*;
use crate::fuse::lock_type::{READ, UNLOCK, WRITE};
use crate::fuse::open_flag::{RDONLY, RDWR};
use crate::fuse::{AttrOut, DIRECT_IO, LOCK_IS_FLOCK, SetAttr, set};
use crate::server::test_client::{OpenFile, TestClient};
use std::fs::{self, File};
use std::ops::Range;
use std::time::{Duration, SystemTime};
use zerocopy::{FromBytes, IntoBytes};

const WAITS: Result<()> = Err(Errno::INPROGRESS);
const TAKEN: Result<()> = Err(Errno::AGAIN);
/// What SQLite locks to read a database.
const SHARED_BYTES: Range<u64> = 0x4000_0002..0x4000_0200;

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::create_dir(host.0.path().join("work")).unwrap();
        host.write_long_ago("file", b"content");
        host
    }

    fn open(&self, name: &str) -> File {
        let path = self.0.path().join("work").join(name);
        File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
    }

    fn write(&self, name: &str, content: &[u8]) {
        fs::write(self.0.path().join("work").join(name), content).unwrap();
    }

    fn write_long_ago(&self, name: &str, content: &[u8]) {
        self.write(name, content);
        self.open(name).set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1)).unwrap();
    }

    fn write_database(&self, name: &str, version: u8) {
        self.write_long_ago(name, &[&b"SQLite format 3\0\x10\0"[..], &[version; 2]].concat());
    }

    fn guest(&self, name: &str) -> TestClient {
        TestClient::start(self.0.path(), name, &["work"])
    }

    fn resume(&self, name: &str, saved: &[u8]) -> TestClient {
        let mut guest = self.guest(name);
        guest.server.load(saved).unwrap();
        guest
    }

    fn could_lock(&self, name: &str, bytes: Range<u64>, kind: Kind) -> bool {
        host::conflict(&self.open(name), Span { start: bytes.start, end: bytes.end }, kind).unwrap().is_none()
    }
}

fn request(file: OpenFile, owner: u64, kind: u32, bytes: Range<u64>) -> LockIn {
    let lock = FileLock { first: bytes.start, last: bytes.end - 1, kind, pid: owner as u32 };
    LockIn { handle: file.handle, owner, lock, ..LockIn::default() }
}

impl TestClient {
    fn lock(&mut self, file: OpenFile, owner: u64, kind: u32, bytes: Range<u64>) -> Result<()> {
        self.ask(opcode::SETLK, file.node, &[request(file, owner, kind, bytes).as_bytes()]).map(drop)
    }

    /// The owner's number is its thread's too.
    fn wait_for_lock(&mut self, file: OpenFile, owner: u64, bytes: Range<u64>) -> Result<()> {
        let header = InHeader { opcode: opcode::SETLKW, node: file.node, thread: owner as u32, ..InHeader::default() };
        self.send(header, &[request(file, owner, WRITE, bytes).as_bytes()]).map(drop)
    }

    fn flock(&mut self, file: OpenFile, kind: u32) -> Result<()> {
        let request = LockIn { flags: LOCK_IS_FLOCK, ..request(file, 0, kind, 0..1) };
        self.ask(opcode::SETLK, file.node, &[request.as_bytes()]).map(drop)
    }

    fn late_errors(&mut self) -> Vec<i32> {
        self.server.retry_waits();
        self.server.take_late_replies().iter().map(|(_, reply)| -reply.error).collect()
    }

    fn attributes(&mut self, file: OpenFile) -> AttrOut {
        AttrOut::read_from_bytes(&self.ask(opcode::GETATTR, file.node, &[]).unwrap()).unwrap()
    }
}

#[test]
fn a_guests_range_is_locked_on_the_host_and_the_rest_is_free() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDWR).unwrap();
    guest.lock(file, 1, WRITE, 0..10).unwrap();
    guest.lock(file, 1, UNLOCK, 4..6).unwrap();
    assert_eq!(
        [0..4, 4..6, 6..10, 10..99].map(|it| host.could_lock("file", it, Kind::Read)),
        [false, true, false, true]
    );
}

#[test]
fn two_guests_share_a_read_lock_but_not_a_write_lock() {
    let host = Host::new();
    let mut first = host.guest("a");
    let mut second = host.guest("b");
    let one = first.open("0/file", RDWR).unwrap();
    let other = second.open("0/file", RDWR).unwrap();
    first.lock(one, 1, READ, 0..10).unwrap();
    assert_eq!([READ, WRITE].map(|kind| second.lock(other, 1, kind, 5..15)), [Ok(()), TAKEN]);
    assert!(host.could_lock("file", 10..15, Kind::Read), "a lock that fails takes no part of its range");
}

#[test]
fn a_test_names_a_holder_in_the_guest_but_not_one_outside() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let mut other = host.guest("b");
    let file = guest.open("0/file", RDWR).unwrap();
    let others = other.open("0/file", RDWR).unwrap();
    guest.lock(file, 7, WRITE, 0..1).unwrap();
    other.lock(others, 8, READ, 1..2).unwrap();
    let found = [0..1, 1..2, 2..3].map(|bytes| guest.server.test_lock(&request(file, 1, WRITE, bytes)).unwrap());
    assert_eq!(found.map(|lock| lock.kind), [WRITE, READ, UNLOCK]);
    assert_eq!((found[0].pid, found[1].pid), (7, 0));
}

#[test]
fn a_reader_can_become_a_writer_through_another_descriptor() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let reading = guest.open("0/file", RDONLY).unwrap();
    let writing = guest.open("0/file", RDWR).unwrap();
    guest.lock(reading, 1, READ, 0..10).unwrap();
    assert_eq!(guest.lock(reading, 1, WRITE, 0..5), Err(Errno::BADF));
    guest.lock(writing, 1, WRITE, 0..5).unwrap();
    assert!(!host.could_lock("file", 0..5, Kind::Read) && !host.could_lock("file", 5..10, Kind::Write));
}

#[test]
fn closing_ends_the_locks_of_a_process_and_the_last_close_those_of_the_open_file() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDWR).unwrap();
    let process = 1;
    let description = 2;
    guest.lock(file, process, WRITE, 0..1).unwrap();
    guest.lock(file, description, WRITE, 1..2).unwrap();
    guest.flush(file, process).unwrap();
    assert_eq!([0..1, 1..2].map(|bytes| host.could_lock("file", bytes, Kind::Write)), [true, false]);
    guest.release(file);
    assert!(host.could_lock("file", 1..2, Kind::Write));
}

#[test]
fn flock_holds_both_ways_until_the_file_is_released() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let on_host = host.open("file");
    let file = guest.open("0/file", RDONLY).unwrap();
    on_host.lock_shared().unwrap();
    assert_eq!([READ, WRITE].map(|kind| guest.flock(file, kind)), [Ok(()), TAKEN]);
    on_host.unlock().unwrap();
    guest.flock(file, WRITE).unwrap();
    assert!(on_host.try_lock_shared().is_err());
    guest.release(file);
    on_host.try_lock().unwrap();
}

#[test]
fn a_wait_holds_up_no_other_request_and_ends_with_the_lock() {
    let host = Host::new();
    let mut holder = host.guest("a");
    let mut guest = host.guest("b");
    let held = holder.open("0/file", RDWR).unwrap();
    let file = guest.open("0/file", RDWR).unwrap();
    holder.lock(held, 1, WRITE, 0..1).unwrap();
    assert_eq!(guest.wait_for_lock(file, 1, 0..1), WAITS);
    guest.write("0/other", b"served").unwrap();
    assert_eq!(guest.late_errors(), [0; 0]);
    holder.release(held);
    assert_eq!(guest.late_errors(), [0]);
    assert!(!host.could_lock("file", 0..1, Kind::Read));
}

#[test]
fn the_second_report_of_a_signal_ends_that_threads_wait() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDWR).unwrap();
    guest.lock(file, 1, WRITE, 0..1).unwrap();
    assert_eq!([2, 3].map(|thread| guest.wait_for_lock(file, thread, 0..1)), [WAITS; 2]);
    let header = InHeader { opcode: opcode::STATFS, gid: sbx_protocol::group_for_signal(2), ..InHeader::default() };
    for expected in [&[][..], &[crate::fuse::errors::to_wire(Errno::INTR)], &[]] {
        guest.send(header, &[]).unwrap();
        assert_eq!(guest.late_errors(), expected);
    }
}

#[test]
fn a_wait_that_would_never_end_is_refused() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDWR).unwrap();
    guest.lock(file, 1, WRITE, 0..1).unwrap();
    guest.lock(file, 2, WRITE, 1..2).unwrap();
    assert_eq!(guest.wait_for_lock(file, 1, 1..2), WAITS);
    assert_eq!([3, 2].map(|owner| guest.wait_for_lock(file, owner, 0..1)), [WAITS, Err(Errno::DEADLK)]);
}

#[test]
fn waits_are_limited() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDWR).unwrap();
    guest.lock(file, 0, WRITE, 0..1).unwrap();
    assert!((1..=256).all(|owner| guest.wait_for_lock(file, owner, 0..1) == WAITS));
    assert_eq!(guest.wait_for_lock(file, 257, 0..1), Err(Errno::NOLCK));
}

#[test]
fn locks_are_limited() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDWR).unwrap();
    guest.lock(file, 0, READ, 0..1).unwrap();
    let table = &mut guest.server.locks.files.values_mut().next().unwrap().table;
    table.0.resize(MAX_LOCKS - 1, table.0[0]);
    assert_eq!([1, 2].map(|owner| guest.lock(file, owner, READ, 0..1)), [Ok(()), Err(Errno::NOLCK)]);
    guest.lock(file, 1, UNLOCK, 0..1).unwrap();
    guest.lock(file, 2, READ, 0..1).unwrap();
}

#[test]
fn only_one_side_can_read_a_wal_database_but_both_can_read_another() {
    let host = Host::new();
    host.write_database("wal.db", 2);
    host.write_database("rollback.db", 1);
    let mut first = host.guest("a");
    let mut second = host.guest("b");
    for (name, expected) in [("wal.db", TAKEN), ("rollback.db", Ok(()))] {
        let path = format!("0/{name}");
        let one = first.open(&path, RDONLY).unwrap();
        let other = second.open(&path, RDWR).unwrap();
        assert_eq!([1, 2].map(|process| first.lock(one, process, READ, SHARED_BYTES)), [Ok(()); 2]);
        assert_eq!(second.lock(other, 1, READ, SHARED_BYTES), expected, "{name}");
        assert_eq!(host.could_lock(name, SHARED_BYTES, Kind::Read), expected.is_ok(), "{name}");
        first.release(one);
        second.lock(other, 1, READ, SHARED_BYTES).unwrap();
    }
}

#[test]
fn only_one_side_can_attach_to_a_databases_shared_memory() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let files = [("encrypted.db-shm", 128), ("lock.mdb", 0), ("cache-lock", 0), ("block.mdb", 200)];
    for (name, exclusive) in files {
        let file = guest.open(&format!("0/{name}"), RDWR).unwrap();
        guest.lock(file, 1, READ, 0..129).unwrap();
        for byte in [0, 1, 127, 128] {
            assert_eq!(host.could_lock(name, byte..byte + 1, Kind::Read), byte != exclusive, "{name}, {byte}");
        }
    }
}

#[test]
fn a_file_with_another_hard_link_can_be_locked_to_read_but_not_to_write() {
    let host = Host::new();
    let backup = host.0.path().join("backup");
    fs::hard_link(host.0.path().join("work/file"), &backup).unwrap();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDWR).unwrap();
    assert_eq!([READ, WRITE].map(|kind| guest.lock(file, 1, kind, 0..1)), [Ok(()), Err(Errno::NOLCK)]);
    fs::remove_file(backup).unwrap();
    assert_eq!(guest.lock(file, 1, WRITE, 0..1), Ok(()));
}

#[test]
fn a_lock_is_put_off_while_the_guest_trusts_stale_attributes() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDWR).unwrap();
    host.write("file", b"longer content");
    assert_eq!(guest.lock(file, 1, READ, 0..1), WAITS);
    assert!(host.could_lock("file", 0..1, Kind::Write), "the host does not wait meanwhile");
    assert_eq!(guest.attributes(file).valid_seconds, 0);
    assert_eq!(guest.late_errors(), [0]);
}

#[test]
fn a_lock_drops_the_pages_of_a_file_whose_time_may_hide_a_write() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let old = guest.open("0/file", RDWR).unwrap();
    let fresh = guest.open("0/fresh", RDWR).unwrap();
    let is_dropped = [fresh, old].map(|file| {
        let before = guest.attributes(file).attr.nanoseconds[1];
        guest.lock(file, 1, READ, 0..1).unwrap();
        guest.attributes(file).attr.nanoseconds[1] != before
    });
    assert_eq!(is_dropped, [true, false]);
}

#[test]
fn a_file_that_grew_on_the_host_is_read_past_the_cache() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.open("0/file", RDONLY).unwrap();
    host.write("file", b"longer content");
    let reply = guest.ask(opcode::OPEN, file.node, &[[0u32; 2].as_bytes()]).unwrap();
    let flags = [file.flags, fuse::OpenOut::read_from_bytes(&reply).unwrap().flags];
    assert_eq!(flags.map(|flags| flags & DIRECT_IO), [0, DIRECT_IO]);
}

#[test]
fn the_guest_never_remembers_that_a_journal_is_missing() {
    let host = Host::new();
    let mut guest = host.guest("a");
    assert_eq!(["0/db-journal", "0/db"].map(|path| guest.look_up(path).valid_seconds[0]), [0, 1]);
}

/// A guest with a write lock on `file`, which also has its journal and another file open.
fn in_a_transaction(host: &Host) -> (TestClient, [OpenFile; 3]) {
    let mut guest = host.guest("a");
    let files = ["0/file", "0/file-journal", "0/other"].map(|path| guest.open(path, RDWR).unwrap());
    guest.lock(files[0], 1, WRITE, 0..1).unwrap();
    (guest, files)
}

#[test]
fn a_resumed_guest_has_its_locks_again() {
    let host = Host::new();
    let (mut guest, files) = in_a_transaction(&host);
    let saved = guest.server.save().unwrap();
    drop(guest);
    let mut guest = host.resume("a", &saved);
    assert!(!host.could_lock("file", 0..1, Kind::Read));
    assert_eq!(files.map(|file| guest.write_to(file, b"x")), [Ok(()); 3]);
}

#[test]
fn a_file_that_changed_during_a_pause_cannot_be_written_under_the_old_lock() {
    let host = Host::new();
    let (mut guest, files) = in_a_transaction(&host);
    let saved = guest.server.save().unwrap();
    drop(guest);
    host.write("file", b"the host's commit");
    let mut guest = host.resume("a", &saved);
    assert_eq!(files.map(|file| guest.write_to(file, b"x")), [Err(Errno::BADF), Err(Errno::BADF), Ok(())]);
    let truncation = SetAttr { valid: set::SIZE | set::HANDLE, handle: files[0].handle, ..SetAttr::default() };
    assert_eq!(guest.ask(opcode::SETATTR, files[0].node, &[truncation.as_bytes()]), Err(Errno::BADF));
    assert!(host.could_lock("file", 0..1, Kind::Write));
}

#[test]
fn lmdb_cannot_write_its_data_once_it_has_lost_its_lock_file() {
    for (lock, data) in [("lock.mdb", "data.mdb"), ("cache-lock", "cache")] {
        let host = Host::new();
        let mut original = host.guest("a");
        let files = [lock, data, "file"].map(|name| original.open(&format!("0/{name}"), RDWR).unwrap());
        original.lock(files[0], 1, READ, 0..1).unwrap();
        let mut fork = host.resume("b", &original.server.save().unwrap());
        assert_eq!(files.map(|file| fork.write_to(file, b"x")), [Err(Errno::BADF), Err(Errno::BADF), Ok(())]);
    }
}

#[test]
fn a_fork_cannot_write_under_its_originals_lock() {
    let host = Host::new();
    let (mut original, [file, ..]) = in_a_transaction(&host);
    let mut fork = host.resume("b", &original.server.save().unwrap());
    assert_eq!([&mut fork, &mut original].map(|guest| guest.write_to(file, b"x")), [Err(Errno::BADF), Ok(())]);
}
