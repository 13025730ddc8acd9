//! The trash, with the fixtures' sandboxes: `demo` has old copies and a held change, and `cloned` has none.

use super::restore::restore_entry;
use super::{drop_trashed_disks, lock_trash, purge_trashed, *};
use crate::client;
use crate::model::lease::Lease;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::trash_entry::TrashEntry;
use crate::model::{lease, removal_lock, staging_dir};
use crate::removal::remove::{lock_for_removal, remove_unsaved};
use crate::removal::sweep::{all_leftovers, clear_leftovers, sweep};
use crate::rpc::Command;
use crate::snapshot::fork::copy_tree;
use sbx_testing::Fixtures;
use std::path::PathBuf;
use std::sync::Mutex;

const MIB: usize = 1 << 20;
const DAY_IN_MILLIS: u64 = 24 * 3600 * 1000;

struct Bench {
    fixtures: Fixtures,
    store: Store,
    notices: Mutex<Vec<String>>,
}

impl Progress for Bench {
    fn step(&self, label: &str, bytes: Option<u64>) -> Box<dyn sbx_base::progress::Step> {
        Silent.step(label, bytes)
    }

    fn notice(&self, message: &str) {
        self.notices.lock().unwrap().push(message.into());
    }
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

/// Bytes that no file system stores in less.
fn fill(path: PathBuf, mib: usize) {
    let mut bytes = vec![0; mib * MIB];
    aws_lc_rs::rand::fill(&mut bytes).unwrap();
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    File::open(path).unwrap().sync_all().unwrap();
}

impl Bench {
    fn new(settings: &str) -> Self {
        let fixtures = Fixtures::new();
        fs::write(fixtures.path("home/config.toml"), format!("[trash]\n{settings}")).unwrap();
        Self { store: Store::new(&fixtures.home()), fixtures, notices: Mutex::default() }
    }

    /// A copy of the fixture `like`, with an id of its own and a disk of 2 MiB.
    fn make(&self, new: &str, like: &str) -> Sandbox {
        copy_tree(
            &crate::stored_formats::fixture_sandbox(&self.fixtures, like).folder,
            &self.store.folder.join(new),
            false,
        )
        .unwrap();
        let sandbox = crate::stored_formats::fixture_sandbox(&self.fixtures, new);
        let id = sbx_base::random::hex::<16>().unwrap();
        Spec { id, ..sandbox.spec().unwrap() }.save(&sandbox.spec_path()).unwrap();
        fill(sandbox.disk(), 2);
        sandbox
    }

    fn make_with_copies(&self, new: &str, mib: usize) -> Sandbox {
        let sandbox = self.make(new, "demo");
        fill(sandbox.changes_folder().join("replaced/then/host/file"), mib);
        sandbox
    }

    fn remove(&self, sandbox: &Sandbox, keep: Keep) {
        remove_unsaved(&self.store, sandbox, keep, self).unwrap();
    }

    /// The newest first.
    fn listing(&self) -> Vec<String> {
        let describe = |entry: &TrashEntry| {
            let disk = if entry.has_disk() { " disk" } else { "" };
            let copies = if entry.has_old_copies() { " copies" } else { "" };
            format!("{}{disk}{copies}", entry.sandbox.name)
        };
        self.store.trashed().unwrap().iter().map(describe).collect()
    }

    fn backdate(&self, entry: &str, millis: u64) {
        let entry = self.store.find_trashed(&name(entry)).unwrap().unwrap();
        let older = TrashEntry::new(&self.store.trash_folder, entry.millis - millis, &entry.sandbox.name);
        fs::rename(entry.sandbox.folder, older.sandbox.folder).unwrap();
    }

    fn has_said(&self, words: &str) -> bool {
        self.notices.lock().unwrap().iter().any(|notice| notice.contains(words))
    }
}

#[test]
fn a_removal_keeps_what_it_is_told_to_and_leaves_no_empty_entry() {
    let bench = Bench::new("");
    for (new, like, keep) in [
        ("a", "demo", Keep::Everything),
        ("b", "demo", Keep::OldCopies),
        ("c", "demo", Keep::Nothing),
        ("d", "cloned", Keep::Everything),
        ("e", "cloned", Keep::OldCopies),
    ] {
        bench.remove(&bench.make(new, like), keep);
    }
    assert_eq!(bench.listing(), ["d disk", "b copies", "a disk copies"]);
    assert_eq!(entries(&bench.store.trash_folder).unwrap().len(), 3);
    assert_eq!(bench.store.list().unwrap().len(), 2);
}

#[test]
fn a_sandbox_that_changed_nothing_keeps_its_name_from_meaning_an_earlier_ones_changes() {
    let bench = Bench::new("");
    for like in ["demo", "cloned", "cloned"] {
        bench.remove(&bench.make("box", like), Keep::OldCopies);
        sweep(&bench.store);
    }
    assert_eq!(bench.listing(), ["box", "box copies"]);
    let newest = bench.store.get_or_removed(&name("box")).unwrap();
    assert!(newest.spec().unwrap().clone.is_some());
    assert!(bench.store.predecessor(&newest).unwrap().unwrap().has_old_copies());
}

#[test]
fn a_record_of_changes_that_cannot_be_read_is_kept() {
    let bench = Bench::new("");
    let sandbox = bench.make("box", "demo");
    fs::write(sandbox.spec_path(), "{").unwrap();
    bench.remove(&sandbox, Keep::OldCopies);
    assert_eq!(bench.listing(), ["box copies"]);
}

#[test]
fn a_sandbox_whose_lease_has_run_out_leaves_its_old_copies_and_no_disk() {
    let bench = Bench::new("");
    let lease = Lease { server: name("default"), expires: "2000-01-01T00:00:00Z".parse().unwrap() };
    lease::save(&bench.make("served", "demo"), &lease).unwrap();
    sweep(&bench.store);
    assert_eq!(bench.listing(), ["served copies"]);
}

#[test]
fn a_name_means_the_live_sandbox_and_then_the_newest_entry_and_an_id_reaches_an_older_one() {
    let bench = Bench::new("");
    let mut ids = Vec::new();
    let found = |text: &str| bench.store.get_or_removed(&name(text)).unwrap();
    for _ in 0..2 {
        let sandbox = bench.make("box", "demo");
        assert!(!found("box").is_removed());
        ids.push(sandbox.spec().unwrap().id);
        bench.remove(&sandbox, Keep::OldCopies);
    }
    let older = bench.store.trashed().unwrap()[1].id();
    assert!(found("box").is_removed());
    assert_eq!([found(&older).spec().unwrap().id, found("box").spec().unwrap().id], *ids);
}

#[test]
fn secrets_go_at_once_or_with_the_next_sweep_if_the_removal_is_killed() {
    let bench = Bench::new("");
    let [whole, killed] = ["whole", "killed"].map(|new| bench.make(new, "demo"));
    for sandbox in [&whole, &killed] {
        fs::copy(bench.fixtures.path("home/secrets.json"), sbx_secrets::Store::path(&sandbox.folder)).unwrap();
    }
    let has_secrets = |entry: &str| {
        let folder = bench.store.get_or_removed(&name(entry)).unwrap().folder;
        ["secrets.json", "ca.json", "memory"].map(|file| folder.join(file).exists())
    };
    bench.remove(&whole, Keep::Everything);
    let lock = crate::removal::lock_for_removal(&killed, crate::StopMode::Force).unwrap();
    lock_trash(&bench.store).unwrap().take_in(&killed.name, &killed.folder).unwrap();
    drop(lock);
    assert_eq!([has_secrets("whole"), has_secrets("killed")], [[false; 3], [true; 3]]);
    sweep(&bench.store);
    assert_eq!(has_secrets("killed"), [false; 3]);
    assert_eq!(bench.listing(), ["killed disk copies", "whole disk copies"]);
}

#[test]
fn environment_variables_go_with_the_disk() {
    let bench = Bench::new("");
    bench.remove(&bench.make("with", "demo"), Keep::Everything);
    bench.remove(&bench.make("without", "demo"), Keep::OldCopies);
    let count = |entry| bench.store.get_or_removed(&name(entry)).unwrap().spec().unwrap().env.len();
    assert_eq!(["with", "without"].map(count), [1, 0]);
}

#[test]
fn an_entry_goes_after_seven_days() {
    let bench = Bench::new("");
    for (new, days) in [("old", 8), ("recent", 6)] {
        bench.remove(&bench.make(new, "demo"), Keep::Everything);
        bench.backdate(new, days * DAY_IN_MILLIS);
    }
    sweep(&bench.store);
    assert_eq!(bench.listing(), ["recent disk copies"]);
}

#[test]
fn nothing_expires_while_the_settings_cannot_be_read_or_say_for_ever() {
    for settings in ["keep = '30d", "keep = '0s'"] {
        let bench = Bench::new(settings);
        bench.remove(&bench.make("old", "demo"), Keep::Everything);
        bench.backdate("old", 8 * DAY_IN_MILLIS);
        sweep(&bench.store);
        assert_eq!(bench.listing(), ["old disk copies"]);
    }
}

#[test]
fn a_disk_pushes_out_older_disks_and_no_old_copies() {
    let bench = Bench::new("max_disks = '3m'");
    for (new, like) in [("a", "demo"), ("b", "cloned"), ("c", "cloned")] {
        bench.remove(&bench.make(new, like), Keep::Everything);
    }
    assert_eq!(bench.listing(), ["c disk", "a copies"]);
    assert!(bench.has_said("drops that of a ") && bench.has_said("drops that of b "));
}

#[test]
fn old_copies_push_out_older_ones_and_no_disk() {
    let bench = Bench::new("max_copies = '3m'");
    for (new, keep) in [("a", Keep::Everything), ("b", Keep::OldCopies), ("c", Keep::OldCopies)] {
        bench.remove(&bench.make_with_copies(new, 2), keep);
    }
    assert_eq!(bench.listing(), ["c copies", "a disk"]);
    assert!(bench.has_said("drops those of a ") && bench.has_said("drops those of b "));
}

#[test]
fn what_is_too_large_is_named_while_it_is_still_there() {
    let bench = Bench::new("max_disks = '1m'\nmax_copies = '1m'");
    bench.remove(&bench.make_with_copies("large", 2), Keep::Everything);
    assert!(bench.has_said("the disk of large takes") && bench.has_said("the old copies of large take"));
    assert_eq!(bench.listing(), ["large disk copies"]);
    bench.backdate("large", DAY_IN_MILLIS);
    sweep(&bench.store);
    assert_eq!(bench.listing(), ["large copies"]);
}

#[test]
fn when_space_is_short_the_oldest_disks_go_and_old_copies_stay() {
    let bench = Bench::new("");
    for new in ["a", "b"] {
        bench.remove(&bench.make(new, "demo"), Keep::Everything);
    }
    let oldest = bench.store.trashed().unwrap().remove(1);
    assert!(drop_trashed_disks(&bench.store, &bench, || !oldest.has_disk()).unwrap());
    assert_eq!(bench.listing(), ["b disk copies", "a copies"]);
    assert!(!drop_trashed_disks(&bench.store, &bench, || false).unwrap());
    assert_eq!(bench.listing(), ["b copies", "a copies"]);
}

#[test]
fn a_purge_spares_an_earlier_sandbox_of_that_name() {
    let bench = Bench::new("");
    bench.remove(&bench.make("box", "demo"), Keep::Everything);
    bench.remove(&bench.make("box", "demo"), Keep::Nothing);
    assert_eq!(bench.listing(), ["box disk copies"]);
    purge_trashed(&bench.store, &name("box")).unwrap();
    assert_eq!(bench.listing(), [""; 0]);
}

#[test]
fn a_restore_needs_a_disk_and_a_free_name() {
    let bench = Bench::new("");
    bench.remove(&bench.make("bare", "demo"), Keep::OldCopies);
    bench.remove(&bench.make("box", "demo"), Keep::Everything);
    bench.make("box", "cloned");
    let refusal = |entry| causes(&restore_entry(&bench.store, &name(entry), None).unwrap_err());
    assert_eq!(refusal("bare"), "the disk of bare was not kept");
    assert_eq!(refusal("box"), "there is a sandbox named box already");
    let restored = restore_entry(&bench.store, &name("box"), Some(&name("other"))).unwrap();
    assert!(restored.disk().exists() && !crate::model::changes::open(&restored).unwrap().is_empty());
    assert_eq!(bench.listing(), ["bare copies"]);
}

#[test]
fn a_restored_sandbox_is_not_swept_away_again() {
    let bench = Bench::new("");
    let sandbox = bench.make("box", "demo");
    drop(sandbox.lock_as_owner().unwrap());
    bench.remove(&sandbox, Keep::Everything);
    restore_entry(&bench.store, &name("box"), None).unwrap();
    sweep(&bench.store);
    assert!(sandbox.disk().exists());
}

#[tokio::test]
async fn a_sandbox_that_is_being_removed_takes_no_command() {
    let bench = Bench::new("");
    let sandbox = bench.make("box", "cloned");
    assert!(removal_lock::try_shared(&sandbox).is_ok());
    let _lock = lock_for_removal(&sandbox, crate::StopMode::Force).unwrap();
    let refusal = client::exec(&sandbox, Command::Tied(Default::default())).await.unwrap_err();
    assert_eq!(causes(&refusal), "box is being removed or rolled back");
}

#[test]
fn what_killed_commands_left_is_found_and_cleared_and_what_is_in_use_is_not() {
    let bench = Bench::new("");
    let sandbox = bench.make("box", "cloned");
    let left = ["drafts/0123", "sandboxes/.new", "sandboxes/box/memory.unfinished"];
    let left = left.map(|path| bench.fixtures.path("home").join(path));
    left.iter().for_each(|path| fs::create_dir_all(path.join("part")).unwrap());
    let in_use = staging_dir::create(&bench.store, &sandbox.name).unwrap();
    assert_eq!(all_leftovers(&bench.store).unwrap(), left);
    clear_leftovers(&bench.store).unwrap();
    assert!(in_use.sandbox.folder.exists() && !left.iter().any(|path| path.exists()));
}
