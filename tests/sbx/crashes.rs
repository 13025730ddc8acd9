//! Kills one of sbx's processes at a random point of its work. `SBX_CRASHES` says how often.

use crate::rig::{self, Rig};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::{Pid, Signal};
use std::process::Stdio;
use std::time::{Duration, Instant};

/// Each with about how long it takes, in tenths of the time of a `create`.
const WORK: [(&str, u32); 6] = [
    ("create shell --name NAME -m 512m --deny-network denied.test", 11),
    ("exec NAME cp -r /usr/share/doc/git /usr/share/doc/bash -t scratch", 6),
    ("pause NAME", 8),
    ("resume NAME", 8),
    ("snapshot save NAME saved", 10),
    ("rm -f NAME", 2),
];

/// Each process that has a file of this rig's open, with its command line.
fn processes(rig: &Rig) -> Vec<(i32, String)> {
    let read = |pid: i32, file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let is_ours = |pid: &i32| {
        let open = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        open.filter_map(|entry| entry.path().read_link().ok()).any(|path| path.starts_with(rig.root.join("home")))
    };
    let all =
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    all.filter(is_ours).map(|pid| (pid, read(pid, "cmdline"))).filter(|(_, line)| !line.is_empty()).collect()
}

#[test]
fn a_crash_at_any_point_loses_nothing_that_was_synced_and_leaves_nothing_behind() {
    let rounds: usize = std::env::var("SBX_CRASHES").map_or(12, |count| count.parse().unwrap());
    let (rig, mut random) = (Rig::new(), TestRng::from_seed(RngAlgorithm::ChaCha, &[6; 32]));
    let words = |template: &str| template.replace("NAME", "box");
    let exists = || !rig.json("ls").as_array().unwrap().is_empty();
    rig.write("scratch/keep", "");
    rig.line(&words(WORK[0].0)).ok();
    rig.line("rm box").ok();
    let start = Instant::now();
    rig.line(&words(WORK[0].0)).ok();
    let (tenth, mut hits) = (start.elapsed() / 10, 0);

    for round in 0..rounds {
        let (work, length) = WORK[round % WORK.len()];
        if work.starts_with("create") {
            rig.line("rm -f --all").ok();
        } else {
            rig.line(&words(WORK[0].0)).ok();
            rig.sh(&format!("echo {round} | tee on-share >~/on-disk; sync")).ok();
            work.starts_with("resume").then(|| rig.line("pause box").ok());
        }
        let mut command = rig.command(&Vec::from_iter(words(work).split(' ')));
        let mut command = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(
            (tenth * length).mul_f64(f64::from(random.next_u32()) / f64::from(u32::MAX)) + Duration::from_millis(1),
        );
        let role = ["", "__supervisor", "file-server", "qemu-system"][random.next_u32() as usize % 4];
        let victim = if role.is_empty() {
            Some(command.id() as i32)
        } else {
            processes(&rig).iter().find(|(_, line)| line.contains(role)).map(|(pid, _)| *pid)
        };
        hits += usize::from(
            victim.is_some_and(|pid| rustix::process::kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).is_ok()),
        );
        command.wait().unwrap();
        println!("round {round}: {work}, killing {role:?} {victim:?}");

        assert!(exists() || work.starts_with("create") || work.starts_with("rm"));
        if exists() {
            let synced = if work.starts_with("create") { String::new() } else { format!("{round}\n{round}\n") };
            let script = "cat ~/on-disk on-share; curl -s http://denied.test | grep -c 'deny denied.test'";
            let script = if synced.is_empty() { script.split_once("; ").unwrap().1 } else { script };
            // What was killed may take a moment to bring down the rest, and a command that meets it then is told so.
            let ran = Some(rig.sh(script)).filter(|ran| ran.status != 125).unwrap_or_else(|| rig.sh(script));
            assert_eq!(ran.ok(), synced + "1\n");
        }
        if !rig.json("snapshot ls").as_array().unwrap().is_empty() {
            assert_eq!(rig.line("run --from saved --rm -- -c cat<~/on-disk").ok(), format!("{round}\n"));
            rig.line("snapshot rm saved").ok();
        }
        if round % 4 == 3 || round + 1 == rounds {
            rig.line("rm -f --all").ok();
            rig::eventually("no process is left", || processes(&rig).is_empty());
        } else if exists() {
            let ours = rig.pids("box");
            rig::eventually("only its own processes are left", || {
                processes(&rig).iter().all(|(pid, _)| ours.contains(pid))
            });
        }
    }
    println!("{hits} of {rounds} kills found their process");
    assert!(hits > rounds / 2);
}
