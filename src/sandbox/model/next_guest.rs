//! Replaces a sandbox's image, disk and spec together. They fit only each other, so a crash must not part them.
//!
//! They arrive in one folder by one rename, which decides the matter. Whoever finds that folder moves them into place.

use super::sandbox::Sandbox;
use super::staging_dir::StagingDir;
use crate::file_ops::{delete, open_required, sync_parent};
use anyhow::Result;
use std::fs::{self, File};
use std::io::ErrorKind;

const FOLDER: &str = "next-guest";
/// A memory snapshot comes after the disk that it matches.
const PARTS: [&str; 6] = ["image", "disk.ext4", "sandbox.json", "set-up", "jobs", "memory"];

/// The sandbox is stopped, and cannot start.
pub(crate) fn commit(sandbox: &Sandbox, next: StagingDir) -> Result<()> {
    // A command that makes a copy meanwhile waits for one of the two disks.
    let disks = [open_required(&sandbox.disk(), false)?, open_required(&next.sandbox.disk(), false)?];
    for disk in &disks {
        disk.lock()?;
    }
    sbx_host::fs::sync_file_system(File::open(&next.sandbox.folder)?)?;
    sandbox.memory_snapshot().discard()?;
    delete(&sandbox.set_up_mark())?;
    // Its lock comes along, and keeps others from finishing this at the same time.
    fs::rename(&next.sandbox.folder, sandbox.folder.join(FOLDER))?;
    sync_parent(&sandbox.disk())?;
    move_into_place(sandbox)
}

/// Waits for a replacement that is under way, or finishes one that was interrupted.
pub(crate) fn finish(sandbox: &Sandbox) -> Result<()> {
    match File::open(sandbox.folder.join(FOLDER)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        opened => {
            let lock = opened?;
            lock.lock()?;
            move_into_place(sandbox)
        }
    }
}

fn move_into_place(sandbox: &Sandbox) -> Result<()> {
    let next = sandbox.folder.join(FOLDER);
    for part in PARTS.into_iter().filter(|part| next.join(part).exists()) {
        let place = sandbox.folder.join(part);
        if place.is_dir() {
            delete(&place)?;
        }
        fs::rename(next.join(part), &place)?;
        sync_parent(&place)?;
    }
    delete(&next)
}

#[test]
fn whoever_reads_the_spec_finishes_a_replacement_that_was_cut_short() {
    let fixtures = sbx_testing::Fixtures::new();
    let sandbox = crate::stored_formats::fixture_sandbox(&fixtures, "demo");
    let next = sandbox.folder.join(FOLDER);
    fs::create_dir_all(next.join("image")).unwrap();
    fs::write(next.join("disk.ext4"), "new").unwrap();
    fs::copy(crate::stored_formats::fixture_sandbox(&fixtures, "cloned").spec_path(), next.join("sandbox.json"))
        .unwrap();
    assert!(sandbox.spec().unwrap().clone.is_some());
    assert_eq!(fs::read_to_string(sandbox.disk()).unwrap(), "new");
    assert!(!next.exists() && !sandbox.image().manifest_path().exists());
}
