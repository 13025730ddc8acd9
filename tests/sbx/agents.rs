//! The real agents, in real guests, against the mock model.

use crate::mock::{KEY, Mock};
use crate::rig::{self, Rig};
use rustix::fs::{SeekFrom, seek};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

const CANARY: &str = "canary-93b7d1e5f0a64c28-planted-in-the-guest";

/// Reads all of a sparse file that is not a hole.
fn holds(path: &Path, needle: &str) -> bool {
    let (file, mut buffer, mut end) = (File::open(path).unwrap(), vec![0; 8 << 20], 0);
    while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        for offset in (start..end).step_by(buffer.len() - needle.len()) {
            let length = buffer.len().min((end - offset) as usize);
            file.read_exact_at(&mut buffer[..length], offset).unwrap();
            if memchr::memmem::find(&buffer[..length], needle.as_bytes()).is_some() {
                return true;
            }
        }
    }
    false
}

/// The guest's RAM is the largest memory file of its VM.
fn ram_of(vm: i32) -> std::path::PathBuf {
    let descriptors = std::fs::read_dir(format!("/proc/{vm}/fd")).unwrap().map(|entry| entry.unwrap().path());
    let memory =
        descriptors.filter(|path| path.read_link().is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:")));
    memory.max_by_key(|path| path.metadata().unwrap().len()).unwrap()
}

fn takes_a_turn_without_the_key(rig: &Rig, mock: &Mock, agent: &str, arguments: &str) {
    let output =
        rig.line(&format!("run {agent} --name box -m 2g -e CANARY={CANARY} {} -- {arguments}", mock.flags())).ok();
    assert!(output.contains("MOCK_RESULT"), "{output}");
    let environment = rig.read("made-by-agent");
    assert!(environment.contains(CANARY) && environment.contains("sbx-placeholder") && !environment.contains(KEY));
    let turns: Vec<_> = mock.requests().into_iter().filter(|request| request.status == 200).collect();
    assert!(turns.len() >= 2 && turns.iter().all(|turn| turn.credential.ends_with(KEY)), "{turns:#?}");

    rig.sh("echo $CANARY > ~/canary; sync").ok();
    let [supervisor, vm, file_server] = rig.pids("box");
    for place in [ram_of(vm), rig.folder_of("box").join("disk.ext4")] {
        assert_eq!((holds(&place, CANARY), holds(&place, KEY)), (true, false), "{}", place.display());
    }
    let of_processes = [supervisor, vm, file_server]
        .map(|pid| ["cmdline", "environ"].map(|file| format!("/proc/{pid}/{file}").into()));
    let stored = std::fs::read_dir(rig.folder_of("box")).unwrap().map(|entry| entry.unwrap().path());
    for path in
        stored.filter(|path| path.is_file() && !path.ends_with("disk.ext4")).chain(of_processes.into_iter().flatten())
    {
        assert!(!String::from_utf8_lossy(&std::fs::read(&path).unwrap()).contains(KEY), "{}", path.display());
    }
}

#[test]
fn claude_code_works_with_an_exported_key_that_it_never_sees() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "env > made-by-agent");
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    takes_a_turn_without_the_key(&rig, &mock, "claude", "-p go");
    assert!(rig.sh("cat ~/.claude/CLAUDE.md").ok().contains("sbx policy allow network HOST --sandbox box"));
    assert_eq!(rig.json("inspect box")["auth"], "brokered");

    // The same sandbox with a subscription's token, which is handed in and sent as it is.
    rig.env.retain(|(name, _)| *name != "ANTHROPIC_API_KEY");
    rig.env.push(("CLAUDE_CODE_OAUTH_TOKEN", KEY.into()));
    let ran = rig.line("run claude --auth login -- --continue -p again");
    ran.fails(0, &["the token lives in the guest"]);
    assert!(
        mock.requests().iter().any(|request| request.credential == format!("Bearer {KEY}") && request.status == 200)
    );
    assert_eq!(rig.json("inspect box")["auth"], "guest-login");
    assert!(!std::fs::read_to_string(rig.folder_of("box").join("sandbox.json")).unwrap().contains(KEY));
}

#[test]
fn codex_works_with_a_stored_key_that_it_never_sees() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "env > made-by-agent");
    rig::finish(&mut rig.command(&["secret", "set", "openai"]), format!("{KEY}\n").as_bytes()).ok();
    takes_a_turn_without_the_key(&rig, &mock, "codex", "exec --skip-git-repo-check go");
}
