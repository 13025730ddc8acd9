//! What a fetch does to the refs and the folders of a real repository.

use super::Repository;
use gix::ObjectId;
use std::collections::HashSet;

pub struct Host(pub tempfile::TempDir);

impl Host {
    /// With one commit, on `main`.
    pub fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        host.git("init -q -b main");
        host.git("commit -q --allow-empty -m first");
        host
    }

    pub fn git(&self, words: &str) -> String {
        let mut git = std::process::Command::new("git");
        git.envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")]).current_dir(self.0.path());
        git.args(["-c", "user.name=Test", "-c", "user.email=test@example.com"]);
        let output = git.args(words.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// No ref reaches it.
    fn commit(&self, message: &str, parent: impl std::fmt::Display) -> ObjectId {
        self.git(&format!("commit-tree -p {parent} -m {message} HEAD^{{tree}}")).parse().unwrap()
    }

    pub fn open(&self) -> Repository {
        Repository::open(self.0.path()).unwrap()
    }

    fn kept(&self) -> String {
        self.git("for-each-ref --format=%(subject) refs/sbx")
    }
}

#[test]
fn only_a_branch_a_tag_or_a_real_remote_makes_a_commit_safe() {
    let host = Host::new();
    let [loose, sandboxes, merged, tagged, pushed] =
        ["loose", "sandboxes", "merged", "tagged", "pushed"].map(|message| host.commit(message, "main"));
    host.git(&format!("update-ref refs/remotes/sandbox-other/main {sandboxes}"));
    host.git(&format!("branch topic {}", host.commit("later", merged)));
    host.git(&format!("tag -a -m release v1 {tagged}"));
    host.git(&format!("update-ref refs/remotes/origin/main {pushed}"));
    let absent = "1".repeat(40).parse().unwrap();
    let unreached = host.open().unreached([loose, sandboxes, merged, tagged, pushed, absent].into_iter(), &[]);
    assert_eq!(unreached.unwrap(), HashSet::from([loose, sandboxes, absent]));
}

#[test]
fn an_annotated_tag_is_safe_only_while_a_ref_names_it() {
    let host = Host::new();
    let [kept, deleted] = ["kept", "deleted"].map(|name| {
        host.git(&format!("tag -a -m notes {name}"));
        host.git(&format!("rev-parse {name}")).parse().unwrap()
    });
    host.git("tag -d deleted");
    assert_eq!(host.open().unreached([kept, deleted].into_iter(), &[]).unwrap(), HashSet::from([deleted]));
}

#[test]
fn a_fetch_keeps_the_commits_that_it_moves_a_ref_away_from_and_no_others() {
    let host = Host::new();
    let first = host.commit("first", "main");
    let [second, rewritten] = [host.commit("second", first), host.commit("rewritten", first)];
    let fetch = |name: &str, id| host.open().set_tips("sandbox-box", &[(name.into(), id)]).unwrap();
    fetch("work", first);
    fetch("work", second);
    assert_eq!(host.kept(), "");
    fetch("work", rewritten);
    assert_eq!(host.kept(), "second");
    fetch("work/renamed", second);
    assert_eq!(host.kept().lines().collect::<HashSet<_>>(), ["second", "rewritten"].into());
}

#[test]
fn what_git_fetch_could_prune_is_kept() {
    let host = Host::new();
    let tips = ["staying", "deleted"].map(|name| (name.to_owned(), host.commit(name, "main")));
    host.open().set_tips("sandbox-box", &tips).unwrap();
    host.open().keep_all_but("sandbox-box", &tips[..1]).unwrap();
    assert_eq!(host.kept(), "deleted");
}

#[test]
fn the_quarantine_of_a_killed_fetch_is_cleared_and_one_in_use_is_not() {
    let host = Host::new();
    let abandoned = host.0.path().join(".git/objects/tmp_sbx-killed");
    std::fs::create_dir(&abandoned).unwrap();
    let in_use = host.open().quarantine().unwrap();
    host.open().clear_abandoned_quarantines();
    assert!(in_use.path().exists() && !abandoned.exists());
}
