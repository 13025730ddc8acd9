//! Follows the event log as it grows, to tell the audit log what the guest does to its shares.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Event, OverlayEntry, OverlayKind, Recorder};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileEvent {
    Wrote,
    Deleted,
    /// It waits for the user.
    Held,
    /// Its share is read-only.
    Refused,
}

pub struct EventTail {
    file: File,
    offset: u64,
}

impl EventTail {
    /// Starts at the present end of the event log in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let (file, _) = Recorder::files(folder)?;
        Ok(Self { offset: file.metadata()?.len(), file })
    }

    /// The latest event for each path since the last call.
    pub fn news(&mut self) -> std::io::Result<BTreeMap<PathBuf, FileEvent>> {
        let mut lines = BufReader::new(&self.file);
        let mut line = Vec::new();
        let mut news = BTreeMap::new();
        lines.seek(SeekFrom::Start(self.offset))?;
        while lines.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            self.offset += line.len() as u64;
            news.extend(match serde_json::from_slice(&line).ok().filter(|_| !line.starts_with(b" ")) {
                Some(Event::Begin(path, step) | Event::Close(path, Some(step)))
                    if !step.is_open && step.after.is_absent() =>
                {
                    Some((path.0, FileEvent::Deleted))
                }
                // A ref that is as it was, or an index that was only refreshed, is still there.
                Some(Event::Close(path, None)) if path.symlink_metadata().is_err() => {
                    Some((path.0, FileEvent::Deleted))
                }
                Some(Event::Begin(path, _) | Event::Reopen(path)) => Some((path.0, FileEvent::Wrote)),
                Some(Event::Shadow(path, Some(OverlayEntry { kind: OverlayKind::Held, .. }))) => {
                    Some((path.0, FileEvent::Held))
                }
                Some(Event::Refused(path)) => Some((path.0, FileEvent::Refused)),
                _ => None,
            });
            line.clear();
        }
        Ok(news)
    }
}
