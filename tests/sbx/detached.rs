//! Detached runs and idleness.

use crate::pty::Pty;
use crate::rig::{self, Rig};
use crate::shared::scenario;
use rustix::process::Signal;
use std::io::Write;

const IDLE_SECONDS: u64 = 2;

fn status(rig: &Rig) -> serde_json::Value {
    rig.json("ls")[0]["status"].take()
}

/// That something does not happen can be shown only by waiting for longer than it would take.
#[track_caller]
fn assert_stays_awake(rig: &Rig) {
    std::thread::sleep(std::time::Duration::from_secs(2 * IDLE_SECONDS));
    assert_eq!(status(rig), "running");
}

scenario!(job, Rig::new -> Rig, [
    it_is_listed_by_its_label,
    a_sandbox_at_work_is_not_idle,
    a_sandbox_at_work_is_not_removed,
    its_output_is_followed_across_a_pause,
    its_sandbox_pauses_once_it_has_ended,
    a_port_in_use_keeps_a_sandbox_awake,
    a_shell_outlives_its_terminal,
    prune_lists_a_stopped_sandbox,
    prune_spares_a_running_sandbox,
    emptying_the_trash_needs_a_yes,
]);

fn it_is_listed_by_its_label(rig: &Rig) {
    let script = "echo out; echo err >&2; curl -so /dev/null http://a.test; until test -e go; do sleep 0.2; done; echo late; exit 3";
    let words = format!("run -d shell --name box -m 512m --idle {IDLE_SECONDS}s --label task=1 -- -c");
    assert_eq!(rig.sbx(&Vec::from_iter(words.split(' ').chain([script]))).ok(), "box\n");
    rig::eventually("its refusal is listed", || {
        rig.line("ls --label task=1").ok().contains("working, 1 approval waiting")
    });
    assert_eq!(rig.line("ls -q --label task=2").ok(), "");
}

fn a_sandbox_at_work_is_not_idle(rig: &Rig) {
    assert_stays_awake(rig);
}

fn a_sandbox_at_work_is_not_removed(rig: &Rig) {
    rig.line("rm box").fails(1, &["has not ended"]);
}

fn its_output_is_followed_across_a_pause(rig: &Rig) {
    rig.line("pause box").ok();
    rig.write("go", "");
    let followed = rig.line("logs -f box");
    assert!(followed.out == "out\nlate\n" && followed.err.ends_with("err\n"), "{followed:?}");
    assert_eq!((rig.line("wait box").status, &rig.json("ls")[0]["exit_status"]), (3, &3.into()));
}

fn its_sandbox_pauses_once_it_has_ended(rig: &Rig) {
    rig::eventually("it pauses", || status(rig) == "paused");
    assert_eq!(rig.line("logs box").ok(), "out\nlate\n");
}

fn a_port_in_use_keeps_a_sandbox_awake(rig: &Rig) {
    let mut first = Pty::start(rig.command(&["run", "shell", "-p", "8000"]));
    first.expect("agent@box");
    first.press("kept=$((6 * 7)); python3 -um http.server &\r");
    first.expect("Serving HTTP");
    let port = rig.json("port ls box")[0]["host_port"].as_u64().unwrap() as u16;
    let mut client = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    client.write_all(b"GET").unwrap();
    rig::kill(first.child.id() as i32, Signal::HUP);
    first.child.wait().unwrap();
    assert_stays_awake(rig);
    drop(client);
    rig::eventually("it pauses", || status(rig) == "paused");
}

fn a_shell_outlives_its_terminal(rig: &Rig) {
    let mut second = Pty::start(rig.command(&["run", "shell"]));
    second.expect("Serving HTTP");
    let mut third = Pty::start(rig.command(&["attach", "box"]));
    third.expect("Serving HTTP");
    third.press("echo still $kept; exit 5\r");
    for terminal in [&mut second, &mut third] {
        terminal.expect("still 42");
        assert!(terminal.child.wait().unwrap().code() == Some(5) && terminal.is_cooked());
    }
    // The supervisor may hear of the end a moment after the terminals do.
    rig::eventually("the shell's end is recorded", || rig.line("attach box").status != 5);
    rig.line("attach box").fails(125, &["box has no running agent to attach to"]);
}

fn prune_lists_a_stopped_sandbox(rig: &Rig) {
    rig.line("stop box").ok();
    rig.line("prune").fails(1, &["would remove box"]);
    assert!(rig.json("df").as_array().unwrap().iter().any(|item| item["name"] == "box" && item["reclaimable"] == true));
}

fn prune_spares_a_running_sandbox(rig: &mut Rig) {
    // Away from the cache that other tests are using.
    rig.line("fork box spared").ok();
    rig.line("start spared").ok();
    rig.env.push(("SBX_CACHE_DIR", rig.root.join("cache").to_str().unwrap().into()));
    assert_eq!(rig.line("prune -f").ok(), "box\n");
    assert_eq!(rig.line("ls -q").ok(), "spared\n");
    assert!(rig.workspace.join("go").exists());
}

fn emptying_the_trash_needs_a_yes(rig: &Rig) {
    rig.line("trash empty").fails(1, &["no terminal", "--yes"]);
    assert_eq!(rig.trash(), ["box true"]);
    rig.line("trash empty -y").ok();
    assert_eq!(rig.trash(), [""; 0]);
}

#[test]
fn a_run_in_the_users_folder_is_not_listed_with_commits_made_after_its_end() {
    let rig = Rig::with_repository();
    // Times are to the second, and the guest has its own clock.
    let commit = "sleep 2; git commit -q --allow-empty -m one; sleep 2";
    for flag in ["--", "-d --"] {
        rig.sbx(&Vec::from_iter(format!("run shell --name box -m 512m {flag} -c").split(' ').chain([commit]))).ok();
        rig::eventually("it has ended", || rig.json("ls")[0]["activity"] == "exited");
        rig.sh(commit).ok();
        assert_eq!(rig.json("ls")[0]["commits"], 1, "{flag}");
    }
}
