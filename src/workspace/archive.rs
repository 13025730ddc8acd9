//! Unpacks an archive from a guest, as that guest's own change: it is guarded, and can be undone. Nothing in it can be
//! written anywhere but at the destination.

use crate::changes::{Changes, Recorder};
use crate::overlay::{New, Overlay};
use anyhow::{Context, Result, ensure};
use rustix::fs::{FileType, Mode, OFlags};
use sbx_base::error::hinted;
use sbx_host::fs::{RenameMode, errno};
use std::collections::HashSet;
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

struct Unpacker {
    overlay: Overlay,
    /// The files that it has written, to which a later entry may be a link.
    written: HashSet<PathBuf>,
}

impl Unpacker {
    /// Makes the file under another name first, so that it replaces what is at `path` in one step.
    fn replace(&mut self, path: &Path, new: New<'_>, content: &mut dyn Read, size: Option<u64>) -> Result<()> {
        let draft = path.with_file_name(format!(".sbx-copy-{}", sbx_base::random::hex::<8>()?));
        let file = self.overlay.make(&draft, new)?;
        let copied = match file {
            Some(mut file) => std::io::copy(content, &mut file).map_err(errno),
            None => Ok(0),
        };
        self.overlay.recorder.after(&draft);
        let mut put_in_place = || {
            let length = copied?;
            ensure!(size.is_none_or(|size| size == length), "the archive was cut short");
            Ok(self.overlay.rename(&draft, path, RenameMode::Replace)?)
        };
        let held = put_in_place().inspect_err(|_| {
            // A draft that stays is listed as a change, and goes with an undo.
            if let Err(error) = self.overlay.remove(&draft, false) {
                tracing::warn!(%error, ?draft, "cannot delete an unfinished copy");
            }
        })?;
        for path in &held {
            self.overlay.closed(path);
        }
        self.overlay.recorder.effects.clear();
        Ok(())
    }

    fn add(&mut self, entry: &mut tar::Entry<'_, impl Read>, path: &Path, destination: &Path) -> Result<()> {
        let mode = sbx_host::fs::permissions((entry.header().mode()? & 0o777) as u16);
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let file = New::File(mode, OFlags::WRONLY);
        let size = entry.size();
        match entry.header().entry_type() {
            EntryType::Directory
                if self.overlay.recorder.folders.metadata(path)?.is_some_and(|it| it.kind().is_dir()) => {}
            EntryType::Directory => self.overlay.make_hosts_folder(path, mode | Mode::RWXU)?,
            EntryType::Regular | EntryType::GNUSparse => {
                self.replace(path, file, entry, Some(size))?;
                self.written.insert(path.into());
            }
            EntryType::Link => {
                let source = place(destination, &link)?;
                let seen = self
                    .overlay
                    .see(&source)?
                    .filter(|seen| self.written.contains(&source) && seen.kind() == FileType::RegularFile);
                let Recorder { blob_store, folders, .. } = &self.overlay.recorder;
                let opened = seen
                    .context("it is a link to no file of the archive")?
                    .object
                    .map_or_else(|| folders.open(&source), |it| blob_store.open(it))?;
                self.replace(path, file, &mut opened.reopen(OFlags::RDONLY)?, None)?;
            }
            EntryType::Symlink => {
                self.replace(path, New::Symlink(link.as_os_str().as_encoded_bytes()), &mut std::io::empty(), None)?
            }
            // Devices and pipes mean nothing outside the guest.
            _ => {}
        }
        Ok(())
    }

    fn unpack(&mut self, archive: impl Read, destination: &Path) -> Result<()> {
        for entry in tar::Archive::new(archive).entries()? {
            let mut entry = entry.context("the sandbox sent a broken archive")?;
            let path = place(destination, &entry.path()?)?;
            self.add(&mut entry, &path, destination).with_context(|| format!("cannot write {}", path.display()))?;
        }
        // A repository's refs may have come before its objects.
        Ok(self.overlay.recorder.release_all()?)
    }
}

/// `destination` is absolute, and in one of the folders that `changes` reaches. No link is followed, whoever made it.
pub fn unpack(archive: impl Read, destination: &Path, changes: Changes) -> Result<()> {
    changes.lend_as_guest(|recorder| {
        let mut unpacker = Unpacker { overlay: Overlay::for_copying(recorder), written: HashSet::new() };
        let unpacked = unpacker.unpack(archive, destination);
        (unpacker.overlay.recorder, unpacked)
    })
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
        #![proptest_config(sbx_testing::seeded(500))]
        #[test]
        fn no_archive_reads_or_writes_outside_the_destination(
            entries in prop::collection::vec((prop::sample::select(&b"0125"[..]), prop::sample::select(&NAMES[..]), prop::sample::select(&LINKS[..])), 1..5),
        ) {
            let root = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
            let path = |name: &str| root.path().join(name);
            ["outside", "into/copy"].iter().for_each(|folder| std::fs::create_dir_all(path(folder)).unwrap());
            std::fs::write(path("outside/secret"), "hush").unwrap();
            std::os::unix::fs::symlink("../../outside", path("into/copy/up")).unwrap();
            let changes = || Changes::open(&path("changes"), crate::rooted_dirs::RootedDirs::at(&path("into")).unwrap(), || false).unwrap();
            unpack(&archive(&[(b'0', "t/plain", "")])[..], &path("into/copy"), changes()).unwrap();
            // Most of these are refused part of the way through.
            let _ = unpack(&archive(&entries)[..], &path("into/copy"), changes());
            prop_assert_eq!(["", "outside", "into"].map(|folder| path(folder).read_dir().unwrap().count()), [3, 1, 1]);
            prop_assert_eq!(["outside/secret", "into/copy/plain"].map(|file| std::fs::read_to_string(path(file)).unwrap()), ["hush", "x"]);
            prop_assert!(path("into/copy/a").is_symlink() || std::fs::read(path("into/copy/a")).ok().as_deref() != Some(b"hush"));
        }
    }
}
