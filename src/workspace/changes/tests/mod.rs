//! Particular histories, through the real file server. The model test in `sandbox/model` has the general ones.

mod apply;
mod files;
mod forgeries;
mod formats;
mod git;
mod holds;
mod masks;
mod names;
mod patch;
mod review;

use super::*;
use crate::guard::Scan;
use crate::rooted_dirs::RootedDirs;
use crate::server::test_agent::{self, TestAgent, Tree, read_tree};
use sbx_base::progress::Silent;
use sbx_base::size::Size;
use sbx_base::time::HumanDuration;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

const WEEK: Retention = Retention { age: HumanDuration(Duration::from_secs(7 * 24 * 3600)), bytes: 1 << 30 };
const POEM: &str = "1\n2\n3\n4\n5\n";

struct Project {
    root: tempfile::TempDir,
    agent: TestAgent,
}

impl Project {
    /// `a` is committed on `main`, and a run has begun.
    fn new() -> Self {
        let root = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let top = root.path().join("p");
        fs::create_dir(&top).unwrap();
        fs::write(top.join("a"), POEM).unwrap();
        for line in ["init -q -b main --template=", "add a", "commit -qm one"] {
            test_agent::git(&top, line).unwrap();
        }
        let project = Self { agent: TestAgent::start(&top, &root.path().join("changes")), root };
        project.begin_run();
        project
    }

    /// Only its branches and tags come along.
    fn use_reftable(&self) {
        self.git(&["clone -q --mirror --ref-format=reftable --template= . ../mirror"]);
        fs::remove_dir_all(self.path(".git")).unwrap();
        fs::rename(self.root.path().join("mirror"), self.path(".git")).unwrap();
        self.git(&["config core.bare false", "reset -q"]);
    }

    /// As a later run finds it.
    fn restart(&mut self) {
        self.agent = TestAgent::start(&self.path(""), &self.root.path().join("changes"));
        self.begin_run();
    }

    fn held(&self) -> Vec<String> {
        let name = |change: Change| change.path.strip_prefix(self.path("")).unwrap().to_str().unwrap().into();
        self.changes().held_in_order().into_iter().map(name).collect()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("p").join(name).components().collect()
    }

    fn changes(&self) -> Changes {
        Changes::open(&self.root.path().join("changes"), RootedDirs::at(&self.path("")).unwrap(), || false).unwrap()
    }

    fn begin_run(&self) {
        self.changes().recorder.begin_run(WEEK, |_| panic!("there is room")).unwrap();
    }

    fn limit_undo(&self, limit: Size) {
        let mut changes = self.changes();
        let mut scan: Scan = changes.recorder.rules.scan.clone();
        scan.settings.undo_limit = limit;
        changes.recorder.record(&Event::Survey(scan.into())).unwrap();
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn git(&self, lines: &[&str]) -> String {
        lines.iter().map(|line| test_agent::git(&self.path(""), line).unwrap()).collect()
    }

    fn agent_git(&mut self, lines: &[&str]) {
        for line in lines {
            _ = self.agent.git(line).unwrap();
        }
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
        let held = changes.held_in_order();
        let apply = |listed: Change| {
            let change = changes.as_held_now(listed)?;
            let shown = changes.contents(&change).pop().and_then(|[_, shown]| shown);
            Some(changes.apply(&change, shown.as_ref(), overwrite).unwrap())
        };
        held.into_iter().filter_map(apply).collect()
    }

    fn kept(&self, name: &str) -> Vec<String> {
        let changes = self.changes();
        let file = self.root.path().join("version");
        let export = |version: &KeptVersion| {
            changes.export(version, &file, &Silent).unwrap();
            (fs::read_to_string(&file).unwrap(), fs::remove_file(&file).unwrap()).0
        };
        changes.versions(&[self.path(name)]).iter().map(export).collect()
    }

    fn stored_bytes(&self) -> u64 {
        self.root
            .path()
            .join("changes/vault")
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().metadata().unwrap().len())
            .sum()
    }
}
