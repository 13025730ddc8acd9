//! `accept` and `undo -p`.

use super::*;
use proptest::prelude::*;

impl Project {
    fn accept(&self, names: &[&str]) -> Accepted {
        self.changes().accept(&Vec::from_iter(names.iter().map(|name| self.path(name)))).unwrap()
    }

    fn undo_all(&self) -> Undone {
        let mut changes = self.changes();
        changes.undo(&Scope { runs: changes.range(Runs::All), paths: Vec::new(), force: false }, &Silent).unwrap()
    }

    fn listed(&self) -> Vec<String> {
        let name = |change: Change| change.path.strip_prefix(self.path("")).unwrap().to_str().unwrap().into();
        self.changes().list(Runs::All).into_iter().filter(|change| !change.is_in_git_folder).map(name).collect()
    }

    /// Of the current run: each smallest hunk, or else each file, whose text `is_chosen`.
    fn select(&self, mut is_chosen: impl FnMut(&str) -> bool) -> Selection {
        let mut changes = self.changes();
        let listed = changes.selectable(changes.recorder.event_log.run, &[]).unwrap();
        let mut selection = Selection::default();
        for file in pair_renames(&listed) {
            let patch = changes.file_patch(file);
            let Some(diff) = patch.line_diff() else {
                if is_chosen(file.change.path.to_str().unwrap()) {
                    selection.add_file(file);
                }
                continue;
            };
            let mut hunks = Vec::from_iter(diff.hunks().iter().flat_map(Hunk::split));
            hunks.retain(|hunk| {
                let mut text = Vec::new();
                diff.write_hunk(&mut text, hunk).unwrap();
                is_chosen(&String::from_utf8_lossy(&text))
            });
            if !hunks.is_empty() {
                selection.add_hunks(file.change, &patch, &diff, &hunks, false);
            }
        }
        selection
    }

    fn undo_selection(&self, selection: Selection) -> Undone {
        let mut changes = self.changes();
        changes.undo_selection(changes.recorder.event_log.run, selection, &Silent).unwrap()
    }

    fn undo_hunks_with(&self, word: &str) -> Undone {
        self.undo_selection(self.select(|text| text.contains(word)))
    }
}

#[test]
fn what_is_accepted_outlasts_undo_and_keeps_its_old_version() {
    let mut project = Project::new();
    project.agent.write("a", b"first\n");
    project.restart();
    project.agent.write("a", b"second\n");
    project.agent.write("b", b"unwanted\n");
    assert_eq!(project.accept(&["a"]), Accepted { files: 1, has_git_changes: false });
    assert_eq!(project.listed(), ["b"]);
    project.undo_all();
    assert_eq!((project.read("a"), project.path("b").exists()), ("second\n".into(), false));
    assert_eq!(project.kept("a"), [POEM, "first\n"]);
}

#[test]
fn a_later_edit_is_undone_as_far_as_what_was_accepted() {
    let mut project = Project::new();
    let file = project.agent.open("a");
    project.agent.append_to(file, b"kept\n");
    project.accept(&[]);
    project.agent.append_to(file, b"later\n");
    project.agent.guest.release(file);
    assert_eq!(project.changed_lines(), ["+later"]);
    assert_eq!((project.undo(), project.read("a")), (vec![], format!("{POEM}kept\n")));
}

#[test]
fn a_rename_is_accepted_at_both_ends() {
    for end in ["a", "dir/b"] {
        let mut project = Project::new();
        project.agent.make_folder("dir");
        project.agent.rename("a", "dir/b");
        project.accept(&[end]);
        assert_eq!((project.listed(), project.undo_all().restored), (vec![], 0));
    }
}

#[test]
fn a_commit_is_accepted_with_the_last_of_its_files() {
    for (accepted, log, status) in [(&["a"][..], "one\n", " M a\n"), (&["a", "b"], "two\none\n", "")] {
        let mut project = Project::new();
        project.agent.write("a", b"agent\n");
        project.agent.write("b", b"agent\n");
        project.agent_git(&["add -A", "commit -qm two"]);
        accepted.iter().for_each(|name| _ = project.accept(&[name]));
        assert_eq!(project.undo(), []);
        assert_eq!([project.git(&["log --format=%s"]), project.git(&["status -s"])], [log, status]);
    }
}

#[test]
fn a_later_commit_is_undone_as_far_as_the_accepted_one() {
    let mut project = Project::new();
    project.agent.write("a", b"two\n");
    project.agent_git(&["commit -qam two"]);
    project.accept(&[]);
    project.agent.write("a", b"three\n");
    project.agent_git(&["commit -qam three", "gc -q"]);
    assert_eq!(project.undo(), []);
    assert_eq!(project.git(&["log --format=%s", "status -s"]), "two\none\n");
}

#[test]
fn accepting_lets_no_held_file_through() {
    let mut project = Project::new();
    project.agent.write(".envrc", b"run\n");
    project.accept(&[]);
    assert_eq!((project.held(), project.path(".envrc").exists()), (vec![".envrc".into()], false));
}

#[test]
fn one_hunk_goes_and_the_other_can_still_be_undone() {
    let mut project = Project::new();
    project.agent.write("a", b"one\n2\n3\n4\nfive\n");
    project.undo_hunks_with("+five");
    assert_eq!(
        (project.read("a"), project.changed_lines()),
        ("one\n2\n3\n4\n5\n".into(), vec!["-1".into(), "+one".into()])
    );
    assert_eq!(project.kept("a"), [POEM, "one\n2\n3\n4\nfive\n"]);
    assert_eq!((project.undo(), project.read("a")), (vec![], POEM.into()));
}

#[test]
fn a_hunk_that_the_user_has_edited_is_left_and_another_goes() {
    let mut project = Project::new();
    project.agent.write("a", b"one\n2\n3\n4\nfive\n");
    project.write("a", "mine\n2\n3\n4\nfive\n");
    assert_eq!(project.undo_hunks_with("+one").left, [(project.path("a"), Conflict::Edited)]);
    assert_eq!((project.undo_hunks_with("+five").merged, project.read("a")), (1, "mine\n2\n3\n4\n5\n".into()));
}

#[test]
fn a_file_that_the_agent_changes_during_the_question_is_left() {
    let mut project = Project::new();
    project.agent.write("a", b"one\n2\n3\n4\n5\n");
    let selection = project.select(|_| true);
    project.agent.append("a", b"6\n");
    assert_eq!((project.undo_selection(selection).left.len(), project.read("a")), (1, "one\n2\n3\n4\n5\n6\n".into()));
}

#[test]
fn a_file_that_was_moved_onto_another_comes_back_after_that_one_has() {
    let mut project = Project::new();
    project.write("b", "other\n");
    project.agent.rename("a", "b");
    project.undo_hunks_with("-other");
    assert_eq!((project.listed(), project.read("b")), (vec!["a".into()], "other\n".into()));
    assert_eq!((project.undo(), project.read("a")), (vec![], POEM.into()));
}

#[test]
fn a_new_folder_goes_with_the_last_of_its_files() {
    let mut project = Project::new();
    project.agent.make_folder("dir");
    project.agent.write("dir/one", b"1\n");
    project.agent.write("dir/two", b"2\n");
    project.undo_hunks_with("dir/one");
    assert_eq!(project.listed(), ["dir/two"]);
    project.undo_hunks_with("dir/two");
    assert!(!project.path("dir").exists());
}

#[derive(Clone, Copy, Debug)]
enum Turn {
    Agent(usize),
    User(usize),
    UndoHunk(usize),
    Commit,
    Accept,
}

/// Each slot is a line that someone may replace, with lines around it that nobody does.
const SLOTS: usize = 6;

fn text(slots: &[String]) -> String {
    String::from_iter(slots.iter().enumerate().map(|(at, line)| format!("before {at}\n{line}\nafter {at}\n")))
}

fn turn() -> impl Strategy<Value = Turn> {
    // The agent has the even slots, and the user the odd ones.
    prop_oneof![
        5 => (0..SLOTS / 2).prop_map(|at| Turn::Agent(2 * at)),
        3 => (0..SLOTS / 2).prop_map(|at| Turn::User(2 * at + 1)),
        3 => (0..SLOTS / 2).prop_map(|at| Turn::UndoHunk(2 * at)),
        1 => Just(Turn::Commit),
        1 => Just(Turn::Accept),
    ]
}

proptest! {
    #![proptest_config(sbx_testing::seeded(60))]
    #[test]
    fn diff_and_undo_cover_exactly_what_is_neither_accepted_nor_undone(turns in prop::collection::vec(turn(), 1..16)) {
        let mut project = Project::new();
        let mut now = Vec::from_iter((0..SLOTS).map(|at| format!("start {at}")));
        let mut settled = now.clone();
        project.write("a", text(&now));
        for (number, turn) in turns.into_iter().enumerate() {
            match turn {
                Turn::Agent(at) => {
                    now[at] = format!("agent {number}");
                    project.agent.write("a", text(&now).as_bytes());
                }
                Turn::User(at) => {
                    now[at] = format!("user {number}");
                    settled[at] = now[at].clone();
                    project.write("a", text(&now));
                }
                Turn::UndoHunk(at) => {
                    prop_assert_eq!(project.undo_hunks_with(&format!("+{}\n", now[at])).left, []);
                    now[at] = settled[at].clone();
                }
                Turn::Commit => _ = project.git(&["commit -qam mine --allow-empty"]),
                Turn::Accept => {
                    project.accept(&["a"]);
                    settled = now.clone();
                }
            }
            let differing = settled.iter().zip(&now).filter(|(old, new)| old != new);
            let expected = Vec::from_iter(differing.flat_map(|(old, new)| [format!("-{old}"), format!("+{new}")]));
            prop_assert_eq!((project.read("a"), project.changed_lines()), (text(&now), expected));
        }
        prop_assert_eq!(project.undo_all().left, []);
        prop_assert_eq!(project.read("a"), text(&settled));
    }
}
