//! Moves real folders under a sandbox that has no guest.

use super::{FILE, *};
use crate::context::Context;
use crate::model::changes;
use crate::model::sandbox::Sandbox;
use crate::shares::relink::History;
use sbx_base::error::with_hint;
use sbx_base::progress::Silent;
use sbx_testing::Fixtures;
use sbx_workspace::Share;
use std::fs;
use std::time::Duration;

/// The sandbox `demo` as 0.1.0 stored it, with a held hook, and with `work/app` for its folder.
struct Scene {
    fixtures: Fixtures,
    sandbox: Sandbox,
}

impl Scene {
    fn new() -> Self {
        let fixtures = Fixtures::new();
        let scene = Self { sandbox: crate::stored_formats::fixture_sandbox(&fixtures, "demo"), fixtures };
        scene.make("app");
        for file in [scene.sandbox.spec_path(), scene.sandbox.changes_folder().join("ledger.jsonl")] {
            let text =
                fs::read_to_string(&file).unwrap().replace("/srv/demo/project", scene.path("app").to_str().unwrap());
            fs::write(file, text).unwrap();
        }
        scene.last_ran(SystemTime::now());
        scene
    }

    /// The same, once a command has seen it.
    fn known() -> Self {
        let scene = Self::new();
        assert_eq!(scene.problem(), "");
        scene
    }

    fn last_ran(&self, time: SystemTime) {
        File::create(self.sandbox.disk()).unwrap().set_modified(time).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.fixtures.path("").canonicalize().unwrap().join("work").join(name)
    }

    fn make(&self, name: &str) {
        fs::create_dir_all(self.path(name).join(".git/hooks")).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    /// What keeps it from starting.
    fn problem(&self) -> String {
        let checked = check_shares(&self.sandbox, &self.sandbox.spec().unwrap());
        let text = checked.err().map(|error| with_hint(&error)).unwrap_or_default();
        text.replace(self.path("").to_str().unwrap(), "")
    }

    fn relink(&self, name: &str, history: History) -> Result<()> {
        crate::shares::relink(
            &Context::at(self.fixtures.home(), &Default::default(), &Silent)?,
            &self.sandbox,
            &self.path(name),
            history,
        )
    }

    /// The folder in which `apply` would put the held hook.
    fn folder_of_history(&self) -> Option<PathBuf> {
        let changes = changes::open(&self.sandbox).unwrap();
        let hook = changes.recorder.event_log.overlay_entries.keys().find(|path| path.ends_with("pre-commit")).unwrap();
        let folder = changes.recorder.folders.open(hook.ancestors().nth(3).unwrap()).ok()?;
        sbx_host::fs::current_path(folder.into_folder().unwrap())
    }
}

#[test]
fn a_moved_folder_keeps_its_sandbox_from_starting_until_it_is_back() {
    let scene = Scene::known();
    scene.rename("app", "renamed");
    assert_eq!(
        scene.problem(),
        "the folder of demo, app, was moved to renamed (try: `sbx relink demo renamed`, or move it back)"
    );
    scene.rename("renamed", "app");
    assert_eq!(scene.problem(), "");
}

#[test]
fn a_folder_is_found_behind_a_link_that_was_left_in_its_place() {
    let scene = Scene::known();
    fs::create_dir_all(scene.path("far/away")).unwrap();
    scene.rename("app", "far/away/app");
    assert!(scene.problem().contains("is gone"));
    std::os::unix::fs::symlink("far/away/app", scene.path("app")).unwrap();
    assert!(scene.problem().contains("was moved to far/away/app"));
}

#[test]
fn history_stays_with_its_folder_when_another_takes_the_path() {
    let scene = Scene::known();
    scene.rename("app", "backup");
    scene.make("app");
    assert!(scene.problem().contains("another has taken its place"));
    assert_eq!(scene.folder_of_history(), Some(scene.path("backup")));
    scene.relink("app", History::Fresh).unwrap();
    assert_eq!((scene.problem().as_str(), scene.folder_of_history()), ("", Some(scene.path("backup"))));

    // The two change places, and the sandbox goes back to the first.
    scene.rename("app", "second");
    scene.rename("backup", "app");
    scene.relink("app", History::Fresh).unwrap();
    assert_eq!((scene.problem().as_str(), scene.folder_of_history()), ("", Some(scene.path("app"))));
}

#[test]
fn the_history_of_a_deleted_folder_reaches_its_successor_only_on_request() {
    for (history, wanted) in [(History::Fresh, None), (History::TakenOver, Some("app"))] {
        let scene = Scene::known();
        // Made first, so that it cannot get the old one's inode within one tick of the clock.
        scene.make("copy");
        fs::remove_dir_all(scene.path("app")).unwrap();
        scene.rename("copy", "app");
        assert!(scene.problem().contains("was replaced by another"));
        assert_eq!(scene.folder_of_history(), None);
        scene.relink("app", history).unwrap();
        assert_eq!((scene.problem().as_str(), scene.folder_of_history()), ("", wanted.map(|name| scene.path(name))));
    }
}

#[test]
fn a_sandbox_follows_its_folder_with_its_history() {
    let scene = Scene::known();
    scene.rename("app", "renamed");
    scene.relink("renamed", History::Fresh).unwrap();
    let spec = scene.sandbox.spec().unwrap();
    assert_eq!(spec.workspaces, [Share::parse(scene.path("renamed").to_str().unwrap()).unwrap()]);
    assert_eq!(spec.project, Some(scene.path("renamed/sbx.toml")));
    assert_eq!((scene.problem().as_str(), scene.folder_of_history()), ("", Some(scene.path("renamed"))));
}

#[test]
fn a_relink_is_refused_for_a_folder_in_its_place_and_to_one_that_may_not_be_shared() {
    let scene = Scene::known();
    scene.make("other");
    assert!(with_hint(&scene.relink("other", History::Fresh).unwrap_err()).contains("no folder of demo was moved"));
    scene.rename("app", "renamed");
    assert!(with_hint(&scene.relink("../home", History::Fresh).unwrap_err()).contains("sbx's own files"));
    assert!(scene.sandbox.is_paused() && scene.problem().contains("was moved to renamed"));
    scene.relink("other", History::Fresh).unwrap();
}

#[test]
fn an_interrupted_relink_is_finished_by_the_next() {
    let scene = Scene::known();
    scene.rename("app", "renamed");
    let old_spec = fs::read(scene.sandbox.spec_path()).unwrap();
    scene.relink("renamed", History::Fresh).unwrap();
    // As if it had been killed before it moved its last file.
    fs::create_dir(scene.sandbox.relink_staging_dir()).unwrap();
    fs::rename(scene.sandbox.spec_path(), scene.sandbox.relink_staging_dir().join("sandbox.json")).unwrap();
    fs::write(scene.sandbox.spec_path(), old_spec).unwrap();
    assert!(scene.problem().contains("interrupted"));
    scene.relink("renamed", History::Fresh).unwrap();
    assert_eq!((scene.problem().as_str(), scene.folder_of_history()), ("", Some(scene.path("renamed"))));
}

#[test]
fn a_sandbox_with_no_records_does_not_take_a_folder_that_is_younger_than_its_last_run() {
    let scene = Scene::new();
    scene.last_ran(SystemTime::now() - Duration::from_hours(1));
    assert!(scene.problem().contains("was replaced by another"));
    assert_eq!(scene.folder_of_history(), None);
}

#[test]
fn a_read_only_share_may_be_replaced_but_not_missing() {
    let scene = Scene::known();
    let mut spec = scene.sandbox.spec().unwrap();
    spec.workspaces[0].read_only = true;
    spec.save(&scene.sandbox.spec_path()).unwrap();
    scene.rename("app", "old");
    assert!(scene.problem().contains("was moved to old"));
    scene.make("app");
    assert_eq!(scene.problem(), "");
}

#[test]
fn a_clone_starts_without_its_repository_but_takes_nothing_from_one_in_its_place() {
    let scene = Scene::new();
    let cloned = crate::stored_formats::fixture_sandbox(&scene.fixtures, "cloned");
    let text = fs::read_to_string(cloned.spec_path()).unwrap();
    fs::write(cloned.spec_path(), text.replace("/srv/demo/project", scene.path("app").to_str().unwrap())).unwrap();
    let spec = cloned.spec().unwrap();
    check_source(&cloned, &spec).unwrap();
    scene.rename("app", "old");
    scene.make("app");
    check_shares(&cloned, &spec).unwrap();
    let refusal = with_hint(&crate::git::clone::export(&cloned, &spec.clone.unwrap()).unwrap_err());
    assert!(refusal.contains("another has taken its place") && refusal.contains("sbx relink cloned"), "{refusal}");
}

#[test]
fn the_fixture_of_the_records_opens() {
    let records = Records::load(&Fixtures::new().path(FILE)).unwrap().unwrap();
    let former = &records.shares[Path::new("/srv/demo/app4/sub")];
    assert!(former.is_former && matches!(former.known, Known::Id(id) if id.is_surely(id)));
    assert!(!records.shares[Path::new("/srv/demo/app3/sub")].is_former && records.source.is_none());
}
