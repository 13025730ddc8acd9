//! Undo of refs, the index, stashes, objects and whole repositories.

use super::*;

#[test]
fn a_commit_is_undone_after_the_users_gc_and_stays_in_the_reflog() {
    let mut project = Project::new();
    project.agent.write("a", b"agent\n");
    project.agent_git(&["checkout -qb topic", "commit -qam agent"]);
    project.git(&["gc -q", "status"]);
    assert_eq!(project.undo(), []);
    assert_eq!(
        project.git(&["status -sb", "log --all --format=%s", "log -1 --format=%s HEAD@{1}"]),
        "## main\none\nagent\n"
    );
}

#[test]
fn the_index_is_undone_entry_by_entry_and_never_against_a_later_commit() {
    let mut project = Project::new();
    project.agent.write("a", b"agent\n");
    project.agent.write("added", b"agent\n");
    project.agent_git(&["add -A"]);
    project.write("mine", "mine\n");
    project.write("staged", "staged\n");
    project.git(&["add mine", "commit -qm mine mine a", "add staged"]);
    assert_eq!(project.undo(), []);
    assert_eq!(project.git(&["status -s", "show HEAD:mine"]), " M a\nA  staged\nmine\n");
}

#[test]
fn what_the_user_had_staged_is_staged_again_once_the_agents_commit_of_everything_is_undone() {
    let mut project = Project::new();
    project.write("a", "staged\n");
    project.git(&["add a"]);
    project.write("a", "later\n");
    project.agent_git(&["commit -qam agent"]);
    assert_eq!(
        (project.undo(), project.git(&["show :a"]), project.read("a")),
        (vec![], "staged\n".into(), "later\n".into())
    );
}

#[test]
fn what_the_user_had_staged_is_staged_again_once_the_agents_amend_is_undone() {
    for commits_before in [0, 1] {
        let mut project = Project::new();
        for _ in 0..commits_before {
            _ = project.git(&["commit -qm two --allow-empty"]);
        }
        project.write("a", "staged\n");
        project.write("new", "staged\n");
        project.git(&["add a new"]);
        project.agent_git(&["commit -q --amend -m agent"]);
        assert_eq!((project.undo(), project.git(&["status -s"])), (vec![], "M  a\nA  new\n".into()));
    }
}

#[test]
fn a_commit_of_everything_that_stays_is_not_staged_in_reverse() {
    for then in ["checkout -qb mine", "commit -qm mine --allow-empty"] {
        let mut project = Project::new();
        project.agent.write("a", b"agent\n");
        project.agent_git(&["commit -qam agent"]);
        project.git(&[then]);
        project.undo();
        assert_eq!(project.git(&["status -s"]), " M a\n", "{then}");
    }
}

#[test]
fn the_users_own_work_that_the_agent_only_checked_out_stays_while_it_is_committed() {
    for (saved, agents, then) in [
        (&["checkout -qb up", "commit -qam mine", "checkout -q main"][..], "merge -q up", "checkout -q up"),
        (&["stash -q"], "stash pop -q", "commit -qam mine"),
    ] {
        let mut project = Project::new();
        project.write("a", "mine\n");
        project.git(saved);
        project.agent_git(&[agents]);
        project.git(&[then]);
        assert_eq!(
            (project.undo(), project.git(&["status -s"])),
            (vec![("a".into(), Conflict::Committed)], String::new())
        );
    }
}

#[test]
fn the_agents_stash_of_the_users_work_stays_until_that_work_is_back() {
    let mut project = Project::new();
    project.write("a", "first\n");
    project.agent_git(&["stash -q"]);
    project.write("a", "second\n");
    assert_eq!((project.undo().len(), project.git(&["show stash:a"])), (1, "first\n".into()));
    project.undo_with(true);
    assert_eq!((project.read("a"), project.git(&["stash list"])), ("first\n".into(), String::new()));
}

#[test]
fn a_moved_file_stays_if_its_old_place_stays_committed() {
    let mut project = Project::new();
    project.write("a", "uncommitted\n");
    project.agent.rename("a", "b");
    project.agent_git(&["checkout -qb topic"]);
    project.agent.write("a", b"agent\n");
    project.git(&["commit -qam mine"]);
    assert!(project.undo().contains(&("b".into(), Conflict::CannotMoveBack)));
    assert_eq!(project.read("b"), "uncommitted\n");
}

#[test]
fn a_second_undo_leaves_the_branch_that_the_first_found_checked_out() {
    let mut project = Project::new();
    project.git(&["branch side"]);
    project.agent.write("a", b"agent\n");
    project.agent_git(&["commit -qam agent", "checkout -q side"]);
    project.git(&["checkout -q main"]);
    for _ in 0..2 {
        assert_eq!(project.undo(), [(".git/refs/heads/main".into(), Conflict::CheckedOut)]);
        assert_eq!(project.git(&["diff --cached"]), "");
    }
}

#[test]
fn a_branch_that_goes_back_at_a_later_undo_takes_the_index_with_it() {
    let mut project = Project::new();
    project.git(&["branch side"]);
    project.agent.write("a", b"agent\n");
    project.agent_git(&["commit -qam agent"]);
    project.git(&["commit -qm mine --allow-empty", "checkout -q side"]);
    assert_eq!(project.undo(), [(".git/refs/heads/main".into(), Conflict::Moved)]);
    project.git(&["checkout -q main", "reset -q HEAD~"]);
    assert_eq!(project.undo(), []);
    assert_eq!(project.git(&["log --format=%s", "diff --cached"]), "one\n");
}

#[test]
fn a_link_among_the_objects_is_removed_before_any_is_read() {
    let mut project = Project::new();
    project.agent_git(&["commit -qm agent --allow-empty"]);
    rustix::fs::mkfifoat(rustix::fs::CWD, project.root.path().join("pipe"), rustix::fs::Mode::RUSR).unwrap();
    project.agent.link(".git/objects/pack/trap.idx", "../../../../pipe");
    assert_eq!((project.undo(), project.git(&["log --format=%s"])), (vec![], "one\n".into()));
}

#[test]
fn a_branch_that_the_user_has_built_on_stays() {
    let mut project = Project::new();
    project.agent_git(&["commit -qm agent --allow-empty"]);
    project.git(&["commit -qm mine --allow-empty"]);
    assert_eq!(project.undo(), [(".git/refs/heads/main".into(), Conflict::Moved)]);
    project.undo_with(true);
    assert_eq!(project.git(&["log --format=%s"]), "mine\nagent\none\n");
}

#[test]
fn a_deleted_repository_comes_back_byte_for_byte() {
    let mut project = Project::new();
    project.git(&["branch old", "tag -am v1 v1", "gc -q", "commit -qm two --allow-empty"]);
    let before = project.tree();
    project.agent.remove(".git");
    assert_eq!(project.undo(), []);
    assert_eq!(project.tree(), before);
}

#[test]
fn objects_that_the_agent_made_and_deleted_return_for_the_commit_that_the_user_built_on_them() {
    let mut project = Project::new();
    project.agent_git(&["commit -qm agent --allow-empty"]);
    project.git(&["commit -qm mine --allow-empty"]);
    project.agent.remove(".git");
    assert_eq!(project.undo(), [(".git/refs/heads/main".into(), Conflict::Moved)]);
    assert_eq!(project.git(&["fsck --strict", "log --format=%s"]), "mine\nagent\none\n");
}

#[test]
fn a_repository_that_the_agent_made_and_deleted_stays_gone() {
    let mut project = Project::new();
    project.agent_git(&["init -q --template= sub", "-C sub commit -qm x --allow-empty"]);
    project.limit_undo(Size(1));
    project.agent.remove("sub");
    assert_eq!((project.undo(), project.path("sub").exists()), (vec![], false));
}

#[test]
fn a_repository_that_was_changed_and_then_deleted_comes_back_with_what_the_user_staged_between() {
    let mut project = Project::new();
    project.agent.write("a", b"agent\n");
    project.agent_git(&["commit -qam agent"]);
    project.write("a", "mine\n");
    project.git(&["add a"]);
    project.agent.remove(".git");
    assert!(!project.undo().is_empty());
    assert_eq!(project.git(&["fsck --strict --no-dangling", "show :a", "log --format=%s"]), "mine\nagent\none\n");
}

#[test]
fn a_branch_whose_commits_are_gone_is_not_brought_back() {
    let mut project = Project::new();
    project.git(&["checkout -qb old", "commit -qm old --allow-empty", "checkout -q main"]);
    project.agent_git(&["branch -qD old"]);
    project.git(&["reflog expire --expire=now --all", "gc -q --prune=now"]);
    assert_eq!(project.undo(), [(".git/refs/heads/old".into(), Conflict::Pruned)]);
    project.git(&["fsck --strict"]);
}

#[test]
fn the_agents_worktree_goes_whole_unless_the_user_has_committed_in_it() {
    for has_committed in [false, true] {
        let mut project = Project::new();
        project.agent_git(&["worktree add -q tree -b feat"]);
        project.git(&[if has_committed { "-C tree commit -qm mine --allow-empty" } else { "-C tree status" }]);
        assert_eq!(project.undo().is_empty(), !has_committed);
        assert_eq!(project.git(&["worktree list", "branch"]).matches("feat").count(), 2 * usize::from(has_committed));
        assert_eq!(test_agent::git(&project.path(""), "-C tree status -s").ok(), has_committed.then(String::new));
        project.git(&["fsck --strict"]);
    }
}

#[test]
fn undo_leaves_what_git_has_locked_and_clears_a_lock_of_its_own() {
    let mut project = Project::new();
    project.agent_git(&["branch topic"]);
    project.write(".git/refs/heads/topic.lock", "");
    assert!(matches!(project.undo()[..], [(_, Conflict::Failed(_))]));
    project.write(".git/refs/heads/topic.lock", "sbx is changing this\n");
    assert_eq!((project.undo(), project.git(&["branch"])), (vec![], "* main\n".into()));
}
