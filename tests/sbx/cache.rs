//! What a guest sees of the host's edits, though it keeps the share in its cache.

use crate::rig::{self, Rig};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

/// Prints what it sees, for each line of input. Meanwhile it goes on looking, so that its requests race the edits. It
/// starts no command, since each of those would first have the guest catch up.
const OBSERVER: &str = r#"
import json, mmap, os, sys, threading, time
def attempt(action, path):
    try:
        return action(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
def read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read().decode()
def view():
    files = {path: attempt(read, path) for path in FILES}
    return files | {path: attempt(lambda path: sorted(os.listdir(path)), path) for path in FOLDERS}
def race():
    while True:
        try:
            view()
        except OSError:
            pass
        time.sleep(0.02)
FOLDERS = ["one", "two"]
FILES = [f"{folder}/{name}" for folder in FOLDERS for name in "abcd"]
kept = os.open("kept", os.O_RDONLY)
mapped = mmap.mmap(kept, 0, prot=mmap.PROT_READ)
threading.Thread(target=race, daemon=True).start()
for line in sys.stdin:
    if line.strip() == "many":
        seen = sorted({read(f"many/{name}") for name in sorted(os.listdir("many"), reverse=True)})
    else:
        seen = view() | {"kept": [mapped[:].decode(), os.pread(kept, 99, 0).decode()]}
    print(json.dumps(seen), flush=True)
"#;

const FOLDERS: [&str; 2] = ["one", "two"];
const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const MANY: usize = 1500;
/// The promise.
const SECOND: Duration = Duration::from_secs(1);

struct Observer {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Observer {
    fn start(rig: &Rig) -> Self {
        let mut command = rig.command(&["exec", "-i", "box", "python3", "-c", OBSERVER]);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn sees(&mut self, what: &str) -> Value {
        writeln!(self.process.stdin.as_ref().unwrap(), "{what}").unwrap();
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        self.process.wait().unwrap();
    }
}

fn hosts_view(rig: &Rig) -> Value {
    let read = |path: &str| fs::read_to_string(rig.workspace.join(path)).ok();
    let mut view = json!({ "kept": [read("kept"), read("kept")] });
    for folder in FOLDERS {
        let names = NAMES.iter().filter(|name| rig.workspace.join(folder).join(name).exists());
        view[folder] = json!(rig.workspace.join(folder).exists().then(|| Vec::from_iter(names)));
        for path in NAMES.map(|name| format!("{folder}/{name}")) {
            view[&path] = json!(read(&path));
        }
    }
    view
}

/// Files that the host keeps open or mapped, and writes to again and again.
#[derive(Default)]
struct Writers {
    open: Vec<File>,
    mapped: Vec<MmapRegion>,
}

/// All content has one length, so that no size gives an edit away.
fn edit(rig: &Rig, random: &mut TestRng, writers: &mut Writers) {
    let mut pick = |count: usize| random.next_u32() as usize % count;
    let text = format!("{:08}", pick(100_000_000));
    let [folder, other_folder] = [pick(2), pick(2)].map(|index| rig.workspace.join(FOLDERS[index]));
    let path = if pick(8) == 0 { rig.workspace.join("kept") } else { folder.join(NAMES[pick(4)]) };
    let [name, other] = [&folder, &other_folder].map(|folder| folder.join(NAMES[pick(4)]));
    let open = || File::options().read(true).write(true).open(&path);
    let outside = rig.root.join("outside");
    // Many of these fail, since their file or folder is not there.
    let _ = match pick(16) {
        0 | 1 => open().and_then(|file| file.write_all_at(text.as_bytes(), 0)),
        2 => open().and_then(|file| {
            let modified = file.metadata()?.modified()?;
            file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_modified(modified))
        }),
        3..=5 => fs::create_dir_all(&folder).and_then(|()| fs::write(&name, text)),
        6 => fs::write(rig.workspace.join("new"), text).and_then(|()| fs::rename(rig.workspace.join("new"), name)),
        7 => fs::rename(name, other),
        8 => fs::remove_file(name),
        9 if pick(3) == 0 => fs::remove_dir_all(&other_folder).and_then(|()| fs::rename(folder, other_folder)),
        9 => fs::remove_file(&outside).or_else(|_| fs::hard_link(name, &outside)),
        10 => open().map(|file| writers.open.push(file)),
        11 => open().map(|file| writers.mapped.push(MmapRegion::from_file(FileOffset::new(file, 0), 8).unwrap())),
        12 => {
            writers.open.pop();
            writers.mapped.pop();
            Ok(())
        }
        _ => {
            writers.open.iter().for_each(|file| file.write_all_at(text.as_bytes(), 0).unwrap());
            writers.mapped.iter().for_each(|map| map.as_volatile_slice().write_slice(text.as_bytes(), 0).unwrap());
            File::options().write(true).open(outside).and_then(|file| file.write_all_at(text.as_bytes(), 0))
        }
    };
}

fn write_many(rig: &Rig, text: &str) {
    (0..MANY).for_each(|number| rig.write(&format!("many/{number}"), text));
}

/// The file server is stopped meanwhile, or it would keep up.
fn overflow_the_watcher(rig: &Rig, work: impl FnOnce()) {
    let queue_size: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    let file_server = rig.pids("box")[2];
    rig::kill(file_server, Signal::STOP);
    for number in 0..=queue_size {
        File::open(rig.workspace.join(format!("many/{}", number % 2))).unwrap();
    }
    work();
    rig::kill(file_server, Signal::CONT);
}

fn nothing_is_stale_after_a_second(transport: &str, seed: u8) {
    let rounds = std::env::var("SBX_TEST_CACHE_ROUNDS").map_or(12, |count| count.parse().unwrap());
    let mut rig = Rig::new();
    rig.env.extend([("SBX_SHARE_TRANSPORT", transport.into()), ("SBX_LOG", "debug".into())]);
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let mut writers = Writers::default();
    for path in ["kept", "one/a", "one/b", "two/a"] {
        rig.write(path, "at first");
    }
    // One mapping is there before the guest, and so before any watch.
    let early = File::options().read(true).write(true).open(rig.workspace.join("one/a")).unwrap();
    writers.mapped.push(MmapRegion::from_file(FileOffset::new(early, 0), 8).unwrap());
    write_many(&rig, "before");
    rig.line("create shell --name box -m 512m").ok();
    let mut observer = Observer::start(&rig);
    assert_eq!(observer.sees("all"), hosts_view(&rig));

    for round in 0..rounds {
        for _ in 0..12 {
            edit(&rig, &mut random, &mut writers);
            std::thread::sleep(Duration::from_millis((random.next_u32() % 40).into()));
        }
        std::thread::sleep(SECOND);
        assert_eq!(observer.sees("all"), hosts_view(&rig), "round {round}");
    }

    assert_eq!(observer.sees("many"), json!(["before"]));
    overflow_the_watcher(&rig, || {
        write_many(&rig, "during");
        rig.write(&format!("many/{MANY}"), "one more");
        (0..30).for_each(|_| edit(&rig, &mut random, &mut writers));
    });
    std::thread::sleep(SECOND);
    assert_eq!([observer.sees("all"), observer.sees("many")], [hosts_view(&rig), json!(["during", "one more"])]);
    // The portable path has no events to lose.
    assert_eq!(rig.line("logs --system box").ok().contains("events have overflowed"), !sbx_host::is_portable());
}

#[test]
fn nothing_is_stale_after_a_second_over_virtio_fs() {
    nothing_is_stale_after_a_second("virtio-fs", 1);
}

#[test]
fn nothing_is_stale_after_a_second_over_the_relay() {
    nothing_is_stale_after_a_second("relay", 2);
}
