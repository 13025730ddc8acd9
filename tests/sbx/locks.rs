//! Locks between real programs on the host and in a guest.

use crate::rig::{Rig, eventually};
use crate::shared::Shared;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

/// Reads lines of a database's name and a statement, and prints each result or error.
const SQL_SHELL: &str = r#"
import sqlite3, sys
connections = {}
for line in sys.stdin:
    name, statement = line.strip().split(" ", 1)
    try:
        if statement == "close":
            connections.pop(name).close()
            print(flush=True)
            continue
        if name not in connections:
            connections[name] = sqlite3.connect(name, isolation_level=None, timeout=0)
        print(*[row[0] for row in connections[name].execute(statement)], flush=True)
    except sqlite3.Error as error:
        print(error, flush=True)
"#;

/// Adds one to a counter, in each of 150 transactions that also make the database grow.
const COUNT_UP: &str = r#"
import sqlite3, time
db = sqlite3.connect("race.db", isolation_level=None, timeout=200)
db.execute("pragma synchronous=off")
db.execute("insert into started values (1)")
while db.execute("select count(*) from started").fetchall() != [(2,)]:
    time.sleep(0.05)
for _ in range(150):
    db.execute("begin immediate")
    [(last,)] = db.execute("select count(*) from t").fetchall()
    db.execute("insert into t values (?, randomblob(500))", (last + 1,))
    db.execute("commit")
    time.sleep(0.02)
"#;

const RECORD_LOCKS: &str = r#"
import fcntl, os, signal, struct
def ofd(descriptor, command):
    fcntl.fcntl(descriptor, command, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
def on_alarm(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, on_alarm)
first, second = (os.open("records", os.O_RDWR | os.O_CREAT) for _ in "12")
ofd(first, fcntl.F_OFD_SETLK)
for wait in lambda: ofd(second, fcntl.F_OFD_SETLKW), lambda: fcntl.lockf(second, fcntl.LOCK_EX):
    signal.alarm(1)
    try:
        wait()
    except TimeoutError:
        print("interrupted")
os.close(first)
fcntl.lockf(second, fcntl.LOCK_EX)
print("locked")
"#;

const LOCKED: &str = "database is locked";

/// Each test locks files of its own.
static SANDBOX: Shared<Rig> = Shared::new(|| {
    let rig = Rig::new();
    rig.line("create shell --name box -m 512m").ok();
    rig
});

struct SqlShell {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl SqlShell {
    fn start(mut python: Command) -> Self {
        let mut process = python.args(["-c", SQL_SHELL]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn run(&mut self, line: &str) -> String {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
        let mut response = String::new();
        assert_ne!(self.output.read_line(&mut response).unwrap(), 0, "the shell has ended");
        response.trim_end().into()
    }
}

impl Drop for SqlShell {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        self.process.wait().unwrap();
    }
}

fn python_on_host(rig: &Rig) -> Command {
    let mut python = Command::new("python3");
    python.current_dir(&rig.workspace);
    python
}

fn both_sides(rig: &Rig) -> [SqlShell; 2] {
    [python_on_host(rig), rig.command(&["exec", "-i", "box", "python3"])].map(SqlShell::start)
}

#[test]
fn taking_turns_keeps_every_row() {
    let rig = &*SANDBOX.lock();
    let [mut host, mut guest] = both_sides(rig);
    host.run("turns.db create table t(x)");
    for _ in 0..10 {
        assert_eq!([&mut host, &mut guest].map(|side| side.run("turns.db insert into t values (1)")), ["", ""]);
    }
    assert_eq!([&mut host, &mut guest].map(|side| side.run("turns.db select count(*) from t")), ["20", "20"]);
    guest.run("turns.db begin immediate");
    assert_eq!(host.run("turns.db insert into t values (1)"), LOCKED);
}

#[test]
fn racing_keeps_every_row() {
    let rig = &*SANDBOX.lock();
    let mut host = SqlShell::start(python_on_host(rig));
    host.run("race.db create table started(x)");
    host.run("race.db create table t(n, filler)");
    let mut racer = python_on_host(rig).args(["-c", COUNT_UP]).spawn().unwrap();
    let in_guest = rig.sbx(&["exec", "box", "python3", "-c", COUNT_UP]);
    if in_guest.status != 0 {
        racer.kill().unwrap();
    }
    assert!(racer.wait().unwrap().success(), "{in_guest:?}");
    assert_eq!(host.run("race.db select count(distinct n) from t"), "300");
    assert_eq!(host.run("race.db pragma integrity_check"), "ok");
}

/// Adds one to a counter 60 times, under a lock that is only a folder, and replaces its file each time.
const COUNT_UNDER_A_FOLDER: &str = r#"
import os, sys, time
open(f"ready-{sys.argv[1]}", "w").close()
while not (os.path.exists("ready-host") and os.path.exists("ready-guest")):
    time.sleep(0.01)
done = 0
while done < 60:
    try:
        os.mkdir("counter.lock")
    except FileExistsError:
        continue
    with open("counter") as old, open("counter.new", "w") as new:
        new.write(str(int(old.read()) + 1))
    os.rename("counter.new", "counter")
    os.rmdir("counter.lock")
    done += 1
    time.sleep(0.01)
"#;

#[test]
fn racing_under_a_lock_folder_loses_no_update() {
    let rig = &*SANDBOX.lock();
    rig.write("counter", "0");
    let mut racer = python_on_host(rig).args(["-c", COUNT_UNDER_A_FOLDER, "host"]).spawn().unwrap();
    let in_guest = rig.sbx(&["exec", "box", "python3", "-c", COUNT_UNDER_A_FOLDER, "guest"]);
    if in_guest.status != 0 {
        racer.kill().unwrap();
    }
    assert!(racer.wait().unwrap().success(), "{in_guest:?}");
    assert_eq!(rig.read("counter"), "120");
}

#[test]
fn the_second_side_of_a_wal_database_is_refused() {
    let rig = &*SANDBOX.lock();
    let [mut host, mut guest] = both_sides(rig);
    assert_eq!(guest.run("wal.db pragma journal_mode=wal"), "wal");
    guest.run("wal.db create table t(who)");
    assert_eq!(guest.run("./wal.db insert into t values ('guest')"), "");
    assert_eq!(host.run("wal.db insert into t values ('refused')"), LOCKED);
    guest.run("wal.db close");
    guest.run("./wal.db close");
    assert_eq!(host.run("wal.db insert into t values ('host')"), "");
    assert_eq!(guest.run("wal.db insert into t values ('refused')"), LOCKED);
    host.run("wal.db close");
    assert_eq!(guest.run("wal.db select who from t"), "guest host");
}

#[test]
fn a_signal_ends_a_wait() {
    let rig = &*SANDBOX.lock();
    let held = File::create(rig.workspace.join("held")).unwrap();
    held.lock().unwrap();
    let script = "flock -w 1 held true || echo $?; timeout -s KILL 1 flock held true || echo $?; flock free echo free";
    assert_eq!(rig.sh(script).ok(), "1\n137\nfree\n");
    assert_eq!(rig.sbx(&["exec", "box", "python3", "-c", RECORD_LOCKS]).ok(), "interrupted\ninterrupted\nlocked\n");
}

/// Holds each kind of lock, and never unlocks.
const HOLD_ALL: &str = r#"
import fcntl, os, struct, time
posix, ofd, whole = (os.open(name, os.O_RDWR) for name in ("posix", "ofd", "whole"))
fcntl.lockf(posix, fcntl.LOCK_EX)
fcntl.fcntl(ofd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
fcntl.flock(whole, fcntl.LOCK_EX)
open("has-all", "w").close()
time.sleep(600)
"#;

/// Prints which of those it could take.
const TRY_ALL: &str = r#"
import fcntl, os
for name, lock in ("posix", fcntl.lockf), ("ofd", fcntl.lockf), ("whole", fcntl.flock):
    try:
        lock(os.open(name, os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
        print(name)
    except BlockingIOError:
        pass
"#;

#[test]
fn a_killed_programs_locks_end_on_both_sides() {
    let rig = &*SANDBOX.lock();
    rig.host("touch posix ofd whole");
    let on_host = || String::from_utf8(python_on_host(rig).args(["-c", TRY_ALL]).output().unwrap().stdout).unwrap();
    let in_guest = || rig.sbx(&["exec", "box", "python3", "-c", TRY_ALL]).ok();
    rig.sbx(&["exec", "-d", "box", "python3", "-c", HOLD_ALL]).ok();
    eventually("the guest has its locks", || rig.workspace.join("has-all").exists());
    assert_eq!([in_guest(), on_host()], ["", ""]);
    rig.sh("pkill -KILL -f '^python3 .*has-all'").ok();
    eventually("the host can have them", || on_host() == "posix\nofd\nwhole\n");
    assert_eq!([in_guest(), on_host()], ["posix\nofd\nwhole\n"; 2]);
}

#[test]
fn a_test_for_a_lock_finds_the_hosts() {
    let rig = &*SANDBOX.lock();
    let held = File::create(rig.workspace.join("tested")).unwrap();
    let script = "import fcntl, struct
wanted = struct.pack('hhqqi4x', fcntl.F_RDLCK, 0, 3, 4, 0)
print(struct.unpack('hhqqi4x', fcntl.fcntl(open('tested'), fcntl.F_GETLK, wanted)))";
    let test = || rig.sbx(&["exec", "box", "python3", "-c", script]).ok();
    assert_eq!(test(), "(2, 0, 3, 4, 0)\n");
    rustix::fs::fcntl_lock(&held, rustix::fs::FlockOperation::LockExclusive).unwrap();
    assert_eq!(test(), "(1, 0, 0, 0, 0)\n");
}

#[test]
fn a_pause_keeps_the_state_of_every_lock() {
    let rig = &*SANDBOX.lock();
    let [outer, inner] = ["outer", "inner"].map(|name| File::create(rig.workspace.join(name)).unwrap());
    inner.lock().unwrap();
    rig.line("exec -d box flock outer flock inner touch got-both").ok();
    let is_waiting = "grep -qs '^73 ' /proc/$(pgrep -f '^flock inner')/syscall";
    eventually("the guest waits for the inner lock", || rig.sh(&format!("sudo {is_waiting}")).status == 0);
    rig.line("pause box").ok();
    rig.sh("test ! -e got-both").ok();
    assert!(outer.try_lock().is_err());
    drop(inner);
    eventually("the guest gets the inner lock", || rig.workspace.join("got-both").exists());
    eventually("the guest drops the outer lock", || outer.try_lock().is_ok());
}
