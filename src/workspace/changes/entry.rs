//! Reads and compares versions of a path, wherever they are. Content decides; times only save reading it.

use super::opened::{MAX_SMALL, Opened, sha256};
use super::state::{Author, Blob, Content, Digest, Place, State};
use super::{Object, Recorder, Stamp};
use crate::git::MAX_FILE;
use crate::guard::git_file::{GitFile, classify};
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sbx_host::fs::{Metadata, file_type};
use std::path::Path;

/// A version of a path.
pub type Entry = State<Body>;

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Kept(Content),
    /// What is at the path now.
    Host(Stamp),
    /// A held file, or its origin.
    Stored(Object),
    Bytes(Vec<u8>),
}

/// One side of a change.
pub struct Shown {
    pub mode: u16,
    /// Absent if it is too large, is hidden, is no file or link, or has no copy.
    pub bytes: Option<Vec<u8>>,
}

impl Shown {
    pub fn kind(&self) -> FileType {
        file_type(self.mode)
    }

    /// Whether it is a file or a link.
    pub fn has_content(&self) -> bool {
        matches!(self.kind(), FileType::RegularFile | FileType::Symlink)
    }
}

impl From<&State> for Entry {
    fn from(state: &State) -> Self {
        match state {
            State::Absent => Self::Absent,
            State::Folder { mode } => Self::Folder { mode: *mode },
            State::File { mode, body } => Self::File { mode: *mode, body: Body::Kept(*body) },
            State::Ref(value) => Self::Ref(value.clone()),
        }
    }
}

impl Entry {
    pub fn kept(&self) -> Option<Content> {
        if let Self::File { body: Body::Kept(content), .. } = self { Some(*content) } else { None }
    }

    /// A file with the mode of `self`, or the usual one.
    pub fn with_bytes(&self, bytes: Vec<u8>) -> Self {
        let mode = self.mode().filter(|mode| file_type(*mode) == FileType::RegularFile).unwrap_or(0o100644);
        Self::File { mode, body: Body::Bytes(bytes) }
    }
}

impl Recorder {
    pub(super) fn present(&self, path: &Path) -> Result<Entry> {
        Ok(self.present_given(path, self.folders.metadata(path)?.as_ref()))
    }

    /// The same, for comparing with the steps of `path`. Where the host takes `README` for `Readme` and both have steps,
    /// the file is there only under the name that it has.
    pub(super) fn present_as_spelled(&self, path: &Path) -> Result<Entry> {
        let is_anothers = |spelled: std::path::PathBuf| spelled != path && self.event_log.steps.contains_key(&*spelled);
        let now = self.folders.metadata(path)?.filter(|_| !self.folders.spelling_of(path).is_some_and(is_anothers));
        Ok(self.present_given(path, now.as_ref()))
    }

    pub(super) fn present_given(&self, path: &Path, now: Option<&Metadata>) -> Entry {
        match (self.ref_at(path, now), now) {
            (Some(value), _) => Entry::Ref(value),
            (None, None) => Entry::Absent,
            (None, Some(now)) if now.kind().is_dir() => Entry::Folder { mode: now.mode },
            (None, Some(now)) => Entry::File { mode: now.mode, body: Body::Host(Stamp::of(now)) },
        }
    }

    /// `NOENT` for bytes that are in memory, or nowhere.
    pub(super) fn open_body(&self, path: &Path, body: &Body) -> Result<Opened> {
        match body {
            Body::Kept(content) => self.open_content(content),
            Body::Host(_) => Opened::whole(self.folders.open(path)?),
            Body::Stored(object) => Opened::whole(self.blob_store.open(*object)?),
            Body::Bytes(_) => Err(Errno::NOENT),
        }
    }

    /// A file's content, a link's target or a ref's line.
    pub(super) fn read(&self, path: &Path, entry: &Entry, limit: u64) -> Result<Vec<u8>> {
        match entry {
            Entry::Absent | Entry::Folder { .. } => Err(Errno::NOENT),
            Entry::Ref(value) => Ok(format!("{value}\n").into_bytes()),
            Entry::File { body: Body::Bytes(bytes), .. } => Ok(bytes.clone()),
            Entry::File { body, .. } => self.open_body(path, body)?.read(limit),
        }
    }

    pub(super) fn is_available(&self, entry: &Entry) -> bool {
        entry.kept().is_none_or(|content| self.open_content(&content).is_ok())
    }

    pub(super) fn size(&self, path: &Path, entry: &Entry) -> Option<u64> {
        match entry {
            Entry::Absent | Entry::Folder { .. } => None,
            Entry::Ref(value) => Some(value.len() as u64 + 1),
            Entry::File { body: Body::Bytes(bytes), .. } => Some(bytes.len() as u64),
            Entry::File { body: Body::Host(stamp), .. } => Some(stamp.size()),
            Entry::File { body: Body::Kept(Content { size, digest: Some(_), .. }), .. } => Some(*size),
            Entry::File { body, .. } => self.open_body(path, body).ok().map(|opened| opened.size),
        }
    }

    pub(super) fn is_index(&self, path: &Path) -> bool {
        path.ends_with("index") && matches!(classify(&self.rules, path), Some((_, GitFile::Index)))
    }

    /// The digest of a git index leaves out the times in it, so that refreshing the index does not change it.
    pub(super) fn digest_of_bytes(&self, path: &Path, bytes: &[u8]) -> Digest {
        let index = self.is_index(path).then(|| self.parse_index(path, bytes)).flatten();
        index.map_or_else(|| sha256(bytes), |index| sha256(&index.meaning()))
    }

    fn digest(&self, path: &Path, entry: &Entry) -> Option<Digest> {
        match entry {
            Entry::File { body: Body::Kept(Content { digest: Some(digest), .. }), .. } => Some(*digest),
            Entry::File { body: body @ (Body::Kept(_) | Body::Host(_) | Body::Stored(_)), .. }
                if !self.is_index(path) =>
            {
                self.open_body(path, body).and_then(|opened| opened.digest()).ok()
            }
            _ => self.read(path, entry, MAX_FILE).ok().map(|bytes| self.digest_of_bytes(path, &bytes)),
        }
    }

    /// Whether `content` is known to be the file at `path`, without reading that.
    fn is_in_place(&self, path: &Path, content: &Content, now: Stamp) -> bool {
        match self.blob(content.blob) {
            Some(Blob { place: Place::Share(place, stamp), author }) if **place == *path => {
                let can_be_checked = content.digest.is_some() && content.size <= MAX_SMALL;
                *author != Author::Fixed
                    || (now.has_same_content(*stamp) && now.size() == content.size && !can_be_checked)
            }
            _ => false,
        }
    }

    /// Compares two versions, whatever their permissions. One that cannot be read equals no other.
    pub(super) fn is_same_content(&self, path: &Path, a: &Entry, b: &Entry) -> bool {
        match (a, b) {
            _ if a.kind() != b.kind() => return false,
            (Entry::Absent | Entry::Folder { .. }, _) => return true,
            (Entry::Ref(a), Entry::Ref(b)) => return a == b,
            (Entry::File { body: a, .. }, Entry::File { body: b, .. }) => match (a, b) {
                (Body::Kept(a), Body::Kept(b)) if a.blob == b.blob => return a.size == b.size,
                (Body::Kept(content), Body::Host(now)) | (Body::Host(now), Body::Kept(content))
                    if self.is_in_place(path, content, *now) =>
                {
                    return true;
                }
                _ if a == b => return true,
                _ => {}
            },
            _ => {}
        }
        if !self.is_index(path) && self.size(path, a) != self.size(path, b) {
            return false;
        }
        // Large files mostly differ early, and hashing would read them to the end.
        let open_unhashed = |entry: &Entry| {
            let body = entry.body().filter(|_| entry.kept().is_none_or(|content| content.digest.is_none()))?;
            self.open_body(path, body).ok().filter(|opened| opened.size > MAX_SMALL && !self.is_index(path))
        };
        if let Some(a) = open_unhashed(a)
            && let Some(b) = open_unhashed(b)
        {
            return a.has_same_bytes(&b).unwrap_or(false);
        }
        self.digest(path, a).is_some_and(|digest| self.digest(path, b) == Some(digest))
    }

    pub(super) fn is_same(&self, path: &Path, a: &Entry, b: &Entry) -> bool {
        a.mode() == b.mode() && self.is_same_content(path, a, b)
    }
}
