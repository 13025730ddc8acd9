//! What the commands do, without their command lines.

use crate::model::changes;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::store::Store;
use crate::removal;
use sbx_base::home::Home;
use sbx_base::progress::Silent;
use sbx_base::time::HumanDuration;
use sbx_base::versioned_file::Format;
use sbx_workspace::Share;
use sbx_workspace::changes::{Hunk, Retention, Runs, Scope, Selection, is_chosen, pair_renames};
use sbx_workspace::server::test_agent::TestAgent;
use std::path::{Path, PathBuf};

const SPEC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/formats/home/sandboxes/demo/sandbox.json");

pub struct Commands {
    store: Store,
    project: PathBuf,
    scratch: PathBuf,
}

impl Commands {
    pub fn new(root: &Path, project: &Path) -> Self {
        Self {
            store: Store::new(&Home::under(&root.join("home"))),
            project: project.into(),
            scratch: root.join("version"),
        }
    }

    fn find(&self, name: &str) -> Option<Sandbox> {
        self.store.get_or_removed(&name.parse().unwrap()).ok()
    }

    /// Those in the trash too.
    fn all(&self) -> Vec<Sandbox> {
        let removed = self.store.trashed().unwrap().into_iter().map(|entry| entry.sandbox);
        self.store.list().unwrap().into_iter().chain(removed).collect()
    }

    pub fn exists(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn start(&self, name: &str) -> TestAgent {
        let sandbox = Sandbox { name: name.parse().unwrap(), folder: self.store.folder.join(name) };
        if !sandbox.folder.exists() {
            std::fs::create_dir_all(&sandbox.folder).unwrap();
            let workspaces = vec![Share::parse(self.project.to_str().unwrap()).unwrap()];
            let spec = Spec::load(Path::new(SPEC)).unwrap().unwrap();
            let id = sbx_base::random::hex::<16>().unwrap();
            Spec { workspaces, id, ..spec }.save(&sandbox.spec_path()).unwrap();
        }
        TestAgent::start(&self.project, &sandbox.changes_folder())
    }

    pub fn begin_run(&self, name: &str) {
        let retention = Retention { age: "7d".parse::<HumanDuration>().unwrap(), bytes: 10 << 30 };
        changes::open(&self.find(name).unwrap()).unwrap().recorder.begin_run(retention, |_| panic!("no room")).unwrap();
    }

    pub fn remove(&self, name: &str) {
        removal::discard(&self.store, &self.find(name).unwrap()).unwrap();
    }

    /// Returns what it left alone.
    pub fn undo(&self, name: &str, force: bool, all: bool) -> Vec<String> {
        Self::undo_in(&self.find(name).unwrap(), force, all)
    }

    fn undo_in(sandbox: &Sandbox, force: bool, all: bool) -> Vec<String> {
        let mut changes = changes::open(sandbox).unwrap();
        let runs = if all { Runs::All } else { changes.run_to_undo().map_or(Runs::Current, Runs::One) };
        let undone = changes.undo(&Scope { runs: changes.range(runs), paths: Vec::new(), force }, &Silent).unwrap();
        undone.left.iter().map(|(path, why)| format!("{}: {why}", path.display())).collect()
    }

    pub fn undo_everything(&self) {
        self.all().iter().for_each(|sandbox| _ = Self::undo_in(sandbox, false, true));
    }

    /// With no `file`, everything. Returns whether `diff --all` still lists what was to be accepted.
    pub fn accept(&self, name: &str, file: Option<&str>) -> bool {
        let mut changes = changes::open(&self.find(name).unwrap()).unwrap();
        let paths = Vec::from_iter(file.map(|file| self.project.join(file)));
        changes.accept(&paths).unwrap();
        changes.list(Runs::All).iter().any(|change| !change.held && is_chosen(&change.path, &paths))
    }

    /// Answers `undo -p` for the last run, with every hunk split. Returns what it left alone.
    pub fn undo_hunks(&self, name: &str, mut says_yes: impl FnMut() -> bool) -> Vec<String> {
        let mut changes = changes::open(&self.find(name).unwrap()).unwrap();
        let run = *changes.range(Runs::Latest).end();
        let listed = changes.selectable(run, &[]).unwrap();
        let mut selection = Selection::default();
        for file in pair_renames(&listed) {
            let patch = changes.file_patch(file);
            match patch.line_diff() {
                Some(diff) => {
                    let hunks = Vec::from_iter(diff.hunks().iter().flat_map(Hunk::split).filter(|_| says_yes()));
                    if !hunks.is_empty() {
                        selection.add_hunks(file.change, &patch, &diff, &hunks, says_yes());
                    }
                }
                None if says_yes() => selection.add_file(file),
                None => {}
            }
        }
        let undone = changes.undo_selection(run, selection, &Silent).unwrap();
        undone.left.iter().map(|(path, why)| format!("{}: {why}", path.display())).collect()
    }

    pub fn held(&self, name: &str) -> Vec<PathBuf> {
        let listed = changes::open(&self.find(name).unwrap()).unwrap().list(Runs::Current);
        listed.into_iter().filter(|change| change.held).map(|change| change.path).collect()
    }

    /// Returns how each went.
    pub fn apply(&self, name: &str) -> Vec<String> {
        let mut changes = changes::open(&self.find(name).unwrap()).unwrap();
        let mut outcomes = Vec::new();
        for listed in changes.held_in_order() {
            let Some(change) = changes.as_held_now(listed) else { continue };
            let shown = changes.contents(&change).pop().and_then(|[_, shown]| shown);
            let applied = changes.apply(&change, shown.as_ref(), false).unwrap();
            outcomes.push(format!("  {}: {applied:?}", change.path.display()));
        }
        outcomes
    }

    /// Each file as `diff` shows it after the agent's edit.
    pub fn added_by_agent(&self, name: &str) -> Vec<Vec<u8>> {
        let changes = changes::open(&self.find(name).unwrap()).unwrap();
        let listed = changes.list(Runs::Latest);
        let edits = listed.iter().filter(|change| !change.is_in_git_folder).flat_map(|change| changes.contents(change));
        edits.filter_map(|[_, after]| after?.bytes).collect()
    }

    /// All that `history restore --to` gives.
    pub fn kept_versions(&self) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        for changes in self.all().iter().map(|sandbox| changes::open(sandbox).unwrap()) {
            for version in changes.versions(&[]) {
                changes.export(&version, &self.scratch, &Silent).unwrap();
                all.push(std::fs::read(&self.scratch).unwrap());
                std::fs::remove_file(&self.scratch).unwrap();
            }
        }
        all
    }
}
