//! The folder of sandboxes. One appears and disappears by a rename, so none is ever half there.

use crate::machine::memory_snapshot::Memory;
use crate::{Name, Spec};
use anyhow::{Context, Result};
use sbx_audit::Event;
use sbx_base::error::hinted;
use sbx_base::home::{self, Home};
use sbx_base::versioned_file::{self, Format};
use sbx_image::Base;
use sbx_proxy::Summary;
use sbx_workspace::clone::Repository;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub(crate) const UNFINISHED: &str = ".new";
/// The network logs of this many removed sandboxes are kept.
const KEPT_LOGS: usize = 50;

#[derive(Clone, Debug)]
pub struct Sandbox {
    pub name: Name,
    pub folder: PathBuf,
}

impl Sandbox {
    pub(crate) fn spec_path(&self) -> PathBuf {
        self.folder.join("sandbox.json")
    }

    pub fn spec(&self) -> Result<Spec> {
        let missing = || hinted(format!("{} is missing", self.spec_path().display()), format!("sbx rm {}", self.name));
        Spec::load(&self.spec_path())?.ok_or_else(missing)
    }

    pub fn policy_path(&self) -> PathBuf {
        self.folder.join("policy.toml")
    }

    pub(crate) fn log_path(&self) -> PathBuf {
        self.folder.join("network.json")
    }

    pub fn console_path(&self) -> PathBuf {
        self.folder.join("console.log")
    }

    pub(crate) fn disk(&self) -> PathBuf {
        self.folder.join("disk.ext4")
    }

    /// It is there until the sandbox has run, if its disk is the usual empty one. Only the disk's length counts till then.
    pub(crate) fn unused_mark(&self) -> PathBuf {
        self.folder.join("unused")
    }

    /// Gives an unused disk its empty file system, for good.
    pub(crate) fn settle_disk(&self) -> Result<()> {
        if self.unused_mark().exists() {
            let disk = crate::machine::boot::open(&self.disk(), true)?;
            sbx_host::sparse::overwrite(&File::open(self.image().blank())?, &disk)?;
            disk.sync_all().and_then(|()| fs::remove_file(self.unused_mark()))?;
        }
        Ok(())
    }

    /// It is there while the sandbox is paused.
    pub(crate) fn memory(&self) -> Memory {
        Memory(self.folder.join("memory"))
    }

    pub fn image(&self) -> Base {
        Base(self.folder.join("image"))
    }

    /// The command that made an ephemeral sandbox holds a lock on this for as long as it runs.
    pub(crate) fn owner_path(&self) -> PathBuf {
        self.folder.join("owner.lock")
    }

    pub(crate) fn own(&self) -> Result<File> {
        let owner = File::create(self.owner_path())?;
        Ok(owner.lock().map(|()| owner)?)
    }

    /// Makes an ephemeral or a leased sandbox an ordinary one.
    pub fn keep(&self) -> Result<()> {
        fs::remove_file(self.owner_path()).or_else(|_| fs::remove_file(self.lease_path()))?;
        Spec { ephemeral: false, ..self.spec()? }.save(&self.spec_path())
    }

    /// Takes its remote out of the repository that it was cloned from, if that is still there.
    pub(crate) fn unlink(&self) -> Option<()> {
        let spec = self.spec().ok().filter(|_| self.cloned_mark().exists())?;
        Repository::open(&spec.clone?.parts().first()?.host).ok()?.set_remote(&self.remote(), None).ok()
    }
}

pub struct Store {
    pub(crate) folder: PathBuf,
    logs: PathBuf,
    pub(crate) drafts: PathBuf,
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

impl Store {
    pub fn new(home: &Home) -> Self {
        Self {
            folder: home.state.join("sandboxes"),
            logs: home.state.join("logs"),
            drafts: home.state.join("drafts"),
            trash_folder: home.state.join(crate::removal::trash::FOLDER),
            home: home.clone(),
            audit: sbx_audit::Log::new(home),
        }
    }

    /// For what has happened to a sandbox, and cannot be refused for want of a log. Its next start reports that.
    pub(crate) fn note(&self, name: &Name, event: Event) {
        let _ = self.audit.append(name.as_str(), &[event]);
    }

    pub fn find(&self, name: &Name) -> Option<Sandbox> {
        Some(Sandbox { name: name.clone(), folder: self.folder.join(name.as_str()) })
            .filter(|found| found.folder.is_dir())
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

    /// After a change of rules or secrets. It returns once running sandboxes have cut what they no longer allow.
    pub fn announce_change(&self) {
        // The change has been made, and a supervisor that is not told finds it by its next request.
        let all = self.list().unwrap_or_default();
        std::thread::scope(|scope| {
            all.iter().filter(|sandbox| sandbox.is_running()).for_each(|sandbox| drop(scope.spawn(|| sandbox.status())))
        });
    }

    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        Ok(Locked { store: self, _lock: versioned_file::lock_folder(&self.folder, || ())? })
    }

    pub(crate) fn keep_log(&self, gone: &Sandbox) -> Result<()> {
        home::create_private(&self.logs)?;
        fs::rename(gone.log_path(), self.logs.join(format!("{}.json", gone.name)))?;
        let mut logs: Vec<PathBuf> = entries(&self.logs)?.iter().map(|name| self.logs.join(name)).collect();
        logs.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().and_then(|found| found.modified()).ok()));
        Ok(logs.iter().skip(KEPT_LOGS).try_for_each(fs::remove_file)?)
    }

    /// What the sandbox of this name asked for, or else the last one that had the name.
    pub fn network_log(&self, name: &Name) -> Result<Summary> {
        if self.find(name).is_none()
            && let Some(kept) = Summary::load(&self.logs.join(format!("{name}.json")))?
        {
            return Ok(kept);
        }
        let sandbox = self.get(name)?;
        // Asking makes a running one write out its latest.
        sandbox.attached();
        Ok(Summary::load(&sandbox.log_path())?.unwrap_or_default())
    }

    /// The names that [`Self::network_log`] knows.
    pub fn logged_names(&self) -> Result<Vec<Name>> {
        let mut names: Vec<Name> =
            entries(&self.logs)?.iter().filter_map(|file| file.strip_suffix(".json")?.parse().ok()).collect();
        names.extend(self.list()?.into_iter().map(|sandbox| sandbox.name));
        names.sort();
        names.dedup();
        Ok(names)
    }
}

impl Locked<'_> {
    /// `fill` makes its files, in a folder that nobody else looks at.
    pub(crate) fn add<T>(&self, name: &Name, fill: impl FnOnce(&Sandbox) -> Result<T>) -> Result<(Sandbox, T)> {
        let draft = Sandbox { name: name.clone(), folder: self.store.folder.join(UNFINISHED) };
        let _ = fs::remove_dir_all(&draft.folder);
        home::create_private(&draft.folder)?;
        let made = fill(&draft).and_then(|result| {
            fs::rename(&draft.folder, self.store.folder.join(name.as_str()))
                .with_context(|| format!("cannot create {name}"))?;
            Ok((self.store.get(name)?, result))
        });
        made.inspect_err(|_| drop(fs::remove_dir_all(&draft.folder)))
    }
}
