//! Checks a guest's memory, disk and share without a break, while it is forked again and again.
//!
//! `SBX_SOAK_SECONDS` says for how long, and `SBX_SOAK_LAB="BACKEND:MEMORY ..."` on what in the lab.

use crate::nested_kvm::Lab;
use crate::rig::{self, Rig};
use std::time::{Duration, Instant};

/// Above 3 GiB, our VMM splits RAM in two regions.
const USUAL_GUESTS: &str = "kvm:512m kvm:3584m qemu:512m qemu:3584m";
/// So that each fork does some work before the next is made of it.
const ROUNDS_PER_FORK: u64 = 20;

fn env_or(name: &str, default: &str) -> String {
    std::env::var(name).unwrap_or(default.into())
}

fn seconds() -> u64 {
    env_or("SBX_SOAK_SECONDS", "60").parse().unwrap()
}

/// Fails if the guest has found a mismatch, or has stopped.
#[track_caller]
fn rounds(rig: &Rig, name: &str) -> u64 {
    let script = "pgrep -f 'soak[.]py' | wc -l; wc -c < ~/rounds";
    let ran = rig.sbx(&["exec", name, "sh", "-c", script]);
    match ran.out.split_whitespace().collect::<Vec<_>>()[..] {
        ["2", rounds] if ran.status == 0 => rounds.parse().unwrap(),
        _ => {
            let console = std::fs::read_to_string(rig.folder_of(name).join("console.log"));
            panic!("{name}: {ran:?}\n{:?}\n{}", rig.line(&format!("logs {name}")), console.unwrap_or_default())
        }
    }
}

#[track_caller]
fn does_more_rounds(rig: &Rig, name: &str, more: u64) {
    let mut done = rounds(rig, name);
    let goal = done + more;
    while done < goal {
        let before = done;
        rig::eventually("another round is done", || {
            std::thread::sleep(Duration::from_secs(2));
            done = rounds(rig, name);
            done > before
        });
    }
}

#[test]
fn checksums_hold_across_forks() {
    let rig = Rig::new();
    rig.write("soak.py", include_str!("soak.py"));
    rig.line(&format!("create shell --name fork-0 --cold --cpus 2 -m {}", env_or("SBX_SOAK_MEMORY", "512m"))).ok();
    rig.line("exec -d fork-0 python3 soak.py").ok();
    rig::eventually("it has begun", || rig.workspace.join("share-1").exists());
    let start = Instant::now();
    let mut forks = 0;
    while forks == 0 || start.elapsed().as_secs() < seconds() {
        let original = format!("fork-{forks}");
        let fork = format!("fork-{}", forks + 1);
        let forked = rig.line(&format!("fork {original} {fork}"));
        assert!(forked.status == 0 && !forked.err.contains("cannot be resumed"), "{forked:?}");
        does_more_rounds(&rig, &original, 1);
        rig.line(&format!("rm --force {original}")).ok();
        does_more_rounds(&rig, &fork, ROUNDS_PER_FORK);
        forks += 1;
    }
    rig.line(&format!("exec fork-{forks} touch /home/agent/stop")).ok();
    let waited = rig.line(&format!("wait fork-{forks}"));
    let logs = rig.line(&format!("logs fork-{forks}"));
    assert_eq!(waited.status, 0, "{logs:?}");
    rig.host("sha256sum --check --quiet manifest");
    println!("{forks} forks in {} s: {}", start.elapsed().as_secs(), logs.out.trim());
}

#[test]
fn the_soak_passes_in_the_lab() {
    let lab = Lab::start(&["qemu"]);
    let mut failed = Vec::new();
    for guest in env_or("SBX_SOAK_LAB", USUAL_GUESTS).split_whitespace() {
        let (backend, memory) = guest.split_once(':').unwrap();
        let settings = [
            format!("SBX_TEST_BACKEND={backend}"),
            format!("SBX_SOAK_MEMORY={memory}"),
            format!("SBX_SOAK_SECONDS={}", seconds()),
        ];
        let mut soak = lab.rig.command(&["exec", "box", "env", "SBX_CACHE_DIR=/cache"]);
        soak.args(settings).arg(&lab.program).args(["--nocapture", "--exact", "soak::checksums_hold_across_forks"]);
        // Not `rig::finish`, which has a time limit.
        let output = soak.stdin(std::process::Stdio::null()).output().unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        rig::report_boot_retries(&rig::test_name(), &err);
        println!("{guest}: {out}{err}");
        if !output.status.success() || !out.contains("1 passed") {
            failed.push(guest.to_owned());
        }
    }
    assert!(failed.is_empty(), "{failed:?}");
}
