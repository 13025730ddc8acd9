//! `diff` as a patch, its pager, `undo -p` and `accept`.

use crate::pty::Pty;
use crate::rig::{Ran, Rig, SBX};
use crate::shared::scenario;

const PREPARE: &str = r#"
mkdir app; seq 20 > app/numbers; printf 'a\r\nb\r\n' > app/crlf; echo old > app/gone; seq 100 > app/moved; echo 'echo' > app/tool
git add .; git commit -qm second
"#;

const EDIT: &str = r#"
sed -i 's/^2$/two/; s/^19$/nineteen/' numbers; printf 'a\r\nc' > crlf; rm gone; mv moved 'new name'; chmod +x tool; ln -s tool link
head -c 999 /dev/zero > binary; printf '\033]0;title\007\377\n' > "$(printf 'odd\n\377')"; echo all: > Makefile
"#;

/// The project's tree, as git would commit it.
const TREE: &str = "GIT_INDEX_FILE=$PWD/../index bash -c 'git add -A; git write-tree'";

scenario!(a_share, set_up -> Rig, [
    git_reverses_the_patch_and_applies_it_again,
    a_held_file_is_shown_but_not_applied,
    paths_narrow_it_and_it_says_when_earlier_runs_have_more,
    a_terminal_gets_it_through_the_users_pager_without_the_guests_escapes,
    a_missing_pager_loses_no_output,
    one_hunk_is_undone,
    what_is_accepted_outlasts_undo,
    a_clones_patch_gives_the_same_tree,
]);

/// The sandbox has only a subfolder of the repository.
fn set_up() -> Rig {
    let rig = Rig::with_repository();
    rig.host(PREPARE);
    run(&rig, EDIT).ok();
    rig
}

fn run(rig: &Rig, script: &str) -> Ran {
    rig.sbx(&["run", "shell", "app", "--name", "box", "-m", "512m", "--", "-ec", script])
}

fn git_reverses_the_patch_and_applies_it_again(rig: &Rig) {
    let edited = rig.host(TREE);
    rig.write("../edited", &edited);
    assert_eq!(rig.host(&format!("cd app; {SBX} diff > ../../patch; git apply -R ../../patch; git status -s")), "");
    rig.host("git apply --whitespace=nowarn ../patch; grep -aq '^# added .*Makefile  .flagged.' ../patch");
    assert_eq!(rig.host(TREE), edited);
}

fn a_held_file_is_shown_but_not_applied(rig: &Rig) {
    run(rig, "echo planted > .envrc; echo later > later").ok();
    let ran = rig.line("diff box");
    ran.fails(0, &["`git apply` will skip .envrc (it is held)"]);
    assert!(ran.out.contains(".envrc  [held]") && ran.out.contains("\n+planted\n"), "{}", ran.out);
    assert_eq!(rig.host(&format!("{SBX} diff box | git apply --numstat")), "1\t0\tapp/later\n");
}

fn paths_narrow_it_and_it_says_when_earlier_runs_have_more(rig: &Rig) {
    rig.line("diff box --stat").fails(0, &["earlier runs have more", "--all"]);
    assert_eq!(rig.line("diff box --stat -- app/crlf tracked").ok(), "modified crlf\n");
}

fn on_terminal(rig: &Rig, pager: Option<&str>) -> Pty {
    let mut command = rig.command(&["diff", "box", "--all"]);
    command.env_remove("GIT_PAGER").env_remove("NO_COLOR").envs(pager.map(|pager| ("GIT_PAGER", pager)));
    Pty::start(command)
}

fn a_terminal_gets_it_through_the_users_pager_without_the_guests_escapes(rig: &Rig) {
    rig.host("git config --global core.pager 'sed s/^/paged:/; echo end of it'; git config core.pager 'echo planted'");
    let terminal = on_terminal(rig, None);
    terminal.expect("end of it");
    let screen = terminal.screen();
    assert!(screen.contains("paged:\x1b[32m+two") && screen.contains("+^[]0;title^G") && !screen.contains("\x1b]"));
}

fn a_missing_pager_loses_no_output(rig: &Rig) {
    on_terminal(rig, Some("no-such-pager")).expect("+nineteen");
}

fn one_hunk_is_undone(rig: &Rig) {
    let terminal = Pty::start(rig.command(&["undo", "-p", "box", "app/numbers"]));
    terminal.expect("(1/2) Undo this hunk");
    terminal.press("n\n");
    terminal.expect("(2/2) Undo this hunk");
    terminal.press("y\n");
    terminal.expect("undid 1 change");
    assert_eq!(rig.host("git diff -U0 app/numbers | grep '^[-+][^-+]'"), "-2\n+two\n");
}

fn what_is_accepted_outlasts_undo(rig: &Rig) {
    assert_eq!(rig.line("accept box app/numbers").ok(), "accepted 1 change\n");
    rig.line("undo box --all").ok();
    assert_eq!(rig.host("git status -s"), " M app/numbers\n");
}

fn a_clones_patch_gives_the_same_tree(rig: &Rig) {
    rig.line("rm box").ok();
    rig.host("git checkout -q .");
    let script = format!("git config diff.noprefix true; {EDIT}");
    rig.sbx(&["run", "shell", "app", "--clone", "--name", "copy", "-m", "512m", "--", "-ec", &script]).ok();
    assert_eq!(rig.host(&format!("cd app; {SBX} diff -- crlf | git apply --numstat")), "1\t1\tapp/crlf\n");
    rig.line("apply copy").fails(0, &["sbx merge copy"]);
    rig.host(&format!("{SBX} diff copy | git apply --whitespace=nowarn"));
    assert_eq!(rig.host(TREE), rig.read("../edited"));
}
