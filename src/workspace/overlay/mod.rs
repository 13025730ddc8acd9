//! The shares as the guest sees them: the host's files, less what is hidden, with the guest's own
//! versions of guarded files laid over them. Every change to a share is made here, by path.

mod edit;
mod hidden_files;
mod hold_write;
mod rename;

pub use edit::New;

use crate::changes::{Effect, Journal, Object, Shadow, ShadowKind, Stamp, beneath};
use crate::git::MAX_FILE;
use crate::identity::Identity;
use crate::mask::Visibility;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sbx_host::fs::Metadata;
use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

pub struct Overlay {
    pub journal: Journal,
    /// Files to which the guest gave a second name in this run, so all their names are in the journal.
    linked: (u64, HashSet<Identity>),
    /// A ref may have been held only because its objects had not been written yet.
    has_new_objects: bool,
    /// The user has asked for these files on the host, so nothing is guest-only.
    is_copying: bool,
}

/// What the guest finds at a path.
#[derive(Clone, Copy)]
pub struct Seen {
    pub status: Metadata,
    /// Set if it is in the vault.
    pub object: Option<Object>,
}

impl Seen {
    pub fn kind(&self) -> FileType {
        self.status.kind()
    }
}

impl Overlay {
    pub fn new(journal: Journal) -> Self {
        Self { journal, linked: Default::default(), has_new_objects: false, is_copying: false }
    }

    /// For `sbx cp`.
    pub fn for_copying(journal: Journal) -> Self {
        Self { is_copying: true, ..Self::new(journal) }
    }

    pub fn shadow(&self, path: &Path) -> Option<Shadow> {
        self.journal.ledger.shadows.get(path).copied()
    }

    /// The shadows at any depth beneath `folder`.
    fn shadows_under<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Shadow)> {
        let shadows = beneath(&self.journal.ledger.shadows, folder).map(|(path, shadow)| (&**path, shadow));
        shadows.filter(move |(path, _)| *path != folder)
    }

    /// The names in `folder` that the guest has, whatever the host has.
    pub fn own_names(&self, folder: &Path) -> Vec<OsString> {
        let own = self.shadows_under(folder).filter(|(path, shadow)| {
            path.parent() == Some(folder) && shadow.object.is_some() && shadow.kind != ShadowKind::View
        });
        own.filter_map(|(path, _)| path.file_name().map(Into::into)).collect()
    }

    fn is_guest_only(&self, path: &Path, is_folder: bool) -> bool {
        let Journal { rules, folders, .. } = &self.journal;
        if self.is_copying && rules.git_folder_of(path).is_none() {
            return false;
        }
        // A folder that the guest has filled does not vanish when it is added to `.gitignore`.
        rules.is_guest_only(folders, path, is_folder) && !(is_folder && self.journal.is_guests_own(path))
    }

    /// Whether a rule keeps the host's entry from the guest, whatever is in it.
    fn is_apart(&self, path: &Path, is_folder: bool) -> bool {
        self.journal.rules.masks(&self.journal.folders, path) || self.is_guest_only(path, is_folder)
    }

    /// Of the host's entry at `path`, which has this status.
    fn visibility(&self, path: &Path, host: &Metadata) -> Visibility {
        if self.is_guest_only(path, host.kind().is_dir()) {
            Visibility::Hidden
        } else {
            self.journal.masks().visibility(path, host)
        }
    }

    /// Whether the guest has deleted the host's entry, or has one of its own there.
    fn is_covered(&self, path: &Path, host: &Metadata) -> bool {
        match self.shadow(path) {
            None | Some(Shadow { kind: ShadowKind::View, .. }) => false,
            Some(Shadow { object: Some(_), .. }) => true,
            // A deletion ends if the host has since put something there that the guest should see.
            Some(_) if host.kind().is_dir() => self.names(path).is_ok_and(|names| names.is_empty()),
            Some(Shadow { base, .. }) => Some(Stamp::of(host)) == base,
        }
    }

    /// Whether the guest sees the host's entry at `path`, be it with its secrets taken out.
    pub fn shows(&self, path: &Path, host: &Metadata) -> bool {
        !self.is_covered(path, host) && self.visibility(path, host) != Visibility::Hidden
    }

    /// All that the guest sees in a host folder.
    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        let opened = self.journal.folders.open(folder)?;
        let listed = self.journal.folders.list(folder)?.into_iter().map(|(name, _)| name);
        let shown =
            listed.filter(|name| opened.metadata_at(name).is_ok_and(|host| self.shows(&folder.join(name), &host)));
        Ok(shown.chain(self.own_names(folder)).collect())
    }

    fn in_vault(&self, object: Object) -> Result<Seen> {
        Ok(Seen { status: self.journal.vault.open(object)?.metadata()?, object: Some(object) })
    }

    pub fn see(&mut self, path: &Path) -> Result<Option<Seen>> {
        let host = self.journal.folders.status(path)?;
        self.see_given(path, host)
    }

    /// The same, for a caller who has the host's status already.
    pub fn see_given(&mut self, path: &Path, host: Option<Metadata>) -> Result<Option<Seen>> {
        let mut shadow = self.shadow(path);
        if shadow.is_some_and(|shadow| shadow.kind == ShadowKind::Held) {
            self.journal.follow_host(path)?;
            shadow = self.shadow(path);
        }
        let (view, own) = match shadow {
            Some(Shadow { kind: ShadowKind::View, object, .. }) => (object, None),
            _ => (None, shadow.and_then(|shadow| shadow.object)),
        };
        if let Some(object) = own {
            return self.in_vault(object).map(Some);
        }
        let host = host.filter(|host| shadow.is_none() || !self.is_covered(path, host));
        match host.map(|host| (host, self.visibility(path, &host))) {
            Some((host, Visibility::Replaced(_, shown))) => self.show_in_place(path, &host, view, &shown).map(Some),
            Some((host, Visibility::Shown)) => {
                shadow.map_or(Ok(()), |_| self.journal.replace_shadow(path, None))?;
                Ok(Some(Seen { status: host, object: None }))
            }
            _ => view.map_or(Ok(()), |_| self.journal.replace_shadow(path, None)).map(|()| None),
        }
    }

    /// `view` is what the guest was last shown there.
    fn show_in_place(&mut self, path: &Path, host: &Metadata, view: Option<Object>, shown: &[u8]) -> Result<Seen> {
        let Journal { folders, vault, .. } = &self.journal;
        let old = view.and_then(|view| self.in_vault(view).ok());
        let is_current = |old: &Seen| {
            let bytes = old.object.and_then(|object| vault.open(object).ok()?.read(MAX_FILE).ok());
            old.status.mode == host.mode && bytes.as_deref() == Some(shown)
        };
        if let Some(old) = old.filter(is_current) {
            return Ok(old);
        }
        let (object, file) = vault.add(&folders.open(path)?, host.mode, Some(shown))?;
        self.journal.replace_shadow(path, Some((ShadowKind::View, Some(object))))?;
        let new = self.in_vault(object)?;
        // It may have been an ordinary file when the guest opened it.
        let former = Identity::of(old.as_ref().map_or(host, |old| &old.status));
        self.journal.effects.push(Effect::Became(former, Identity::of(&new.status), file));
        Ok(new)
    }

    fn existing(&mut self, path: &Path) -> Result<Seen> {
        self.see(path)?.ok_or(Errno::NOENT)
    }

    /// Whether the file that the guest sees at `from` can itself get the name `to` in git's object store.
    fn enters_store(&mut self, from: &Path, seen: &Seen, to: &Path) -> Result<bool> {
        let Some(file) = self.journal.store_file(to) else { return Ok(false) };
        let is_plain = seen.kind().is_file()
            && [from, to]
                .iter()
                .all(|path| self.shadow(path).is_none() && self.hold_for_write_at(path, seen.kind()).is_none());
        let enters = is_plain && self.journal.admits_to_store(from, to, file)?;
        if enters {
            // From now on, a write through any other name goes to a copy.
            self.linked.1.remove(&Identity::of(&seen.status));
        }
        Ok(enters)
    }

    /// The guest has no more to write to `path`, for now.
    pub fn closed(&mut self, path: &Path) {
        match self.shadow(path) {
            // If that fails, it simply stays held.
            Some(Shadow { kind: ShadowKind::Held, object: Some(_), .. }) => _ = self.journal.settle(path),
            _ => self.journal.close(path),
        }
        if let Some(file) = self.journal.store_file(path) {
            // If that fails, it simply stays the guest's own.
            _ = self.journal.settle_store_file(path, file);
        }
        self.has_new_objects |= self.journal.store_of(path).is_some();
    }

    /// Whether [`Self::tidy`] has anything to do.
    pub fn is_untidy(&self) -> bool {
        self.has_new_objects || self.journal.has_open_steps()
    }

    /// To be called every second or so.
    pub fn tidy(&mut self) -> Result<()> {
        self.journal.close_idle_steps();
        if std::mem::take(&mut self.has_new_objects) { self.journal.release_all() } else { Ok(()) }
    }
}
