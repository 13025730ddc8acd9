//! `--clone` of unusual repositories, and of a pull request.

use crate::rig::{self, Ran, Rig};
use crate::shared::scenario;
use std::io::{BufRead, BufReader, Read, Write};

fn run_in_clone(rig: &Rig, flags: &str, script: &str) -> Ran {
    let words = format!("run shell --rm -m 512m --clone {flags} -- -ec");
    rig.sbx(&Vec::from_iter(words.split_whitespace().chain([script])))
}

scenario!(unusual, set_up -> Rig, [
    what_cannot_be_cloned_is_named,
    a_repository_with_no_commit_gets_its_first,
    an_older_commit_is_checked_out,
    a_worktree_of_a_shallow_clone_brings_its_changes,
    no_sandbox_is_left,
]);

fn set_up() -> Rig {
    let rig = Rig::with_repository();
    rig.host("git init -q ../new; mkdir ../plain; cp -r . ../broken; rm -rf ../broken/.git/objects/??; git commit -q --allow-empty -m second");
    rig
}

fn what_cannot_be_cloned_is_named(rig: &Rig) {
    run_in_clone(rig, "../plain", "true").fails(125, &["is not in one"]);
    run_in_clone(rig, "../broken", "true").fails(125, &["corrupt"]);
    run_in_clone(rig, "--ref nothing", "true").fails(125, &["no commit `nothing`"]);
}

fn a_repository_with_no_commit_gets_its_first(rig: &Rig) {
    run_in_clone(rig, "../new", "echo first > file; git add .; git commit -qm first").fails(0, &["saved as"]);
    assert_eq!(rig.host("git -C ../new log --all --format=%s"), "first\n");
}

fn an_older_commit_is_checked_out(rig: &Rig) {
    assert_eq!(run_in_clone(rig, "--ref HEAD~1", "git log --format=%s").ok(), "first\n");
}

fn a_worktree_of_a_shallow_clone_brings_its_changes(rig: &Rig) {
    rig.host("git clone -q --depth 1 file://$PWD ../shallow; git -C ../shallow worktree add -q --detach ../tree; cd ../tree; rm tracked; echo a > staged; git add staged; echo b > untracked");
    assert_eq!(
        run_in_clone(rig, "../tree --include-changes", "git log --format=%s; git branch --show-current; ls").ok(),
        "second\nstaged\n"
    );
}

fn no_sandbox_is_left(rig: &Rig) {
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
            let words = Vec::from_iter(head[0].split([' ', '?']));
            let mut body = vec![0; header("Content-Length: ").parse().unwrap_or(0)];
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
            // The client may have left.
            let _ = client.write_all(
                &[b"HTTP/1.1 200 OK\r\nConnection: close\r\n", &backend.wait_with_output().unwrap().stdout[..]]
                    .concat(),
            );
        }
    });
    port
}

#[test]
fn a_pull_request_is_cloned_by_its_url_with_its_base_branch() {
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
    rig::finish(rig.command(&["fetch", "box"]).current_dir(rig.root.join("into")), b"").ok();
    assert_eq!(rig.host("git -C ../into log -1 --format=%s sandbox-box/pr-7"), "review\n");
    rig.line("rm box").ok();
}
