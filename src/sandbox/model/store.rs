//! The folder of sandboxes. One appears and disappears by a rename, so none is ever half there.

use super::name::Name;
use super::sandbox::Sandbox;
use super::trash_entry::TrashEntry;
use crate::file_ops::delete_or_warn;
use anyhow::{Context as _, Result};
use sbx_audit::Event;
use sbx_base::error::causes;
use sbx_base::error::hinted;
use sbx_base::home::{self, Home};
use sbx_base::versioned_file;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub(crate) const UNFINISHED: &str = ".new";
/// The logs of this many removed sandboxes are kept.
const KEPT_LOGS: usize = 50;

#[derive(Clone)]
pub struct Store {
    pub(crate) folder: PathBuf,
    pub(crate) logs: PathBuf,
    pub(crate) staging_folder: PathBuf,
    pub(crate) trash_folder: PathBuf,
    pub(crate) home: Home,
    pub audit: sbx_audit::Log,
}

/// The right to add a sandbox or change its spec.
pub(crate) struct Locked<'a> {
    store: &'a Store,
    _lock: File,
}

pub(crate) fn entries(folder: &Path) -> Result<Vec<String>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        other => {
            let entries = other.with_context(|| format!("cannot read {}", folder.display()))?;
            Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
        }
    }
}

impl Locked<'_> {
    /// `fill` makes its files, in a folder that nobody else looks at.
    pub(crate) fn add<T>(&self, name: &Name, fill: impl FnOnce(&Sandbox) -> Result<T>) -> Result<(Sandbox, T)> {
        let staging = Sandbox { name: name.clone(), folder: self.store.folder.join(UNFINISHED) };
        delete_or_warn(&staging.folder);
        home::create_private(&staging.folder)?;
        let made = fill(&staging).and_then(|result| {
            fs::rename(&staging.folder, self.store.folder.join(name.as_str()))
                .with_context(|| format!("cannot create {name}"))?;
            Ok((self.store.get(name)?, result))
        });
        made.inspect_err(|_| delete_or_warn(&staging.folder))
    }
}

impl Store {
    pub fn new(home: &Home) -> Self {
        Self {
            folder: home.state.join("sandboxes"),
            logs: home.state.join("logs"),
            staging_folder: home.state.join("drafts"),
            trash_folder: home.state.join(super::sandbox::TRASH_FOLDER),
            home: home.clone(),
            audit: sbx_audit::Log::new(home),
        }
    }

    /// Audits what has happened to a sandbox already, and so cannot be refused. Its next start reports a broken log.
    pub(crate) fn note(&self, name: &Name, event: Event) {
        if let Err(error) = self.audit.append(name.as_str(), &[event]) {
            tracing::warn!("cannot write to the audit log of {name}: {}", causes(&error));
        }
    }

    pub fn find(&self, name: &Name) -> Option<Sandbox> {
        let folder = Some(self.folder.join(name.as_str())).filter(|folder| folder.is_dir())?;
        // APFS ignores case, and a sandbox must keep the one spelling that its audit log and git remote have.
        let stored = || folder.canonicalize().ok()?.file_name()?.to_str()?.parse::<Name>().ok();
        let respelt = cfg!(target_os = "macos").then(stored).flatten();
        let name = respelt.filter(|stored| stored.as_str().eq_ignore_ascii_case(name.as_str())).unwrap_or(name.clone());
        Some(Sandbox { folder: self.folder.join(name.as_str()), name })
    }

    pub fn get(&self, name: &Name) -> Result<Sandbox> {
        self.find(name).ok_or_else(|| {
            let all = self.list().unwrap_or_default();
            if self.find_trashed(name).is_ok_and(|entry| entry.is_some()) {
                return hinted(format!("there is no sandbox named {name}: it was removed"), "sbx trash ls");
            }
            let meant = sbx_base::text::near_miss(name.as_str(), all.iter().map(|sandbox| sandbox.name.as_str()));
            hinted(format!("there is no sandbox named {name}"), meant.unwrap_or("sbx ls"))
        })
    }

    /// In order of name.
    pub fn list(&self) -> Result<Vec<Sandbox>> {
        let mut names: Vec<Name> = entries(&self.folder)?.iter().filter_map(|name| name.parse().ok()).collect();
        names.sort();
        Ok(names.iter().filter_map(|name| self.find(name)).collect())
    }

    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        Ok(Locked { store: self, _lock: versioned_file::lock_folder(&self.folder, || ())? })
    }

    /// Keeps the network log and the system log of a sandbox that is removed, and drops the oldest.
    pub(crate) fn keep_logs(&self, gone: &Sandbox) -> Result<()> {
        home::create_private(&self.logs)?;
        for (log, extension) in [(gone.log_path(), "json"), (gone.system_log_path(), "log")] {
            match fs::rename(log, self.logs.join(format!("{}.{extension}", gone.name))) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                moved => moved?,
            }
            self.kept_logs(extension)?.iter().skip(KEPT_LOGS).try_for_each(fs::remove_file)?;
        }
        Ok(())
    }

    /// The logs of one kind that removed sandboxes have left, the newest first.
    pub(crate) fn kept_logs(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let mut kept = Vec::from_iter(entries(&self.logs)?.iter().map(|name| self.logs.join(name)));
        kept.retain(|path| path.extension().is_some_and(|found| found == extension));
        kept.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().and_then(|found| found.modified()).ok()));
        Ok(kept)
    }

    /// The system log of the sandbox of this name, or else of the last one that had the name.
    pub fn system_log_path(&self, name: &Name) -> Result<PathBuf> {
        let kept = self.logs.join(format!("{name}.log"));
        if self.find(name).is_none() && kept.exists() {
            return Ok(kept);
        }
        Ok(self.get(name)?.system_log_path())
    }

    /// The names that have a network log: those of the sandboxes, and of the last that were removed.
    pub fn logged_names(&self) -> Result<Vec<Name>> {
        let mut names: Vec<Name> =
            entries(&self.logs)?.iter().filter_map(|file| file.strip_suffix(".json")?.parse().ok()).collect();
        names.extend(self.list()?.into_iter().map(|sandbox| sandbox.name));
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// The newest first.
    pub fn trashed(&self) -> Result<Vec<TrashEntry>> {
        let names = entries(&self.trash_folder)?;
        let mut all = Vec::from_iter(names.iter().filter_map(|name| TrashEntry::parse(&self.trash_folder, name)));
        all.sort_by_key(|entry| std::cmp::Reverse(entry.millis));
        Ok(all)
    }

    /// The newest entry of this name, or else the one with this id.
    pub fn find_trashed(&self, name: &Name) -> Result<Option<TrashEntry>> {
        let (named, others): (Vec<_>, Vec<_>) =
            self.trashed()?.into_iter().partition(|entry| entry.sandbox.name == *name);
        Ok(named.into_iter().next().or_else(|| others.into_iter().find(|entry| entry.id() == name.as_str())))
    }

    /// The newest entry that had this sandbox's name before it. It may be live, or in the trash itself.
    pub fn predecessor(&self, sandbox: &Sandbox) -> Result<Option<TrashEntry>> {
        let mut named = self.trashed()?.into_iter().filter(|entry| entry.sandbox.name == sandbox.name);
        if sandbox.is_removed() {
            named.find(|entry| entry.sandbox.folder == sandbox.folder);
        }
        Ok(named.next())
    }

    /// The live sandbox of this name, or else what [`Self::find_trashed`] finds.
    pub fn get_or_removed(&self, name: &Name) -> Result<Sandbox> {
        if self.find(name).is_none()
            && let Some(entry) = self.find_trashed(name)?
        {
            return Ok(entry.sandbox);
        }
        self.get(name)
    }
}
