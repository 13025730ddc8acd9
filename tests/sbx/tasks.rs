//! `--new` and `merge`: several tasks on one repository.

use crate::pty::Pty;
use crate::rig::Rig;
use crate::shared::scenario;

const ONE: &str = "shell-project-2";
const TWO: &str = "shell-project-3";
const THREE: &str = "shell-project-4";

scenario!(three, set_up -> Rig, [
    each_task_gets_a_clone,
    a_plain_run_does_not_pick_up_a_task,
    a_fetch_says_what_it_left_out,
    a_trigger_is_shown_and_needs_a_yes,
    a_merge_brings_uncommitted_files,
    a_later_merge_builds_on_the_first,
    coming_back_says_that_the_branch_has_moved,
    a_conflict_keeps_the_sandbox,
    a_working_agent_needs_a_yes,
    a_stopped_task_is_squashed,
    a_sandbox_without_the_guard_stops_a_merge,
    rm_without_a_name_asks,
    nothing_is_left,
]);

fn set_up() -> Rig {
    Rig::with_repository()
}

fn in_task(rig: &Rig, name: &str, script: &str) -> String {
    rig.sbx(&["exec", name, "bash", "-euc", script]).ok()
}

fn each_task_gets_a_clone(rig: &Rig) {
    for name in [ONE, TWO, THREE] {
        assert_eq!(rig.line("create shell --new -m 512m").ok().trim(), name);
        rig.line(&format!("stop {name}")).ok();
    }
    rig.line(&format!("run {ONE} --new")).fails(125, &["--new makes a fresh sandbox"]);
}

fn a_plain_run_does_not_pick_up_a_task(rig: &Rig) {
    assert_eq!(rig.line("create shell --clone -m 512m").ok(), "shell-project\n");
    rig.line("rm -f shell-project").ok();
}

fn a_fetch_says_what_it_left_out(rig: &Rig) {
    in_task(rig, ONE, "echo a > done; git add .; git commit -qm done; echo two > tracked; echo 'echo hi' > .envrc");
    rig.line(&format!("fetch {ONE}")).fails(0, &["left out: 2 uncommitted files", "sbx merge"]);
}

fn a_trigger_is_shown_and_needs_a_yes(rig: &Rig) {
    let ran = rig.line(&format!("merge {ONE}"));
    ran.fails(1, &[".envrc", "nothing was merged", "-y"]);
    assert!(ran.out.contains("+echo hi"), "{ran:?}");
    assert_eq!(rig.host("git status --short; git log --format=%s"), "first\n");
}

fn a_merge_brings_uncommitted_files(rig: &Rig) {
    rig.line(&format!("merge {ONE} -y")).ok();
    let state = "git status --short; git log -1 --format=%an; cat done tracked .envrc";
    assert_eq!(rig.host(state), "Test\na\ntwo\necho hi\n");
}

fn a_later_merge_builds_on_the_first(rig: &Rig) {
    in_task(rig, ONE, "echo three > tracked");
    // A program in the project is not the user's git, though it comes first on their PATH.
    rig.host("mkdir bin; printf '#!/bin/sh\\nexit 1' > bin/git; chmod +x bin/git");
    rig.host(&format!("PATH=$PWD/bin:$PATH '{}' merge {ONE} --rm; rm -r bin", crate::rig::SBX));
    assert_eq!(rig.read("tracked"), "three\n");
}

fn coming_back_says_that_the_branch_has_moved(rig: &Rig) {
    let ran = rig.sbx(&["run", TWO, "--", "-c", "echo other > tracked"]);
    ran.fails(0, &["your main has moved on, by 3 commits", "git pull"]);
}

fn a_conflict_keeps_the_sandbox(rig: &Rig) {
    rig.line(&format!("merge {TWO} --rm")).fails(1, &["conflicts in tracked", "not removed", "git merge --abort"]);
    rig.host("echo both > tracked; git commit -qa --no-edit");
    rig.line(&format!("merge {TWO} --rm")).fails(0, &["nothing to merge"]);
}

fn a_working_agent_needs_a_yes(rig: &Rig) {
    in_task(rig, THREE, "echo a > third; git add .; git commit -qm 'Add a third'; echo b >> third");
    rig.sbx(&["run", "-d", THREE, "--", "-c", "while :; do echo busy; sleep 1; done"]).ok();
    rig.line("merge --rm").fails(1, &[THREE, "still working", "--rm -y"]);
}

fn a_stopped_task_is_squashed(rig: &Rig) {
    rig.line(&format!("stop {THREE}")).ok();
    rig.line("merge --squash").ok();
    assert_eq!(rig.host("git log -1 --format='%s'; git rev-list --count HEAD^!; cat third"), "Add a third\n1\na\nb\n");
    assert_eq!(rig.json(&format!("inspect {THREE}"))["status"], "stopped");
}

fn a_sandbox_without_the_guard_stops_a_merge(rig: &Rig) {
    rig.line("create shell --name box --no-guard -m 512m").ok();
    rig.line("stop box").ok();
    rig.line("merge box").fails(1, &["works in your folder itself"]);
    rig.line("merge --rm").fails(1, &["box shares this repository with --no-guard"]);
    rig.line("rm box").ok();
}

fn rm_without_a_name_asks(rig: &Rig) {
    rig.line("rm").fails(1, &["needs a name"]);
    let terminal = Pty::start(rig.command(&["rm"]));
    terminal.expect(&format!("Remove {THREE}?"));
    terminal.press("y\n");
    terminal.expect("in the trash");
}

fn nothing_is_left(rig: &Rig) {
    assert_eq!(rig.line("ls -q").ok(), "");
    assert_eq!(rig.host("git for-each-ref --format='%(refname)'; git remote; git status --short"), "refs/heads/main\n");
}

#[test]
fn tasks_start_at_once_and_merge_beside_a_direct_sandbox() {
    let rig = Rig::with_repository();
    let mut names = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| rig.line("create shell --new -m 512m").ok())).map(|it| it.join().unwrap())
    });
    names.sort();
    assert_eq!(names.concat(), format!("{ONE}\n{TWO}\n"));
    rig.line(&format!("rm -f {TWO}")).ok();
    rig.line("create shell --name box -m 512m").ok();
    in_task(&rig, ONE, "echo work > new");
    rig.line("merge --rm").ok();
    rig.sh("echo more >> new").ok();
    assert_eq!(rig.read("new"), "work\nmore\n");
}
