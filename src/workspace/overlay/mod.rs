//! The shares as the guest sees them: the host's files, less what is hidden, with the guest's own
//! versions of guarded files laid over them. Every change to a share is made here, by path.

mod edit;
mod moving;
mod settle;

pub use edit::New;

use super::changes::{Journal, Object, Shadow, ShadowKind, Stamp, beneath};
use super::folders::{kind, status};
use super::guard::judge::MAX_JUDGED;
use super::guard::logins;
use super::identity::Identity;
use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};
use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

pub struct Overlay {
    pub journal: Journal,
    /// Files to which the guest gave a second name in this run, so all their names are in the journal.
    linked: (u64, HashSet<Identity>),
    /// What the file server must do to its nodes, because of the last change.
    pub effects: Vec<Effect>,
}

pub enum Effect {
    /// To the guest it is the same file, but it is now this one, which may be given open.
    Became(Identity, Identity, Option<File>),
    /// It has no name left.
    Deleted(Identity),
}

/// What the guest finds at a path.
#[derive(Clone, Copy)]
pub struct Seen {
    pub status: Statx,
    /// Set if it is in the vault.
    pub object: Option<Object>,
}

impl Seen {
    pub fn kind(&self) -> FileType {
        kind(&self.status)
    }
}

impl Overlay {
    pub fn new(journal: Journal) -> Self {
        Self { journal, linked: Default::default(), effects: Vec::new() }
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
        // A folder that the guest has filled does not vanish when it is added to `.gitignore`.
        rules.is_guest_only(folders, path, is_folder) && !(is_folder && self.journal.is_guests_own(path))
    }

    fn hides(&self, path: &Path, is_folder: bool) -> bool {
        self.journal.rules.masks(&self.journal.folders, path, is_folder) || self.is_guest_only(path, is_folder)
    }

    /// Whether the guest sees the host's entry at `path`, be it with its logins taken out.
    pub fn shows(&self, path: &Path, is_folder: bool) -> bool {
        let is_covered = match self.shadow(path) {
            None | Some(Shadow { kind: ShadowKind::View, .. }) => false,
            Some(Shadow { object: Some(_), .. }) => true,
            // A deletion ends if the host has since put something there that the guest should see.
            Some(_) if is_folder => self.names(path).is_ok_and(|names| names.is_empty()),
            Some(Shadow { base, .. }) => {
                self.journal.folders.status(path).is_ok_and(|now| now.as_ref().map(Stamp::of) == base)
            }
        };
        !is_covered && !self.hides(path, is_folder)
    }

    /// All that the guest sees in a host folder.
    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        let shown = self
            .journal
            .folders
            .list(folder)?
            .into_iter()
            .filter(|(name, kind)| self.shows(&folder.join(name), kind.is_dir()));
        Ok(shown.map(|(name, _)| name).chain(self.own_names(folder)).collect())
    }

    fn in_vault(&self, object: Object) -> Result<Option<Seen>> {
        Ok(Some(Seen { status: status(self.journal.vault.open(object)?, "")?, object: Some(object) }))
    }

    pub fn see(&mut self, path: &Path) -> Result<Option<Seen>> {
        let host = self.journal.folders.status(path)?;
        self.see_given(path, host)
    }

    /// The same, for a caller who has the host's status already.
    pub fn see_given(&mut self, path: &Path, host: Option<Statx>) -> Result<Option<Seen>> {
        let shadow = self.shadow(path);
        if let Some(Shadow { object: Some(object), kind, base, .. }) = shadow
            && (kind != ShadowKind::View || base == host.as_ref().map(Stamp::of))
        {
            return self.in_vault(object);
        }
        let Some(host) = host.filter(|host| self.shows(path, kind(host).is_dir())) else { return Ok(None) };
        if shadow.is_some() {
            self.journal.replace_shadow(path, None)?;
        }
        let Journal { rules, folders, vault, .. } = &self.journal;
        if kind(&host) != FileType::RegularFile || !rules.has_logins(folders, path) {
            return Ok(Some(Seen { status: host, object: None }));
        }
        // Always a copy, even with no login in it yet: the guest could keep the real file open.
        let (object, file) =
            vault.add(folders.open(path)?, host.stx_mode, Some(&logins::scrub(&folders.read(path, MAX_JUDGED)?)))?;
        self.journal.shadow(path, Some((ShadowKind::View, Some(object))))?;
        let view = self.in_vault(object)?;
        // It may have been an ordinary file when the guest opened it.
        self.effects.extend(view.map(|view| Effect::Became(Identity::of(&host), Identity::of(&view.status), file)));
        Ok(view)
    }

    fn existing(&mut self, path: &Path) -> Result<Seen> {
        self.see(path)?.ok_or(Errno::NOENT)
    }

    /// How a change to anything but a folder is kept from the host, if it is.
    fn diverts(&self, path: &Path, kind: FileType) -> Option<ShadowKind> {
        let Journal { rules, folders, .. } = &self.journal;
        if self.is_guest_only(path, false) {
            return Some(ShadowKind::Private);
        }
        let is_guarded = rules.survey.settings.guard && rules.guards(folders, path, kind).is_some();
        (is_guarded || rules.masks(folders, path, false) || rules.has_logins(folders, path)).then_some(ShadowKind::Held)
    }
}
