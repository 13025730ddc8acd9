//! Masks, guest-only folders, file watchers and `cp`.

use crate::rig::{self, Rig};
use crate::shared::scenario;

const PREPARE: &str = r#"
mkdir -p app/node_modules/left-pad config; printf 'node_modules/\n/target\n.env\n' > .gitignore; echo host > app/node_modules/left-pad/index.js
echo fixture > test.key; echo A=1 > .env.example; git add .; git commit -qm more
echo A=canary > .env; echo A=canary > app/.env.local; echo canary > id_ed25519; echo canary > config/own.json; ln -s .env alias
echo '//registry.test/:_authToken=canary' > .npmrc; git remote add origin https://me:canary@git.test/r
"#;

const WATCH: &str = r#"
const fs = require("fs"), log = (line) => fs.appendFileSync("/tmp/events", line + "\n");
fs.watch("app", (kind, name) => log(`${kind} ${name}`));
fs.watch("tracked", () => log("file " + fs.readFileSync("tracked", "utf8").trim()));
log("ready");
"#;

scenario!(folder, set_up -> Rig, [
    create_says_what_is_hidden,
    guest_root_finds_no_secret,
    the_guests_git_config_keeps_the_hosts_login,
    a_write_over_a_hidden_file_is_held,
    dependencies_are_on_the_guests_own_disk,
    a_new_folder_that_ignores_itself_leaves_the_host,
    bytecode_stays_in_the_guest_and_out_of_commits,
    renamed_dependencies_stay_in_the_guest,
    source_in_a_folder_with_such_a_name_reaches_the_host,
    another_user_can_own_a_data_folder,
    guest_root_cannot_reach_the_hosts_dependencies,
    dependencies_stay_apart_across_a_restart,
    a_watcher_in_the_guest_hears_the_hosts_edits,
    cp_copies_trees_both_ways,
    cp_names_a_missing_file,
    unmasking_takes_a_restart,
]);

fn set_up() -> Rig {
    let rig = Rig::with_repository();
    rig.host(PREPARE);
    rig
}

fn create_says_what_is_hidden(rig: &Rig) {
    rig.line("create shell --name box -m 512m --mask /config/own.json")
        .fails(0, &["hidden from the guest: .env", "app/node_modules"]);
}

fn guest_root_finds_no_secret(rig: &Rig) {
    let search = "git add -Af; git config user.name A; sudo grep -Rs canary .; git grep --cached canary; cat test.key .env.example; git remote get-url origin";
    assert_eq!(
        rig.sbx(&["exec", "box", "bash", "-c", &format!("mv config moved; mv app a; mv a app; {search}")]).ok(),
        "fixture\nA=1\nhttps://git.test/r\n"
    );
}

fn the_guests_git_config_keeps_the_hosts_login(rig: &Rig) {
    assert_eq!(
        rig.host("git config user.name; git remote get-url origin; cat config/own.json"),
        "A\nhttps://me:canary@git.test/r\ncanary\n"
    );
}

fn a_write_over_a_hidden_file_is_held(rig: &Rig) {
    assert_eq!(rig.sh("echo B=2 > .env; cat .env").ok(), "B=2\n");
    assert_eq!((rig.read(".env"), rig.changed(Some("held"))), ("A=canary\n".into(), vec![".env".to_owned()]));
    assert!(!rig.line("diff box").ok().contains("canary"));
}

fn dependencies_are_on_the_guests_own_disk(rig: &Rig) {
    // On the guest's own disk, at any depth, and as removable as any folder.
    let own = r#"on_disk() { test "$(stat -fc %T "$1")" = overlayfs; }
        test -z "$(ls app/node_modules)"; echo guest > app/node_modules/file; on_disk app/node_modules
        rm -rf app/node_modules; test ! -e app/node_modules; mkdir -p app/node_modules/x deep/er/node_modules/y; on_disk deep/er/node_modules/y
        mkdir temporary; echo tag > temporary/tag; python3 -c 'import os; os.rename("temporary", "target")'; on_disk target/tag
        mkdir app/target; ! on_disk app/target; mv deep shallow; on_disk shallow/er/node_modules/y"#;
    rig.sh(own).ok();
}

fn a_new_folder_that_ignores_itself_leaves_the_host(rig: &Rig) {
    // At its tool's next step; when it is renamed into place; and when the command ends.
    let tools = r#"python3 -m venv --without-pip .venv; test "$(stat -fc %T .venv)" = overlayfs
        mkdir filled; echo '*' > filled/.gitignore; mv filled .pytest_cache
        mkdir .ruff_cache; echo '*' > .ruff_cache/.gitignore; echo cached > .ruff_cache/entry"#;
    rig.sh(tools).ok();
    assert_eq!(rig.host("find . -name '.venv*' -o -name '*_cache*' -o -name filled"), "");
    assert_eq!(rig.sh(".venv/bin/python -c pass; cat .ruff_cache/entry .pytest_cache/.gitignore").ok(), "cached\n*\n");
}

fn bytecode_stays_in_the_guest_and_out_of_commits(rig: &Rig) {
    let script =
        "touch module.py; python3 -c 'import module'; rm module.py; ls __pycache__/*.pyc; git check-ignore __pycache__";
    rig.sh(script).ok();
    assert!(!rig.workspace.join("__pycache__").exists());
}

fn renamed_dependencies_stay_in_the_guest(rig: &Rig) {
    let script = r#"mkdir node_modules; echo kept > node_modules/file; exec 3>> node_modules/file
        python3 -c 'import os; os.rename("node_modules", "production")'; echo open >&3
        test ! -e node_modules; test -z "$(git status -s production)"; cat production/file"#;
    assert_eq!(rig.sh(script).ok(), "kept\nopen\n");
    assert!(!rig.workspace.join("production").exists());
    assert_eq!(rig.sh("mv production node_modules; ls -A node_modules; mv node_modules old; rm -r old").ok(), "file\n");
}

fn source_in_a_folder_with_such_a_name_reaches_the_host(rig: &Rig) {
    let script = r#"mkdir -p lib/venv/inner; echo source > lib/venv/inner/a.py
        echo target > lib/.gitignore; mkdir lib/target; echo source > lib/target/mod.rs; mv lib/target lib/targets"#;
    rig.sh(script).ok();
    assert_eq!(rig.host("cat lib/venv/inner/a.py lib/targets/mod.rs"), "source\nsource\n");
}

fn another_user_can_own_a_data_folder(rig: &Rig) {
    let script = "mkdir pgdata; sudo chown 999 pgdata; sudo chmod 700 pgdata
        sudo setpriv --reuid 999 --regid 999 --clear-groups sh -ec 'umask 77; mkdir pgdata/base; echo row > pgdata/base/1; stat -c %u pgdata pgdata/base/1'
        sudo chown -R agent: pgdata; cat pgdata/base/1";
    assert_eq!(rig.sh(script).ok(), "999\n999\nrow\n");
    assert_eq!(rig.read("pgdata/base/1"), "row\n");
}

fn guest_root_cannot_reach_the_hosts_dependencies(rig: &Rig) {
    assert_ne!(rig.sh("sudo umount app/node_modules; sudo mkdir app/node_modules/planted").status, 0);
}

fn dependencies_stay_apart_across_a_restart(rig: &Rig) {
    rig.line("stop box").ok();
    assert_eq!(
        rig.sh("cat target/tag; ls app/node_modules shallow/er/node_modules | xargs").ok(),
        "tag\napp/node_modules: x shallow/er/node_modules: y\n"
    );
    assert_eq!(
        rig.host("find . -path '*node_modules*' -o -name target | sort | xargs"),
        "./app/node_modules ./app/node_modules/left-pad ./app/node_modules/left-pad/index.js ./app/target\n"
    );
}

fn a_watcher_in_the_guest_hears_the_hosts_edits(rig: &Rig) {
    rig.sbx(&["exec", "-d", "box", "node", "-e", WATCH]).ok();
    let hears =
        |event: &str| rig::eventually(event, || rig.sh("cat /tmp/events").out.lines().any(|line| line == event));
    hears("ready");
    rig.sh("touch app/own; sleep 1; rm app/own").ok();
    for (edit, event) in [
        ("echo 1 > app/new", "rename new"),
        ("echo two > tracked", "file two"),
        ("echo three > saved; mv saved tracked", "file three"),
        ("mkdir app/folder", "rename folder"),
        ("rmdir app/target", "rename target"),
    ] {
        rig.host(edit);
        hears(event);
    }
    assert_eq!(rig.sh("grep -c 'rename own' /tmp/events").ok(), "2\n", "the guest's own deletion is not played again");
    assert_eq!((rig.read("app/new"), rig.read("tracked")), ("1\n".into(), "three\n".into()));
}

fn cp_copies_trees_both_ways(rig: &Rig) {
    rig.host("mkdir -p ../out/sub; echo a > ../out/sub/a; ln -s sub/a ../out/link; head -c 1M /dev/urandom > ../out/large; chmod 750 ../out/large");
    for words in
        ["cp ../out box:/tmp", "cp ../out/sub/a box:~/renamed", "cp box:/tmp/out ../back", "cp box:~/renamed ../back"]
    {
        rig.line(words).ok();
    }
    assert_eq!(
        rig.host("cd ../back; cmp large ../out/large; cat renamed; readlink link; stat -c %a large"),
        "a\nsub/a\n750\n"
    );
}

fn cp_names_a_missing_file(rig: &Rig) {
    rig.line("cp box:/missing ../back").fails(1, &["No such file"]);
}

fn unmasking_takes_a_restart(rig: &Rig) {
    rig.line("run shell --unmask .env.local").fails(125, &["sbx stop box"]);
    rig.line("stop box").ok();
    let shared = rig.sbx(&[
        "run",
        "shell",
        "--unmask",
        ".env.local",
        "--share",
        "node_modules",
        "--",
        "-c",
        "cat app/.env.local app/node_modules/*/*",
    ]);
    assert_eq!(shared.ok(), "A=canary\nhost\n");
}
