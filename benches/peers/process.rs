//! What a process uses, and peers that end with their part.

use rustix::process::{Resource, Rlimit, getpid, getrlimit, set_child_subreaper, setrlimit};
use std::process::{Child, Command, Stdio};

/// Linux reports CPU time in hundredths of a second.
const TICKS: f64 = 100.0;

pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap())
    }

    pub fn pid(&self) -> i32 {
        self.0.id() as i32
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub fn prepare() {
    // Most systems let a process take descriptors only from its descendants.
    set_child_subreaper(Some(getpid())).unwrap();
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

fn read(pid: i32, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap()
}

/// A file of words that each end in a zero.
pub fn words(pid: i32, file: &str) -> Vec<String> {
    read(pid, file).split_terminator('\0').map(Into::into).collect()
}

pub fn cpu_seconds(pid: i32) -> f64 {
    let line = read(pid, "stat");
    let times = line.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
    times.map(|ticks| ticks.parse::<f64>().unwrap() / TICKS).sum()
}

/// Pages that are shared, such as the program's own, count in full.
pub const RESIDENT: &str = "Rss:";
/// They are divided among the processes that share them.
pub const SHARE: &str = "Pss:";

/// The bytes of every mapping but the guest's RAM, by one of those `measure`s.
pub fn own_memory(pid: i32, measure: &str) -> f64 {
    let mut total = 0.0;
    let mut is_ram = false;
    for line in read(pid, "smaps").lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, kib, _] if name == measure && !is_ram => total += 1024.0 * kib.parse::<f64>().unwrap(),
            [first, ..] if !first.ends_with(':') => is_ram = line.contains("memfd:sbx-ram") || line.ends_with("/ram"),
            _ => {}
        }
    }
    total
}

/// The most that it had resident while `work` ran.
pub fn peak_memory(pid: i32, work: impl FnOnce()) -> f64 {
    std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
    work();
    let status = read(pid, "status");
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()).unwrap();
    1024.0 * kib.parse::<f64>().unwrap()
}

/// It must succeed.
pub fn run_quietly(command: &mut Command) {
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).status().unwrap();
    assert!(status.success(), "{command:?}: {status}");
}
