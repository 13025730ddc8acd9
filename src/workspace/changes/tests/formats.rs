//! Records that earlier releases stored.

use super::*;

/// The fixture's record of `folder`, with its project in a folder that exists.
fn open_fixture(fixtures: &sbx_testing::Fixtures, folder: &str, is_served: bool) -> Changes {
    let root = RootedDirs(vec![("/srv/demo/project".into(), fs::File::open(fixtures.path("project")).unwrap().into())]);
    Changes::open(&fixtures.path(folder), root, || is_served).unwrap()
}

fn undo_fixture(fixtures: &sbx_testing::Fixtures, mut changes: Changes) {
    let held = changes.list(Runs::All).into_iter().find(|change| change.held).unwrap();
    assert_eq!(held.path, Path::new("/srv/demo/project/.git/hooks/pre-commit"));
    assert_eq!(changes.contents(&held)[0][1].as_ref().unwrap().bytes.as_deref(), Some(&b"echo hook\n"[..]));
    let undone = changes.undo(&Scope { runs: 1..=1, paths: Vec::new(), force: false }, &Silent).unwrap();
    assert_eq!((undone.restored, undone.dropped, undone.left), (1, 1, vec![]));
    assert_eq!(fs::read(fixtures.path("project/notes.txt")).unwrap(), b"before\n");
}

#[test]
fn the_fixture_of_a_ledger_is_undone() {
    let fixtures = sbx_testing::Fixtures::new();
    undo_fixture(&fixtures, open_fixture(&fixtures, "changes-2", false));
}

#[test]
fn a_ledger_of_format_1_is_only_read_while_it_is_served_and_is_migrated_afterwards() {
    let fixtures = sbx_testing::Fixtures::new();
    let folder = "home/sandboxes/demo/changes";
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
