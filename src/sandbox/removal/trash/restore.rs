//! Makes a sandbox of a trash entry again.

use super::lock_trash;
use crate::context::Context;
use crate::file_ops::delete;
use crate::git;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::store::Store;
use crate::model::trash_entry::TrashEntry;
use anyhow::Context as _;
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::versioned_file::{self, Format};
use sbx_host::sparse;
use std::fs;
use std::os::unix::fs::MetadataExt;

/// Brings back the newest entry of this name, or the one with this id, as a stopped sandbox.
pub fn restore_trashed(ctx: &Context<'_>, name: &Name, new_name: Option<&Name>) -> Result<Sandbox> {
    let sandbox = restore_entry(&ctx.store, name, new_name)?;
    let spec = sandbox.spec()?;
    if let Some(part) = spec.clone.as_ref().and_then(|cloning| cloning.parts().first())
        && sandbox.cloned_mark().exists()
        && let Err(error) = git::add_remote(ctx, &sandbox, part)
    {
        ctx.progress.notice(&format!("its work cannot be fetched: {}", sbx_base::error::causes(&error)));
    }
    Ok(sandbox)
}

pub(crate) fn restore_entry(store: &Store, name: &Name, new_name: Option<&Name>) -> Result<Sandbox> {
    let _adding = store.lock()?;
    let trash = lock_trash(store)?;
    let missing = || hinted(format!("the trash has no sandbox named {name}"), "sbx trash ls");
    let entry = store.find_trashed(name)?.ok_or_else(missing)?;
    if !entry.has_disk() {
        let hint = format!("`sbx undo {name}` brings back your files; `sbx trash ls` shows which disks are there");
        return Err(hinted(format!("the disk of {name} was not kept"), hint));
    }
    let removed = &entry.sandbox;
    let mut spec = Spec { ephemeral: false, ..removed.spec()? };
    // A disk that a snapshot replaced comes back beside the sandbox that it was part of, as a fork would.
    let is_twin = store.list()?.iter().any(|live| live.spec().is_ok_and(|live| live.id == spec.id));
    let free_name = name_for(store, &entry, new_name, is_twin)?;
    if is_twin {
        spec.id = sbx_base::random::hex::<16>()?;
        spec.unpublish(&spec.fixed_ports());
    }

    trash.finish_interrupted(&entry)?;
    // An undo or an apply that is under way finishes first.
    let _changes = versioned_file::lock_folder(&removed.changes_folder(), || ())?;
    // A roll-back that was killed leaves the same file here and in its sandbox.
    if removed.disk().metadata()?.nlink() > 1 {
        let copy = removed.disk().with_extension("copy");
        delete(&copy)?;
        sparse::copy(&removed.disk(), &copy)?;
        fs::File::open(&copy)?.sync_all()?;
        fs::rename(&copy, removed.disk())?;
    }
    delete(&removed.owner_path())?;
    delete(&removed.lease_path())?;
    spec.save(&removed.spec_path())?;
    fs::rename(&removed.folder, store.folder.join(free_name.as_str()))
        .with_context(|| format!("cannot restore {name}"))?;
    let event = Event::new(Kind::Lifecycle, "create").with("id", &spec.id).with("agent", &spec.agent);
    store.note(&free_name, event.with("from", &removed.name).with("entry", entry.id()));
    store.get(&free_name)
}

fn name_for(store: &Store, entry: &TrashEntry, new_name: Option<&Name>, is_twin: bool) -> Result<Name> {
    let wanted = new_name.unwrap_or(&entry.sandbox.name);
    if store.find(wanted).is_none() {
        return Ok(wanted.clone());
    }
    if is_twin && new_name.is_none() {
        let stem = Name::derive("", wanted.as_str());
        let free = (2..).map(|number| stem.with_suffix(number)).find(|name| store.find(name).is_none());
        return free.context("no name is free");
    }
    let hint = format!("sbx trash restore {} --name OTHER", entry.id());
    Err(hinted(format!("there is a sandbox named {wanted} already"), hint))
}
