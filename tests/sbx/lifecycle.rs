//! Re-attaching, crashes and removal.

use crate::rig::{self, Rig};
use crate::shared::scenario;
use rustix::process::Signal;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

fn signal_all(pids: impl IntoIterator<Item = i32>, signal: Signal) {
    for pid in pids {
        rig::kill(pid, signal);
    }
}

fn with_sandbox() -> Rig {
    let rig = Rig::with_repository();
    rig.line("create shell --name box -m 512m").ok();
    rig
}

scenario!(reattaching, set_up -> Rig, [
    racing_runs_share_one_sandbox,
    a_link_to_the_folder_finds_its_sandbox,
    a_later_environment_variable_takes_effect,
    a_flag_that_cannot_take_effect_fails,
    a_later_allow_cannot_lift_a_deny,
    a_stopped_sandbox_takes_a_new_size,
    a_killed_run_with_rm_removes_only_its_own_sandbox,
]);

fn set_up() -> Rig {
    Rig::in_folder("my app")
}

fn racing_runs_share_one_sandbox(rig: &Rig) {
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| rig.line("run shell -m 512m -- -c true").ok());
        }
    });
    assert_eq!(rig.line("ls -q").ok(), "shell-my-app\n");
}

fn a_link_to_the_folder_finds_its_sandbox(rig: &Rig) {
    std::os::unix::fs::symlink(&rig.workspace, rig.root.join("alias")).unwrap();
    assert_eq!(rig.line("create shell ../alias").ok(), "shell-my-app\n");
}

fn a_later_environment_variable_takes_effect(rig: &Rig) {
    assert_eq!(rig.sbx(&["run", "shell-my-app", "-e", "NEW=1", "--", "-c", "echo $NEW"]).ok(), "1\n");
}

fn a_flag_that_cannot_take_effect_fails(rig: &Rig) {
    rig.line("run shell -m 640m --cpus 1")
        .fails(125, &["--memory 512MiB, not 640MiB", "--cpus", "sbx stop shell-my-app"]);
    rig.line("run codex --name shell-my-app").fails(125, &["is a shell sandbox"]);
    rig.line("run shell --rm --name shell-my-app").fails(125, &["exists"]);
}

fn a_later_allow_cannot_lift_a_deny(rig: &Rig) {
    rig.line("create shell --deny-network a.test").ok();
    rig.line("create shell --allow-network a.test").fails(1, &["a deny always wins"]);
}

fn a_stopped_sandbox_takes_a_new_size(rig: &Rig) {
    rig.line("stop shell-my-app").ok();
    assert_eq!(rig.line("run shell --cpus 1 -- -c nproc").ok(), "1\n");
}

fn a_killed_run_with_rm_removes_only_its_own_sandbox(rig: &Rig) {
    let mut fresh = rig.command(&["run", "shell", "--rm", "-m", "512m", "--", "-c", "hostname; sleep 999"]);
    let mut fresh = fresh.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let mut name = String::new();
    BufReader::new(fresh.stdout.as_mut().unwrap()).read_line(&mut name).unwrap();
    let pids = rig.pids(name.trim());
    fresh.kill().unwrap();
    fresh.wait().unwrap();
    rig::eventually("it is gone", || !pids.into_iter().any(rig::is_alive) && !rig.folder_of(name.trim()).exists());
    assert_eq!(rig.line("ls -q").ok(), "shell-my-app\n");
}

scenario!(killing, with_sandbox -> Rig, [
    a_commit_survives_whichever_process_is_killed,
    the_log_says_which_process_ended,
    the_clock_is_put_right_after_the_host_sleeps,
    a_frozen_sandbox_can_be_removed,
]);

fn a_commit_survives_whichever_process_is_killed(rig: &Rig) {
    let mut log = String::new();
    for (victim, cause) in
        ["its supervisor was killed", "its VM ended (signal: 9", "its file server ended (signal: 9"].iter().enumerate()
    {
        let pids = rig.pids("box");
        rig.sh(&format!("git init -q ~/own; cd ~/own; echo {victim} > file; git add file; git commit -qam {victim}"))
            .ok();
        rig::kill(pids[victim], Signal::KILL);
        log.insert_str(0, &format!("{victim}\n"));
        let next = rig.sh("cd ~/own; git fsck; git status --short; find .git -name '*.lock'; git log --format=%s");
        next.fails(0, &["did not stop cleanly", cause]);
        assert_eq!(next.out, log);
        assert!(!pids.into_iter().any(rig::is_alive));
    }
}

fn the_log_says_which_process_ended(rig: &Rig) {
    let system_log = std::fs::read_to_string(rig.folder_of("box").join("supervisor.log")).unwrap();
    // The last guest powered off without its file server, rather than being waited for and killed.
    for line in ["the VM ended (signal: 9", "the file server ended (signal: 9", "the VM ended (exit status: 0"] {
        assert!(system_log.contains(line), "{system_log}");
    }
}

fn the_clock_is_put_right_after_the_host_sleeps(rig: &Rig) {
    // As if the laptop slept: nothing runs, and the guest's clock is hours behind afterwards.
    let pids = rig.pids("box");
    rig.sh("sudo date -s '-5 hours'").ok();
    signal_all(pids, Signal::STOP);
    signal_all(pids, Signal::CONT);
    rig::eventually("its clock is right", || {
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let before = now();
        let in_guest = rig.line("exec box date +%s").ok();
        (before - 1..=now() + 1).contains(&in_guest.trim().parse().unwrap())
    });
}

fn a_frozen_sandbox_can_be_removed(rig: &Rig) {
    let pids = rig.pids("box");
    signal_all(pids, Signal::STOP);
    assert_eq!(rig.json("ls")[0]["status"], "running");
    rig.line("rm -f box").ok();
    assert!(!pids.into_iter().any(rig::is_alive));
    assert_eq!(std::fs::read_dir(rig.root.join("home/sandboxes")).unwrap().count(), 0);
}

scenario!(racing, with_sandbox -> Rig, [
    a_command_runs_once_across_a_clean_shutdown,
    a_command_runs_once_across_a_pause,
]);

fn a_command_runs_once_across_a_clean_shutdown(rig: &Rig) {
    for signal in [Signal::TERM, Signal::HUP] {
        let pids = rig.pids("box");
        let number = signal.as_raw();
        rig.sh(&format!("echo {number} > ~/unsynced")).ok();
        signal_all(pids.into_iter().rev(), signal);
        let next = rig.sh("echo >> runs; cat ~/unsynced");
        assert!(!next.err.contains("cleanly"), "{next:?}");
        assert_eq!(next.ok(), format!("{number}\n"));
    }
    assert_eq!(rig.read("runs"), "\n\n");
}

fn a_command_runs_once_across_a_pause(rig: &Rig) {
    std::thread::scope(|scope| {
        scope.spawn(|| rig.sh("echo >> more-runs").ok());
        let pause = rig.line("pause box");
        assert!(pause.status == 0 || pause.err.contains("is in use"), "{pause:?}");
    });
    assert_eq!(rig.read("more-runs"), "\n");
}

scenario!(kernel_panic, with_sandbox -> Rig, [
    a_guest_that_panics_shows_its_console,
    a_guest_that_cannot_boot_shows_its_console,
]);

fn a_guest_that_panics_shows_its_console(rig: &Rig) {
    rig.sh("echo c | sudo tee /proc/sysrq-trigger").fails(125, &["its kernel panicked (sysrq triggered crash)"]);
    rig::eventually("it has stopped", || rig.json("ls")[0]["status"] == "stopped");
    assert!(rig.line("ls").ok().contains("stopped uncleanly"));
    assert!(std::fs::read_to_string(rig.folder_of("box").join("console.log")).unwrap().contains("Kernel panic"));
}

fn a_guest_that_cannot_boot_shows_its_console(rig: &Rig) {
    std::fs::write(rig.folder_of("box").join("disk.ext4"), vec![0; 1 << 20]).unwrap();
    rig.line("create box --cold").fails(1, &["did not boot", "cannot mount", "console", "try:"]);
}

#[test]
fn doctor_warns_of_an_image_that_is_over_a_month_old() {
    let mut rig = Rig::new();
    // Only the manifest is looked at.
    rig.host("mkdir ../cache; own=$(realpath ../cache); cd $SBX_CACHE_DIR; cp --parents base-*/manifest.json $own");
    rig.env.push(("SBX_CACHE_DIR", rig.root.join("cache").to_str().unwrap().into()));
    for (days, status, fix) in [(30, "ok", None), (31, "warning", Some("sbx prepare --update"))] {
        for base in rig.root.join("cache").read_dir().unwrap().flatten() {
            let manifest = std::fs::File::open(base.path().join("manifest.json")).unwrap();
            manifest.set_modified(SystemTime::now() - Duration::from_hours(24 * days)).unwrap();
        }
        let checks = rig.json("doctor")["checks"].take();
        let images = checks.as_array().unwrap().iter().find(|check| check["name"] == "images").unwrap();
        assert_eq!((images["status"].as_str(), images["fix"].as_str()), (Some(status), fix), "{images}");
        assert!(images["detail"].as_str().unwrap().contains(&format!("{days} days old")), "{images}");
    }
}
