//! A template as one file: a gzipped tar with its label, its disk and the image beneath that. It may be a stranger's.

use crate::build;
use crate::context::Context;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::{snapshot_store, staging_dir};
use anyhow::Context as _;
use anyhow::{Result, ensure};
use flate2::Compression;
use sbx_base::error::Hinted;
use sbx_base::versioned_file::Format;
use sbx_image::Manifest;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

const PARTS: [&str; 6] =
    ["label.json", "disk.ext4", "image/kernel", "image/root.erofs", "image/layer.ext4", "image/manifest.json"];
const MODULES: &str = "image/modules/";
const MAX_MODULES: usize = 256;
const MAX_DISK: u64 = 4 << 40;
/// Of a part that is read into memory.
const MAX_SMALL: u64 = 256 << 20;

fn unpack(file: File, target: &Sandbox) -> Result<()> {
    std::fs::create_dir_all(target.image().modules())?;
    let mut archive = tar::Archive::new(sbx_base::decompress::reader(file)?);
    archive.set_overwrite(false);
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let kind = entry.header().entry_type();
        let is_known =
            PARTS.contains(&&*name) || name.strip_prefix(MODULES).is_some_and(|module| module.parse::<Name>().is_ok());
        ensure!(
            is_known && (kind.is_file() || kind.is_gnu_sparse()) && count < MAX_MODULES,
            "it holds something that no template does"
        );
        ensure!(
            entry.size() <= if name.ends_with(".ext4") || name.ends_with(".erofs") { MAX_DISK } else { MAX_SMALL },
            "{name} is too large"
        );
        entry.unpack(target.folder.join(&name))?;
        std::fs::set_permissions(target.folder.join(name), std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    }
    // The checksum is at the very end.
    std::io::copy(&mut archive.into_inner(), &mut std::io::sink())?;
    snapshot_store::check_whole(target)
}

pub fn export_template(ctx: &Context<'_>, template: &Sandbox, path: &Path) -> Result<()> {
    let _step = ctx.progress.wait(&format!("Writing {}", path.display()));
    let write = || {
        let mut file =
            tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().context("it has no folder")?)?;
        let mut archive =
            tar::Builder::new(flate2::write::GzEncoder::new(BufWriter::new(&mut file), Compression::fast()));
        archive.mode(tar::HeaderMode::Deterministic);
        let modules = template
            .image()
            .modules()
            .read_dir()?
            .flatten()
            .map(|entry| format!("{MODULES}{}", entry.file_name().display()));
        for name in PARTS.map(String::from).into_iter().chain(modules) {
            archive.append_file(&name, &mut File::open(template.folder.join(&name))?)?;
        }
        archive.into_inner()?.finish()?.flush()?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn load_template(ctx: &Context<'_>, path: &Path, name: &Name) -> Result<()> {
    ctx.templates.check_free(name)?;
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let staging = staging_dir::create(&ctx.store, name)?;
    let step = ctx.progress.wait(&format!("Reading {}", path.display()));
    unpack(file, &staging.sandbox)
        .with_context(|| format!("{} is not a whole template", path.display()))
        .hint("a file from `sbx template export`")?;
    drop(step);
    let theirs = staging.sandbox.image().manifest().ok();
    let arch = theirs.as_ref().map_or(ctx.arch(), |theirs| theirs.arch);
    // Its maker has no say in which registries are allowed, nor in the booted guests of other images.
    let registries = build::prepare_base(&ctx.with_arch(Some(arch)))?.manifest()?.registries;
    let (image, versions, env) = theirs.map(|theirs| (theirs.image, theirs.versions, theirs.env)).unwrap_or_default();
    Manifest { id: sbx_base::random::hex::<16>()?, arch, registries, image, versions, env }
        .save(&staging.sandbox.image().manifest_path())?;
    ctx.templates.add(staging)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_a_template_unpacks() {
        let fixtures = sbx_testing::Fixtures::new();
        let template = Sandbox { name: "tools".parse().unwrap(), folder: fixtures.path("unpacked") };
        unpack(File::open(fixtures.path("tools.tar.gz")).unwrap(), &template).unwrap();
        let label = snapshot_store::load_label(&template).unwrap();
        assert_eq!((&*label.agent, label.source.as_str(), label.kits.contains_key("greeter")), ("shell", "demo", true));
        assert_eq!(std::fs::read_to_string(template.disk()).unwrap(), "stands in for disk.ext4\n");
    }
}
