//! What takes space on the host's disk, and what of the cache can go.

use crate::build::dockerfile;
use crate::context::Context;
use crate::file_ops::delete_or_warn;
use crate::machine::compat_key::{BUILD, IMAGE};
use crate::machine::memory_snapshot::MemorySnapshot;
use crate::machine::warm_cache::ENTRY_PREFIX;
use crate::model::disk::allocated_size;
use crate::model::sandbox::Sandbox;
use crate::model::store::entries;
use crate::{build, removal};
use anyhow::Result;
use sbx_base::arch::Arch;
use sbx_image::{Base, initramfs};
use sbx_kit::Kit;
use serde::Serialize;
use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

#[derive(Serialize)]
pub struct Item {
    /// `cache`, `template`, `snapshot`, `sandbox`, `trash`, or `leftover` for what a killed command left.
    pub kind: &'static str,
    pub name: String,
    /// A file that several have counts for the first.
    pub size_bytes: u64,
    /// Whether `prune` would remove it.
    pub reclaimable: bool,
    #[serde(skip)]
    path: PathBuf,
}

fn kept(ctx: &Context<'_>) -> Result<[(&'static str, Vec<Sandbox>); 4]> {
    Ok([
        ("template", ctx.templates.list()?),
        ("snapshot", ctx.snapshots.list()?),
        ("sandbox", ctx.store.list()?),
        ("trash", ctx.store.trashed()?.into_iter().map(|entry| entry.sandbox).collect()),
    ])
}

/// Each entry of the cache, and whether anything needs it.
fn cache_entries(ctx: &Context<'_>) -> Result<Vec<(PathBuf, bool)>> {
    let build = initramfs::build_id()?;
    let mut needed = Vec::new();
    let mut images = Vec::new();
    let all = Vec::from_iter(kept(ctx)?.into_iter().flat_map(|(_, all)| all));
    let is_used = |arch: &Arch| {
        [Arch::HOST, ctx.arch()].contains(arch) || all.iter().any(|item| item.arch().is_ok_and(|own| own == *arch))
    };
    for ctx in Arch::ALL.into_iter().filter(is_used).map(|arch| ctx.with_arch(Some(arch))) {
        let base = ctx.cache.base();
        needed.extend([base.0.clone(), ctx.cache.qemu()]);
        needed.extend(build::installed_kits(&ctx, &base).into_iter().map(|(_, layer)| layer.0));
        images.extend(base.manifest().map(|manifest| manifest.id));
    }
    for image in all.iter().map(Sandbox::image) {
        images.extend(image.manifest().map(|manifest| manifest.id));
        // It is read again when the sandbox is recreated, and spares the next one a build.
        needed.extend(image.manifest().ok().and_then(|manifest| dockerfile::cache_entry(&manifest.image?.source)));
        // On another file system than the cache, an image is made of symbolic links.
        needed.extend(
            [image.root(), image.layer()].iter().filter_map(|file| Some(file.read_link().ok()?.parent()?.to_owned())),
        );
    }
    let is_shared = |path: &PathBuf| Base(path.clone()).layer().metadata().is_ok_and(|found| found.nlink() > 1);
    let is_needed = |name: &str, path: &PathBuf| match name {
        _ if name.starts_with(ENTRY_PREFIX) => MemorySnapshot(path.clone()).compat_key().is_ok_and(|compat_key| {
            compat_key.get(BUILD) == Some(&build) && compat_key.get(IMAGE).is_some_and(|id| images.contains(id))
        }),
        // Removing a kit's layer or an image that a sandbox has would free nothing.
        _ if (name.starts_with("kit-") || name.starts_with("tool-")) && is_shared(path) => true,
        _ if name.starts_with("image-") => images.iter().any(|id| id == name),
        _ => needed.iter().any(|known| known.file_name() == path.file_name()),
    };
    // The user may have pointed the cache at a folder that has other things in it.
    let is_ours = |name: &String| {
        let is_kind = |kind: &str| {
            name.strip_prefix(kind)
                .and_then(|rest| rest.strip_prefix('-'))
                .is_some_and(|rest| rest.get(..12).is_some_and(|digest| hex::decode(digest).is_ok()))
        };
        ["downloads", "unfinished", "qemu-1", sbx_packages::Cache::FOLDER].contains(&name.as_str())
            || Kit::names()
                .chain(["base", "booted", "kit", "tool", "image", "qemu", dockerfile::CACHE_KIND])
                .any(is_kind)
    };
    let mut names = Vec::from_iter(entries(&ctx.home.cache)?.into_iter().filter(is_ours));
    names.sort();
    Ok(names.iter().map(|name| (ctx.home.cache.join(name), is_needed(name, &ctx.home.cache.join(name)))).collect())
}

pub fn disk_usage(ctx: &Context<'_>) -> Result<Vec<Item>> {
    let mut seen = HashSet::new();
    let mut items = cached(ctx, &mut seen)?;
    for (kind, all) in kept(ctx)? {
        for sandbox in all {
            items.push(Item {
                kind,
                name: sandbox.name.to_string(),
                size_bytes: allocated_size(&sandbox.folder, &mut seen),
                reclaimable: kind == "sandbox" && sandbox.is_stopped(),
                path: sandbox.folder,
            });
        }
    }
    for path in removal::all_leftovers(&ctx.store)? {
        // One in a sandbox's folder has counted for that.
        if !items.iter().any(|item| path.starts_with(&item.path)) {
            let name = path.to_string_lossy().into();
            items.push(Item {
                kind: "leftover",
                name,
                size_bytes: allocated_size(&path, &mut seen),
                reclaimable: true,
                path,
            });
        }
    }
    Ok(items)
}

fn cached(ctx: &Context<'_>, seen: &mut HashSet<(u64, u64)>) -> Result<Vec<Item>> {
    let item = |(path, is_needed): (PathBuf, bool)| Item {
        kind: "cache",
        name: path.file_name().unwrap_or_default().to_string_lossy().into(),
        size_bytes: allocated_size(&path, seen),
        reclaimable: !is_needed,
        path,
    };
    Ok(cache_entries(ctx)?.into_iter().map(item).collect())
}

/// Returns what it removed.
pub fn prune_cache(ctx: &Context<'_>) -> Result<Vec<Item>> {
    let waiting = || ctx.progress.notice("waiting for another sbx, which is filling the cache");
    let _locks = (
        sbx_base::versioned_file::lock_folder(&ctx.home.cache, waiting)?,
        sbx_base::versioned_file::lock_file(&ctx.home.cache.join("boot.lock"))?,
        ctx.store.lock()?,
    );
    let unused = Vec::from_iter(cached(ctx, &mut HashSet::new())?.into_iter().filter(|item| item.reclaimable));
    for item in &unused {
        // Under this name, no command takes what is left of it for whole.
        let gone = ctx.home.cache.join("unfinished");
        if item.path != gone {
            delete_or_warn(&gone);
            std::fs::rename(&item.path, &gone)?;
        }
        delete_or_warn(&gone);
    }
    Ok(unused)
}
