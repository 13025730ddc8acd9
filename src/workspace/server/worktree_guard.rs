//! Asks the guard whether a change to a git folder would damage a worktree that the guest cannot see.

use super::Server;
use super::nodes::NodeId;
use crate::git::{Index, MAX_FILE};
use crate::guard::worktrees::{Action, Verdict, WorktreeGuard};
use rustix::io::{Errno, Result};
use sbx_host::fs::RenameMode;
use std::path::Path;

impl Server {
    fn worktree_verdict(&self, path: &Path, action: Action<'_>) -> Verdict {
        let recorder = &self.overlay.recorder;
        let guard = WorktreeGuard {
            shares: &self.shares,
            folders: &recorder.folders,
            rules: &recorder.rules,
            is_guests_own: &|path| recorder.is_guests_own(path),
            is_as_left: &|path| recorder.is_as_left(path),
        };
        guard.check(path, action)
    }

    pub(super) fn protect_worktrees(&self, path: &Path, action: Action<'_>) -> Result<()> {
        if self.worktree_verdict(path, action) == Verdict::Allow { Ok(()) } else { Err(Errno::ROFS) }
    }

    /// Whether the rename is to be reported as done, with `from` deleted and `to` as it was.
    pub(super) fn discards_rename(&self, from: &Path, to: &Path, mode: RenameMode) -> Result<bool> {
        self.protect_worktrees(from, Action::Alter)?;
        match self
            .worktree_verdict(to, if mode == RenameMode::Exchange { Action::Alter } else { Action::ReplaceWith(from) })
        {
            Verdict::Allow => Ok(false),
            Verdict::Discard => Ok(true),
            Verdict::Refuse => Err(Errno::ROFS),
        }
    }

    /// Fails the last write to a lock file whose rename would be refused. Git has then changed nothing yet, whereas by
    /// the time of the rename it has written the reflog, or made the commit.
    pub(super) fn preview_lock_file(&self, node: NodeId) -> Result<()> {
        let is_lock_file = |path: &Path| path.extension().is_some_and(|extension| extension == "lock");
        let Some(lock_file) = self.tree.paths(node).into_iter().find(|path| is_lock_file(path)) else { return Ok(()) };
        let target = lock_file.with_extension("");
        let is_whole = || {
            let content = self.find(node).and_then(|found| found.file.read(MAX_FILE)).unwrap_or_default();
            if content.starts_with(b"DIRC") { Index::is_whole(&content) } else { content.ends_with(b"\n") }
        };
        if self.worktree_verdict(&target, Action::ReplaceWith(&lock_file)) == Verdict::Refuse && is_whole() {
            return Err(Errno::ROFS);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::test_client::TestClient;
    use std::process::Command;

    const REFUSED: Result<()> = Err(Errno::ROFS);

    /// `main` has two commits, and the worktree `feature` is beside it.
    struct Repository(tempfile::TempDir);

    impl Repository {
        fn new() -> Self {
            let repository = Self(tempfile::tempdir().unwrap());
            std::fs::create_dir(repository.0.path().join("main")).unwrap();
            repository.run(
                "git init -qb main; mkdir app lib; echo 1 >app/a; echo 1 >lib/b; git add .; git commit -qm one
                echo 2 >lib/b; git commit -qam two; git branch spare; git worktree add -q ../feature",
            );
            repository
        }

        fn run(&self, script: &str) -> Vec<u8> {
            let mut bash = Command::new("bash");
            bash.args(["-euc", script]).current_dir(self.0.path().join("main"));
            bash.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
            for name in ["AUTHOR_NAME", "AUTHOR_EMAIL", "COMMITTER_NAME", "COMMITTER_EMAIL"] {
                bash.env(format!("GIT_{name}"), "test");
            }
            let output = bash.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            output.stdout
        }

        /// Share 0 is the git folder, so that paths are the same whatever else is shared.
        fn guest(&self, folder: &str) -> TestClient {
            TestClient::start(&self.0.path().canonicalize().unwrap(), "changes", &["main/.git", folder])
        }

        /// The index after `script`, which leaves the real one as it is.
        fn index_after(&self, script: &str) -> Vec<u8> {
            self.run(&format!("export GIT_INDEX_FILE=$PWD/../index; cp .git/index ..; {script}; cat ../index"))
        }

        fn commit_after(&self, script: &str) -> Vec<u8> {
            self.index_after(script);
            self.run("git commit-tree -p HEAD -m next $(GIT_INDEX_FILE=$PWD/../index git write-tree)")
        }
    }

    /// As a guest that ignores errors before the rename.
    fn replace(guest: &mut TestClient, path: &str, content: &[u8]) -> Result<()> {
        let lock_file = format!("{path}.lock");
        let file = guest.open(&lock_file, crate::fuse::open_flag::WRONLY | crate::fuse::open_flag::TRUNC)?;
        let _ = guest.write_to(file, content);
        guest.release(file);
        guest.rename(&lock_file, path)
    }

    fn stage(path: &str) -> String {
        format!("git update-index --add --cacheinfo 100644 $(echo new | git hash-object -w --stdin) {path}")
    }

    #[test]
    fn an_unseen_worktrees_admin_files_cannot_be_changed_in_any_way() {
        let repository = Repository::new();
        let mut guest = repository.guest("main");
        guest.write("0/decoy", b"x").unwrap();
        let outcomes = [
            guest.unlink("0/worktrees/feature/index"),
            guest.unlink("0/worktrees/feature/logs/HEAD"),
            guest.write("0/worktrees/feature/gitdir", b"/elsewhere/.git"),
            guest.write("0/worktrees/feature/new", b""),
            guest.link("0/worktrees/feature/index", "0/second-name"),
            guest.rename("0/decoy", "0/worktrees/feature/index"),
            guest.rename("0/worktrees/feature", "0/moved"),
            guest.rename("0/worktrees", "0/moved"),
            guest.rename("1/.git", "1/moved"),
            replace(&mut guest, "0/worktrees/feature/HEAD", b"ref: refs/heads/spare\n"),
        ];
        assert_eq!(outcomes, [REFUSED; 10]);
    }

    #[test]
    fn a_worktree_in_the_share_can_be_changed_unless_it_has_another_path_in_the_guest() {
        let repository = Repository::new();
        repository.run("git worktree add -q inner");
        assert_eq!(repository.guest("main:/workspace").unlink("0/worktrees/inner/index"), REFUSED);
        assert_eq!(repository.guest("main").unlink("0/worktrees/inner/index"), Ok(()));
    }

    #[test]
    fn a_worktree_on_the_guests_own_disk_is_its_own_and_no_other_sandboxs() {
        let repository = Repository::new();
        let mut guest = repository.guest("main");
        guest.make_folder("0/worktrees/own").unwrap();
        for (name, text) in [("gitdir", "/guest/own/.git"), ("HEAD", "ref: refs/heads/spare"), ("commondir", "../..")] {
            guest.write(&format!("0/worktrees/own/{name}"), text.as_bytes()).unwrap();
        }
        let mut other = TestClient::start(&repository.0.path().canonicalize().unwrap(), "other", &["main"]);
        assert_eq!(other.unlink("0/.git/worktrees/own/HEAD"), REFUSED);
        let mut restarted = repository.guest("main");
        assert_eq!(restarted.server.overlay.recorder.rules.scan.own_worktrees.len(), 1);
        assert_eq!(restarted.unlink("0/worktrees/own/HEAD"), Ok(()));
    }

    #[test]
    fn only_a_branch_that_is_not_checked_out_unseen_can_be_moved_or_deleted() {
        let repository = Repository::new();
        let mut guest = repository.guest("main");
        let older = repository.run("git rev-parse HEAD~");
        for (branch, expected) in [("0/refs/heads/feature", REFUSED), ("0/refs/heads/spare", Ok(()))] {
            let outcomes = [replace(&mut guest, branch, &older), guest.write(branch, &older), guest.unlink(branch)];
            assert_eq!(outcomes, [expected; 3], "{branch}");
        }
    }

    #[test]
    fn a_branch_that_is_being_rebased_unseen_cannot_be_deleted() {
        let repository = Repository::new();
        repository.run("GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git -C ../feature rebase -qi HEAD~");
        assert_eq!(repository.guest("main").unlink("0/refs/heads/feature"), REFUSED);
    }

    #[test]
    fn an_unseen_branch_can_be_packed_but_not_dropped_from_the_pack() {
        let repository = Repository::new();
        let mut guest = repository.guest("main");
        let packed = repository.run("git for-each-ref --format='%(objectname) %(refname)'");
        replace(&mut guest, "0/packed-refs", &packed).unwrap();
        guest.unlink("0/refs/heads/feature").unwrap();
        assert_eq!([replace(&mut guest, "0/packed-refs", b"\n"), guest.unlink("0/packed-refs")], [REFUSED; 2]);
    }

    #[test]
    fn expiring_an_unseen_reflog_succeeds_and_keeps_it() {
        let repository = Repository::new();
        let mut guest = repository.guest("main");
        for reflog in ["worktrees/feature/logs/HEAD", "logs/refs/heads/feature", "logs/refs/heads/spare"] {
            replace(&mut guest, &format!("0/{reflog}"), b"").unwrap();
            let kept = repository.run(&format!("test ! -e .git/{reflog}.lock; cat .git/{reflog}"));
            assert_eq!(kept.is_empty(), reflog.ends_with("spare"), "{reflog}");
        }
    }

    #[test]
    fn from_a_linked_worktree_the_main_one_is_unseen() {
        let repository = Repository::new();
        repository.run("git worktree add -q nested");
        let mut guest = repository.guest("main/nested");
        let paths = ["0/index", "0/HEAD", "0/refs/heads/main", "0/worktrees/nested/index"];
        assert_eq!(paths.map(|path| guest.unlink(path)), [REFUSED, REFUSED, REFUSED, Ok(())]);
    }

    #[test]
    fn from_a_subfolder_the_index_changes_only_inside_it() {
        let repository = Repository::new();
        repository.run("echo staged >lib/b; git add lib");
        let mut guest = repository.guest("main/app");
        for script in [&stage("lib/new"), &stage("app-beside"), "git rm -q --cached lib/b", "git read-tree HEAD"] {
            assert_eq!(replace(&mut guest, "0/index", &repository.index_after(script)), REFUSED, "{script}");
        }
        assert_eq!([replace(&mut guest, "0/index", b"DIRC"), guest.unlink("0/index")], [REFUSED; 2]);
        replace(&mut guest, "0/index", &repository.index_after(&stage("app/new"))).unwrap();
    }

    #[test]
    fn from_a_subfolder_head_moves_only_where_the_rest_is_as_it_was_or_as_staged() {
        let repository = Repository::new();
        repository.run("git branch older HEAD~; git gc -q; echo staged >lib/c; git add lib");
        let mut guest = repository.guest("main/app");
        assert_eq!(replace(&mut guest, "0/HEAD", b"ref: refs/heads/older\n"), REFUSED);
        assert_eq!(replace(&mut guest, "0/refs/heads/main", &repository.commit_after(&stage("lib/b"))), REFUSED);
        replace(&mut guest, "0/HEAD", b"ref: refs/heads/spare\n").unwrap();
        replace(&mut guest, "0/refs/heads/spare", &repository.commit_after(&stage("app/a"))).unwrap();
    }

    #[test]
    fn only_a_guest_that_sees_all_of_a_checkout_can_make_it_sparse() {
        for (shared, expected) in [("main/app", REFUSED), ("feature", REFUSED), ("main", Ok(()))] {
            let repository = Repository::new();
            let mut guest = repository.guest(shared);
            let outcomes = [
                replace(&mut guest, "0/config.worktree", b"[core]\nsparseCheckout = true\n"),
                replace(&mut guest, "0/info/sparse-checkout", b"/app\n"),
            ];
            assert_eq!(outcomes, [expected; 2], "{shared}");
        }
    }

    #[test]
    fn a_lock_file_that_will_be_refused_fails_as_it_is_closed() {
        let repository = Repository::new();
        let mut guest = repository.guest("main/app");
        let indexes = ["lib/b", "app/a"].map(|path| repository.index_after(&stage(path)));
        assert_eq!(indexes.map(|index| guest.write("0/index.lock", &index)), [REFUSED, Ok(())]);
    }
}
