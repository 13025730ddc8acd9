//! Real git in a guest, in a repository with hooks, secrets and a user's own ignore file.

use crate::rig::Rig;
use crate::shared::scenario;

const PREPARE: &str = r#"
echo '*.mine' > ../ignore; git config --global core.excludesFile "$PWD/../ignore"; echo private > notes.mine
echo .env > .gitignore; echo 'exit 0' > check.sh; echo 1 > .tool-versions; git add .; git commit -qm tools
git checkout -qb side; echo 2 > .tool-versions; echo 'true' > check.sh; git commit -qam side; git checkout -q main
printf '#!/bin/sh\nsh ./check.sh\n' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
echo KEY=canary-one > .env; git stash -qa -- .env; echo KEY=canary-two > .env; git add -f .env; git reset -q
"#;

scenario!(hooks, set_up -> Rig, [
    a_secret_file_is_hidden,
    ordinary_git_meets_no_secret_nor_hold,
    a_commit_that_changes_what_a_hook_runs_is_held,
    cp_from_the_guest_is_guarded_like_its_writes,
]);

fn set_up() -> Rig {
    let rig = Rig::with_repository();
    rig.host(PREPARE);
    rig
}

fn a_secret_file_is_hidden(rig: &Rig) {
    rig.line("create shell --name box -m 512m --no-detect").fails(0, &["hidden from the guest: .env"]);
    assert_eq!(rig.json("inspect box")["masked"], serde_json::json!([".env"]));
}

fn ordinary_git_meets_no_secret_nor_hold(rig: &Rig) {
    let ordinary = "git checkout -qb work; echo two > tracked; git add -A; git commit -qm work; git rebase -q side
        git worktree add -q inner main; git worktree remove inner
        echo three > tracked; git stash -q; git fsck --no-dangling; git gc -q --prune=now; git stash drop -q
        git cat-file --batch-all-objects --batch | grep -ac -e canary -e private || true; git status --short";
    assert_eq!(rig.sh(ordinary).ok(), "0\n");
    assert_eq!(rig.changed(Some("held")), [""; 0]);
    assert_eq!(rig.host("git status -sb; git fsck --no-dangling; git show stash^3:.env"), "## work\nKEY=canary-one\n");
}

fn a_commit_that_changes_what_a_hook_runs_is_held(rig: &Rig) {
    rig.sh("echo 'touch ../ran' >> check.sh; git commit -qnam planted").ok();
    assert_eq!(
        rig.host("git reset -q --hard; git commit -qm mine --allow-empty; test ! -e ../ran; cat check.sh"),
        "true\n"
    );
    rig.line("apply box -f").ok();
    assert_eq!(rig.host("git status -s; git show HEAD:check.sh"), "true\ntouch ../ran\n");
}

fn cp_from_the_guest_is_guarded_like_its_writes(rig: &Rig) {
    rig.sh("mkdir /tmp/out; echo guest | tee /tmp/out/.envrc /tmp/out/tracked").ok();
    rig.line("cp box:/tmp/out/.envrc .").ok();
    rig.line("cp box:/tmp/out/tracked .").ok();
    assert_eq!(rig.host("test ! -e .envrc; cat tracked"), "guest\n");
    rig.line("undo box tracked").ok();
    assert_ne!(rig.read("tracked"), "guest\n");
}
