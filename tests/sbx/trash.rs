//! What outlives a sandbox, and removals that race with its programs.

use crate::rig::{self, Rig};
use crate::shared::scenario;

scenario!(removal, set_up -> Rig, [
    it_leaves_an_entry_in_the_trash,
    deleted_files_come_back,
    the_disk_comes_back,
    a_purge_leaves_no_new_entry,
]);

fn set_up() -> Rig {
    let rig = Rig::new();
    rig.write("thesis", "only copy\n");
    rig.write("notes", "only notes\n");
    rig
}

fn it_leaves_an_entry_in_the_trash(rig: &Rig) {
    let run = |flags: &[&str], script: &str| {
        rig.sbx(&[&["run", "shell", "--name", "box", "-m", "512m"], flags, &["--", "-ec", script]].concat()).ok()
    };
    run(&["--rm"], "rm thesis");
    run(&[], "rm notes; echo unflushed > ~/report");
    rig.line("rm -f box").fails(0, &["sbx trash restore box"]);
    assert_eq!(rig.trash(), ["box true", "box false"]);
    assert!(rig.json("df").as_array().unwrap().iter().any(|item| item["kind"] == "trash"));
}

fn deleted_files_come_back(rig: &Rig) {
    rig.line("undo box").ok();
    rig.line(&format!("undo {}", rig.json("trash ls")[1]["id"].as_str().unwrap())).ok();
    assert_eq!([rig.read("thesis"), rig.read("notes")], ["only copy\n", "only notes\n"]);
}

fn the_disk_comes_back(rig: &Rig) {
    assert_eq!(rig.line("trash restore box").ok(), "box\n");
    assert_eq!(rig.sh("cat ~/report").ok(), "unflushed\n");
}

fn a_purge_leaves_no_new_entry(rig: &Rig) {
    let older = rig.trash();
    assert!(!older.is_empty());
    rig.line("rm --purge box box").ok();
    assert_eq!(rig.trash(), older);
}

const ALL_KINDS_OF_WORK: &str = r#"
commit() { git commit -q --allow-empty -m "$1"; }
git checkout -q --detach; commit left-detached; git checkout -q main
git update-ref refs/wip/one $(git commit-tree -p HEAD -m other-ref HEAD:)
git worktree add -q --detach ~/gone; (cd ~/gone; commit lost-worktree); rm -r ~/gone
git worktree add -q --detach ~/tree; (cd ~/tree; echo staged > tracked; git add tracked; echo later > tracked)
git update-ref refs/remotes/no-such-remote/x $(git commit-tree -p HEAD -m remote-ref HEAD:)
git init -q --bare ~/bare; git remote add near ~/bare; git push -q near $(git commit-tree -p HEAD -m pushed-nearby HEAD:):refs/heads/x
git tag -a -m release-notes v1
git worktree add -q --detach ~/hidden; (cd ~/hidden; mkdir in out; touch assumed skipped in/a out/b; git add .; commit files
    git sparse-checkout set in; git update-index --assume-unchanged assumed; git update-index --skip-worktree skipped
    mkdir out; echo overlooked | tee assumed skipped out/new >/dev/null)
setsid bash -c 'for n in $(seq 99999); do git commit -q --allow-empty -m busy-$n && echo busy-$n >> $0/made; done' $1 >/dev/null 2>&1 </dev/null &
"#;

#[test]
fn every_commit_that_a_clone_made_has_a_ref_after_its_removal() {
    let rig = Rig::with_repository();
    rig.write("../side/made", "");
    rig.line("create shell . ../side --clone --name box -m 512m").ok();
    rig.sbx(&["exec", "box", "bash", "-ec", ALL_KINDS_OF_WORK, "bash", rig.root.join("side").to_str().unwrap()]).ok();
    rig::eventually("it commits in the background", || !rig.read("../side/made").is_empty());
    rig.line("rm box").fails(0, &["saved as sandbox-box/main"]);

    let saved = rig.host("git gc -q --prune=now; git log --all --format=%s");
    let made = rig.read("../side/made");
    for subject in made.lines().chain(["left-detached", "other-ref", "lost-worktree", "remote-ref", "pushed-nearby"]) {
        assert!(saved.lines().any(|line| line == subject), "{subject} is not among {saved}");
    }
    assert_eq!(rig.host("git for-each-ref --format='%(subject)' 'refs/remotes/*/tag-*'"), "release-notes\n");
    // Git lists the worktrees by their paths: gone, hidden, tree.
    assert_eq!(rig.host("git show sandbox-box/{staged,uncommitted}-3:tracked"), "staged\nlater\n");
    let overlooked = rig.host("git diff --name-status sandbox-box/uncommitted-2{~,}");
    assert_eq!(overlooked, "M\tassumed\nA\tout/new\nM\tskipped\n");
}
