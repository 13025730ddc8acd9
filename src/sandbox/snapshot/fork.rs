//! Copies a sandbox, for a fork or a snapshot, and makes a sandbox of such a copy.

use crate::context::Context;
use crate::file_ops::open_required;
use crate::model::lease::Lease;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::staging_dir::StagingDir;
use crate::model::{changes, folder_ids, lease, staging_dir};
use crate::rpc::Call;
use crate::{client, driver, git, removal};
use anyhow::Context as _;
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::runtime::block_on;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_host::sparse;
use sbx_kit::Auth;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

/// The files that a copy gets. The secrets are not among them.
/// The CA is, since running programs have read it and would trust no other.
const COPIED: [&str; 14] = [
    folder_ids::FILE,
    "locked.json",
    "sandbox.json",
    "policy.toml",
    "ca.json",
    "cloned",
    "set-up",
    "started-up",
    "moved-from",
    "stand-ins",
    "format-disk",
    "grow-disk",
    "jobs",
    "source",
];

/// What is missing, or goes meanwhile, is left out. Git's objects never change, so they are linked, and after the refs to them.
pub(crate) fn copy_tree(from: &Path, to: &Path, may_link: bool) -> std::io::Result<()> {
    let copied = from.symlink_metadata().and_then(|found| {
        if !found.is_dir() {
            return if may_link { fs::hard_link(from, to) } else { fs::copy(from, to).map(drop) };
        }
        fs::create_dir(to)?;
        let mut names = Vec::from_iter(from.read_dir()?.flatten().map(|entry| entry.file_name()));
        names.sort_by_key(|name| name == "objects");
        names.iter().try_for_each(|name| copy_tree(&from.join(name), &to.join(name), may_link || name == "objects"))
    });
    copied.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// The guest must be stopped or frozen.
pub(crate) fn copy_files(sandbox: &Sandbox, target: &Sandbox) -> Result<()> {
    sparse::copy(
        &if sandbox.unused_mark().exists() { sandbox.image().blank() } else { sandbox.disk() },
        &target.disk(),
    )?;
    copy_all_but_disk(sandbox, target)
}

pub(crate) fn copy_all_but_disk(sandbox: &Sandbox, target: &Sandbox) -> Result<()> {
    sandbox.image().link_into(&target.image(), &sandbox.image().layer())?;
    for name in COPIED {
        copy_tree(&sandbox.folder.join(name), &target.folder.join(name), false)
            .with_context(|| format!("cannot copy {name}"))?;
    }
    changes::open(sandbox)?.recorder.copy_view(&target.changes_folder())
}

/// Copies a snapshot, or a sandbox in any state, and leaves it in that state.
pub(crate) fn copy_of(ctx: &Context<'_>, source: &Sandbox, name: &Name, with_memory: bool) -> Result<StagingDir> {
    let _step = ctx.progress.wait(&format!("Copying {}", source.name));
    let has_space = removal::size_of_copy(source, with_memory)
        .and_then(|bytes| removal::ensure_free_space(&ctx.store, bytes, ctx.progress));
    has_space.with_context(|| format!("cannot copy {}", source.name))?;
    loop {
        let staging = staging_dir::create(&ctx.store, name)?;
        let target = &staging.sandbox;
        let disk = open_required(&source.disk(), false)?;
        if source.is_running() {
            if let Ok((status, _)) =
                block_on(client::call(source, Call::Copy { folder: target.folder.clone(), with_memory }))
            {
                return status.map(|_| staging);
            }
        } else if disk.try_lock_shared().is_ok() {
            copy_files(source, target)?;
            if with_memory && source.is_paused() {
                source.memory_snapshot().copy_to(&target.memory_snapshot())?;
            }
            return Ok(staging);
        }
        // A supervisor is on its way in or out.
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// What the user should know about any copy of `source`.
pub(crate) fn warn_about_copy(ctx: &Context<'_>, source: &Sandbox, spec: &Spec) -> Result<()> {
    if spec.auth.is_some_and(|auth| auth.mode == Auth::Login || auth.may_be_logged_in) {
        ctx.progress.notice(&format!("{} uses its own login, so the copy holds that token too", spec.agent));
    }
    if !sbx_secrets::Store::open(&source.folder)?.secrets.is_empty() {
        ctx.progress.notice(&format!("the secrets that are stored for {} alone are not copied", source.name));
    }
    Ok(())
}

/// Makes a sandbox of `source`, and does not start it. If it is `ephemeral`, the result has its owner's lock.
pub(crate) fn create_from_copy(
    ctx: &Context<'_>,
    source: &Sandbox,
    name: &Name,
    ephemeral: bool,
    lease: Option<&Lease>,
) -> Result<(Sandbox, Option<File>)> {
    let taken = || hinted(format!("there is a sandbox named {name} already"), "another name");
    if ctx.store.find(name).is_some() {
        return Err(taken());
    }
    let staging = copy_of(ctx, source, name, true)?;
    let mut spec = Spec {
        id: sbx_base::random::hex::<16>()?,
        created: Timestamp::now().to_string(),
        ephemeral,
        ..staging.sandbox.spec()?
    };
    spec.unpublish(&spec.fixed_ports());
    spec.save(&staging.sandbox.spec_path())?;
    if let Some(lease) = lease {
        lease::save(&staging.sandbox, lease)?;
    }
    let owner = if ephemeral { Some(staging.sandbox.lock_as_owner()?) } else { None };
    let sandbox = staging.publish(&ctx.store.folder)?.ok_or_else(taken)?;
    if let Some(part) = spec.clone.iter().flat_map(|cloning| cloning.parts()).next()
        && sandbox.cloned_mark().exists()
        && folder_ids::check_source(&sandbox, &spec).is_ok()
    {
        git::add_remote(ctx, &sandbox, part)?;
    }
    ctx.store.note(
        name,
        Event::new(Kind::Lifecycle, "create")
            .with("id", &spec.id)
            .with("agent", &spec.agent)
            .with("from", &source.name),
    );
    warn_about_copy(ctx, source, &spec)?;
    let shared = spec.direct_shares().into_iter().filter(|share| !share.read_only).map(|share| share.host);
    if let Some(folders) = sbx_base::text::some_of(shared, 3) {
        ctx.progress.notice(&format!(
            "{name} shares the host folder {folders} with its original, and that is not copied; \
             with --clone, each has its own"
        ));
    }
    Ok((sandbox, owner))
}

/// The fork runs if its original does.
pub fn fork(ctx: &Context<'_>, source: &Sandbox, name: &Name, lease: Option<&Lease>) -> Result<()> {
    folder_ids::check_shares(source, &source.spec()?)?;
    let was_stopped = source.is_stopped();
    let (fork, _) = create_from_copy(ctx, source, name, false, lease)?;
    if was_stopped {
        return Ok(());
    }
    driver::start(ctx, &fork).inspect_err(|_| removal::discard_unstarted(&ctx.store, &fork))
}
