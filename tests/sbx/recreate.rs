//! `sbx recreate`, on a clone. `tests/slow` has it with the real Claude Code.

use crate::pty::Pty;
use crate::rig::Rig;
use crate::shared::scenario;

/// The same in every run, so that its layer is cached.
const KIT: &str = "[install]\nscript = 'echo new > /usr/local/share/from-kit'\n";
const WORK: &str = "cat ~/conversation uncommitted /srv/data; git log -1 --format=%s";
const KEPT: &str = "hello\nwork\ndata\nin the guest\n";

scenario!(clone, set_up -> Rig, [
    run_names_the_command,
    a_guest_that_fails_leaves_the_old_one,
    a_sandbox_at_work_is_left_alone,
    run_offers_it_and_names_what_will_go,
    the_work_and_the_rules_stay,
    a_changed_project_is_named_until_it_is_applied,
    a_version_file_that_breaks_later_is_named,
    a_snapshot_brings_back_its_own_image,
    a_moved_project_finds_its_sandbox_and_stays_trusted,
]);

fn set_up() -> Rig {
    let rig = Rig::with_repository();
    rig.write("../extra/kit.toml", KIT);
    rig.line("create shell --clone --name box -m 512m -e MINE=1 --allow-network kept.test -p 8123").ok();
    rig.sh("echo hello > ~/conversation; echo work > uncommitted; git commit -q --allow-empty -m 'in the guest'
        sudo mkdir /opt/by-hand; sudo touch /opt/by-hand/a /etc/mine /usr/local/bin/mine; echo data | sudo tee /srv/data
        sudo ln -s mine /usr/local/bin/link; sudo useradd bob")
        .ok();
    rig.line("stop box").ok();
    rig.line("snapshot save box before").ok();
    rig
}

fn run_names_the_command(rig: &Rig) {
    rig.line("create box --kit ../extra").fails(1, &["was made without the kit", "sbx recreate box --kit /"]);
}

fn a_guest_that_fails_leaves_the_old_one(rig: &Rig) {
    rig.write("sbx.toml", "setup.commands = ['rm ~/conversation; false']");
    rig.line("trust").ok();
    rig.line("recreate --kit ../extra -y").fails(1, &["box is as it was", "set-up command"]);
    std::fs::remove_file(rig.workspace.join("sbx.toml")).unwrap();
    rig.line("trust --revoke").ok();
    assert_eq!(rig.sh(&format!("{WORK}; test -d /opt/by-hand; test ! -e /usr/local/share/from-kit")).ok(), KEPT);
    assert!(rig.trash().is_empty());
}

fn a_sandbox_at_work_is_left_alone(rig: &Rig) {
    rig.line("exec -d box sleep 999").ok();
    rig.line("recreate box").fails(1, &["is at work", "--force"]);
    rig.line("stop box").ok();
}

fn run_offers_it_and_names_what_will_go(rig: &Rig) {
    let mut terminal = Pty::start(rig.command(&["create", "box", "--kit", "../extra"]));
    terminal.expect("Recreate it?");
    terminal.press("y\n");
    terminal.expect("Go on?");
    assert!(
        terminal
            .screen()
            .contains("will go: bob (user), /etc/mine, /opt/by-hand, /usr/local/bin/link, /usr/local/bin/mine."),
        "{}",
        terminal.screen()
    );
    terminal.press("y\n");
    assert!(terminal.child.wait().unwrap().success(), "{}", terminal.screen());
    assert_eq!(rig.sh("cat /usr/local/share/from-kit; test ! -e /opt/by-hand").ok(), "new\n");
    assert_eq!(rig.trash(), ["box true"]);
}

fn the_work_and_the_rules_stay(rig: &Rig) {
    assert_eq!(rig.sh(&format!("{WORK}; test $MINE = 1")).ok(), KEPT);
    rig.line("policy check network kept.test --sandbox box").ok();
    assert!(rig.line("port ls box").ok().contains("8123"));
}

fn a_changed_project_is_named_until_it_is_applied(rig: &Rig) {
    rig.write("sbx.toml", "env = ['NEW=2', 'MINE=2']");
    rig.line("trust").ok();
    rig.line("create box").fails(0, &["the project has changed", "set NEW=2", "sbx recreate box"]);
    rig.line("recreate").ok();
    assert!(!rig.line("create box").err.contains("has changed"));
    assert_eq!(rig.sh("echo $NEW $MINE; cat /usr/local/share/from-kit").ok(), "2 1\nnew\n");
}

fn a_version_file_that_breaks_later_is_named(rig: &Rig) {
    rig.write(".nvmrc", "twenty");
    rig.line("create box").fails(0, &["`.nvmrc` has a version of node that sbx ignores"]);
}

fn a_snapshot_brings_back_its_own_image(rig: &Rig) {
    rig.line("snapshot restore -f box before").ok();
    assert_eq!(rig.sh(&format!("{WORK}; test -d /opt/by-hand; test ! -e /usr/local/share/from-kit")).ok(), KEPT);
}

fn a_moved_project_finds_its_sandbox_and_stays_trusted(rig: &Rig) {
    let sbx = crate::rig::SBX;
    let output = rig.host(&format!(
        "cd ..; mv project moved; cd moved; {sbx} create shell --clone; {sbx} trust --check >/dev/null
        cd ..; mv moved project; cd project; {sbx} recreate -y; {sbx} exec box printenv NEW"
    ));
    assert_eq!(output, "box\nbox\n2\n");
}
