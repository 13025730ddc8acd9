//! Undo of plain files, and how long their history is kept.

use super::*;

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
    assert!(fs::read(project.path("data/big")).unwrap() == content && project.stored_bytes() < 100);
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
fn a_file_that_the_agent_moved_aside_comes_back_after_the_user_has_cleared_that_away() {
    let mut project = Project::new();
    project.agent.rename("a", "a.bak");
    project.agent.write("a", b"agent\n");
    project.git(&["clean -qf"]);
    assert_eq!((project.undo(), project.read("a")), (vec![], POEM.into()));
}

#[test]
fn a_small_folder_that_the_agent_moved_comes_back_after_the_user_has_cleared_that_away() {
    let mut project = Project::new();
    project.write("notes/old/plan", "mine\n");
    project.agent.rename("notes", "notes.bak");
    project.git(&["clean -qfd"]);
    assert_eq!((project.undo(), project.read("notes/old/plan")), (vec![], "mine\n".into()));
}

#[test]
fn to_move_a_folder_of_many_small_files_takes_no_copy() {
    let mut project = Project::new();
    for number in 0..300 {
        project.write(&format!("many/{number}"), "mine\n");
    }
    project.agent.rename("many", "moved");
    assert_eq!(project.stored_bytes(), 0);
    assert_eq!((project.undo(), project.read("many/299")), (vec![], "mine\n".into()));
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

    impl sbx_base::progress::Progress for Sizes {
        fn step(&self, label: &str, bytes: Option<u64>) -> Box<dyn sbx_base::progress::Step> {
            self.0.lock().unwrap().extend(bytes);
            Silent.step(label, bytes)
        }

        fn notice(&self, _: &str) {}
    }

    for size in [1, 1 << 30] {
        let mut project = Project::new();
        let shown = Sizes::default();
        fs::File::create(project.path("sparse")).unwrap().set_len(size).unwrap();
        project.agent.remove("sparse");
        project.changes().undo(&Scope { runs: 1..=1, paths: Vec::new(), force: false }, &shown).unwrap();
        assert_eq!(shown.0.into_inner().unwrap().iter().any(|total| *total >= size), size > 1);
    }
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
    project.changes().recorder.begin_run(Retention { bytes: 20_000, ..WEEK }, |runs| gone = runs.to_vec()).unwrap();
    assert_eq!((gone, project.kept("a").len()), (Vec::from_iter((1..=12).rev()), 3));
    assert!(project.stored_bytes() < 20_000);
}

#[test]
fn a_folder_that_the_agent_locked_is_undone() {
    let mut project = Project::new();
    project.write("src/s", "s\n");
    project.agent.write("src/s", b"x\n");
    project.agent.set_mode("src", 0o644);
    assert_eq!(project.changes().list(Runs::Latest).len(), 2);
    assert_eq!((project.undo(), project.read("src/s")), (vec![], "s\n".into()));
    assert_eq!(project.path("src").metadata().unwrap().permissions().mode() & 0o777, 0o755);
}

#[test]
fn a_path_that_cannot_be_undone_spoils_no_other() {
    let mut project = Project::new();
    project.write("lib/l", "l\n");
    project.agent.remove("a");
    project.agent.remove("lib/l");
    fs::remove_dir(project.path("lib")).unwrap();
    project.write("lib", "a file now\n");
    assert_eq!(project.changes().list(Runs::Latest).len(), 2);
    let left = project.undo();
    assert!(matches!(&left[..], [(name, Conflict::Failed(_))] if name == "lib/l"), "{left:?}");
    assert_eq!(project.read("a"), POEM);
}
