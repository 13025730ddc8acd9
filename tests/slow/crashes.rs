//! Kills sbx's processes at seeded points of their work. `SBX_CRASHES` says how often.

use crate::rig::{self, Rig};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::{Pid, Signal};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

/// One guest serves every round: it has a clone, and a share beside that.
const CREATE: &str = "create shell . ../shared:/shared --clone --name box --cpus 1 -m 512m --deny-network denied.test";
/// Prints each commit that git has reported.
const COMMITS: &str =
    "for n in 1 2 3 4; do echo $RANDOM > file$n; git add .; git commit -qm $n; git rev-parse HEAD; done";
const COPIES: &str = "cp -r /usr/share/doc/git /usr/share/doc/bash -t /shared/scratch";
/// How many files an `undo` or an `apply` has to replace.
const FILES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Commit,
    Write,
    Pause,
    Resume,
    Snapshot,
    Undo,
    Apply,
    Remove,
    Create,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    /// The one with this in its command line.
    Process(&'static str),
    Command,
    /// All get SIGTERM at once, as when the host shuts down.
    Everyone,
}

/// The lengths have no common factor, so every work meets every victim.
const WORK: [Work; 9] = {
    use Work::*;
    [Commit, Write, Pause, Resume, Snapshot, Undo, Apply, Remove, Create]
};
const VICTIMS: [Victim; 5] = [
    Victim::Process("qemu-system"),
    Victim::Everyone,
    Victim::Process("__supervisor"),
    Victim::Process("file-server"),
    Victim::Command,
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

struct Crashes {
    rig: Rig,
    random: TestRng,
    /// Of a `create`. The other work is measured in parts of that.
    unit: Duration,
    hits: usize,
}

impl Crashes {
    fn fraction(&mut self) -> f64 {
        f64::from(self.random.next_u32()) / f64::from(u32::MAX)
    }

    fn spawn(&self, arguments: &[&str], output: Stdio) -> Child {
        self.rig.command(arguments).stdin(Stdio::null()).stdout(output).stderr(Stdio::null()).spawn().unwrap()
    }

    fn exists(&self) -> bool {
        self.rig.folder_of("box").exists()
    }

    /// Kills `victim` at some point of `work`, and returns what the command printed.
    fn interrupt(&mut self, work: Work, victim: Victim) -> String {
        let (arguments, length) = match work {
            Work::Commit => (vec!["exec", "box", "bash", "-ec", COMMITS], 0.5),
            Work::Write => (vec!["exec", "box", "bash", "-ec", COPIES], 0.2),
            Work::Pause => (vec!["pause", "box"], 0.25),
            Work::Resume => (vec!["resume", "box"], 0.25),
            Work::Snapshot => (vec!["snapshot", "save", "box", "saved"], 0.3),
            Work::Remove => (vec!["rm", "-f", "box"], 0.1),
            _ => (CREATE.split(' ').collect(), 1.1),
        };
        let command = self.spawn(&arguments, Stdio::piped());
        let delay = length * self.fraction();
        std::thread::sleep(self.unit.mul_f64(delay) + Duration::from_millis(1));
        let all = processes(&self.rig).into_iter();
        let (signal, pids): (_, Vec<i32>) = match victim {
            Victim::Process(role) => {
                (Signal::KILL, all.filter(|(_, line)| line.contains(role)).map(|(pid, _)| pid).collect())
            }
            Victim::Command => (Signal::KILL, vec![command.id() as i32]),
            Victim::Everyone => (Signal::TERM, all.map(|(pid, _)| pid).chain([command.id() as i32]).collect()),
        };
        let sent =
            pids.iter().filter(|pid| rustix::process::kill_process(Pid::from_raw(**pid).unwrap(), signal).is_ok());
        self.hits += usize::from(sent.count() > 0);
        String::from_utf8(command.wait_with_output().unwrap().stdout).unwrap()
    }

    fn crash_the_sandbox(&mut self, round: usize, work: Work, victim: Victim) {
        let mut checks = vec!["git fsck --no-dangling".to_owned()];
        if work == Work::Create {
            self.rig.line("rm -f --all").ok();
            checks.push("test $(cat tracked) = one; test -z \"$(git status --short)\"".into());
        } else {
            // Nothing is synced. Git itself must see to the commit, and a shutdown to the rest.
            let commit = format!("echo {round} > round; git add round; git commit -qm {round}");
            self.rig.sh(&format!("{commit}; echo {round} > /shared/written; echo {round} > ~/unsynced")).ok();
            let sources = ["cat /shared/written", "cat round", "git show @:round"];
            checks.extend(sources.map(|source| format!("test $({source}) = {round}")));
            if victim == Victim::Everyone && work != Work::Remove {
                checks.push(format!("test $(cat ~/unsynced) = {round}"));
            }
        }
        if work == Work::Resume {
            self.rig.line("pause box").ok();
        }
        let output = self.interrupt(work, victim);
        if work == Work::Commit {
            checks.extend(output.lines().map(|commit| format!("git merge-base --is-ancestor {commit} HEAD")));
            // As after a power cut, git leaves its locks if it is cut off itself.
            checks.push("while pgrep -x git; do sleep 0.1; done; find .git -name '*.lock' -delete".into());
        }
        checks.push("curl -s http://denied.test | grep -q 'deny denied.test'".into());
        assert!(self.exists() || matches!(work, Work::Create | Work::Remove));
        if self.exists() {
            self.rig.sh(&format!("set -x; {}", checks.join("\n"))).ok();
        }
        if work == Work::Snapshot && !self.rig.json("snapshot ls").as_array().unwrap().is_empty() {
            self.rig.line("create --from saved --name copy").ok();
            assert_eq!(self.rig.line("exec copy git show @:round").ok(), format!("{round}\n"));
            self.rig.line("rm -f copy").ok();
            self.rig.line("snapshot rm saved").ok();
        }
    }

    /// Kills the command ever later, until it gets to finish. Each file always has one of its two versions, whole.
    fn crash_the_command(&mut self, round: usize, work: Work) {
        let (name, arguments, [before, after]) = match work {
            Work::Undo => ("notes", &["undo", "box"][..], ["agent", "user"]),
            _ => (".envrc", &["apply", "box", "-f"][..], ["user", "agent"]),
        };
        let path = |index| format!("../shared/{round}/{index}/{name}");
        let content = |author, index| format!("echo {author} {round} {index}\n");
        for index in 0..FILES {
            self.rig.write(&path(index), &content("user", index));
        }
        // This begins a run.
        self.rig.line("create box").ok();
        self.rig.sh(&format!("cd /shared/{round}; for n in *; do echo echo agent {round} $n > $n/{name}; done")).ok();
        assert_eq!(self.rig.read(&path(0)), content(before, 0));

        let mut delay = Duration::from_millis(2);
        let is_done = |rig: &Rig| (0..FILES).all(|index| rig.read(&path(index)) == content(after, index));
        loop {
            delay = delay.mul_f64(1.1 + 0.5 * self.fraction());
            let mut command = self.spawn(arguments, Stdio::null());
            let start = Instant::now();
            while start.elapsed() < delay && command.try_wait().unwrap().is_none() {
                std::thread::sleep(Duration::from_micros(200));
            }
            command.kill().unwrap();
            let status = command.wait().unwrap().code();
            for index in 0..FILES {
                let found = self.rig.read(&path(index));
                assert!(found == content(before, index) || found == content(after, index), "{found:?}");
            }
            if let Some(status) = status {
                assert!(status == 0 && is_done(&self.rig), "it ended with {status}");
                break;
            }
        }
        self.hits += 1;
        assert_eq!(self.rig.host(&format!("find ../shared/{round} -type f | wc -l")), format!("{FILES}\n"));
        let kept = format!(
            "grep -rhI --exclude='*.ext4' --exclude-dir=image --exclude-dir=memory -x 'echo {before} {round} [0-9]*' ../home/sandboxes/box | sort -u | wc -l"
        );
        assert_eq!(self.rig.host(&kept), format!("{FILES}\n"), "what it replaced is kept");
    }
}

#[test]
fn the_next_command_recovers_from_a_crash_at_any_point() {
    let rounds: usize = std::env::var("SBX_CRASHES").map_or(WORK.len(), |count| count.parse().unwrap());
    let rig = Rig::with_repository();
    rig.write("../shared/scratch/keep", "");
    // The first may have to boot the guest that all later ones start from.
    rig.line("create shell --name box --cpus 1 -m 512m").ok();
    rig.line("rm -f box").ok();
    let start = Instant::now();
    rig.line(CREATE).ok();
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, &[6; 32]);
    let mut crashes = Crashes { rig, random, unit: start.elapsed(), hits: 0 };

    for round in 0..rounds {
        let work = WORK[round % WORK.len()];
        let victim = VICTIMS[round % VICTIMS.len()];
        let start = Instant::now();
        if !crashes.exists() && work != Work::Create {
            crashes.rig.line(CREATE).ok();
        }
        if matches!(work, Work::Undo | Work::Apply) {
            println!("round {round}: {work:?}");
            crashes.crash_the_command(round, work);
        } else {
            println!("round {round}: {work:?}, {victim:?}");
            crashes.crash_the_sandbox(round, work, victim);
        }
        let ours = if crashes.exists() { crashes.rig.pids("box").to_vec() } else { Vec::new() };
        rig::eventually("only its own processes are left", || {
            processes(&crashes.rig).iter().all(|(pid, _)| ours.contains(pid))
        });
        println!("  took {:.1?}", start.elapsed());
    }
    crashes.rig.line("rm -f --all").ok();
    rig::eventually("no process is left", || processes(&crashes.rig).is_empty());
    println!("{} of {rounds} kills found their process", crashes.hits);
    assert!(crashes.hits > rounds / 2);
}
