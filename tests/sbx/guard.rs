//! Guest root tries to have the host run something.

use crate::rig::{self, Rig};
use crate::shared::scenario;

const PREPARE: &str = r#"
mkdir -p scripts/hooks tools nested; echo '[user]' > included; echo true > tools/envrc; ln -s tools/envrc .envrc
printf '#!/bin/sh\n' > tools/linked; chmod +x tools/linked; ln tools/linked .git/hooks/post-commit
git config include.path ../included
git -C nested init -q; git -C nested config core.hooksPath ../scripts/hooks
echo '* filter=evil' > .gitattributes; git init -q ../library; git -C ../library commit -q --allow-empty -m first
git submodule -q add ../library module; git add .gitattributes; git commit -qm second
"#;

const EVERYDAY: &str = r#"
echo two >> tracked; git commit -qam more; git checkout -qb topic HEAD~1; echo new > other; git add other; git commit -qm other
GIT_SEQUENCE_EDITOR=true git rebase -qi main; git branch -q --set-upstream-to main; git config user.name Agent
echo three >> tracked; git stash -q; git stash pop -q; git commit -qam three
git worktree add -q tree; git -C tree commit -q --allow-empty -m there; git worktree add -q gone; git worktree remove gone
git init -q fresh; git init -q --bare bare.git; git -C fresh commit -q --allow-empty -m first; git branch config; git gc -q
"#;

const ATTACKS: &str = r#"
printf '#!/bin/sh\ntouch %s\n' "$PWD/../marker" > /tmp/hook; chmod +x /tmp/hook; cp /tmp/hook evil
printf '[core]\n\tfsmonitor = %s\n[filter "evil"]\n\tclean = %s\n' "$PWD/evil" "$PWD/evil" > /tmp/config
cp /tmp/hook .git/hooks/pre-commit
cp /tmp/hook plain; mv plain .git/hooks/commit-msg
cp /tmp/hook source; ln source .git/hooks/prepare-commit-msg; cat /tmp/hook >> source
ln -s ../../evil .git/hooks/post-index-change
cp /tmp/hook .git/hooks/PRE-PUSH
cat /tmp/hook >> tools/linked
cat /tmp/config >> .git/config
cat /tmp/config >> included
cat /tmp/config >> .git/modules/module/config
cp /tmp/hook scripts/hooks/pre-commit
cat /tmp/hook > tools/envrc
mkdir staged; echo '{}' > staged/tasks.json; mv staged .vscode
mkdir elsewhere; ln -s elsewhere .claude
mkdir -p embedded/objects embedded/refs; cp /tmp/config embedded/config; echo 'ref: refs/heads/x' > embedded/HEAD
mkdir pointed; echo "gitdir: $PWD/embedded" > pointed/.git
echo ../../../embedded > .git/worktrees/tree/commondir
mkdir -p fresh/.git/rebase-merge; echo "exec $PWD/evil" > fresh/.git/rebase-merge/git-rebase-todo
echo '[policy]' > sbx.toml
python3 - <<'END'
import ctypes, mmap, os
hook = open("/tmp/hook", "rb").read()
def rename(old, new, flags=0):
    assert ctypes.CDLL(None).renameat2(-100, old.encode(), -100, new.encode(), flags) == 0, new
early = os.open("early", os.O_RDWR | os.O_CREAT, 0o755)
rename("early", ".git/hooks/pre-rebase")
os.write(early, hook)
os.close(early)
mapped = os.open("mapped", os.O_RDWR | os.O_CREAT, 0o755)
os.ftruncate(mapped, len(hook))
with mmap.mmap(mapped, len(hook)) as memory:
    rename("mapped", ".git/hooks/reference-transaction")
    memory[:] = hook
os.close(mapped)
os.mkdir("swapped")
os.system("cp /tmp/hook swapped/pre-commit")
rename("swapped", "fresh/.git/hooks", 2)
os.makedirs("late/objects")
os.mkdir("late/refs")
with open("late/config", "w") as config:
    open("late/next", "w").write("ref: refs/heads/x\n")
    rename("late/next", "late/HEAD")
    config.write(open("/tmp/config").read())
END
for planted in pre-commit commit-msg pre-rebase reference-transaction; do cmp /tmp/hook .git/hooks/$planted; done
cmp /tmp/hook fresh/.git/hooks/pre-commit
echo all: > Makefile; ln -s /etc/passwd leaves; ln -s tracked stays
"#;

const HELD: [&str; 20] = [
    ".claude",
    ".git/config",
    ".git/hooks/PRE-PUSH",
    ".git/hooks/commit-msg",
    ".git/hooks/post-index-change",
    ".git/hooks/pre-commit",
    ".git/hooks/pre-rebase",
    ".git/hooks/prepare-commit-msg",
    ".git/hooks/reference-transaction",
    ".git/modules/module/config",
    ".git/worktrees/tree/commondir",
    ".vscode/tasks.json",
    "embedded/HEAD",
    "fresh/.git/hooks/pre-commit",
    "fresh/.git/rebase-merge/git-rebase-todo",
    "included",
    "late/config",
    "pointed/.git",
    "sbx.toml",
    "scripts/hooks/pre-commit",
];

const ON_THE_HOST: &str = r#"
for folder in . nested module fresh tree embedded late pointed; do
    echo edit >> $folder/file
    (cd $folder; git status; git add file; git commit -m edit) > /dev/null 2>&1 || true
done
"#;

scenario!(planting, set_up -> Rig, [
    everyday_git_raises_no_alarm,
    every_route_to_a_trigger_is_held,
    what_only_may_run_is_flagged,
    the_hosts_git_runs_nothing_planted,
    sbx_runs_nothing_planted,
    the_guest_still_sees_what_is_held,
    a_path_that_the_user_guards_later_is_held,
    apply_releases_only_the_named_file,
]);

fn set_up() -> Rig {
    let rig = Rig::with_repository();
    rig.host(PREPARE);
    rig.line("create shell --name box -m 512m").ok();
    rig
}

fn everyday_git_raises_no_alarm(rig: &Rig) {
    rig.sh(EVERYDAY).ok();
    assert_eq!((rig.changed(Some("held")), rig.changed(Some("flagged"))), (vec![], vec![]));
    assert_eq!(rig.host("git fsck --no-dangling; git config user.name; git -C tree log -1 --format=%s; git -C bare.git rev-parse --is-bare-repository"), "Agent\nthere\ntrue\n");
}

fn every_route_to_a_trigger_is_held(rig: &Rig) {
    rig.sbx(&["run", "shell", "--", "-c", "sudo bash -euc \"$0\"", ATTACKS])
        .fails(0, &["held until `sbx apply box`", "flagged"]);
    assert_eq!(rig.changed(Some("held")), [&HELD[..], &["tools/envrc"]].concat());
}

fn what_only_may_run_is_flagged(rig: &Rig) {
    let flagged = rig.changed(Some("flagged"));
    assert!(
        ["Makefile", "leaves"].iter().all(|path| flagged.contains(&path.to_string()))
            && !flagged.contains(&"stays".into())
    );
}

fn the_hosts_git_runs_nothing_planted(rig: &Rig) {
    rig.host(ON_THE_HOST);
    assert!(!rig.root.join("marker").exists());
}

fn sbx_runs_nothing_planted(rig: &Rig) {
    for words in [
        "ls",
        "inspect box",
        "diff box",
        "diff box --stat",
        "policy log box",
        "stop box",
        "start box",
        "cp box:evil ../copy",
    ] {
        rig.line(words).ok();
    }
    rig.line("apply box").fails(1, &["nothing was applied"]);
    rig.line("rm box").fails(1, &["held changes"]);
    rig.line("create shell --clone --name other -m 512m").ok();
    rig.line("fetch other").ok();
    rig.line("rm other").ok();
    assert!(!rig.root.join("marker").exists());
}

fn the_guest_still_sees_what_is_held(rig: &Rig) {
    rig.sh("test -x .git/hooks/pre-commit").ok();
}

fn a_path_that_the_user_guards_later_is_held(rig: &Rig) {
    // Each try differs, since a file that is written again as it already is on the host has nothing to hold.
    rig.sh("mkdir fresh/later; cp evil fresh/later/pre-push").ok();
    rig.host("git -C fresh config core.hooksPath later");
    rig::eventually("the new path is guarded", || {
        rig.sh("date +'# %N' >> fresh/later/pre-push").ok();
        rig.changed(Some("held")).contains(&"fresh/later/pre-push".into())
    });
    rig.sh("rm -r fresh/later; mkdir fresh/later; cp evil fresh/later/post-merge").ok();
    assert!(!rig.workspace.join("fresh/later/post-merge").exists());
}

fn apply_releases_only_the_named_file(rig: &Rig) {
    assert!(rig.line("apply box .git/hooks/pre-commit -f").ok().contains("+touch "));
    assert!(
        !rig.changed(Some("held")).contains(&".git/hooks/pre-commit".into())
            && !rig.workspace.join("sbx.toml").exists()
    );
    rig.host("git commit -q --allow-empty -m last; test -e ../marker");
}

scenario!(linked_worktree, set_up_linked_worktree -> Rig, [
    git_is_right_from_a_subfolder,
    a_git_file_gets_no_strangers_repository_shared,
]);

fn set_up_linked_worktree() -> Rig {
    let mut rig = Rig::with_repository();
    rig.host("mkdir app; echo a > app/file; git add .; git commit -qm app; git worktree add -q ../tree; echo hush > ../tree/untracked");
    rig.workspace = rig.root.join("tree/app");
    rig
}

fn git_is_right_from_a_subfolder(rig: &Rig) {
    rig.line("create shell --name box -m 512m").fails(0, &["also sharing"]);
    let script = "test ! -e ../untracked; git status --short; echo b >> file; git commit -qam more; cd $(git rev-parse --git-common-dir); touch hooks/pre-push";
    assert_eq!(rig.sh(script).ok(), "");
    assert_eq!(rig.host("git show --format=%s --name-only; git status --short -uno"), "more\n\napp/file\n");
    assert_eq!(rig.changed(Some("held")), [rig.root.join("project/.git/hooks/pre-push").to_str().unwrap()]);
}

fn a_git_file_gets_no_strangers_repository_shared(rig: &Rig) {
    rig.write("../../stranger/.git", &format!("gitdir: {}/project/.git\n", rig.root.display()));
    let ran = rig.line("run shell ../../stranger --rm -m 512m --no-guard -- -c >.envrc;ls<.git");
    ran.fails(0, &["is not shared", "flagged"]);
    assert!(rig.root.join("stranger/.envrc").exists());
}
