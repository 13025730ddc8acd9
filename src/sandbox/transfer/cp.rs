//! `sbx cp`: copies files into a guest, and out of it through the guard.

use crate::client::exec_capture::{MAX_DATA, MAX_TEXT};
use crate::context::Context;
use crate::driver::while_running;
use crate::model::sandbox::Sandbox;
use crate::model::{changes, folder_ids, jobs};
use crate::provision::git_config::HostGit;
use crate::{client, provision, shares};
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::error::{Hinted, hinted};
use sbx_base::path::normalise;
use sbx_base::text::some_of;
use sbx_workspace::changes::{Changes, Runs};
use sbx_workspace::clone::Repository;
use sbx_workspace::{RootedDirs, Share, archive};
use std::io::{BufReader, Seek};
use std::path::{Path, PathBuf};

/// The archive's one top entry is named `$2`, and is to become `$1`, or to land inside that.
const UNPACK: &str = r#"
if [ -d "$1" ]; then exec tar -xC "$1"; fi
case $1 in */) echo "$1 is not a folder" >&2; exit 1 ;; esac
stage=$(mktemp -d); trap 'rm -rf "$stage"' EXIT
tar -xC "$stage"
mv -T "$stage/$2" "$1""#;

/// An image's own tar may be busybox's, which lacks that option.
const PACK: &str = r#"exec "$(command -v /.sbx/bin/tar || echo tar)" -cC "$1" --no-unquote -- "$2""#;

fn resolve(sandbox: &Sandbox, path: &str) -> Result<PathBuf> {
    let path = path
        .strip_prefix('~')
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
        .map_or(path.into(), |rest| format!("{}{rest}", sbx_protocol::AGENT_HOME));
    Ok(Path::new(sandbox.spec()?.working_folder()).join(path))
}

/// `folder/.` means what is in the folder.
fn is_contents(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/.")
}

pub fn copy_in(ctx: &Context<'_>, sandbox: &Sandbox, source: &Path, destination: &str) -> Result<()> {
    let absolute = normalise(&std::path::absolute(source)?);
    let name =
        if is_contents(source) { ".".into() } else { absolute.file_name().unwrap_or_default().to_string_lossy() };
    let mut builder = tar::Builder::new(tempfile::tempfile_in(&sandbox.folder)?);
    builder.follow_symlinks(false);
    let packed = absolute.symlink_metadata().and_then(|found| {
        if found.is_dir() {
            builder.append_dir_all(&*name, &absolute)
        } else {
            builder.append_path_with_name(&absolute, &*name)
        }
    });
    packed.with_context(|| format!("cannot read {}", source.display())).hint("a file or folder that exists")?;
    let mut file = builder.into_inner()?;
    let destination = resolve(sandbox, destination)?.to_string_lossy().into_owned();
    file.rewind()?;
    let script = if is_contents(source) { format!("mkdir -p \"$1\"{UNPACK}") } else { UNPACK.into() };
    let copied = while_running(ctx, sandbox, || {
        client::capture(sandbox, &["sh", "-ec", &script, "sh", &destination, &name], &file, MAX_TEXT)
    });
    copied
        .with_context(|| format!("cannot copy to {destination}"))
        .hint("a place that the guest's user, agent, can write")
        .map(drop)
}

pub fn copy_out(ctx: &Context<'_>, sandbox: &Sandbox, source: &str, destination: &Path) -> Result<()> {
    let inside = is_contents(source.as_ref());
    let path = normalise(&resolve(sandbox, source)?);
    let (folder, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or_else(|| hinted("the guest's whole disk cannot be copied", "a folder in it"))?;
    let is_meant_as_folder = destination.as_os_str().as_encoded_bytes().ends_with(b"/");
    let place = match destination.canonicalize().ok().filter(|found| found.is_dir()) {
        Some(found) => Some(if inside { found } else { found.join(name) }),
        None if is_meant_as_folder => None,
        None => std::path::absolute(destination)?
            .parent()
            .and_then(|parent| parent.canonicalize().ok())
            .zip(destination.file_name())
            .map(|(parent, name)| parent.join(name)),
    };
    let place =
        place.ok_or_else(|| hinted(format!("there is no folder for {}", destination.display()), "make it first"))?;
    let folder = folder.to_string_lossy();
    let name = name.to_string_lossy();
    let command = ["sudo", "sh", "-c", PACK, "sh", &folder, &name];
    let packed = while_running(ctx, sandbox, || client::capture(sandbox, &command, std::io::empty(), MAX_DATA));
    let packed =
        packed.with_context(|| format!("cannot copy {}", path.display())).hint("a path that exists in the sandbox")?;
    archive::unpack(BufReader::new(packed), &place, changes_reaching(ctx, sandbox, &place)?)?;
    let spec = sandbox.spec()?;
    let listed = changes::open(sandbox)?.list(Runs::Current);
    let held = listed.iter().filter(|change| change.held && change.path.starts_with(&place));
    if let Some(names) = some_of(held.map(|change| format!("{:?}", spec.shorten(&change.path))), 5) {
        ctx.progress.notice(&format!("held until `sbx apply {}`: {names}", sandbox.name));
    }
    Ok(())
}

/// The sandbox's changes in a new run, with the guard ready for `place`, whether or not that is in a share.
fn changes_reaching(ctx: &Context<'_>, sandbox: &Sandbox, place: &Path) -> Result<Changes> {
    let spec = sandbox.spec()?;
    let parent = place.parent().context("the destination has no parent")?;
    let shares = spec.direct_shares();
    let mut project = None;
    if let Some(share) = shares.iter().find(|share| share.read_only && place.starts_with(&share.host)) {
        return Err(hinted(format!("{} is read-only to {}", share.host, sandbox.name), "copy to another folder first"));
    }
    if !shares.iter().any(|share| place.starts_with(&share.host)) {
        let folder = if place.is_dir() && !place.is_symlink() { place } else { parent };
        let top = Repository::around(folder).ok().flatten().and_then(|it| Share::parse(it.top.to_str()?).ok());
        // A repository of dotfiles has all of the home folder, which is too much to look through.
        project = top.filter(|top| top.check(&ctx.home).is_ok());
        folder_ids::add_written_folder(sandbox, project.as_ref().map_or(folder, |top| top.host.as_ref()))?;
    }
    let mut changes = shares::changes_to_edit(sandbox, ctx.progress)?;
    if client::attached(sandbox).is_none_or(|count| count == 0)
        && jobs::list(sandbox)?.iter().all(|job| job.status.is_some())
    {
        changes.recorder.begin_run(shares::retention(ctx), |_| ())?;
    }
    let surveyed = Vec::from_iter(shares.into_iter().chain(project));
    let scan_context = provision::scan_context(ctx, &HostGit::gather(ctx.env, &spec), &surveyed);
    changes.recorder.scan_for_copying(&RootedDirs::of(&surveyed)?, spec.guard_settings(), scan_context);
    Ok(changes)
}
