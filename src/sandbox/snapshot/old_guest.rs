//! The guest that a sandbox had before it was given another. It is put back, or goes to the trash.

use super::fork::copy_all_but_disk;
use crate::context::Context;
use crate::driver::stop::StopMode;
use crate::file_ops::sync_parent;
use crate::model::removal_lock::RemovalLock;
use crate::model::sandbox::Sandbox;
use crate::model::staging_dir::{self, StagingDir};
use crate::model::{disk, next_guest};
use crate::removal::{self, trash::Keep};
use anyhow::{Context as _, Result};
use sbx_host::sparse;
use std::fs;

/// With all that it takes to run.
pub(crate) struct OldGuest {
    staging: StagingDir,
    has_run: bool,
}

impl OldGuest {
    /// The sandbox has let go of its disk, which is hard-linked until it gets another.
    pub fn of(ctx: &Context<'_>, sandbox: &Sandbox, _lock: &RemovalLock) -> Result<Self> {
        let has_run = !sandbox.unused_mark().exists();
        disk::initialize(sandbox)?;
        let staging = staging_dir::create(&ctx.store, &sandbox.name)?;
        let old = &staging.sandbox;
        copy_all_but_disk(sandbox, old)?;
        if fs::hard_link(sandbox.disk(), old.disk()).is_err() {
            sparse::copy(&sandbox.disk(), &old.disk())?;
        }
        Ok(Self { staging, has_run })
    }

    pub fn put_back(self, sandbox: &Sandbox) -> Result<()> {
        let lock = removal::lock_for_removal(sandbox, StopMode::Force)?.context("it was removed")?;
        removal::release_disk(sandbox, &lock, StopMode::Force)?;
        next_guest::commit(sandbox, self.staging)
    }

    pub fn move_to_trash(self, ctx: &Context<'_>) -> Result<()> {
        if !self.has_run {
            return Ok(());
        }
        let old = &self.staging.sandbox;
        // As in a removed sandbox, this has a sweep take the secrets out if this command is killed.
        fs::write(old.removal_lock_path(), "")?;
        sbx_host::fs::sync_file_system(fs::File::open(&old.folder)?)?;
        let trash = removal::lock_trash(&ctx.store)?;
        let entry = trash.take_in(&old.name, &old.folder)?;
        sync_parent(&entry.sandbox.folder)?;
        trash.finish_adding(&entry, Keep::Everything, ctx.progress)
    }
}
