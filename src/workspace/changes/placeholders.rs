//! Placeholder files, which sbx makes for the guest to see instead of the host's.

use super::{OverlayEntry, OverlayKind, Recorder};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Result;
use sbx_host::fs::errno;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

const MAX_SIZE: u64 = 32 << 20;

impl Recorder {
    /// Shows the guest each of `files`, and no others that start with `heading`. A version that the guest has made
    /// stays.
    pub fn set_placeholders(&mut self, heading: &str, files: &BTreeMap<PathBuf, String>) -> Result<()> {
        let read = |overlaid: &OverlayEntry| self.blob_store.open(overlaid.object?).ok()?.read(MAX_SIZE).ok();
        let private =
            self.event_log.overlay_entries.iter().filter(|(_, overlaid)| overlaid.kind == OverlayKind::Private);
        let outdated = private.filter(|(path, overlaid)| {
            read(overlaid).is_some_and(|old| {
                old.starts_with(heading.as_bytes()) && files.get(&***path).is_none_or(|new| new.as_bytes() != old)
            })
        });
        for path in Vec::from_iter(outdated.map(|(path, _)| path.clone())) {
            self.replace_overlay(&path, None)?;
        }
        for (path, text) in files {
            if self.event_log.overlay_entries.get(&**path).is_none_or(|overlaid| overlaid.kind == OverlayKind::View) {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let (object, file) =
                    self.blob_store.make(|folder, name| openat(folder, name, flags, Mode::RUSR | Mode::WUSR))?;
                std::fs::File::from(file).write_all(text.as_bytes()).map_err(errno)?;
                self.replace_overlay(path, Some((OverlayKind::Private, Some(object))))?;
            }
        }
        Ok(())
    }
}
