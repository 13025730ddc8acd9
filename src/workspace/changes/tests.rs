//! Particular histories, through the real file server. The model test in `sandbox/model` has the general ones.

use super::*;
use crate::moment::Span;
use crate::progress::Silent;
use crate::size::Size;
use crate::workspace::Folders;
use crate::workspace::guard::Survey;
use crate::workspace::server::test_agent::{TestAgent, Tree, git, read_tree};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

const WEEK: Retention = Retention { age: Span(Duration::from_secs(7 * 24 * 3600)), bytes: 1 << 30 };
const POEM: &str = "1\n2\n3\n4\n5\n";

struct Project {
    root: tempfile::TempDir,
    agent: TestAgent,
}

impl Project {
    /// `a` is committed on `main`, and a run has begun.
    fn new() -> Self {
        let root = tempfile::tempdir_in("/dev/shm").unwrap();
        let top = root.path().join("p");
        fs::create_dir(&top).unwrap();
        fs::write(top.join("a"), POEM).unwrap();
        for line in ["init -q -b main --template=", "add a", "commit -qm one"] {
            git(&top, line).unwrap();
        }
        let project = Self { agent: TestAgent::start(&top, &root.path().join("changes")), root };
        project.begin_run();
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("p").join(name).components().collect()
    }

    fn changes(&self) -> Changes {
        Changes::open(&self.root.path().join("changes"), Folders::at(&self.path("")).unwrap(), || false).unwrap()
    }

    fn begin_run(&self) {
        self.changes().journal.begin_run(WEEK, |_| panic!("there is room")).unwrap();
    }

    fn limit_undo(&self, limit: Size) {
        let mut changes = self.changes();
        let mut survey: Survey = changes.journal.rules.survey.clone();
        survey.settings.undo_limit = limit;
        changes.journal.record(&Event::Survey(survey.into())).unwrap();
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn git(&self, lines: &[&str]) -> String {
        lines.iter().map(|line| git(&self.path(""), line).unwrap()).collect()
    }

    fn agent_git(&mut self, lines: &[&str]) {
        lines.iter().for_each(|line| _ = self.agent.git(line).unwrap());
    }

    fn tree(&self) -> Tree {
        read_tree(&self.path(""), |_| true)
    }

    fn undo_with(&self, force: bool) -> Undone {
        let mut changes = self.changes();
        let runs = changes.range(Runs::One(changes.run_to_undo().unwrap()));
        changes.undo(&Scope { runs, paths: Vec::new(), force }, &Silent).unwrap()
    }

    /// Returns what it left alone.
    fn undo(&self) -> Vec<(String, Conflict)> {
        let name = |path: PathBuf| path.strip_prefix(self.path("")).unwrap().to_str().unwrap().into();
        self.undo_with(false).left.into_iter().map(|(path, why)| (name(path), why)).collect()
    }

    fn apply(&self, overwrite: bool) -> Vec<Applied> {
        let mut changes = self.changes();
        let held = changes.list(Runs::Current).into_iter().filter(|change| change.held);
        let apply = |change: Change| {
            let [_, shown] = changes.contents(&change).pop().unwrap();
            changes.apply(&change, shown.as_ref(), overwrite).unwrap()
        };
        held.map(apply).collect()
    }

    fn kept(&self, name: &str) -> Vec<String> {
        let (changes, file) = (self.changes(), self.root.path().join("version"));
        let export = |version: &KeptVersion| {
            changes.export(version, &file, &Silent).unwrap();
            (fs::read_to_string(&file).unwrap(), fs::remove_file(&file).unwrap()).0
        };
        changes.versions(&[self.path(name)]).iter().map(export).collect()
    }

    fn vault_bytes(&self) -> u64 {
        self.root
            .path()
            .join("changes/vault")
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().metadata().unwrap().len())
            .sum()
    }
}

#[test]
fn undo_merges_around_a_later_edit_and_diff_leaves_that_out() {
    let mut project = Project::new();
    project.agent.write("a", b"agent\n2\n3\n4\n5\n");
    project.write("a", "agent\n2\n3\n4\nmine\n");
    let changes = project.changes();
    let [before, after] =
        changes.contents(&changes.list(Runs::Latest)[0]).remove(0).map(|side| side.unwrap().bytes.unwrap());
    assert_eq!((&before[..], &after[..]), (POEM.as_bytes(), &b"agent\n2\n3\n4\n5\n"[..]));
    drop(changes);
    assert_eq!((project.undo(), project.read("a")), (vec![], "1\n2\n3\n4\nmine\n".into()));
}

#[test]
fn a_conflict_touches_nothing_until_it_is_forced_and_then_the_users_version_is_kept() {
    let mut project = Project::new();
    project.agent.write("a", b"agent\n");
    project.write("a", "mine\n");
    assert_eq!((project.undo(), project.read("a")), (vec![("a".into(), Conflict::Edited)], "mine\n".into()));
    assert_eq!((project.undo_with(true).restored, project.read("a")), (1, POEM.into()));
    let mut changes = project.changes();
    let version = changes.versions(&[project.path("a")]).pop().unwrap();
    assert_eq!((changes.restore(&version, &Silent).unwrap(), project.read("a")), (None, "mine\n".into()));
}

#[test]
fn every_version_that_the_user_saved_during_a_run_is_kept() {
    let mut project = Project::new();
    for version in ["first\n", "second\n"] {
        project.agent.write("a", b"agent\n");
        project.write("a", version);
    }
    project.agent.remove("a");
    assert_eq!(project.kept("a"), [POEM, "first\n", "second\n"]);
}

#[test]
fn a_file_that_was_only_touched_is_as_the_agent_left_it() {
    let mut project = Project::new();
    project.write("binary", b"\0old");
    project.agent.append("binary", b"more");
    project.write("binary", b"\0oldmore");
    fs::File::open(project.path("binary")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!((project.undo(), project.read("binary")), (vec![], "\0old".into()));
}

#[test]
fn to_move_a_large_file_append_to_it_or_change_its_mode_takes_no_copy_either_way() {
    let mut project = Project::new();
    let content = vec![b'x'; 3 << 20];
    project.write("data/big", &content);
    project.limit_undo(Size::mib(1));
    let inode = project.path("data/big").metadata().unwrap().ino();
    for _ in 0..2 {
        project.agent.append("data/big", b"more");
        project.begin_run();
    }
    project.agent.set_mode("data/big", 0o755);
    project.agent.rename("data", "moved");
    project.agent.append("moved/big", b"and more");
    assert_eq!(project.agent.guest.unlink("0/moved/big"), Err(rustix::io::Errno::DQUOT));
    for _ in 0..3 {
        assert_eq!(project.undo(), []);
    }
    let restored = project.path("data/big").metadata().unwrap();
    assert_eq!((restored.ino(), restored.mode() & 0o777, project.path("moved").exists()), (inode, 0o644, false));
    assert!(fs::read(project.path("data/big")).unwrap() == content && project.vault_bytes() < 100);
}

#[test]
fn a_moved_file_goes_back_with_the_users_later_edit_or_else_stays() {
    let mut project = Project::new();
    project.agent.rename("a", "b");
    project.write("b", "mine\n");
    project.write("a", "in the way\n");
    assert_eq!((project.undo().len(), project.read("b")), (2, "mine\n".into()));
    fs::remove_file(project.path("a")).unwrap();
    assert_eq!((project.undo(), project.read("a"), project.path("b").exists()), (vec![], "mine\n".into(), false));
}

#[test]
fn a_move_is_undone_at_both_ends_or_at_neither() {
    let mut project = Project::new();
    project.agent.rename("a", "b");
    project.agent.append("b", b"agent\n");
    project.write("a", "mine\n");
    assert_eq!(project.undo(), [("a".into(), Conflict::Edited), ("b".into(), Conflict::CannotMoveBack)]);
    assert_eq!(project.read("b"), format!("{POEM}agent\n"));
}

#[test]
fn a_forced_undo_names_what_it_has_no_copy_of() {
    let mut project = Project::new();
    project.write("big", vec![b'x'; 2 << 20]);
    project.agent.append("big", b"agent");
    project.write("big", "mine\n");
    assert_eq!(
        (project.undo_with(true).left, project.read("big")),
        (vec![(project.path("big"), Conflict::NoCopy)], "mine\n".into())
    );
}

#[test]
fn a_long_undo_shows_its_progress() {
    #[derive(Default)]
    struct Sizes(std::sync::Mutex<Vec<u64>>);

    impl crate::progress::Progress for Sizes {
        fn step(&self, label: &str, bytes: Option<u64>) -> Box<dyn crate::progress::Step> {
            self.0.lock().unwrap().extend(bytes);
            Silent.step(label, bytes)
        }

        fn notice(&self, _: &str) {}
    }

    for size in [1, 1 << 30] {
        let (mut project, shown) = (Project::new(), Sizes::default());
        fs::File::create(project.path("sparse")).unwrap().set_len(size).unwrap();
        project.agent.remove("sparse");
        project.changes().undo(&Scope { runs: 1..=1, paths: Vec::new(), force: false }, &shown).unwrap();
        assert_eq!(shown.0.into_inner().unwrap().iter().any(|total| *total >= size), size > 1);
    }
}

#[test]
fn a_folder_that_the_agent_locked_is_undone_and_a_path_that_cannot_be_spoils_nothing_else() {
    let mut project = Project::new();
    project.write("src/s", "s\n");
    project.write("lib/l", "l\n");
    project.agent.remove("a");
    project.agent.write("src/s", b"x\n");
    project.agent.set_mode("src", 0o644);
    project.agent.remove("lib/l");
    fs::remove_dir(project.path("lib")).unwrap();
    project.write("lib", "a file now\n");
    assert_eq!(project.changes().list(Runs::Latest).len(), 4);
    let left = project.undo();
    assert!(matches!(&left[..], [(name, Conflict::Failed(_))] if name == "lib/l"), "{left:?}");
    assert_eq!((project.read("a"), project.read("src/s")), (POEM.into(), "s\n".into()));
    assert_eq!(project.path("src").metadata().unwrap().permissions().mode() & 0o777, 0o755);
}

#[test]
fn undo_stops_at_a_run_that_changed_nothing() {
    let mut project = Project::new();
    project.agent.write("good", b"work\n");
    project.begin_run();
    project.agent_git(&["status", "gc -q"]);
    for _ in 0..2 {
        assert_eq!((project.undo_with(false).restored, project.changes().run_to_undo()), (0, Some(2)));
    }
    assert_eq!((project.read("good"), project.changes().last_run_with_changes(2, &[])), ("work\n".into(), Some(1)));
}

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
fn a_file_that_the_agent_moved_aside_comes_back_after_the_user_has_cleared_that_away() {
    let mut project = Project::new();
    project.agent.rename("a", "a.bak");
    project.agent.write("a", b"agent\n");
    project.git(&["clean -qf"]);
    assert_eq!((project.undo(), project.read("a")), (vec![], POEM.into()));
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
        assert_eq!(git(&project.path(""), "-C tree status -s").ok(), has_committed.then(String::new));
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

#[test]
fn apply_adds_keys_to_a_hidden_dotenv_file_and_replaces_nothing_else_that_is_hidden() {
    let mut project = Project::new();
    project.write(".env", "KEY=real\n");
    project.write("tls.pem", "mine\n");
    project.agent.append(".env", b"KEY=changeme\nNEW=1\n");
    project.agent.write("tls.pem", b"agent\n");
    assert_eq!(project.apply(true), [Applied::ByKey(vec!["KEY".into()]), Applied::Refused(Conflict::Hidden)]);
    assert_eq!((project.read(".env"), project.read("tls.pem")), ("KEY=real\nNEW=1\n".into(), "mine\n".into()));
    assert_eq!((project.undo(), project.read(".env")), (vec![], "KEY=real\n".into()));
}

#[test]
fn apply_merges_with_the_users_settings_and_keeps_their_logins() {
    let mut project = Project::new();
    project.git(&["remote add origin https://me:hush@a.invalid/r"]);
    let seen = project.agent.read(".git/config").unwrap();
    project.agent.replace(
        ".git/config",
        &[&seen[..], b"[remote \"up\"]\n\turl = https://a.invalid/u\n"].concat(),
        0o644,
    );
    project.git(&["remote add mine https://a.invalid/m", "config commit.gpgsign true"]);
    assert_eq!(project.apply(false), [Applied::Merged]);
    assert_eq!(project.git(&["remote", "config commit.gpgsign"]), "mine\norigin\nup\ntrue\n");
    assert!(project.read(".git/config").contains("me:hush@"));
}

#[test]
fn a_held_change_that_does_not_merge_stays_held_unless_it_is_to_overwrite() {
    let mut project = Project::new();
    project.write(".envrc", "old\n");
    project.agent.write(".envrc", b"agent\n");
    project.write(".envrc", "mine\n");
    assert_eq!(
        (project.apply(false), project.read(".envrc")),
        (vec![Applied::Refused(Conflict::Edited)], "mine\n".into())
    );
    assert_eq!((project.apply(true), project.kept(".envrc")), (vec![Applied::Whole], vec!["mine\n".into()]));
}

#[test]
fn a_held_file_that_turns_harmless_does_not_land_over_the_users_edit() {
    let mut project = Project::new();
    let seen = project.agent.read(".git/config").unwrap();
    project.agent.replace(".git/config", &[&seen[..], b"[core]\n\tpager = x\n"].concat(), 0o644);
    project.git(&["config pull.rebase true"]);
    project.agent.replace(".git/config", &seen, 0o644);
    assert_eq!(project.git(&["config --local pull.rebase"]), "true\n");
}

#[test]
fn a_step_that_a_killed_file_server_left_open_is_undone() {
    let mut project = Project::new();
    let file = project.agent.open("a");
    project.agent.append_to(file, b"agent\n");
    project.agent = TestAgent::start(&project.path(""), &project.root.path().join("changes"));
    project.write("a", "mine\n2\n3\n4\n5\nagent\n");
    assert_eq!((project.undo(), project.read("a")), (vec![], "mine\n2\n3\n4\n5\n".into()));
}

#[test]
fn recent_runs_go_only_for_want_of_room_and_that_is_said_first() {
    let mut project = Project::new();
    for run in 0..15 {
        project.write("a", format!("{run}\n").repeat(2000));
        project.agent.remove("a");
        project.begin_run();
    }
    assert_eq!(project.kept("a").len(), 15);
    project.limit_undo(Size(1));
    let mut gone = Vec::new();
    project.changes().journal.begin_run(Retention { bytes: 20_000, ..WEEK }, |runs| gone = runs.to_vec()).unwrap();
    assert_eq!((gone, project.kept("a").len()), (Vec::from_iter((1..=12).rev()), 3));
    assert!(project.vault_bytes() < 20_000);
}

/// The fixture's record of `folder`, with its project in a folder that exists.
fn open_fixture(fixtures: &crate::fixtures::Fixtures, folder: &str, is_served: bool) -> Changes {
    let root = Folders(vec![("/srv/demo/project".into(), fs::File::open(fixtures.path("project")).unwrap().into())]);
    Changes::open(&fixtures.path(folder), root, || is_served).unwrap()
}

fn undo_fixture(fixtures: &crate::fixtures::Fixtures, mut changes: Changes) {
    let held = changes.list(Runs::All).into_iter().find(|change| change.held).unwrap();
    assert_eq!(held.path, Path::new("/srv/demo/project/.git/hooks/pre-commit"));
    assert_eq!(changes.contents(&held)[0][1].as_ref().unwrap().bytes.as_deref(), Some(&b"echo hook\n"[..]));
    let undone = changes.undo(&Scope { runs: 1..=1, paths: Vec::new(), force: false }, &Silent).unwrap();
    assert_eq!((undone.restored, undone.dropped, undone.left), (1, 1, vec![]));
    assert_eq!(fs::read(fixtures.path("project/notes.txt")).unwrap(), b"before\n");
}

#[test]
fn the_fixture_of_a_ledger_is_undone() {
    let fixtures = crate::fixtures::Fixtures::new();
    undo_fixture(&fixtures, open_fixture(&fixtures, "changes-2", false));
}

#[test]
fn a_ledger_of_format_1_is_only_read_while_it_is_served_and_is_migrated_afterwards() {
    let (fixtures, folder) = (crate::fixtures::Fixtures::new(), "home/sandboxes/demo/changes");
    let as_left = std::time::UNIX_EPOCH + Duration::new(1_798_368_495, 30_887_534);
    fs::set_permissions(fixtures.path("project/notes.txt"), fs::Permissions::from_mode(0o644)).unwrap();
    fs::File::open(fixtures.path("project/notes.txt")).unwrap().set_modified(as_left).unwrap();
    let replaced = fixtures.path(folder).join("replaced/2026-12-27T10:50:00.000001Z/host/srv/demo/project");
    fs::create_dir_all(&replaced).and_then(|()| fs::write(replaced.join("old"), "replaced\n")).unwrap();
    let stored = read_tree(&fixtures.path(folder), |_| true);

    let mut served = open_fixture(&fixtures, folder, true);
    assert_eq!(served.list(Runs::Latest).len(), 2);
    assert!(served.undo(&Scope { runs: 1..=1, paths: Vec::new(), force: false }, &Silent).is_err());
    drop(served);
    assert_eq!(read_tree(&fixtures.path(folder), |_| true), stored);

    let changes = open_fixture(&fixtures, folder, false);
    let version = changes.versions(&["/srv/demo/project/old".into()]).remove(0);
    changes.export(&version, &fixtures.path("old"), &Silent).unwrap();
    assert_eq!(fs::read(fixtures.path("old")).unwrap(), b"replaced\n");
    undo_fixture(&fixtures, changes);
    assert!(!Changes::is_outdated(&fixtures.path(folder)));
}
