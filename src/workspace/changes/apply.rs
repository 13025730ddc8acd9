//! `apply`: merges a held change forwards into what the host has now.

use super::entry::{Body, Entry};
use super::ledger::Origin;
use super::plan::{Conflict, merge_mode};
use super::replace::make_folders;
use super::state::ReplacedBy;
use super::vault::{Source, land_from};
use super::{Change, Changes, Intent, Journal, Shadow, Shown, merge};
use crate::workspace::guard::judge::MAX_JUDGED;
use crate::workspace::guard::logins;
use anyhow::Result;
use rustix::fs::{AtFlags, FileType};
use std::path::Path;

#[derive(Debug, PartialEq)]
pub enum Applied {
    /// The host has the guest's version.
    Whole,
    /// It has that with the user's own changes.
    Merged,
    /// It has the guest's new keys. Of these others, it keeps the user's values.
    ByKey(Vec<String>),
    /// It stays held.
    Refused(Conflict),
}

impl Changes {
    /// What lands is what was `shown`, even if the guest has written more since. With `overwrite`, it replaces
    /// what the user has changed meanwhile and does not merge with it.
    pub fn apply(&mut self, change: &Change, shown: Option<&Shown>, overwrite: bool) -> Result<Applied> {
        self.edit(|journal| {
            let path = &*change.path;
            let Some((shadow, ours)) = change.shadow.zip(change.edits.last().map(|[_, ours]| ours)) else {
                return Ok(Applied::Refused(Conflict::Failed("it is not held".into())));
            };
            let shown = shown.and_then(|shown| shown.bytes.as_deref());
            journal.sweep([path]);
            Ok(journal.apply(path, shadow, ours, shown, overwrite).unwrap_or_else(Applied::Refused))
        })
    }
}

impl Journal {
    fn apply(
        &mut self,
        path: &Path,
        shadow: Shadow,
        ours: &Entry,
        shown: Option<&[u8]>,
        overwrite: bool,
    ) -> Result<Applied, Conflict> {
        // The guest may have replaced or freed either copy since it was listed.
        if self.ledger.shadows.get(path).is_none_or(|now| (now.object, now.origin) != (shadow.object, shadow.origin)) {
            return Err(Conflict::Failed("the agent has changed it again; look at it once more".into()));
        }
        let now = self.present(path)?;
        let (wanted, applied) = self.merge_held(path, shadow.origin, &now, ours, shown, overwrite)?;
        if matches!(&applied, Applied::ByKey(kept) if !kept.is_empty()) {
            let version = self.keep_copy(path, ours)?;
            self.keep_version(path, version, ReplacedBy::Dropped, None)?;
        }
        if !self.is_same(path, &wanted, &now) {
            self.land_held(path, &now, &wanted)?;
        }
        if shown.is_some_and(|shown| self.read(path, ours, MAX_JUDGED).ok().as_deref() != Some(shown)) {
            return Ok(applied);
        }
        self.replace_shadow(path, None)?;
        // Folders that stayed only for this file can go now.
        for folder in path.ancestors().skip(1) {
            let is_deleted = self.ledger.shadows.get(folder).is_some_and(|shadow| shadow.object.is_none());
            if !is_deleted
                || self.around(&[(folder, Intent::Keep)], |folders| folders.unlink(folder, AtFlags::REMOVEDIR)).is_err()
            {
                break;
            }
            self.replace_shadow(folder, None)?;
        }
        Ok(applied)
    }

    fn merge_held(
        &self,
        path: &Path,
        origin: Origin,
        now: &Entry,
        ours: &Entry,
        shown: Option<&[u8]>,
        overwrite: bool,
    ) -> Result<(Entry, Applied), Conflict> {
        let read = |entry: &Entry| self.read(path, entry, MAX_JUDGED).ok();
        let seen = origin.copy.and_then(|copy| read(&Entry::File { mode: 0, body: Body::Vault(copy) }));
        let is_text = |entry: &Entry| entry.kind() == Some(FileType::RegularFile);
        let has_logins = is_text(ours) && self.rules.has_logins(&self.folders, path);
        let with_logins_of = |source: Option<&[u8]>| match (ours, shown) {
            (Entry::File { mode, .. }, Some(shown)) => {
                let bytes = if has_logins { logins::restore(source.unwrap_or_default(), shown) } else { shown.into() };
                Entry::File { mode: mode & 0o170777, body: Body::Bytes(bytes) }
            }
            (Entry::File { mode, body }, None) => Entry::File { mode: mode & 0o170777, body: body.clone() },
            _ => ours.clone(),
        };
        let whole = with_logins_of(read(now).as_deref());
        let is_hidden = self.rules.masks(&self.folders, path, false) || (origin.stamp.is_none() && seen.is_some());
        if now.is_folder() {
            return Err(Conflict::Failed("you have a folder there".into()));
        }
        if self.is_same_content(path, now, &whole) && (is_hidden || now.mode() == whole.mode()) {
            return Ok((now.clone(), Applied::Whole));
        }
        if is_hidden && !now.is_absent() {
            let is_dotenv = crate::text::dotenv::is_named(path) && is_text(now) && is_text(ours);
            let (users, guests) = read(now).zip(shown).filter(|_| is_dotenv).ok_or(Conflict::Hidden)?;
            let merged = merge::keys(&seen.unwrap_or_default(), &users, guests).map_err(|error| {
                Conflict::Failed(format!("it cannot be merged by key: {}", crate::error::causes(&error)))
            })?;
            return Ok((now.with_bytes(merged.text), Applied::ByKey(merged.kept)));
        }
        if self.is_as_seen(path, origin)? {
            return Ok((whole, Applied::Whole));
        }
        let merged = || {
            let (base, mode) =
                seen.as_ref().zip(origin.stamp.map(|stamp| stamp.mode())).filter(|_| is_text(now) && is_text(ours))?;
            let theirs = read(&with_logins_of(Some(base))).filter(|_| shown.is_some())?;
            let bytes = merge::lines(base, &read(now)?, &theirs, self.syntax(path)?)?;
            Some(Entry::File { mode: merge_mode(mode, now.mode()?, whole.mode()?), body: Body::Bytes(bytes) })
        };
        match merged() {
            Some(merged) => Ok((merged, Applied::Merged)),
            None if overwrite => Ok((whole, Applied::Whole)),
            None if now.is_absent() => Err(Conflict::Deleted),
            None => Err(Conflict::Edited),
        }
    }

    /// It is recorded as the agent's change, so `undo` takes it back.
    fn land_held(&mut self, path: &Path, now: &Entry, wanted: &Entry) -> Result<(), Conflict> {
        make_folders(&self.folders, path.parent().unwrap_or(path))?;
        self.before(path, Intent::Destroy)?;
        let land = || {
            rustix::fs::syncfs(&self.vault.0)?;
            if self.present(path)? != *now {
                return Err(Conflict::Failed("it changed while sbx was at work".into()));
            }
            let Entry::File { mode, body } = wanted else { return Ok(self.folders.unlink(path, AtFlags::empty())?) };
            Ok(match body {
                Body::Bytes(target) if wanted.kind() == Some(FileType::Symlink) => {
                    land_from(&self.folders, path, &Source::Link(target), *mode, true)
                }
                Body::Bytes(bytes) => land_from(&self.folders, path, &Source::Bytes(bytes), *mode, true),
                _ => land_from(&self.folders, path, &self.open_body(path, body)?.source(None), *mode, true),
            }?)
        };
        let landed = land();
        if landed.is_ok() {
            self.after(path)
        } else {
            self.close(path)
        }
        landed
    }
}
