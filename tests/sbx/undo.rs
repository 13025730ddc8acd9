//! `diff` and `undo`.

use crate::rig::{Ran, Rig};
use crate::shared::scenario;

const PREPARE: &str = r#"
mkdir -p src/deep empty ignored locked; printf 'ignored\n.env\n' > .gitignore; head -c 3M /dev/urandom > ignored/binary
echo hush > src/.env; echo run > src/deep/tool; chmod 751 src/deep/tool; ln -s ../tracked src/link; mkfifo pipe
echo odd > "$(printf 'a\nb\033[31m\377')"; echo inside > locked/file; chmod 700 locked; truncate -s 1G sparse
printf '#!/bin/sh\n' > .git/hooks/pre-push
"#;

const SNAPSHOT: &str = "find . -printf '%p %y %m %l\\n' | sort; find . -type f -size -100M -print0 | sort -z | xargs -0 cksum; stat -c %s sparse";

/// Holds what [`SNAPSHOT`] printed before the first run.
const BEFORE: &str = "../before";

fn run(rig: &Rig, script: &str) -> Ran {
    rig.sbx(&["run", "shell", "--name", "box", "-m", "512m", "--", "-ec", script])
}

scenario!(runs, set_up -> Rig, [
    deleting_everything_spares_hidden_files,
    diff_shows_it_with_odd_names_quoted,
    an_earlier_run_is_undone_exactly,
    the_users_own_edit_is_replaced_only_by_force,
    a_commit_is_undone_in_a_stopped_sandbox,
    the_users_own_git_work_is_kept,
    a_commit_that_the_user_built_on_is_left,
    a_reftable_is_undone,
    the_limit_stops_only_what_would_need_a_copy,
]);

fn set_up() -> Rig {
    let rig = Rig::with_repository();
    rig.host(PREPARE);
    rig.write(BEFORE, &rig.host(SNAPSHOT));
    rig
}

fn deleting_everything_spares_hidden_files(rig: &Rig) {
    let ran = run(rig, "sudo find . -mindepth 1 -delete; ls -A");
    ran.fails(0, &["files changed", "next: `sbx diff` to review, then `sbx accept` or `sbx undo`"]);
    assert_eq!((ran.out.as_str(), rig.read("src/.env").as_str()), ("", "hush\n"));
}

fn diff_shows_it_with_odd_names_quoted(rig: &Rig) {
    let shown = rig.line("diff box").ok();
    assert!(shown.contains("\n-one\n") && shown.contains(r#"diff --git "a/a\012b\033[31m\377""#));
}

fn an_earlier_run_is_undone_exactly(rig: &Rig) {
    run(rig, "true").ok();
    rig.line("undo box").fails(0, &["run 2", "changed nothing", "sbx undo box --run 1"]);
    assert!(rig.line("undo box --run 1").ok().contains("of run 1"));
    assert_eq!((rig.host(SNAPSHOT), rig.changed(None)), (rig.read(BEFORE), vec![]));
    assert_eq!(rig.sh("sleep 1; cat tracked; git log --format=%s").ok(), "one\nfirst\n");
}

fn the_users_own_edit_is_replaced_only_by_force(rig: &Rig) {
    run(rig, "echo 1 > tracked; echo 2 > tracked; mv src moved; chmod 0 locked; rmdir empty; echo now-a-file > empty; git add tracked; git commit -qm x").ok();
    run(rig, "echo 3 > tracked; echo added > added").ok();
    assert_eq!(rig.changed(None), ["added", "tracked"]);
    rig.write("added", "mine now\n");
    rig.line("undo box").fails(1, &["added", "-f"]);
    assert_eq!((rig.read("tracked"), rig.read("added")), ("2\n".into(), "mine now\n".into()));
    rig.line("undo box added -f").fails(0, &["is kept in"]);
    let version = rig.json("history ls box added")[0]["id"].clone();
    rig.line(&format!("history restore box {} --to ../mine", version.as_str().unwrap())).ok();
    assert_eq!(rig.read("../mine"), "mine now\n");
}

fn a_commit_is_undone_in_a_stopped_sandbox(rig: &Rig) {
    rig.line("stop box").ok();
    rig.line("undo box").ok();
    // The commit stays within the reflog's reach, and the index is the same in what it has staged.
    let by_bytes = |snapshot: &str| {
        let is_by_meaning = |line: &str| {
            [".git/objects/", ".git/logs/", ".git/index", ".git/sbx-authorship"].iter().any(|part| line.contains(part))
        };
        Vec::from_iter(snapshot.lines().filter(|line| !is_by_meaning(line)).map(String::from))
    };
    assert_eq!(by_bytes(&rig.host(SNAPSHOT)), by_bytes(&rig.read(BEFORE)));
    assert_eq!(rig.host("git status -suno; git log --format=%s; git log -1 --format=%s @{1}"), "first\nx\n");
}

fn the_users_own_git_work_is_kept(rig: &Rig) {
    run(rig, "echo theirs > tracked; git stash -q; git checkout -qb topic; git stash pop -q; git commit -qam x; git gc -q; git checkout -q -; echo more >> tracked; git add tracked").ok();
    rig.host("echo mine > mine; git add mine; git commit -qm mine mine; echo staged > mine; git add mine; git gc -q; ln -s \"$PWD\" ../link");
    rig.sbx(&["undo", "box", rig.workspace.with_file_name("link").to_str().unwrap()]).ok();
    assert_eq!(
        rig.host("git fsck --no-dangling; git status -suno; git branch --list topic; git log --format=%s"),
        "M  mine\nmine\nfirst\n"
    );
}

fn a_commit_that_the_user_built_on_is_left(rig: &Rig) {
    run(rig, "echo unheard-of > tracked; git commit -qm theirs tracked").ok();
    rig.host("git commit -qm again");
    rig.line("undo box").fails(1, &["refs/heads/", "git revert"]);
    assert_eq!(rig.host("git status -suno; git checkout -q ."), " M tracked\n");
}

fn a_reftable_is_undone(rig: &Rig) {
    // The host's git may be too old for a reftable. To touch the index is what its `git status` would do.
    run(rig, "git init -q --ref-format=reftable new; cd new; echo 1 > file; git add file; git commit -qm one").ok();
    run(rig, "cd new; echo 2 > file; git commit -qam two").ok();
    rig.host("touch new/.git/index");
    rig.line("undo box").ok();
    assert_eq!(rig.sh("sleep 1; cd new; git status -s; git log --format=%s; cat file").ok(), "one\n1\n");
}

fn the_limit_stops_only_what_would_need_a_copy(rig: &Rig) {
    rig.line("create shell --undo-limit 1m").ok();
    run(rig, "echo fine > tracked; rm ignored/binary").fails(1, &["Disk quota exceeded", "--undo-limit"]);
    assert!(rig.workspace.join("ignored/binary").exists());
    run(rig, "echo more >> ignored/binary; chmod +x ignored/binary; mv ignored away; mv away ignored").ok();
    rig.line("run shell --undo-limit 8m -- -c >ignored/binary").ok();
}

#[test]
fn an_undo_that_is_killed_can_be_run_again() {
    let rig = Rig::new();
    rig.host("for n in $(seq 300); do mkdir -p d$((n % 7)); echo old $n > d$((n % 7))/f$n; done");
    let listing = "grep -r . | sort";
    let rewrite = "for file in d*/*; do echo new > $file; done; mv d0 renamed";
    let before = rig.host(listing);
    rig.sbx(&["run", "shell", "--name", "box", "-m", "512m", "--", "-ec", rewrite]).ok();
    // What a kill between a copy and its rename leaves, whether or not one of those below falls there.
    rig.host("echo old > d4/.sbx-landing-1");
    for delay in (0..).map(|step| 1.5f64.powi(step)) {
        let mut undo = rig
            .command(&["undo", "box"])
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap();
        std::thread::sleep(std::time::Duration::from_secs_f64(delay / 1000.0));
        undo.kill().unwrap();
        if let Some(status) = undo.wait().unwrap().code() {
            assert_eq!(status, 0);
            break;
        }
    }
    assert_eq!(rig.host(listing), before);
}
