//! Finds a blob's bytes, copies them to the blob store, and frees them.

use super::entry::{Body, Entry};
use super::opened::{MAX_SMALL, Opened};
use super::state::{Account, Author, Blob, BlobId, Content, Place, ReplacedBy, State, Version};
use super::{Event, Recorder, Stamp};
use crate::copy::Source;
use rustix::io::{Errno, Result};
use sbx_base::progress::Step;
use sbx_base::time::Timestamp;
use std::path::Path;

/// The least room that a copy takes.
const BLOCK_SIZE: u64 = 4096;

impl Recorder {
    pub(super) fn blob(&self, id: BlobId) -> Option<&Blob> {
        self.event_log.blobs.all.get(&id)
    }

    /// The blob that the file at `path` stands for, with the file's stamp when it was last seen.
    pub(super) fn blob_at(&self, path: &Path) -> Option<(BlobId, Stamp, Author)> {
        let id = *self.event_log.blobs.in_share.get(path)?;
        match self.blob(id)? {
            Blob { place: Place::Share(_, stamp), author } => Some((id, *stamp, *author)),
            _ => None,
        }
    }

    pub(super) fn set_blob(&mut self, id: BlobId, place: Place, author: Author) -> Result<()> {
        let blob = Blob { place, author };
        if self.blob(id) == Some(&blob) { Ok(()) } else { self.record(&Event::Blob(id, Some(blob))) }
    }

    pub(super) fn new_content(&mut self, place: Place, author: Author, size: u64) -> Result<Content> {
        let blob = BlobId(self.event_log.blobs.highest + 1);
        self.set_blob(blob, place, author)?;
        Ok(Content { blob, size, digest: None })
    }

    /// `NOENT` if there is no copy, and the share no longer has these bytes.
    pub(super) fn open_content(&self, content: &Content) -> Result<Opened> {
        let blob = self.blob(content.blob).ok_or(Errno::NOENT)?;
        let file = match &blob.place {
            Place::Vault { object, .. } => self.blob_store.open(*object)?,
            Place::Share(path, stamp) => {
                let file = self.folders.open(path)?;
                let now = Stamp::of(&file.metadata()?);
                let is_same_kind = sbx_host::fs::file_type(now.mode()) == sbx_host::fs::file_type(stamp.mode());
                let may_differ = blob.author != Author::Fixed || self.is_busy(path);
                if !(now.has_same_content(*stamp) || (may_differ && is_same_kind)) {
                    return Err(Errno::NOENT);
                }
                file
            }
            Place::Lost => return Err(Errno::NOENT),
        };
        match blob.author {
            Author::Fixed => Ok(Opened { file, size: content.size }),
            Author::User | Author::UserSince => Opened::whole(file),
        }
    }

    /// Whether the user has edited this file since the guest moved it.
    pub(super) fn has_later_edits(&self, id: BlobId) -> bool {
        match self.blob(id) {
            Some(Blob { author: Author::UserSince, .. }) => true,
            Some(Blob { author: Author::User, place: Place::Share(path, stamp) }) => {
                !matches!(self.folders.metadata(path), Ok(Some(now)) if Stamp::of(&now).has_same_content(*stamp))
            }
            _ => false,
        }
    }

    /// Whether this run may keep `bytes` more. A command is limited only by the disk.
    pub(super) fn has_room(&self, account: Account, bytes: u64) -> bool {
        let used = self.event_log.blobs.stored.get(&(self.event_log.run, account)).copied().unwrap_or(0);
        bytes == 0 || self.event_log.is_users || used.saturating_add(bytes) <= self.rules.scan.settings.undo_limit.0
    }

    /// `DQUOT` past the undo limit, and `NOSPC` if it would take from the reserve.
    pub(super) fn copy_to_blob_store(&mut self, source: Source<'_>, account: Account) -> Result<Place> {
        let bytes = source.bytes_on_disk()?;
        if !self.has_room(account, bytes) {
            return Err(Errno::DQUOT);
        }
        // The reserve is there so that the user can still do something about a full disk, as undo does.
        if !self.event_log.is_users && !sbx_base::disk_reserve::fits(&self.blob_store.0, bytes) {
            return Err(Errno::NOSPC);
        }
        let (object, _) = self.blob_store.put(&source, 0o600)?;
        Ok(Place::Vault { object, bytes, run: self.event_log.run, account })
    }

    /// Gives the blob at `path`, if there is one, a copy in the blob store.
    pub(super) fn store_blob_at(&mut self, path: &Path, account: Account, progress: Option<&dyn Step>) -> Result<()> {
        let Some((id, _, author)) = self.blob_at(path) else { return Ok(()) };
        let opened = Opened::whole(self.folders.open(path)?)?;
        if opened.file.metadata()?.kind().is_dir() {
            return self.set_blob(id, Place::Lost, author);
        }
        let place = self.copy_to_blob_store(opened.source(progress), account)?;
        self.set_blob(id, place.clone(), author)?;
        match place {
            Place::Vault { object, .. } if account == Account::Destroyed => self.flush_soon(object),
            _ => Ok(()),
        }
    }

    /// A small file or folder that the guest moves gets a copy if there is room, since the user may take it for litter
    /// and delete it, as after `mv notes notes.bak`.
    pub(super) fn back_up<'a>(&mut self, moved: impl Iterator<Item = &'a Path>) -> Result<()> {
        let files = Vec::from_iter(moved.filter_map(|path| match self.blob_at(path)? {
            (id, stamp, Author::User) if self.rules.git_folder_of(path).is_none() => Some((path, id, stamp)),
            _ => None,
        }));
        let bytes = files.iter().map(|(.., stamp)| stamp.size().max(BLOCK_SIZE)).fold(0, u64::saturating_add);
        if bytes > MAX_SMALL {
            return Ok(());
        }
        files.into_iter().try_for_each(|(path, id, stamp)| self.back_up_file(path, id, stamp))
    }

    fn back_up_file(&mut self, path: &Path, id: BlobId, stamp: Stamp) -> Result<()> {
        if self.event_log.blobs.backups.contains_key(&id) {
            return Ok(());
        }
        let opened = Opened::whole(self.folders.open(path)?)?;
        let place = self.copy_to_blob_store(opened.source(None), Account::MergeBase)?;
        let body = self.new_content(place, Author::Fixed, opened.size)?;
        self.record(&Event::Kept(Version {
            path: path.into(),
            state: State::File { mode: stamp.mode(), body },
            run: self.event_log.run,
            time: Timestamp::now(),
            replaced_by: ReplacedBy::Agent,
            offset: None,
            backup_of: Some(id),
        }))
    }

    /// `state`, or its backup if the share no longer has its bytes.
    pub(super) fn with_backup(&self, state: &State) -> Entry {
        let State::File { mode, body } = state else { return state.into() };
        match self.event_log.blobs.backups.get(&body.blob) {
            Some(backup) if self.open_content(body).is_err() => Entry::File { mode: *mode, body: Body::Kept(*backup) },
            _ => state.into(),
        }
    }

    pub(super) fn collect_blobs(&mut self) {
        for id in Vec::from_iter(self.event_log.blobs.unused.iter().copied()) {
            let place = self.blob(id).map(|blob| blob.place.clone());
            // On a full disk it stays, until the event log is next compacted.
            if let Err(error) = self.record(&Event::Blob(id, None)) {
                tracing::warn!(%error, "cannot free the copies that undo no longer needs");
                return;
            }
            if let Some(Place::Vault { object, .. }) = place {
                self.blob_store.remove(object);
            }
        }
    }
}
