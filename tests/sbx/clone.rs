//! `--clone`, and getting the work back.

use crate::rig::Rig;
use crate::shared::scenario;

const PREPARE: &str = r#"
git init -q ../library; (cd ../library; echo library > code; git add .; git commit -qm first); git submodule -q add ../library module
mkdir app; echo a > app/file; echo .env > .gitignore
hash=$(echo large | sha256sum | cut -c-64); store=.git/lfs/objects/${hash:0:2}/${hash:2:2}; mkdir -p $store; echo large > $store/$hash
printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 6\n' $hash > big.bin; echo '*.bin filter=lfs -text' > .gitattributes
git checkout -qb topic; git add .; git commit -qm second; git tag -a v1 -m v1; git gc -q
echo canary > tracked; git stash -q; echo canary-once-added > loose; git add loose; git reset -q
echo canary > .env; printf '#!/bin/sh\n# canary\n' > .git/hooks/pre-push; git remote add origin https://me:canary@git.test/r
echo edited > tracked
"#;

const HOST_STATE: &str = "git for-each-ref; git status --short; git count-objects -v";

const SEARCH: &str = r#"
cd ..; sudo grep -rs canary . /run/sandbox; git cat-file --batch-all-objects --batch | grep -a canary
git branch --show-current; git status --short; git describe; cat tracked module/code big.bin; git remote get-url host-origin
"#;

scenario!(work, set_up -> Rig, [
    a_clone_has_only_the_history,
    guest_root_cannot_write_to_the_source,
    its_commits_leave_the_host_alone,
    git_fetches_from_a_stopped_sandbox,
    the_guest_pulls_from_the_host,
    a_poisoned_tree_is_refused,
    a_clone_cannot_become_a_direct_share,
    a_repository_that_the_agent_made_stops_a_removal,
    a_removal_saves_all_its_work,
    a_later_clone_of_that_name_prunes_no_saved_work,
    a_racily_clean_edit_is_found,
]);

fn set_up() -> Rig {
    let rig = Rig::with_repository();
    rig.host(PREPARE);
    rig
}

fn a_clone_has_only_the_history(rig: &Rig) {
    let before = rig.host(HOST_STATE);
    rig.line("create shell app --clone --name box -m 512m")
        .fails(0, &["uncommitted changes to 1 file", "--include-changes"]);
    assert_eq!(
        rig.sbx(&["exec", "box", "bash", "-c", SEARCH]).ok(),
        "topic\nv1\none\nlibrary\nlarge\nhttps://git.test/r\n"
    );
    assert_eq!(rig.host(HOST_STATE), before);
}

fn guest_root_cannot_write_to_the_source(rig: &Rig) {
    let remount = "sudo sh -c 'mount -o remount,bind,rw /run/sandbox/source && echo ready; cd /run/sandbox/source; rm HEAD || touch new || echo held'";
    let before = rig.host(HOST_STATE);
    assert_eq!(rig.sh(remount).out, "ready\nheld\n");
    assert_eq!(rig.host(HOST_STATE), before);
}

fn its_commits_leave_the_host_alone(rig: &Rig) {
    let before = rig.host(HOST_STATE);
    rig.sh(
        "echo b >> file; echo larger > new.bin; echo all: > Makefile; git add .; git commit -qm guest; git tag theirs",
    )
    .ok();
    assert_eq!((rig.host(HOST_STATE), rig.changed(Some("flagged"))), (before, vec!["app/Makefile".to_owned()]));
}

fn git_fetches_from_a_stopped_sandbox(rig: &Rig) {
    rig.line("stop box").ok();
    assert_eq!(rig.host("git fetch -q sandbox-box; git log -1 --format=%s sandbox-box/topic; git tag; git fsck --no-dangling; grep -rh larger .git/lfs"), "guest\nv1\nlarger\n");
    assert_eq!(rig.json("inspect box")["status"], "stopped");
}

fn the_guest_pulls_from_the_host(rig: &Rig) {
    rig.host("git commit -qam later");
    assert_eq!(rig.sh("git pull -q --rebase; cat ../tracked").ok(), "edited\n");
    assert_eq!(rig.line("fetch box").ok(), "sandbox-box/topic\n");
}

fn a_poisoned_tree_is_refused(rig: &Rig) {
    let poison = r#"git branch bad $(printf '40000 .GIT\0%b' "$(git rev-parse HEAD: | sed 's/../\\x&/g')" | git hash-object -wt tree --stdin --literally | xargs git commit-tree -m bad)"#;
    rig.sh(poison).ok();
    rig.line("fetch box").fails(1, &["refused", ".GIT"]);
    rig.line("rm box").fails(1, &["cannot save the work", "rm -f"]);
}

fn a_clone_cannot_become_a_direct_share(rig: &Rig) {
    rig.line("run shell app --name box --direct").fails(125, &["works in a clone"]);
}

fn a_repository_that_the_agent_made_stops_a_removal(rig: &Rig) {
    rig.sh("git branch -qD bad; echo stashed > file; git stash -q; echo unsaved > notes; cd ../module; git commit -q --allow-empty -m inner").ok();
    // It is not fetched, whether or not it has a commit.
    rig.line("exec -d box sleep 9999").ok();
    for step in ["git init -q own; touch own/file", "git -C own commit -q --allow-empty -m own"] {
        rig.sh(step).ok();
        rig.line("rm box").fails(1, &["cannot save the work", "own"]);
    }
    rig.sh("pgrep -fx 'sleep 9999'").ok();
}

fn a_removal_saves_all_its_work(rig: &Rig) {
    rig.sh(
        "rm -rf own; git branch -m topic topic/renamed; git commit -q --allow-empty -m last; git branch uncommitted/x",
    )
    .ok();
    rig.line("rm box").fails(0, &["saved as sandbox-box/topic/renamed", "saved as sandbox-box/uncommitted-"]);
    let saved = "git show $(git for-each-ref --format='%(refname)' 'refs/remotes/*/uncommitted-*'):app/notes sandbox-box/stash-0:app/file; git -C module log -1 --format=%s sandbox-box/detached; git remote";
    assert_eq!(rig.host(saved), "unsaved\nstashed\ninner\norigin\n");
}

fn a_later_clone_of_that_name_prunes_no_saved_work(rig: &Rig) {
    rig.line("create shell --clone --name box -m 512m").ok();
    assert_eq!(
        rig.host("git fetch -q --prune sandbox-box; git log --all --format=%s | grep -c 'Uncommitted work'"),
        "1\n"
    );
}

fn a_racily_clean_edit_is_found(rig: &Rig) {
    // An edit that keeps the size, in the very second in which git last looked at the file.
    rig.sh("git config core.trustctime false; touch -d @1000 tracked; git add tracked; echo EDITED > tracked; touch -d @1000 tracked .git/index").ok();
    assert_eq!(rig.changed(None), ["tracked"]);
}
