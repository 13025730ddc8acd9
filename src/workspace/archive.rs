//! Unpacks an archive from a guest. Nothing in it can be written anywhere but at the destination.

use super::changes::land;
use super::folders::{Folders, kind};
use crate::error::hinted;
use anyhow::{Context, Result};
use rustix::fs::{self, Mode};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use tar::EntryType;

/// Where a name in the archive goes. Its first part is whatever the guest called the top, and is dropped.
fn place(destination: &Path, name: &Path) -> Result<PathBuf> {
    if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(hinted(
            format!("the sandbox sent {name:?}, which is outside the destination"),
            "do not trust this sandbox",
        ));
    }
    Ok(name.components().skip(1).fold(destination.to_owned(), |path, part| path.join(part)))
}

/// `destination` is absolute, and its parent has no link in it. No link beneath that is followed, whoever made it.
pub fn unpack(archive: impl Read, destination: &Path) -> Result<()> {
    let parent = destination.parent().context("the destination has no parent")?;
    let folders = Folders::at(parent).with_context(|| format!("cannot open {}", parent.display()))?;
    let mut archive = tar::Archive::new(archive);
    for entry in archive.entries()? {
        let mut entry = entry.context("the sandbox sent a broken archive")?;
        let (path, mode) = (place(destination, &entry.path()?)?, (entry.header().mode()? & 0o777) as u16);
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let mut write = || -> Result<()> {
            match entry.header().entry_type() {
                EntryType::Directory if folders.status(&path)?.is_some_and(|found| kind(&found).is_dir()) => {}
                EntryType::Directory => folders.parent(&path).and_then(|(folder, name)| {
                    fs::mkdirat(folder, name, Mode::from_raw_mode(u32::from(mode) | 0o700))
                })?,
                EntryType::Regular | EntryType::GNUSparse => {
                    let mut content = tempfile::tempfile_in(parent)?;
                    anyhow::ensure!(
                        std::io::copy(&mut entry, &mut content)? == entry.size(),
                        "the archive was cut short"
                    );
                    land(&folders, &path, &content, mode, None, false)?;
                }
                EntryType::Link => {
                    land(&folders, &path, folders.open(&place(destination, &link)?)?, mode, None, false)?
                }
                EntryType::Symlink => {
                    let (folder, name) = folders.parent(&path)?;
                    let _ = fs::unlinkat(&folder, name, fs::AtFlags::empty());
                    fs::symlinkat(&link, &folder, name)?;
                }
                // Devices and pipes mean nothing outside the guest.
                _ => {}
            }
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const NAMES: [&str; 9] =
        ["t", "t/a", "t/a/b", "t/a/secret", "other", "../outside/x", "t/../../outside/x", "t/up/x", "/x"];
    const LINKS: [&str; 6] =
        ["../outside", "../../outside", "../../outside/secret", "t/a/secret", "t/up/secret", "t/a"];

    fn archive(entries: &[(u8, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (kind, name, link) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
            header.set_entry_type(EntryType::new(*kind));
            header.set_mode(0o4755);
            header.set_size(u64::from(*kind == b'0'));
            header.set_cksum();
            builder.append(&header, &b"x"[..usize::from(*kind == b'0')]).unwrap();
        }
        builder.into_inner().unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]
        #[test]
        fn no_archive_reads_or_writes_outside_the_destination(
            entries in prop::collection::vec((prop::sample::select(&b"0125"[..]), prop::sample::select(&NAMES[..]), prop::sample::select(&LINKS[..])), 1..5),
        ) {
            let root = tempfile::tempdir().unwrap();
            let path = |name: &str| root.path().join(name);
            ["outside", "into/copy"].iter().for_each(|folder| std::fs::create_dir_all(path(folder)).unwrap());
            std::fs::write(path("outside/secret"), "hush").unwrap();
            std::os::unix::fs::symlink("../../outside", path("into/copy/up")).unwrap();
            unpack(&archive(&[(b'0', "t/plain", "")])[..], &path("into/copy")).unwrap();
            let _ = unpack(&archive(&entries)[..], &path("into/copy"));
            prop_assert_eq!(["", "outside", "into"].map(|folder| path(folder).read_dir().unwrap().count()), [2, 1, 1]);
            prop_assert_eq!(["outside/secret", "into/copy/plain"].map(|file| std::fs::read_to_string(path(file)).unwrap()), ["hush", "x"]);
            prop_assert!(path("into/copy/a").is_symlink() || std::fs::read(path("into/copy/a")).ok().as_deref() != Some(b"hush"));
        }
    }
}
