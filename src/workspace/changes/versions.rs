//! Every old version that is kept, whatever replaced it, and the way to bring one back.

use super::entry::Entry;
use super::git::Objects;
use super::opened::sha256;
use super::plan::{Plan, Plans};
use super::report::is_chosen;
use super::state::{Author, Blob, Place, ReplacedBy, Version};
use super::{Changes, Recorder};
use crate::changes::outcome::Conflict;
use crate::copy::{Durability, Source, land_from};
use crate::guard::git_file::{GitFile, classify};
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use anyhow::{Context, Result};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_base::time::Timestamp;
use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub struct KeptVersion {
    /// It stays the same for as long as the version is kept.
    pub id: String,
    pub path: PathBuf,
    pub run: u64,
    pub time: Timestamp,
    pub replaced_by: ReplacedBy,
    pub bytes: u64,
    /// It is only the end of the file, which was cut off at this length.
    pub offset: Option<u64>,
    entry: Entry,
}

impl KeptVersion {
    /// If it is of a git ref.
    pub fn ref_value(&self) -> Option<&str> {
        self.entry.ref_value()
    }
}

impl Recorder {
    fn kept_version(&self, version: &Version) -> Option<KeptVersion> {
        let Version { path, state, run, time, replaced_by, offset, backup_of } = version;
        if let Some(Blob { place: Place::Vault { .. }, author: Author::User | Author::Fixed }) =
            backup_of.and_then(|id| self.blob(id))
        {
            return None;
        }
        let is_worth_listing = match classify(&self.rules, path) {
            Some((
                _,
                GitFile::Object | GitFile::Cache | GitFile::Operation | GitFile::PackedRefs | GitFile::Reftable,
            )) => false,
            Some((_, GitFile::Reflog)) => path.ends_with("stash"),
            _ => true,
        };
        let entry = Entry::from(state);
        let name = match entry.kept() {
            // It was only moved or given another mode, and is still there.
            Some(content)
                if matches!(
                    self.blob(content.blob)?,
                    Blob { place: Place::Share(..), author: Author::User | Author::UserSince }
                ) =>
            {
                return None;
            }
            Some(content) => format!("{} {}", content.blob.0, content.size),
            None => entry.ref_value()?.into(),
        };
        let bytes = self.size(path, &entry).filter(|_| is_worth_listing && self.is_available(&entry))?;
        let id = sha256(&[path.as_os_str().as_bytes(), b"\0", name.as_bytes()].concat()).to_string()[..10].into();
        Some(KeptVersion {
            id,
            path: path.0.clone(),
            run: *run,
            time: *time,
            replaced_by: *replaced_by,
            bytes,
            offset: *offset,
            entry,
        })
    }
}

impl Changes {
    /// Those at or beneath `paths`, or all if there are none. By path, and then oldest first.
    pub fn versions(&self, paths: &[PathBuf]) -> Vec<KeptVersion> {
        let recorder = &self.recorder;
        let mut all = recorder.event_log.versions.clone();
        for (path, steps) in recorder.event_log.steps.iter().filter(|(path, _)| is_chosen(path, paths)) {
            all.extend(steps.iter().filter(|step| step.before != step.after || step.is_open).map(|step| Version {
                path: path.clone(),
                state: step.before.clone(),
                run: step.run,
                time: step.time,
                replaced_by: ReplacedBy::Agent,
                offset: None,
                backup_of: None,
            }));
        }
        all.sort_by(|a, b| (&a.path, a.time).cmp(&(&b.path, b.time)));
        let mut seen = HashSet::new();
        let chosen = all.iter().filter(|version| is_chosen(&version.path, paths));
        chosen
            .filter_map(|version| recorder.kept_version(version))
            .filter(|version| seen.insert(version.id.clone()))
            .collect()
    }

    /// Writes a version to a file that does not exist yet.
    pub fn export(&self, version: &KeptVersion, file: &Path, progress: &dyn Progress) -> Result<()> {
        if file.symlink_metadata().is_ok() {
            return Err(hinted(format!("{} exists already", file.display()), "a name that is not taken"));
        }
        let write = || {
            let file = std::path::absolute(file)?;
            let folders = RootedDirs::at(file.parent().unwrap_or(&file))?;
            let recorder = &self.recorder;
            let mode = version.entry.mode().unwrap_or(0) & 0o777 | 0o600;
            let _step = progress.wait("Copying");
            match version.entry.body() {
                Some(body) => land_from(
                    &folders,
                    &file,
                    &recorder.open_body(&version.path, body)?.source(None),
                    mode,
                    Durability::Synced,
                )?,
                None => land_from(
                    &folders,
                    &file,
                    &Source::Bytes(&recorder.read(&version.path, &version.entry, 0)?),
                    mode,
                    Durability::Synced,
                )?,
            }
            std::io::Result::Ok(())
        };
        write().with_context(|| format!("cannot write {}", file.display()))
    }

    /// Puts a version back at its path. What is there becomes a version itself.
    pub fn restore(&mut self, version: &KeptVersion, progress: &dyn Progress) -> Result<Option<Conflict>> {
        self.edit(|recorder| {
            let path = &*version.path;
            let now = match recorder.present(path) {
                _ if version.offset.is_some() => Err(Conflict::Failed("only the end of that version is kept".into())),
                _ if version.replaced_by == ReplacedBy::Dropped => {
                    Err(Conflict::Failed("it is the agent's and was held, so read it first".into()))
                }
                _ if recorder.folders.root_of(path).is_none() => Err(Conflict::Failed("its folder is gone".into())),
                Ok(now) if now.is_folder() => Err(Conflict::Failed("you have a folder there".into())),
                other => other.map_err(Conflict::from),
            };
            let now = match now {
                Ok(now) => now,
                Err(conflict) => return Ok(Some(conflict)),
            };
            if let Some((value, (git, _))) = version.ref_value().zip(classify(&recorder.rules, path))
                && !Objects::open(recorder, git).is_some_and(|mut objects| objects.can_be_named(value))
            {
                return Ok(Some(Conflict::Pruned));
            }
            if recorder.is_same(path, &now, &version.entry) {
                return Ok(None);
            }
            recorder.sweep([path]);
            let plan = Plan { wanted: version.entry.clone(), ..Plan::new(now, Vec::new()) };
            let mut plans = Plans::from([(PathKey::from(path), plan)]);
            recorder.carry_out(&mut plans, progress)?;
            Ok(plans.into_values().find_map(|plan| plan.conflict))
        })
    }
}
