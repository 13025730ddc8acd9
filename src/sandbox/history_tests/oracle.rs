//! Says what must hold after each turn. It looks only at the project, and knows nothing of the ledger.

use super::Action;
use gix::bstr::ByteSlice;
use sbx_workspace::server::test_agent::{Tree, git, read_tree};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

type Lines = BTreeSet<String>;

#[derive(Clone)]
pub struct View {
    project: PathBuf,
    files: Tree,
    git: GitView,
    /// The files that `git` was read from. Running git is what takes the time, so it is not asked about them again.
    git_files: Tree,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct GitView {
    /// Each branch's commits, by their ids and with their subjects.
    branches: BTreeMap<String, BTreeMap<String, String>>,
    head: String,
    /// The same for the stashes.
    stashes: BTreeMap<String, String>,
    staged: String,
}

fn lines_of(bytes: &[u8]) -> impl Iterator<Item = String> {
    bytes.lines().filter(|line| line.ends_with(b"=1")).map(|line| String::from_utf8_lossy(line).into_owned())
}

fn git_files(project: &Path) -> Tree {
    read_tree(project, |path| path == ".git" || path.starts_with(".git/"))
}

impl GitView {
    fn of(project: &Path) -> Self {
        let Ok(log) = git(project, "log --branches --format=%H|%P|%D|%s") else { return Self::default() };
        let rows = Vec::from_iter(log.lines().map(|line| Vec::from_iter(line.split('|'))));
        let by_id = BTreeMap::from_iter(rows.iter().map(|row| (row[0], row)));
        let mut branches = BTreeMap::new();
        for row in &rows {
            for name in row[2].split(", ").filter(|name| !name.is_empty() && !name.contains("stash")) {
                let chain = std::iter::successors(Some(row), |row| by_id.get(row[1]).copied());
                branches.insert(
                    name.trim_start_matches("HEAD -> ").into(),
                    chain.map(|row| (row[0].into(), row[3].into())).collect(),
                );
            }
        }
        let read = |name| std::fs::read_to_string(project.join(name)).unwrap_or_default();
        let stash = |line: &str| (line.split(' ').nth(1).unwrap().into(), line.rsplit(' ').next().unwrap().into());
        Self {
            branches,
            head: read(".git/HEAD"),
            stashes: read(".git/logs/refs/stash").lines().map(stash).collect(),
            staged: git(project, "diff --cached --no-renames -U0").unwrap_or_else(|error| panic!("{error}")),
        }
    }

    /// Each of the user's commits, with a branch that has it.
    fn users_commits(&self) -> BTreeSet<(&str, &str)> {
        let places = self.branches.iter().map(|(name, commits)| (&**name, commits)).chain([("stash", &self.stashes)]);
        let commits =
            places.flat_map(|(place, commits)| commits.iter().map(move |(id, subject)| (&**id, place, subject)));
        commits.filter(|(.., subject)| subject.starts_with("user")).map(|(id, place, _)| (id, place)).collect()
    }

    /// The user's lines that the next commit would add to a file, with `+`, or take out of one.
    fn staged(&self, mark: char) -> Lines {
        let marked = self.staged.lines().filter_map(|line| line.strip_prefix(mark));
        marked.filter(|line| line.starts_with("user")).map(String::from).collect()
    }
}

impl View {
    pub fn of(project: &Path) -> Self {
        Self {
            project: project.into(),
            files: read_tree(project, |path| path != ".git"),
            git: GitView::of(project),
            git_files: git_files(project),
        }
    }

    fn contents(&self) -> impl Iterator<Item = (&String, &Vec<u8>)> {
        self.files.iter().filter_map(|(path, (_, content))| Some((path, content.as_ref()?)))
    }

    fn changed_since(&self, before: &Self) -> impl Iterator<Item = Vec<u8>> {
        let is_new = |(path, content): &(&String, &Vec<u8>)| {
            before.files.get(*path).and_then(|old| old.1.as_ref()) != Some(content)
        };
        self.contents().filter(is_new).map(|(_, content)| content.clone())
    }

    /// What was only appended to is still there.
    fn has(&self, version: &[u8]) -> bool {
        self.copies_of(version) > 0
    }

    fn copies_of(&self, version: &[u8]) -> usize {
        self.contents().filter(|(_, content)| content.starts_with(version)).count()
    }

    fn lines(&self) -> Lines {
        self.contents().flat_map(|(_, content)| lines_of(content)).collect()
    }

    fn placed_lines(&self) -> BTreeSet<(String, String)> {
        self.contents().flat_map(|(path, content)| lines_of(content).map(|line| (path.clone(), line))).collect()
    }
}

/// What is known of a sandbox's current run.
#[derive(Default)]
struct Run {
    /// The project as the run began, while nobody else has touched it.
    untouched: Option<View>,
    /// The lines that its agent wrote, while they are where it put them.
    written: BTreeSet<(String, String)>,
    /// The lines that the user has typed since the sandbox last did anything.
    typed_since: Lines,
}

pub struct Oracle {
    view: View,
    runs: [Run; 2],
    /// Files as the user left them: those that are still there, and those that someone else has replaced.
    versions: BTreeSet<Vec<u8>>,
    owed_versions: BTreeSet<Vec<u8>>,
    /// What agents have written. To put that very content somewhere makes no version of the user's.
    agents_versions: BTreeSet<Vec<u8>>,
    /// What an agent's git has written to a file. That is the agent's copy, even of a version of the user's.
    checked_out: BTreeSet<Vec<u8>>,
    /// The lines that the user typed, and the commits that they made, that have been there ever since.
    lines: Lines,
    commits: BTreeSet<(String, String)>,
    /// The user's commits that someone else has taken off their branches.
    owed_commits: BTreeSet<String>,
    /// The lines whose removal anyone but undo has ever staged.
    staged_removals: Lines,
    /// The lines that the user has taken out of their own files.
    dropped: Lines,
    /// The lines that an agent has moved to another file.
    moved: Lines,
}

impl Oracle {
    pub fn new(view: View) -> Self {
        Self {
            runs: Default::default(),
            versions: view.contents().map(|(_, content)| content.clone()).collect(),
            owed_versions: BTreeSet::new(),
            agents_versions: BTreeSet::new(),
            checked_out: BTreeSet::new(),
            lines: view.lines(),
            commits: view.git.users_commits().into_iter().map(|(id, place)| (id.into(), place.into())).collect(),
            owed_commits: BTreeSet::new(),
            staged_removals: Lines::new(),
            dropped: Lines::new(),
            moved: Lines::new(),
            view,
        }
    }

    /// Returns the view from before. What has gone of the user's is owed to them, unless it `is_users` own doing.
    fn look(&mut self, with_git: bool, is_users: bool) -> View {
        let project = self.view.project.clone();
        let git_files = if with_git { git_files(&project) } else { self.view.git_files.clone() };
        let git = if git_files == self.view.git_files { self.view.git.clone() } else { GitView::of(&project) };
        let files = read_tree(&project, |path| path != ".git");
        let before = std::mem::replace(&mut self.view, View { project, files, git, git_files });
        let view = &self.view;
        let gone = Vec::from_iter(self.versions.extract_if(.., |version| !view.has(version)));
        self.versions.extend(self.owed_versions.extract_if(.., |version| view.has(version)));
        let commits = view.git.users_commits();
        let lost = self.commits.extract_if(.., |(id, place)| !commits.contains(&(&**id, &**place)));
        let lost = Vec::from_iter(lost.map(|(id, _)| id));
        if !is_users {
            self.owed_versions.extend(gone);
            self.owed_commits.extend(lost);
        }
        self.owed_commits.retain(|owed| commits.iter().all(|(id, _)| id != owed));
        let lines = view.lines();
        let placed = view.placed_lines();
        self.lines.retain(|line| lines.contains(line));
        self.runs.iter_mut().for_each(|run| run.written.retain(|line| placed.contains(line)));
        before
    }

    pub fn begin_run(&mut self, which: usize) {
        let typed_since = std::mem::take(&mut self.runs[which].typed_since);
        self.runs[which] = Run { untouched: Some(self.view.clone()), typed_since, ..Run::default() };
    }

    /// Staging every file stages what the user has dropped, even while `HEAD` is at a commit that lacks it too.
    fn note_staged_removals(&mut self, action: &Action) {
        self.staged_removals.extend(self.view.git.staged('-'));
        if matches!(action, Action::Git(line) if line == "add -A") {
            self.staged_removals.extend(&self.dropped - &self.view.lines());
        }
    }

    pub fn after_user(&mut self, action: &Action) {
        let is_git = matches!(action, Action::Git(_));
        let before = self.look(is_git, true);
        self.note_staged_removals(action);
        if !is_git {
            self.dropped.extend(&before.lines() - &self.view.lines());
        }
        // The user has discarded their own file, and what is left of that version is an agent's checkout.
        let is_discarded = |version: &Vec<u8>| {
            self.checked_out.contains(version) && self.view.copies_of(version) < before.copies_of(version)
        };
        self.versions.retain(|version| !is_discarded(version));
        let saved = self.view.changed_since(&before).filter(|saved| !self.agents_versions.contains(saved));
        self.versions.extend(saved);
        let typed = if is_git { Lines::new() } else { &self.view.lines() - &before.lines() };
        self.lines.extend(typed.iter().cloned());
        let known = BTreeSet::from_iter(before.git.users_commits().into_iter().map(|(id, _)| id));
        let made = self.view.git.users_commits().into_iter().filter(|(id, _)| !known.contains(id));
        self.commits.extend(made.map(|(id, place)| (id.into(), place.into())));
        if matches!(action, Action::Git(line) if line.contains("--prune=now")) {
            self.owed_commits.clear();
        }
        for run in &mut self.runs {
            run.typed_since.extend(typed.iter().cloned());
            // To look, or to tidy the repository, changes nothing.
            if !matches!(action, Action::Git(line) if ["status --short", "gc -q"].contains(&&**line)) {
                run.untouched = None;
            }
        }
    }

    pub fn after_agent(&mut self, which: usize, action: &Action) {
        let is_git = matches!(action, Action::Git(_) | Action::Remove(".git"));
        let before = self.look(is_git, false);
        self.note_staged_removals(action);
        self.agents_versions.extend(self.view.changed_since(&before));
        self.checked_out.extend(self.view.changed_since(&before).filter(|_| is_git));
        // A line that an agent's git has checked out into another file is the agent's to take back there.
        for (_, line) in self.view.placed_lines().difference(&before.placed_lines()).filter(|_| is_git) {
            self.lines.remove(line);
        }
        if matches!(action, Action::Rename { .. }) {
            self.moved
                .extend(self.view.placed_lines().difference(&before.placed_lines()).map(|(_, line)| line.clone()));
        }
        if !is_git {
            let old = before.lines();
            self.runs[which].written.extend(
                self.view
                    .placed_lines()
                    .into_iter()
                    .filter(|(_, line)| line.starts_with("agent") && !old.contains(line)),
            );
        }
        self.runs[which].typed_since.clear();
        self.runs[1 - which].untouched = None;
    }

    pub fn after_apply(&mut self, which: usize) {
        let lines = self.lines.clone();
        self.look(false, false);
        assert_eq!(lines, self.lines, "apply took out lines of the user's");
        self.runs[which].typed_since.clear();
        self.runs[1 - which].untouched = None;
    }

    /// It changes no file. What the agent has written may stay from now on.
    pub fn after_accept(&mut self, which: usize) {
        let before = self.look(true, false);
        assert!(before.files == self.view.files && before.git == self.view.git, "accept changed the project");
        self.runs[which].untouched = None;
        self.runs[which].written.clear();
    }

    /// A move onto another file is a question at each end, so the user may undo the arrival of lines and keep their
    /// removal. Their version is then owed to them.
    pub fn after_undoing_hunks(&mut self) {
        let git = self.view.git.clone();
        let moved = &self.lines & &self.moved;
        self.lines = &self.lines - &moved;
        self.check_undo(false);
        self.lines.extend(&moved & &self.view.lines());
        assert_eq!(git, self.view.git, "undo -p changed the repository");
        for run in &mut self.runs {
            run.untouched = None;
        }
    }

    pub fn check_diff(&self, which: usize, shown: &[Vec<u8>]) {
        for line in shown.iter().flat_map(|content| lines_of(content)) {
            assert!(!self.runs[which].typed_since.contains(&line), "diff shows the user's {line} as the agent's");
        }
    }

    pub fn after_undo(&mut self, which: usize, force: bool, all: bool, is_complete: bool) {
        self.check_undo(force);
        let run = std::mem::take(&mut self.runs[which]);
        if let Some(then) = run.untouched.filter(|_| !all) {
            assert!(is_complete, "undo found a conflict, though nobody else had changed anything");
            assert_eq!(then.git, self.view.git, "undo did not restore the repository");
            let differing = then
                .files
                .keys()
                .chain(self.view.files.keys())
                .filter(|path| then.files.get(*path) != self.view.files.get(*path));
            assert_eq!(Vec::from_iter(differing), [] as [&String; 0], "undo did not restore these");
        }
        assert!(!is_complete || run.written.is_empty(), "undo named no conflict, and left {:?}", run.written);
        self.runs[1 - which].untouched = None;
        self.runs[1 - which].written.clear();
    }

    fn check_undo(&mut self, force: bool) {
        let lines = self.lines.clone();
        let commits = self.commits.clone();
        if self.look(true, false).git_files != self.view.git_files {
            self.check_repository();
        }
        if force {
            self.staged_removals.extend(self.view.git.staged('-'));
            return;
        }
        assert_eq!(&lines - &self.lines, Lines::new(), "undo took out these lines of the user's");
        assert_eq!(
            &commits - &self.commits,
            BTreeSet::new(),
            "undo took these commits of the user's off their branches"
        );
        let reverted = &(&self.view.git.staged('-') - &self.view.git.staged('+')) - &self.staged_removals;
        assert_eq!(reverted, Lines::new(), "after undo, the next commit would revert these lines of the user's");
    }

    fn check_repository(&self) {
        git(&self.view.project, "fsck --strict --no-dangling").unwrap_or_else(|error| panic!("git fsck: {error}"));
    }

    pub fn check_versions(&self, kept: &[Vec<u8>]) {
        for owed in &self.owed_versions {
            let end = &owed[owed.len().saturating_sub(400)..];
            assert!(
                kept.iter().any(|version| version.starts_with(owed)),
                "this version of the user's is lost: {:?}",
                end.as_bstr()
            );
        }
    }

    pub fn finish(&mut self, kept: &[Vec<u8>]) {
        self.check_undo(false);
        self.check_repository();
        self.check_versions(kept);
        // The old values of refs, and the old lists of stashes.
        let words = kept.iter().filter(|version| version.len() < 4096).flat_map(|version| version.fields());
        let ids = BTreeSet::from_iter(words.filter(|word| word.len() == 40).filter_map(|word| word.to_str().ok()));
        for owed in &self.owed_commits {
            let leads_to_it =
                |id: &&str| git(&self.view.project, &format!("merge-base --is-ancestor {owed} {id}")).is_ok();
            assert!(ids.iter().any(leads_to_it), "the user's commit {owed} is lost");
        }
    }
}
