//! What a user brings along: their files, their screenshots and their editor.

use crate::pty::Pty;
use crate::rig::Rig;

#[test]
fn personal_files_screenshots_and_ssh_get_in_and_nothing_else() {
    let mut rig = Rig::new();
    let key = format!("export TOKEN=ghp_{}", "a".repeat(36));
    for (path, text) in [
        (".claude/skills/tidy/SKILL.md", "tidy up\n"),
        (".claude/.credentials.json", "{}"),
        (".bash_aliases", &key),
        (".npmrc", "fund=false\n"),
        ("a shot.gif", "GIF89a and its pixels"),
        ("diary.gif", "only looks like an image"),
    ] {
        rig.write(&format!("../user/{path}"), text);
    }
    rig.line("prepare shell").ok();
    let home = rig.root.join("user").to_str().unwrap().to_owned();
    rig.env.push(("HOME", home.clone()));
    let (list, dropped) = (
        "cd; find .claude .bash_aliases -type f 2>/dev/null || true",
        format!("\x1b[200~'{home}/a shot.gif' \x1b[201~\r"),
    );
    let paste = |keys: &str| {
        let script = r"echo ready; read -r line; line=${line#*~}; cat ${line%?[201~}; echo \ done";
        let terminal = Pty::start(rig.command(&["exec", "box", "bash", "-c", script]));
        terminal.expect("ready");
        terminal.press(keys.trim_end_matches('\r'));
        terminal.expect("[201~");
        terminal.press("\r");
        terminal.expect(" done");
        terminal.screen()
    };
    rig.line("create shell --name box -m 512m").ok();
    assert_eq!(rig.sh(list).ok(), "");
    assert!(!paste(&dropped).contains("its pixels"));

    rig.write("../home/config.toml", "personal = true\ndotfiles = ['~/.npmrc', '.claude']\nscreenshots = true");
    rig.line("create box").fails(0, &["may hold a credential", "~/.bash_aliases", ".credentials.json"]);
    assert_eq!(rig.sh(list).ok(), ".claude/skills/tidy/SKILL.md\n");
    rig.sh("grep prefix= ~/.npmrc; grep fund ~/.npmrc; echo mine > ~/.claude/skills/tidy/SKILL.md").ok();
    let skill = "run shell --rm -m 512m -- -c";
    let arguments = Vec::from_iter(skill.split(' ').chain(["cat ~/.claude/skills/*/*"]));
    assert_eq!([rig.sbx(&arguments).ok(), rig.read("../user/.claude/skills/tidy/SKILL.md")], ["tidy up\n"; 2]);
    assert!(paste(&dropped).contains("GIF89a and its pixels"));
    assert!(!paste(&format!("\x1b[200~{home}/diary.gif\x1b[201~")).contains("only looks"));

    let ran = rig.sbx(&["ssh", "box", "echo $SANDBOX_NAME $PWD; exit 3"]);
    assert_eq!((ran.status, &ran.out), (3, &format!("box {}\n", rig.workspace.display())), "{ran:?}");
    rig.write("../user/.ssh/config", "Host *\n    ForwardAgent yes\n");
    for _ in 0..2 {
        rig.line("ssh --install").ok();
    }
    assert_eq!(rig.read("../user/.ssh/config").matches("Include").count(), 1);
    assert!(rig.host("ssh -F ~/.ssh/config -G box.sbx").contains("forwardagent no"));
    rig.host("scp -F ~/.ssh/config box.sbx:/etc/hostname ../copied");
    assert_eq!(rig.read("../copied"), "box\n");
}
