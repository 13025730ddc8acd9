//! A folder that is moved or replaced under a guest. The sandbox crate tests the rest, with none.

use crate::rig::{self, Rig};
use crate::shared::scenario;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

scenario!(replaced, Rig::with_repository -> Rig, [
    the_agent_is_stopped,
    nothing_starts_in_the_wrong_folder,
    relink_takes_the_new_folder,
    undo_follows_the_old_folder,
]);

fn the_agent_is_stopped(rig: &Rig) {
    let mut run =
        rig.command(&["run", "shell", "--name", "box", "-m", "512m", "--", "-c", "rm tracked; echo; sleep 999"]);
    let mut run = run.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    // Too far for a search, so only the supervisor can know where it went.
    rig.host("cd ..; mkdir -p far/away; mv project far/away/backup; git clone -q far/away/backup project; echo fresh > project/tracked");
    let ended = run.wait_with_output().unwrap();
    let message = String::from_utf8_lossy(&ended.stderr);
    rig::report_boot_retries(&rig::test_name(), &message);
    assert!(ended.status.code() == Some(125) && message.contains("was moved to"), "{message}");
    rig::eventually("it has paused", || rig.json("ls")[0]["status"] == "paused");
    assert!(rig.line("ls").ok().contains("folder moved or replaced"));
}

fn nothing_starts_in_the_wrong_folder(rig: &Rig) {
    for (command, status) in [("exec box true", 125), ("run shell", 125), ("start box", 1), ("fork box copy", 1)] {
        rig.line(command).fails(status, &["far/away/backup", "another has taken its place", "sbx relink box"]);
    }
}

fn relink_takes_the_new_folder(rig: &Rig) {
    rig.line("relink box .").ok();
    assert_eq!(rig.sh("cat tracked").ok(), "fresh\n");
}

fn undo_follows_the_old_folder(rig: &Rig) {
    rig.line("undo box").ok();
    assert_eq!((rig.read("../far/away/backup/tracked"), rig.read("tracked")), ("one\n".into(), "fresh\n".into()));
}
