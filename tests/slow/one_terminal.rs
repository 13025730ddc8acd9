//! The real Codex in tmux, and three tasks of the real Claude Code at once.

use crate::mock::{KEY, Mock};
use crate::rig::{self, Rig};
use crate::tmux::Tmux;
use std::process::{Child, Stdio};

crate::agent_in_tmux::agent_in_tmux!(codex, "codex", "OPENAI_API_KEY");

const COMMIT: &str = "echo a > $SANDBOX_NAME; git add .; git commit -qm work; echo b > $SANDBOX_NAME.uncommitted";
const ASK: &str = r#"AskUserQuestion {"questions":[{"question":"Which db?","header":"db","multiSelect":false,
    "options":[{"label":"pg","description":"a"},{"label":"my","description":"b"}]}]}"#;

/// A session bus, and a record of the calls on it.
struct Desktop([Child; 2]);

impl Desktop {
    fn start(rig: &Rig) -> Self {
        // With the usual settings, it would start the notification server of whoever runs the tests.
        let policy = "<policy context='default'><allow send_destination='*'/><allow eavesdrop='true'/></policy>";
        let listen = format!("<listen>unix:path={}/bus</listen>", rig.root.display());
        rig.write("../bus.conf", &format!("<busconfig><type>session</type>{listen}{policy}</busconfig>"));
        let bus = rig.program("dbus-daemon").args(["--config-file=../bus.conf", "--nofork"]).spawn().unwrap();
        rig::eventually("the bus listens", || rig.root.join("bus").exists());
        let record = std::fs::File::create(rig.root.join("calls")).unwrap();
        let monitor = rig.program("dbus-monitor").arg("member=Notify").stdout(record).stderr(Stdio::null()).spawn();
        Self([monitor.unwrap(), bus])
    }
}

impl Drop for Desktop {
    fn drop(&mut self) {
        for child in &mut self.0 {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }
}

#[test]
fn three_tasks_show_which_one_asks_and_leave_nothing_once_merged() {
    let mut rig = Rig::with_repository();
    rig::prepare("claude");
    let [working, asking] = [COMMIT, ASK].map(|command| Mock::start(&mut rig, command));
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    let _desktop = Desktop::start(&rig);
    let tmux = Tmux::start(&rig);
    let activity = |task: &str| {
        let all = rig.json("status");
        let found = all.as_array().unwrap().iter().find(|sandbox| sandbox["task"] == task).cloned();
        found.unwrap_or_default()
    };
    // One after the other, since three agents that start at once under emulation take minutes.
    for (task, mock, state, commits) in [
        ("add a test", &working, "idle", 1),
        ("pick a <db>", &asking, "waiting", 0),
        ("fix the docs", &working, "idle", 1),
    ] {
        rig.write("../start.sh", &format!("sbx run -d claude --new -m 2g {} -- '{task}'", mock.flags()));
        tmux.enter("sh ../start.sh");
        rig::eventually("it has begun", || activity(task).is_object());
        rig::eventually(task, || activity(task)["activity"] == state && activity(task)["commits"] == commits);
    }
    let names =
        ["add a test", "pick a <db>", "fix the docs"].map(|task| activity(task)["name"].as_str().unwrap().to_owned());
    let status = rig.line("status").ok();
    assert!(status.contains(&format!("{0} asks you something: sbx attach {0}", names[1])), "{status}");
    assert_eq!(status.matches("waiting for you").count(), 1, "{status}");
    for told in
        [format!("{} is waiting for you", names[1]), "pick a &lt;db&gt;".into(), format!("{} has finished", names[2])]
    {
        rig::eventually(&told, || rig.read("../calls").contains(&told));
    }
    assert!(rig.line(&format!("logs {}", names[1])).ok().contains("Which db?"));

    rig.line(&format!("pause {}", names[1])).ok();
    tmux.enter(&format!("sbx attach {}", names[1]));
    tmux.choose("Which db?", "Enter");
    tmux.expect("MOCK_RESULT");
    tmux.open_menu();
    tmux.press("d");
    rig::eventually("it has its answer", || activity("pick a <db>")["activity"] == "idle");

    for name in &names {
        rig.line(&format!("merge {name} --rm")).ok();
    }
    assert_eq!(rig.line("ls -q").ok(), "");
    assert_eq!(
        rig.host("git for-each-ref --format='%(refname)'; git remote; git status --porcelain"),
        "refs/heads/main\n"
    );
    assert_eq!([rig.read(&names[0]), rig.read(&format!("{}.uncommitted", names[2]))], ["a\n", "b\n"]);
}
