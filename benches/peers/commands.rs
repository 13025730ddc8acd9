//! What everyday commands take, and what sandboxes cost while they wait.

use crate::figures::{Must, Unit, compare, in_guest, interleave, seconds, state};
use crate::process::{self, run_quietly};
use crate::qemu::Qemu;
use crate::rig::{self, Rig};
use crate::tools;
use std::process::Command;
use std::time::Duration;

pub const IDLE: usize = 20;
const LISTED: usize = 50;
pub const WATCHED: Duration = Duration::from_secs(30);
const MIB: f64 = (1 << 20) as f64;
pub const MOST_IDLE_MEMORY: f64 = 80.0 * MIB;

/// `srt true`, and its name.
fn srt(rig: &Rig) -> (Command, String) {
    let srt = tools::srt();
    let path = format!("{}:{}", std::env::var("PATH").unwrap(), tools::from_debian().display());
    let settings = r#"{"network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []}}"#;
    rig.write("../.srt-settings.json", settings);
    let mut command = Command::new(&srt);
    command.arg("true").current_dir(&rig.workspace).env("HOME", &rig.root).env("PATH", path);
    (command, format!("`srt true` {}", tools::version(&srt)))
}

pub fn start() {
    let rig = Rig::new();
    let qemu = Qemu::find();
    let (mut srt, peer) = srt(&rig);
    let [[restored, cold, bare, unsandboxed]] = interleave(9, |side| {
        [match side {
            0 => seconds(|| rig.line("run shell --rm -- -c true").ok()),
            1 => seconds(|| rig.line("run shell --rm --cold -- -c true").ok()),
            2 => seconds(|| run_quietly(&mut qemu.bare())),
            _ => seconds(|| run_quietly(&mut srt)),
        }]
    });
    let work = in_guest("`sbx run shell --rm -- -c true`");
    compare(&work, &restored, (&peer, &unsandboxed), Unit::Seconds, Must::AtMost(1.0));
    compare(&work, &restored, ("with `--cold`", &cold), Unit::Seconds, Must::Nothing);
    compare(&work, &restored, ("that kernel alone in QEMU", &bare), Unit::Seconds, Must::Nothing);
}

pub fn exec() {
    let rig = Rig::new();
    let (srt, peer) = srt(&rig);
    rig.line("create shell --name box").ok();
    let mut commands = [rig.command(&["exec", "box", "true"]), srt];
    let [[ours, theirs]] = interleave(15, |side| [seconds(|| run_quietly(&mut commands[side]))]);
    compare(&in_guest("`sbx exec NAME true`"), &ours, (&peer, &theirs), Unit::Seconds, Must::AtMost(1.0));
}

fn list(rig: &Rig) {
    let mut commands = [rig.command(&["ls"]), rig.command(&["version"]), Command::new("git")];
    commands[2].arg("status").current_dir(&rig.workspace);
    assert_eq!(rig.line("ls -q").ok().lines().count(), LISTED);
    let [[ls, version, git]] = interleave(51, |side| [seconds(|| run_quietly(&mut commands[side]))]);
    for (work, ours) in
        [(format!("`sbx ls` of {LISTED} sandboxes, {IDLE} running"), ls), ("`sbx version`".into(), version)]
    {
        compare(&work, &ours, ("`git status`", &git), Unit::Seconds, Must::AtMost(5.0));
    }
}

pub fn memory_of_running(rig: &Rig) -> Vec<f64> {
    let stats = rig.json("stats");
    let running = stats.as_array().unwrap().iter().filter(|row| row["status"] == "running");
    running.map(|row| row["memory_bytes"].as_f64().unwrap()).collect()
}

/// Of the sandboxes that are running, which are these.
fn watch(rig: &Rig, names: &[String], which: &str) {
    let all = Vec::from_iter(names.iter().map(|name| rig.pids(name)));
    let used = || Vec::from_iter(all.iter().map(|pids| pids.map(process::cpu_seconds).iter().sum::<f64>()));
    std::thread::sleep(WATCHED);
    let before = used();
    std::thread::sleep(WATCHED);
    let load =
        Vec::from_iter(used().iter().zip(before).map(|(now, then)| 100.0 * (now - then) / WATCHED.as_secs_f64()));

    let memory = memory_of_running(rig);
    assert_eq!(memory.len(), names.len());
    let work = |what| in_guest(&format!("{what} of an idle 1 GiB sandbox, {which}"));
    state(&work("CPU time"), &load, Unit::Plain("% of a core"), Must::AtMost(1.0));
    state(
        &work("Host memory"),
        &memory,
        Unit::Bytes,
        Must::AtMost(if names.len() == IDLE { MOST_IDLE_MEMORY } else { 200.0 * MIB }),
    );

    let is_vmm_ours = !rig::is_emulated() && rig.json("inspect box-0")["backend"] == "kvm";
    let own = Vec::from_iter(all.iter().map(|&[supervisor, vm, file_server]| {
        let pids = [supervisor, file_server].into_iter().chain(is_vmm_ours.then_some(vm));
        pids.map(|pid| process::own_memory(pid, process::SHARE)).sum()
    }));
    state("Of that memory, sbx's own processes", &own, Unit::Bytes, Must::AtMost(30.0 * MIB));
}

pub fn idle() {
    let rig = Rig::with_repository();
    let names = Vec::from_iter((0..LISTED).map(|number| format!("box-{number}")));
    // The first start may have to boot and save a guest.
    rig.line("run shell --rm -m 1g -- -c true").ok();
    for (number, name) in names.iter().enumerate() {
        rig.line(&format!("run shell --name {name} -m 1g -- -c true")).ok();
        (number == 0).then(|| watch(&rig, &names[..1], "alone"));
        (number >= IDLE).then(|| rig.line(&format!("stop {name}")).ok());
    }
    watch(&rig, &names[..IDLE], &format!("the highest of {IDLE}"));
    list(&rig);
}
