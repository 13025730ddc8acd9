//! The guest's git, in a subfolder of a repository that has another worktree.

use crate::rig::{Rig, eventually};
use crate::shared::scenario;

/// Leaves objects that only the other worktrees' index, detached HEAD and reflog reach.
const PREPARE: &str = "
mkdir app lib; echo 1 > app/a; echo old > lib/b; echo target/ > .gitignore; touch Cargo.toml
git add .; git commit -qm two
git branch older; echo new > lib/b; git commit -qam three
git worktree add -q ../feature; git worktree add -q --detach ../detached
cd ../feature; echo staged > s; git add s
cd ../detached; git commit -q --allow-empty -m dropped; git reset -q HEAD~; git commit -q --allow-empty -m detached
";

const OTHER_WORKTREES: &str = "
git worktree list | grep -v project; git reflog show feature
for tree in ../../feature ../../detached; do git -C $tree diff --cached; git -C $tree log -g --format='%H %s'; done
";

const EVERYDAY: &str = "
git status --short
echo 2 > a; git stash -q; git stash pop -q; git commit -qam more; git commit -q --amend -m amended
git checkout -qb topic; echo new > new; git add -A; git commit -qm new; git branch -m renamed
git checkout -q main; git merge -q renamed; git branch -qd renamed; git reset -q --hard HEAD~
git worktree add -q /tmp/own; git -C /tmp/own commit -q --allow-empty -m own; git worktree move /tmp/own /tmp/moved
git gc -q; git worktree remove /tmp/moved
echo built > ../target/output
git status --short
";

scenario!(git, set_up -> Rig, [
    everyday_work_goes_through,
    other_worktrees_stay_whole,
    the_rest_of_the_repository_cannot_be_changed,
    what_the_user_stages_is_followed,
    earlier_edits_are_set_aside,
]);

fn set_up() -> Rig {
    let mut rig = Rig::with_repository();
    rig.host(PREPARE);
    rig.workspace.push("app");
    rig.line("create shell --name box -m 512m --no-detect").ok();
    rig
}

fn everyday_work_goes_through(rig: &Rig) {
    let ran = rig.sh(EVERYDAY);
    assert_eq!((ran.status, &*ran.out, &*ran.err), (0, "", ""));
    assert_eq!(rig.host("git log -1 --format=%s; git status --short"), "amended\n");
    assert_eq!(rig.changed(Some("held")), [""; 0]);
}

fn other_worktrees_stay_whole(rig: &Rig) {
    let before = rig.host(OTHER_WORKTREES);
    let script = r#"git worktree prune; git worktree repair || true
        git reflog expire --expire=now --all; git gc -q --prune=now
        for command in "worktree remove -f feature" "update-ref refs/heads/feature older" "branch -m feature x" \
            "update-ref -d refs/heads/feature"; do
            if git $command; then echo "$command"; fi
        done"#;
    assert_eq!(rig.sh(script).ok(), "");
    assert_eq!(rig.host(OTHER_WORKTREES), before);
    rig.host("git fsck");
}

fn the_rest_of_the_repository_cannot_be_changed(rig: &Rig) {
    let before = rig.host("git rev-parse HEAD; git ls-files -s ..");
    let script = r#"for command in "echo x > ../lib/b" "touch ../lib/new" "rm -f ../tracked" "git rm --cached ../lib/b" \
            "git reset --soft older" "git checkout older" "git revert -n HEAD~"; do
            if sh -c "$command" >&2; then echo "$command"; fi
        done
        git checkout -q ."#;
    assert_eq!(rig.sh(script).ok(), "");
    assert_eq!(rig.host("git rev-parse HEAD; git ls-files -s ..; git status --short"), before);
}

fn what_the_user_stages_is_followed(rig: &Rig) {
    rig.host("echo staged > ../lib/b; git add ../lib; git rm -q ../tracked");
    eventually("the guest's copy follows", || rig.sh("git diff --quiet").status == 0);
    let script = "echo 3 > a; git stash -q -- .; git stash pop -q; git commit -qm mine .
        if git reset -q || git reset -q --hard || git stash -q; then echo wiped; fi; cat ../lib/b";
    assert_eq!(rig.sh(script).ok(), "staged\n");
    assert_eq!(rig.host("git status --short; git log -1 --format=%s"), "M  ../lib/b\nD  ../tracked\nmine\n");
}

/// The guest is first put as version 0.1.0 left it, where the agent owned the copy.
fn earlier_edits_are_set_aside(rig: &Rig) {
    rig.sh("sudo rm -r /var/lib/sbx/siblings; sudo chown -R agent: ../lib; echo edit > ../lib/b; echo new > ../lib/c")
        .ok();
    rig.line("run box -- -c true").fails(0, &["sbx cp box:/var/lib/sbx/unshared-edits"]);
    assert_eq!(
        rig.sh("test ! -w ../lib; cat ../lib/b /var/lib/sbx/unshared-edits/*/lib/{b,c} | sort").ok(),
        "edit\nnew\nstaged\n"
    );
}
