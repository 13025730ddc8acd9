//! The file server's locks, against the host's kernel and against a second file server.

use super::*;
use crate::fuse::{SetAttr, Transfer, opcode, open_flag, set};
use crate::server::test_client::{OpenFile, TestClient};
use Kind::{Read, Write};
use sbx_protocol::shares::{CacheHint, Call};
use std::fs::{self, File};
use std::ops::Range;
use std::time::Duration;
use zerocopy::IntoBytes;

const TAKEN: Result<()> = Err(Errno::AGAIN);
/// What SQLite locks to read a database.
const SHARED_BYTES: Range<u64> = 0x4000_0002..0x4000_0200;

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::create_dir(host.0.path().join("work")).unwrap();
        host.write("file", b"content");
        host
    }

    fn open(&self, name: &str) -> File {
        let path = self.0.path().join("work").join(name);
        File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
    }

    fn write(&self, name: &str, content: &[u8]) {
        fs::write(self.0.path().join("work").join(name), content).unwrap();
    }

    fn write_database(&self, name: &str, version: u8) {
        self.write(name, &[&b"SQLite format 3\0\x10\0"[..], &[version; 2]].concat());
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
        host::conflict(&self.open(name), span(bytes), kind).unwrap().is_none()
    }
}

fn span(bytes: Range<u64>) -> Span {
    Span { start: bytes.start, end: bytes.end }
}

impl TestClient {
    fn file(&mut self, name: &str) -> OpenFile {
        self.open(&format!("0/{name}"), open_flag::WRONLY).unwrap()
    }

    fn lock(&mut self, file: OpenFile, kind: Kind, bytes: Range<u64>) -> Result<()> {
        self.server.lock((file.node, Family::Record), span(bytes), kind)
    }

    fn unlock(&mut self, file: OpenFile, bytes: Range<u64>) {
        self.server.unlock((file.node, Family::Record), span(bytes), None).unwrap();
    }

    fn read_start(&mut self, file: OpenFile) {
        self.ask(opcode::READ, file.node, &[Transfer { size: 10, ..Transfer::default() }.as_bytes()]).unwrap();
    }
}

#[test]
fn a_guests_range_is_locked_on_the_host_and_the_rest_is_free() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.file("file");
    guest.lock(file, Write, 0..10).unwrap();
    guest.unlock(file, 4..6);
    assert_eq!([0..4, 4..6, 6..10, 10..99].map(|it| host.could_lock("file", it, Read)), [false, true, false, true]);
}

#[test]
fn two_guests_share_a_read_lock_but_not_a_write_lock() {
    let host = Host::new();
    let [mut first, mut second] = ["a", "b"].map(|name| host.guest(name));
    let [one, other] = [&mut first, &mut second].map(|guest| guest.file("file"));
    first.lock(one, Read, 0..10).unwrap();
    assert_eq!([Read, Write].map(|kind| second.lock(other, kind, 5..15)), [Ok(()), TAKEN]);
    assert!(host.could_lock("file", 10..15, Read), "a lock that fails takes no part of its range");
}

#[test]
fn a_test_finds_only_locks_from_outside_the_guest() {
    let host = Host::new();
    let [mut guest, mut other] = ["a", "b"].map(|name| host.guest(name));
    let [file, others] = [&mut guest, &mut other].map(|guest| guest.file("file"));
    guest.lock(file, Write, 0..1).unwrap();
    other.lock(others, Read, 1..2).unwrap();
    let found = [0..1, 1..2, 2..3].map(|bytes| guest.server.test_lock(file.node, span(bytes), Write).unwrap());
    assert_eq!(found, [None, Some((span(1..2), Read)), None]);
}

#[test]
fn a_reader_that_becomes_a_writer_keeps_its_read_lock() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.file("file");
    guest.lock(file, Read, 0..10).unwrap();
    guest.lock(file, Write, 0..5).unwrap();
    assert!(!host.could_lock("file", 0..5, Read) && !host.could_lock("file", 5..10, Write));
}

#[test]
fn a_read_only_share_takes_no_write_lock() {
    let host = Host::new();
    let mut guest = TestClient::start(host.0.path(), "a", &["work:ro"]);
    let file = guest.file("file");
    assert_eq!([Read, Write].map(|kind| guest.lock(file, kind, 0..1)), [Ok(()), Err(Errno::BADF)]);
}

#[test]
fn flock_holds_both_ways() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let on_host = host.open("file");
    let target = (guest.file("file").node, Family::Flock);
    on_host.lock_shared().unwrap();
    assert_eq!([Read, Write].map(|kind| guest.server.lock(target, Span::WHOLE, kind)), [Ok(()), TAKEN]);
    on_host.unlock().unwrap();
    guest.server.lock(target, Span::WHOLE, Write).unwrap();
    assert!(on_host.try_lock_shared().is_err());
    guest.server.unlock(target, Span::WHOLE, None).unwrap();
    on_host.try_lock().unwrap();
}

#[test]
fn a_range_that_no_file_has_is_refused() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let file = guest.file("file");
    for (start, end) in [(1, 1), (2, 1), (0, u64::MAX)] {
        assert_eq!(guest.server.lock((file.node, Family::Record), Span { start, end }, Read), Err(Errno::INVAL));
    }
}

#[test]
fn locks_are_limited() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let [full, file] = ["full", "file"].map(|name| guest.file(name));
    guest.lock(full, Read, 0..1).unwrap();
    let table = &mut guest.server.locks.0.values_mut().next().unwrap().table;
    table.0.resize(MAX_LOCKS - 1, table.0[0]);
    assert_eq!([0..1, 2..3].map(|bytes| guest.lock(file, Read, bytes)), [Ok(()), Err(Errno::NOLCK)]);
    guest.unlock(file, 0..1);
    guest.lock(file, Read, 2..3).unwrap();
}

#[test]
fn only_one_side_can_read_a_wal_database_but_both_can_read_another() {
    let host = Host::new();
    host.write_database("wal.db", 2);
    host.write_database("rollback.db", 1);
    let [mut first, mut second] = ["a", "b"].map(|name| host.guest(name));
    for (name, expected) in [("wal.db", TAKEN), ("rollback.db", Ok(()))] {
        let [one, other] = [&mut first, &mut second].map(|guest| guest.file(name));
        first.lock(one, Read, SHARED_BYTES).unwrap();
        assert_eq!(second.lock(other, Read, SHARED_BYTES), expected, "{name}");
        assert_eq!(host.could_lock(name, SHARED_BYTES, Read), expected.is_ok(), "{name}");
        first.unlock(one, SHARED_BYTES);
        second.lock(other, Read, SHARED_BYTES).unwrap();
    }
}

#[test]
fn only_one_side_can_attach_to_a_databases_shared_memory() {
    let host = Host::new();
    let mut guest = host.guest("a");
    let files = [("encrypted.db-shm", 128), ("lock.mdb", 0), ("cache-lock", 0), ("block.mdb", 200)];
    for (name, exclusive) in files {
        let file = guest.file(name);
        guest.lock(file, Read, 0..129).unwrap();
        for byte in [0, 1, 127, 128] {
            assert_eq!(host.could_lock(name, byte..byte + 1, Read), byte != exclusive, "{name}, {byte}");
        }
    }
}

#[test]
fn a_file_with_another_hard_link_can_be_locked_to_read_but_not_to_write() {
    let host = Host::new();
    let backup = host.0.path().join("backup");
    fs::hard_link(host.0.path().join("work/file"), &backup).unwrap();
    let mut guest = host.guest("a");
    let file = guest.file("file");
    assert_eq!([Read, Write].map(|kind| guest.lock(file, kind, 0..1)), [Ok(()), Err(Errno::NOLCK)]);
    fs::remove_file(backup).unwrap();
    assert_eq!(guest.lock(file, Write, 0..1), Ok(()));
}

#[test]
fn a_file_with_another_hard_link_is_not_replaced_while_either_side_has_a_lock_on_it() {
    let host = Host::new();
    fs::hard_link(host.0.path().join("work/file"), host.0.path().join("backup")).unwrap();
    let mut guest = host.guest("a");
    let file = guest.file("file");
    let held = host.open("file");
    held.lock_shared().unwrap();
    assert_eq!(guest.write_to(file, b"new"), Err(Errno::BUSY));
    drop(held);
    guest.lock(file, Read, 0..1).unwrap();
    assert_eq!(guest.write_to(file, b"new"), Err(Errno::BUSY));
    guest.server.unlock((file.node, Family::Record), Span::WHOLE, None).unwrap();
    assert_eq!(guest.write_to(file, b"new"), Ok(()));
}

#[test]
fn both_sides_appends_reach_a_file_with_another_hard_link_at_once() {
    let host = Host::new();
    let [path, backup] = ["work/file", "backup"].map(|name| host.0.path().join(name));
    fs::hard_link(&path, &backup).unwrap();
    let mut guest = host.guest("a");
    let file = guest.file("file");
    let append = Transfer { size: 1, open_flags: open_flag::APPEND, ..Default::default() };
    for expected in ["content1", "content121"] {
        guest.ask(opcode::WRITE, file.node, &[append.as_bytes(), b"1"]).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), expected);
        std::io::Write::write_all(&mut File::options().append(true).open(&path).unwrap(), b"2").unwrap();
    }
    assert_eq!(fs::read_to_string(backup).unwrap(), "content");
}

#[test]
fn a_lock_drops_the_pages_of_a_file_that_has_changed_and_of_no_other() {
    let host = Host::new();
    host.write("same", b"content");
    // So that the times of both are old enough to go by.
    std::thread::sleep(Duration::from_millis(25));
    let mut guest = host.guest("a");
    let files = ["file", "same"].map(|name| guest.file(name));
    for file in files {
        guest.read_start(file);
    }
    host.write("file", b"CONTENT");
    assert_eq!(files.map(|file| guest.lock(file, Read, 0..1)), [Ok(()); 2]);
    let hints = guest.server.answer(Call::Sync).unwrap().hints;
    // The portable path cannot tell that nobody has so new a file mapped.
    assert_eq!(files.map(|file| hints.contains(&CacheHint::Node(file.node))), [true, sbx_host::is_portable()]);
}

/// A guest with a write lock on `file`, which also has its journal and another file open.
fn in_a_transaction(host: &Host) -> (TestClient, [OpenFile; 3]) {
    let mut guest = host.guest("a");
    let files = ["file", "file-journal", "other"].map(|name| guest.file(name));
    guest.lock(files[0], Write, 0..1).unwrap();
    (guest, files)
}

#[test]
fn a_resumed_guest_has_its_locks_again() {
    let host = Host::new();
    let (mut guest, files) = in_a_transaction(&host);
    let saved = guest.server.save().unwrap();
    drop(guest);
    let mut guest = host.resume("a", &saved);
    assert!(!host.could_lock("file", 0..1, Read));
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
    let truncation = SetAttr { valid: set::SIZE, ..SetAttr::default() };
    assert_eq!(guest.ask(opcode::SETATTR, files[0].node, &[truncation.as_bytes()]), Err(Errno::BADF));
    assert!(host.could_lock("file", 0..1, Write));
    guest.write("0/file", b"opened anew").unwrap();
}

#[test]
fn lmdb_cannot_write_its_data_once_it_has_lost_its_lock_file() {
    for (lock, data) in [("lock.mdb", "data.mdb"), ("cache-lock", "cache")] {
        let host = Host::new();
        let mut original = host.guest("a");
        let files = [lock, data, "file"].map(|name| original.file(name));
        original.lock(files[0], Read, 0..1).unwrap();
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
