//! `exec` on pipes.

use crate::rig::{self, Rig};
use crate::shared::Shared;
use rustix::process::Signal;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

static SANDBOX: Shared<Rig> = Shared::new(|| {
    let rig = Rig::new();
    rig.write("../vars", "\u{feff}# note\r\nFROM_FILE='a b'\r\n");
    rig.line("create shell --name box -m 512m -e GIVEN=1 --env-file ../vars").ok();
    rig
});

#[test]
fn each_stream_comes_back_with_the_exit_status() {
    let rig = SANDBOX.lock();
    let ran = rig.sh("echo out; echo err >&2; exit 42");
    assert_eq!((ran.status, ran.out.as_str(), ran.err.as_str()), (42, "out\n", "err\n"));
}

#[test]
fn a_killed_command_gives_128_plus_its_signal() {
    let rig = SANDBOX.lock();
    assert_eq!(rig.sh("kill -KILL $$").status, 137);
}

#[test]
fn a_missing_program_gives_127() {
    let rig = SANDBOX.lock();
    rig.line("exec box no-such-program").fails(127, &["command not found"]);
}

#[test]
fn a_missing_user_gives_125() {
    let rig = SANDBOX.lock();
    rig.line("exec -u nobody-here box true").fails(125, &["no user named nobody-here"]);
}

#[test]
fn it_runs_as_the_agent_in_the_sandboxs_environment() {
    let rig = SANDBOX.lock();
    assert_eq!(
        rig.sh("echo $(id -un) $(id -u) $(sudo id -u) $GIVEN $FROM_FILE $(hostname)").ok(),
        "agent 1000 0 1 a b box\n"
    );
}

#[test]
fn flags_override_the_sandboxs_defaults() {
    let rig = SANDBOX.lock();
    assert_eq!(
        rig.sbx(&[
            "exec",
            "-u",
            "root",
            "-w",
            "/etc",
            "-e",
            "GIVEN=2",
            "box",
            "--",
            "sh",
            "-c",
            "echo $USER $PWD $GIVEN"
        ])
        .ok(),
        "root /etc 2\n"
    );
}

#[test]
fn both_directions_flow_at_once() {
    let rig = SANDBOX.lock();
    // Far more than any buffer on the way holds, so it only passes if both directions flow at once.
    let data: Vec<u8> = (0..8u32 << 20).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let mut cat = rig.command(&["exec", "box", "cat"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = cat.stdin.take().unwrap();
    let sent = data.clone();
    std::thread::spawn(move || input.write_all(&sent).unwrap());
    assert!(cat.wait_with_output().unwrap().stdout == data);
}

#[test]
fn a_command_may_leave_its_input_unread() {
    let rig = SANDBOX.lock();
    assert_eq!(rig::finish(&mut rig.command(&["exec", "box", "head", "-c3"]), &[b'a'; 4 << 20]).ok(), "aaa");
}

#[test]
fn a_command_lasts_as_long_as_its_reader() {
    let rig = SANDBOX.lock();
    let mut yes = rig.command(&["exec", "box", "yes"]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    yes.stdout.as_mut().unwrap().read_exact(&mut [0; 2]).unwrap();
    // A reader that pauses holds up nobody else.
    rig.sh("pgrep -x yes").ok();
    rig.line("rm box").fails(1, &["in use"]);
    drop(yes.stdout.take());
    assert_eq!(yes.wait().unwrap().code(), Some(141));
    rig::eventually("the command ends", || rig.sh("pgrep -x yes").status == 1);
}

#[test]
fn a_signal_is_passed_on() {
    let rig = SANDBOX.lock();
    let script = "trap 'exit 9' TERM; echo ready; sleep 999 & wait";
    let mut trapping = rig
        .command(&["exec", "box", "bash", "-c", script])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(trapping.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    rig::kill(trapping.id() as i32, Signal::TERM);
    assert_eq!(trapping.wait().unwrap().code(), Some(9));
}

#[test]
fn a_detached_command_goes_on_with_no_zombie_left() {
    let rig = SANDBOX.lock();
    rig.line("exec -d box sleep 998").ok();
    rig.sh("(sleep 0.1 &); sleep 1; pgrep -fx 'sleep 998'; ! ps -eo stat | grep Z").ok();
}

#[test]
fn a_wrong_clock_is_put_right() {
    let rig = SANDBOX.lock();
    rig.sh("sudo date -s 2001-01-01").ok();
    rig::eventually("the clock is put right", || rig.sh("date +%Y").ok() != "2001\n");
}
