//! Keeps what was at a path before the guest changes it.

use super::ledger::{self, History, Ledger, Left, Version};
use super::vault::Vault;
use super::{Event, Object, Shadow, ShadowKind, Stamp, State};
use crate::error::hinted;
use crate::stored;
use crate::workspace::folders::{Folders, kind};
use crate::workspace::guard::{Rules, Survey};
use crate::workspace::key::Key;
use anyhow::Context;
use rustix::io::{Errno, Result};
use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub(super) const LEDGER: &str = "ledger.jsonl";
const VAULT: &str = "vault";
/// Past either, changes are refused as they are at the undo limit.
const MAX_PATHS: usize = 2 << 20;
const MAX_LEDGER: u64 = 2 << 30;
const KEPT_RUNS: usize = 10;

/// The shares, the rules about them, and the record of what was done to them.
pub struct Journal {
    pub folders: Folders,
    pub ledger: Ledger,
    pub vault: Vault,
    pub rules: Rules,
}

fn left(status: Option<&rustix::fs::Statx>) -> Left {
    status.map_or(Left::Absent, |status| Left::As(Stamp::of(status)))
}

impl Journal {
    /// The ledger and the vault in `folder`, made if need be.
    pub fn files(folder: &Path) -> anyhow::Result<(File, File)> {
        crate::home::create_private(&folder.join(VAULT))?;
        let path = folder.join(LEDGER);
        if !path.exists() {
            stored::write(&path, format!("{}\n", serde_json::to_string(&Event::Version(ledger::VERSION))?).as_bytes())?;
        }
        let ledger = File::options()
            .read(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        Ok((ledger, File::open(folder.join(VAULT))?))
    }

    pub fn new(folders: Folders, (ledger, vault): (File, File)) -> anyhow::Result<Self> {
        let mut journal = Self {
            folders,
            ledger: Ledger::new(ledger),
            vault: Vault(vault.into()),
            rules: Rules::new(Survey::default()),
        };
        journal.catch_up().context("cannot read the record of changes")?;
        if journal.ledger.version > ledger::VERSION {
            return Err(hinted(
                format!("the record of changes has format version {}", journal.ledger.version),
                "upgrade sbx",
            ));
        }
        Ok(journal)
    }

    pub fn catch_up(&mut self) -> Result<()> {
        self.ledger.catch_up().map(|()| self.follow_survey())
    }

    fn follow_survey(&mut self) {
        if let Some(survey) = self.ledger.survey.take() {
            self.rules = Rules::new(survey);
        }
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        self.ledger.append(event).map(|()| self.follow_survey())
    }

    /// Nothing was there before the guest came.
    pub fn is_guests_own(&self, path: &Path) -> bool {
        self.ledger
            .histories
            .get(path)
            .and_then(|history| history.versions.first())
            .is_some_and(|first| first.state == State::Absent)
    }

    pub fn is_busy(&self, path: &Path) -> bool {
        self.ledger.histories.get(path).is_some_and(|history| history.left == Left::Busy)
    }

    /// Whether what is there now is the guest's doing.
    pub fn is_as_left(&self, path: &Path) -> bool {
        let is_same = |history: &History| {
            history.left == Left::Busy || self.folders.status(path).is_ok_and(|now| left(now.as_ref()) == history.left)
        };
        self.ledger.histories.get(path).is_some_and(is_same)
    }

    /// To be called before any change to `path`, which must not be made if this fails.
    pub fn before(&mut self, path: &Path) -> Result<()> {
        let (run, known) = (self.ledger.run, self.ledger.histories.get(path));
        let has_version = known.and_then(|history| history.versions.last()).is_some_and(|last| last.run == run);
        if has_version && known.is_some_and(|history| history.left == Left::Busy) {
            return Ok(());
        }
        let (now, mut versions) =
            (self.folders.status(path)?, known.map(|history| history.versions.clone()).unwrap_or_default());
        if let Some(last) = versions.last_mut() {
            last.is_mixed |= !self.is_as_left(path);
        }
        let size = now
            .filter(|now| !has_version && !kind(now).is_dir())
            .map_or(0, |now| now.stx_size.min(now.stx_blocks * 512));
        let has_room = size == 0
            || self.ledger.kept.get(&run).unwrap_or(&0).saturating_add(size) <= self.rules.survey.settings.undo_limit.0;
        if !has_room || self.ledger.histories.len() > MAX_PATHS || self.ledger.length > MAX_LEDGER {
            return if self.ledger.is_full { Ok(()) } else { self.record(&Event::Full) }.and(Err(Errno::DQUOT));
        }
        if !has_version {
            let state = match now {
                None => State::Absent,
                Some(now) if kind(&now).is_dir() => State::Folder { mode: now.stx_mode },
                Some(now) => State::Kept {
                    object: self.vault.add(self.folders.open(path)?, 0o600, None)?.0,
                    mode: now.stx_mode,
                    size,
                },
            };
            versions.push(Version { run, state, is_mixed: false });
        }
        self.record(&Event::History(path.into(), Some(History { versions, left: Left::Busy })))
    }

    /// To be called once the change is over, whether or not it was made.
    pub fn after(&mut self, path: &Path) {
        let (Some(history), Ok(now)) = (self.ledger.histories.get(path), self.folders.status(path)) else { return };
        let event = match (&history.versions[..], left(now.as_ref())) {
            ([Version { state: State::Absent, .. }], Left::Absent) => Event::History(path.into(), None),
            (_, now) if now == history.left => return,
            (_, now) => Event::Left(path.into(), now),
        };
        // If this is lost, the path stays busy, and undo takes whatever is there for the guest's.
        let _ = self.record(&event);
    }

    pub fn around<T>(&mut self, paths: &[impl AsRef<Path>], change: impl FnOnce(&Folders) -> Result<T>) -> Result<T> {
        let begun = paths.iter().map(|path| self.before(path.as_ref())).enumerate().find(|(_, result)| result.is_err());
        let (count, result) = begun.map_or_else(
            || (paths.len(), change(&self.folders)),
            |(count, failed)| (count, failed.and(Err(Errno::IO))),
        );
        paths[..count].iter().for_each(|path| self.after(path.as_ref()));
        result
    }

    /// Replaces or ends the shadow at `path`. Its old object is left in the vault.
    pub fn shadow(&mut self, path: &Path, new: Option<(ShadowKind, Option<Object>)>) -> Result<()> {
        if new.is_some() && self.ledger.length > MAX_LEDGER {
            return Err(Errno::DQUOT);
        }
        let (base, run) = (self.folders.status(path).unwrap_or_default().as_ref().map(Stamp::of), self.ledger.run);
        self.record(&Event::Shadow(path.into(), new.map(|(kind, object)| Shadow { kind, object, base, run })))
    }

    /// The same, and its old object is deleted.
    pub fn replace_shadow(&mut self, path: &Path, new: Option<(ShadowKind, Option<Object>)>) -> Result<()> {
        let old = self.ledger.shadows.get(path).map(|shadow| shadow.object);
        if old.is_some() || new.is_some() {
            self.shadow(path, new)?;
        }
        old.flatten().filter(|old| Some(*old) != new.and_then(|new| new.1)).inspect(|old| self.vault.remove(*old));
        Ok(())
    }

    /// Shows the guest an empty folder at `path`, to mount its own on.
    pub fn add_stub(&mut self, path: &Path) -> Result<()> {
        let object = self.vault.add_stub()?;
        self.replace_shadow(path, Some((ShadowKind::Private, Some(object))))
    }

    /// Drops a path's versions for which `is_dropped` holds.
    pub fn forget(&mut self, path: &Path, is_dropped: impl Fn(&Version) -> bool) -> Result<()> {
        let Some(History { versions, left }) = self.ledger.histories.get(path).cloned() else { return Ok(()) };
        let (dropped, versions): (Vec<_>, Vec<_>) = versions.into_iter().partition(is_dropped);
        if !dropped.is_empty() {
            self.record(&Event::History(path.into(), (!versions.is_empty()).then_some(History { versions, left })))?;
        }
        dropped.iter().for_each(|version| {
            if let State::Kept { object, .. } = version.state {
                self.vault.remove(object)
            }
        });
        Ok(())
    }

    /// Keeps the last run that changed anything, and as many before it as fit in the undo limit.
    pub fn begin_run(&mut self) -> Result<()> {
        let runs = BTreeSet::from_iter(
            self.ledger.histories.values().flat_map(|history| history.versions.iter().map(|version| version.run)),
        );
        let (mut room, mut oldest) = (self.rules.survey.settings.undo_limit.0, runs.last().copied().unwrap_or(0));
        for &run in runs.iter().rev().take(KEPT_RUNS) {
            let Some(rest) = room.checked_sub(self.ledger.kept.get(&run).copied().unwrap_or(0)) else { break };
            (room, oldest) = (rest, run);
        }
        let aged: Vec<Key> = self
            .ledger
            .histories
            .iter()
            .filter(|(_, history)| history.versions.iter().any(|version| version.run < oldest))
            .map(|(path, _)| path.clone())
            .collect();
        aged.iter().try_for_each(|path| self.forget(path, |version| version.run < oldest))?;
        self.record(&Event::Run(self.ledger.run + 1))
    }

    /// Starts a record in `folder` for a copy of the guest. It sees what this one does, and has nothing to undo yet.
    pub fn copy_view(&self, folder: &Path) -> anyhow::Result<()> {
        let mut copy = Self::new(Folders(Vec::new()), Self::files(folder)?)?;
        copy.ledger.append(&Event::Run(self.ledger.run))?;
        copy.ledger.append(&Event::Survey(self.rules.survey.clone().into()))?;
        for (path, shadow) in &self.ledger.shadows {
            shadow.object.map_or(Ok(()), |object| self.vault.copy_to(&copy.vault, object))?;
            copy.ledger.append(&Event::Shadow(path.clone(), Some(*shadow)))?;
        }
        Ok(())
    }

    /// Rewrites the ledger without its past. Only while no file server runs, and with the folder locked.
    pub fn compact(mut self, folder: &Path) -> anyhow::Result<()> {
        let busy: Vec<Key> = self
            .ledger
            .histories
            .iter()
            .filter(|(_, history)| history.left == Left::Busy)
            .map(|(path, _)| path.clone())
            .collect();
        busy.iter().for_each(|path| self.after(path));
        let Ledger { run, histories, shadows, .. } = self.ledger;
        let kept = histories
            .values()
            .flat_map(|history| &history.versions)
            .filter_map(|version| if let State::Kept { object, .. } = version.state { Some(object) } else { None });
        let wanted = BTreeSet::from_iter(kept.chain(shadows.values().filter_map(|shadow| shadow.object)));
        let mut events =
            vec![Event::Version(ledger::VERSION), Event::Run(run), Event::Survey(self.rules.survey.into())];
        events.extend(histories.into_iter().map(|(path, history)| Event::History(path, Some(history))));
        events.extend(shadows.into_iter().map(|(path, shadow)| Event::Shadow(path, Some(shadow))));
        let lines: Vec<String> = events.iter().map(serde_json::to_string).collect::<std::result::Result<_, _>>()?;
        stored::write(&folder.join(LEDGER), (lines.join("\n") + "\n").as_bytes())?;
        let objects = folder
            .join(VAULT)
            .read_dir()?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Object));
        objects.filter(|object| !wanted.contains(object)).for_each(|object| self.vault.remove(object));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_a_ledger_leads_to_its_vault() {
        let fixtures = crate::fixtures::Fixtures::new();
        let files = Journal::files(&fixtures.path("home/sandboxes/demo/changes")).unwrap();
        let Journal { ledger, vault, .. } = Journal::new(Folders(Vec::new()), files).unwrap();
        let text = |object| crate::workspace::folders::content(vault.open(object).unwrap(), 100).unwrap();
        let history = &ledger.histories[Path::new("/srv/demo/project/notes.txt")];
        let State::Kept { object, .. } = history.versions[0].state else { panic!("{history:?}") };
        assert_eq!((ledger.run, text(object)), (1, b"before\n".to_vec()));
        assert!(matches!(history.left, Left::As(_)));
        let hook = ledger.shadows[Path::new("/srv/demo/project/.git/hooks/pre-commit")];
        assert_eq!(
            (hook.kind, text(hook.object.unwrap())),
            (crate::workspace::changes::ShadowKind::Held, b"echo hook\n".to_vec())
        );
    }
}
