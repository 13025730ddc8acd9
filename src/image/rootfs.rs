//! Unpacks Debian's packages into the base image. Their scripts run later, in a guest.

use crate::debian::{Archive, dpkg};
use crate::erofs::Writer;
use crate::tree::{Attributes, Body, Tree, with_mode};
use crate::{Base, kernel};
use anyhow::{Context, Result};
use md5::{Digest, Md5};
use sbx_base::arch::Arch;
use sbx_base::progress::Progress;
use sbx_packages::deb;
use std::collections::BTreeMap;
use tar::EntryType;

/// What a guest has besides the packages that Debian requires.
pub const PACKAGES: &str = include_str!("packages.txt");
const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "sys", "run"];

enum Item {
    Node(Attributes, Body),
    HardLink(String),
}

type Items = Vec<(String, Item)>;

pub fn packages() -> impl Iterator<Item = &'static str> {
    PACKAGES.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace)
}

pub fn unpack(archive: &Archive, base: &Base, progress: &dyn Progress) -> Result<()> {
    let catalogue = archive.catalogue();
    let wanted = packages().map(|name| -> &str { name });
    let mut packages = catalogue.closure(catalogue.required().chain(wanted), &[])?;
    let kernel = catalogue.get(&kernel::package(archive.arch))?;
    let kernel = kernel.relations("Depends").flatten().find(|name| name.starts_with("linux-image-"));
    let kernel = catalogue.get(kernel.context("the Debian mirror has no kernel")?)?;
    packages.push(kernel);

    let image = Writer::new(std::fs::File::create(base.root())?);
    let unpacked = archive.fetch(&packages, "Fetching the base image", progress, |package, deb| {
        if package.name == kernel.name {
            Ok((None, unpack_kernel(deb, &image, archive.arch, base)?))
        } else {
            unpack_package(deb, &image).map(|(record, items)| (Some(record), items))
        }
    })?;
    let (records, mut items): (Vec<_>, Vec<Items>) = unpacked.into_iter().unzip();
    let records = Vec::from_iter(records.into_iter().flatten());
    // base-files makes /lib and /bin links, and has to do so before anything is put under them.
    let first = packages.iter().position(|package| package.name == "base-files").unwrap_or(0);
    items.swap(0, first);

    let mut tree = Tree::new();
    for (path, item) in items.into_iter().flatten() {
        match item {
            Item::Node(attributes, body) => tree.insert(&path, attributes, body),
            Item::HardLink(target) => tree.hard_link(&path, &target),
        }
        .with_context(|| format!("cannot add /{path} to the image"))?;
    }
    for (path, mode, content) in dpkg::database(&records) {
        tree.insert(&path, with_mode(mode), Body::File(image.store_bytes(&content)?))?;
    }
    for (path, content) in archive.apt_lists() {
        tree.insert(&path, with_mode(0o644), Body::File(image.store_bytes(content)?))?;
    }
    for path in MOUNT_POINTS {
        tree.insert(path, with_mode(0o755), Body::Folder(BTreeMap::new()))?;
    }
    image.finish(&tree)
}

fn unpack_package(package: &[u8], image: &Writer) -> Result<(dpkg::Record, Items)> {
    let mut record = dpkg::Record::default();
    let mut items = Vec::new();
    deb::read(package, "control", |name, entry| {
        if entry.header().entry_type().is_file() {
            record.control.insert(name.into(), deb::content(entry)?);
        }
        Ok(())
    })?;
    deb::read(package, "data", |path, entry| {
        record.paths.push(path.into());
        let content = record.is_conffile(path).then(|| deb::content(entry)).transpose()?;
        if let Some(bytes) = &content {
            // dpkg tells by this digest whether the user has edited the file.
            record.conffiles.insert(format!("/{path}"), hex::encode(Md5::digest(bytes)));
        }
        items.extend(item(entry, content, image)?.map(|item| (path.to_owned(), item)));
        Ok(())
    })?;
    Ok((record, items))
}

/// The modules go into the image, unknown to dpkg: apt must not replace what the host boots.
fn unpack_kernel(package: &[u8], image: &Writer, arch: Arch, base: &Base) -> Result<Items> {
    let mut items = Vec::new();
    deb::read(package, "data", |path, entry| {
        let content = kernel::extract(path, entry, arch, base)?;
        if path.starts_with("usr/lib/modules/") {
            items.extend(item(entry, content, image)?.map(|item| (path.to_owned(), item)));
        }
        Ok(())
    })?;
    Ok(items)
}

/// `content` is the entry's, if that has been read already.
fn item(entry: &mut deb::Entry<'_, '_>, content: Option<Vec<u8>>, image: &Writer) -> Result<Option<Item>> {
    let header = entry.header();
    let attributes = Attributes {
        mode: header.mode()?,
        uid: header.uid()? as u32,
        gid: header.gid()? as u32,
        modified: header.mtime()?,
    };
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let body = match (header.entry_type(), content) {
        (EntryType::Link, _) => return Ok(Some(Item::HardLink(deb::tidy(&target)))),
        (EntryType::Symlink, _) => Body::Symlink(String::from_utf8(target)?),
        (EntryType::Directory, _) => Body::Folder(BTreeMap::new()),
        (EntryType::Regular, Some(content)) => Body::File(image.store_bytes(&content)?),
        (EntryType::Regular, None) => Body::File(image.store(entry.size(), entry)?),
        _ => return Ok(None),
    };
    Ok(Some(Item::Node(attributes, body)))
}
