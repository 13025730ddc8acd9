//! What a user brings along: their files, their screenshots and their editor.

use crate::pty::Pty;
use crate::rig::Rig;
use crate::shared::scenario;

const LIST: &str = "cd; find .claude .bash_aliases -type f 2>/dev/null || true";

/// Pastes `path`, as a terminal does when a file is dropped on it. The guest prints the file that it is told of.
fn drop_file(rig: &Rig, path: &str) -> String {
    let script = r"echo ready; read -r line; line=${line#*~}; cat ${line%?[201~}; echo \ done";
    let terminal = Pty::start(rig.command(&["exec", "box", "bash", "-c", script]));
    terminal.expect("ready");
    terminal.press(&format!("\x1b[200~{path}\x1b[201~"));
    terminal.expect("[201~");
    terminal.press("\r");
    terminal.expect(" done");
    terminal.screen()
}

fn drop_screenshot(rig: &Rig) -> String {
    drop_file(rig, &format!("'{}/user/a shot.gif' ", rig.root.display()))
}

scenario!(personal, set_up -> Rig, [
    nothing_gets_in_by_default,
    files_get_in_unless_they_hold_a_credential,
    the_guests_edits_stay_in_its_sandbox,
    a_dropped_file_gets_in_only_if_it_is_an_image,
    ssh_runs_a_command,
    the_installed_ssh_config_serves_other_clients,
]);

fn set_up() -> Rig {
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
    let home = rig.root.join("user").to_str().unwrap().to_owned();
    rig.env.push(("HOME", home));
    rig.line("create shell --name box -m 512m").ok();
    rig
}

fn nothing_gets_in_by_default(rig: &Rig) {
    assert_eq!(rig.sh(LIST).ok(), "");
    assert!(!drop_screenshot(rig).contains("its pixels"));
}

fn files_get_in_unless_they_hold_a_credential(rig: &Rig) {
    rig.write("../home/config.toml", "personal = true\ndotfiles = ['~/.npmrc', '.claude']\nscreenshots = true");
    rig.line("create box").fails(0, &["may hold a credential", "~/.bash_aliases", ".credentials.json"]);
    assert_eq!(rig.sh(LIST).ok(), ".claude/skills/tidy/SKILL.md\n");
}

fn the_guests_edits_stay_in_its_sandbox(rig: &Rig) {
    rig.sh("grep prefix= ~/.npmrc; grep fund ~/.npmrc; echo mine > ~/.claude/skills/tidy/SKILL.md").ok();
    let skill = "run shell --rm -m 512m -- -c";
    let arguments = Vec::from_iter(skill.split(' ').chain(["cat ~/.claude/skills/*/*"]));
    assert_eq!([rig.sbx(&arguments).ok(), rig.read("../user/.claude/skills/tidy/SKILL.md")], ["tidy up\n"; 2]);
}

fn a_dropped_file_gets_in_only_if_it_is_an_image(rig: &Rig) {
    assert!(drop_screenshot(rig).contains("GIF89a and its pixels"));
    assert!(!drop_file(rig, &format!("{}/user/diary.gif", rig.root.display())).contains("only looks"));
}

fn ssh_runs_a_command(rig: &Rig) {
    let ran = rig.sbx(&["ssh", "box", "echo $SANDBOX_NAME $PWD; exit 3"]);
    assert_eq!((ran.status, &ran.out), (3, &format!("box {}\n", rig.workspace.display())), "{ran:?}");
}

fn the_installed_ssh_config_serves_other_clients(rig: &Rig) {
    rig.write("../user/.ssh/config", "Host *\n    ForwardAgent yes\n");
    for _ in 0..2 {
        rig.line("ssh --install").ok();
    }
    assert_eq!(rig.read("../user/.ssh/config").matches("Include").count(), 1);
    assert!(rig.host("ssh -F ~/.ssh/config -G box.sbx").contains("forwardagent no"));
    rig.host("scp -F ~/.ssh/config box.sbx:/etc/hostname ../copied");
    assert_eq!(rig.read("../copied"), "box\n");
}
