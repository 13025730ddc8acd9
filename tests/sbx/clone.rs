//! `--clone`, and getting the work back.

use crate::rig::Rig;
use std::io::{BufRead, BufReader, Read, Write};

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

const SEARCH: &str = r#"
cd ..; sudo grep -rs canary . /run/sandbox; git cat-file --batch-all-objects --batch | grep -a canary
git branch --show-current; git status --short; git describe; cat tracked module/code big.bin; git remote get-url host-origin
"#;

#[test]
fn a_clone_has_only_the_history_and_its_work_comes_back() {
    let rig = Rig::with_repository();
    rig.host(PREPARE);
    let state = "git for-each-ref; git status --short; git count-objects -v";
    let before = rig.host(state);
    rig.line("create shell app --clone --name box -m 512m")
        .fails(0, &["uncommitted changes to 1 file", "--include-changes"]);
    assert_eq!(
        rig.sbx(&["exec", "box", "bash", "-c", SEARCH]).ok(),
        "topic\nv1\none\nlibrary\nlarge\nhttps://git.test/r\n"
    );
    let remount = "sudo sh -c 'mount -o remount,bind,rw /run/sandbox/source && echo ready; cd /run/sandbox/source; rm HEAD || touch new || echo held'";
    assert_eq!(rig.sh(remount).out, "ready\nheld\n");
    rig.sh(
        "echo b >> file; echo larger > new.bin; echo all: > Makefile; git add .; git commit -qm guest; git tag theirs",
    )
    .ok();
    assert_eq!((rig.host(state), rig.changed(Some("flagged"))), (before, vec!["app/Makefile".to_owned()]));

    rig.line("stop box").ok();
    assert_eq!(rig.host("git fetch -q sandbox-box; git log -1 --format=%s sandbox-box/topic; git tag; git fsck --no-dangling; grep -rh larger .git/lfs"), "guest\nv1\nlarger\n");
    assert_eq!(rig.json("inspect box")["status"], "stopped");
    rig.host("git commit -qam later");
    assert_eq!(rig.sh("git pull -q --rebase; cat ../tracked").ok(), "edited\n");
    assert_eq!(rig.line("fetch box").ok(), "sandbox-box/topic\n");

    let poison = r#"git branch bad $(printf '40000 .GIT\0%b' "$(git rev-parse HEAD: | sed 's/../\\x&/g')" | git hash-object -wt tree --stdin --literally | xargs git commit-tree -m bad)"#;
    rig.sh(poison).ok();
    rig.line("fetch box").fails(1, &["refused", ".GIT"]);
    rig.line("rm box").fails(1, &["cannot save the work", "rm -f"]);
    rig.line("run shell app --name box --direct").fails(125, &["works in a clone"]);

    rig.sh("git branch -qD bad; echo stashed > file; git stash -q; echo unsaved > notes; cd ../module; git commit -q --allow-empty -m inner").ok();
    // A repository that the agent made is not fetched, whether or not it has a commit.
    rig.line("exec -d box sleep 9999").ok();
    for step in ["git init -q own; touch own/file", "git -C own commit -q --allow-empty -m own"] {
        rig.sh(step).ok();
        rig.line("rm box").fails(1, &["cannot save the work", "own"]);
    }
    rig.sh("pgrep -fx 'sleep 9999'").ok();
    rig.sh(
        "rm -rf own; git branch -m topic topic/renamed; git commit -q --allow-empty -m last; git branch uncommitted/x",
    )
    .ok();
    rig.line("rm box").fails(0, &["saved as sandbox-box/topic/renamed", "saved as sandbox-box/uncommitted-"]);
    let saved = "git show $(git for-each-ref --format='%(refname)' 'refs/remotes/*/uncommitted-*'):app/notes sandbox-box/stash-0:app/file; git -C module log -1 --format=%s sandbox-box/detached; git remote";
    assert_eq!(rig.host(saved), "unsaved\nstashed\ninner\norigin\n");

    rig.line("create shell --clone --name box -m 512m").ok();
    assert_eq!(
        rig.host("git fetch -q --prune sandbox-box; git log --all --format=%s | grep -c 'Uncommitted work'"),
        "1\n"
    );

    // An edit that keeps the size, in the very second in which git last looked at the file.
    rig.sh("git config core.trustctime false; touch -d @1000 tracked; git add tracked; echo EDITED > tracked; touch -d @1000 tracked .git/index").ok();
    assert_eq!(rig.changed(None), ["tracked"]);
}

#[test]
fn unusual_repositories_are_cloned_and_broken_ones_are_named() {
    let rig = Rig::with_repository();
    let run = |flags: &str, script: &str| {
        rig.sbx(
            &[format!("run shell --rm -m 512m --clone {flags} -- -ec").split_whitespace().collect(), vec![script]]
                .concat(),
        )
    };
    rig.host("git init -q ../new; mkdir ../plain; cp -r . ../broken; rm -rf ../broken/.git/objects/??; git commit -q --allow-empty -m second");
    run("../plain", "true").fails(125, &["is not in one"]);
    run("../broken", "true").fails(125, &["corrupt"]);
    run("--ref nothing", "true").fails(125, &["no commit `nothing`"]);

    run("../new", "echo first > file; git add .; git commit -qm first").fails(0, &["saved as"]);
    assert_eq!(rig.host("git -C ../new log --all --format=%s"), "first\n");
    assert_eq!(run("--ref HEAD~1", "git log --format=%s").ok(), "first\n");
    rig.host("git clone -q --depth 1 file://$PWD ../shallow; git -C ../shallow worktree add -q --detach ../tree; cd ../tree; rm tracked; echo a > staged; git add staged; echo b > untracked");
    assert_eq!(
        run("../tree --include-changes", "git log --format=%s; git branch --show-current; ls").ok(),
        "second\nstaged\n"
    );
    assert_eq!(rig.line("ls -q").ok(), "");
}

/// Git's own server, behind the least HTTP that will do.
fn serve_git(root: std::path::PathBuf) -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut reader = BufReader::new(client.try_clone().unwrap());
            let head: Vec<String> =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
            let (words, mut body) =
                (Vec::from_iter(head[0].split([' ', '?'])), vec![0; header("Content-Length: ").parse().unwrap_or(0)]);
            reader.read_exact(&mut body).unwrap();
            let mut backend = std::process::Command::new("git");
            backend
                .arg("http-backend")
                .env("GIT_PROJECT_ROOT", &root)
                .env("GIT_HTTP_EXPORT_ALL", "1")
                .env("CONTENT_TYPE", header("Content-Type: "));
            backend.envs([("REQUEST_METHOD", words[0]), ("PATH_INFO", words[1]), ("QUERY_STRING", words[2])]);
            let mut backend =
                backend.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap();
            backend.stdin.take().unwrap().write_all(&body).unwrap();
            let _ = client.write_all(
                &[b"HTTP/1.1 200 OK\r\nConnection: close\r\n", &backend.wait_with_output().unwrap().stdout[..]]
                    .concat(),
            );
        }
    });
    port
}

#[test]
fn a_pull_request_is_cloned_by_its_address_with_its_base_branch() {
    let rig = Rig::with_repository();
    rig.host(
        "git checkout -qb release; git commit -q --allow-empty -m base; git checkout -q --detach; git commit -q --allow-empty -m proposal
        git update-ref refs/pull/7/head HEAD; git update-ref refs/pull/7/merge $(git commit-tree -p release -p HEAD -m merge HEAD:)
        git checkout -q main; git clone -q --mirror . ../served/thing.git; git clone -q --mirror . ../served/other.git; git init -q ../into",
    );
    let url = format!("http://localhost:{}/thing.git", serve_git(rig.root.join("served")));
    rig.line(&format!("run shell {url}")).fails(125, &["add --clone"]);
    let script = "pwd; git log -1 --format=%s; git rev-parse --abbrev-ref @{u}; git commit -q --allow-empty -m review";
    let ran = rig.sbx(&[
        "run",
        "shell",
        "--clone",
        &format!("{url}/pull/7"),
        "--rm",
        "--name",
        "box",
        "-m",
        "512m",
        "--",
        "-ec",
        script,
    ]);
    ran.fails(0, &["not removed", "sbx fetch box"]);
    assert_eq!(ran.out, "/home/agent/thing\nproposal\norigin/release\n");
    assert!(
        rig.sh("git fetch -q; curl -sd x $(git remote get-url origin)/git-receive-pack").ok().starts_with("Blocked")
    );
    rig.sh("git ls-remote $(git remote get-url origin | sed s/thing/other/)").fails(128, &["403"]);
    crate::rig::finish(rig.command(&["fetch", "box"]).current_dir(rig.root.join("into")), b"").ok();
    assert_eq!(rig.host("git -C ../into log -1 --format=%s sandbox-box/pr-7"), "review\n");
    rig.line("rm box").ok();
}
