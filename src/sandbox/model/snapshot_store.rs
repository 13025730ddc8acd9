//! Snapshots and templates: folders like a sandbox's, which never run.

use super::name::Name;
use super::sandbox::Sandbox;
use super::spec::Spec;
use super::staging_dir;
use super::staging_dir::StagingDir;
use super::store::{Store, entries};
use anyhow::{Context as _, Result, ensure};
use sbx_base::error::{Hinted, hinted};
use sbx_base::home::Home;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone)]
pub struct SnapshotStore {
    /// `snapshot` or `template`.
    pub noun: &'static str,
    folder: PathBuf,
}

/// `label.json`.
#[derive(Serialize, Deserialize)]
pub struct Label {
    pub agent: String,
    /// As [`Spec::recipes`] had them.
    pub kits: std::collections::BTreeMap<String, String>,
    /// The sandbox that it was made from.
    pub source: Name,
    pub created: Timestamp,
    pub has_memory: bool,
    /// Of the kernel and the three disks.
    lengths: [u64; 4],
}

impl Format for Label {
    const VERSION: u32 = 1;
}

pub fn load_label(sandbox: &Sandbox) -> Result<Label> {
    Label::load(&sandbox.label_path())?.context("it has no label.json")
}

fn lengths(sandbox: &Sandbox) -> [u64; 4] {
    let image = sandbox.image();
    [image.kernel(), image.root(), image.layer(), sandbox.disk()]
        .map(|path| path.metadata().map_or(0, |found| found.len()))
}

pub(crate) fn write_label(sandbox: &Sandbox, spec: &Spec, source: &Name) -> Result<()> {
    Label {
        agent: spec.agent.clone(),
        kits: spec.recipes()?,
        source: source.clone(),
        created: Timestamp::now(),
        has_memory: sandbox.is_paused(),
        lengths: lengths(sandbox),
    }
    .save(&sandbox.label_path())
}

pub(crate) fn check_whole(sandbox: &Sandbox) -> Result<()> {
    let label = load_label(sandbox)?;
    ensure!(label.lengths == lengths(sandbox), "one of its disks is cut short or missing");
    if label.has_memory { sandbox.memory_snapshot().read().map(drop) } else { Ok(()) }
}

impl SnapshotStore {
    pub fn snapshots(home: &Home) -> Self {
        Self { noun: "snapshot", folder: home.state.join("snapshots") }
    }

    pub fn templates(home: &Home) -> Self {
        Self { noun: "template", folder: home.state.join("templates") }
    }

    /// It is gone at once, however long the deleting takes.
    pub fn remove(&self, store: &Store, name: &Name) -> Result<()> {
        let saved = self.find(name)?;
        let staging = staging_dir::create(store, name)?;
        Ok(std::fs::rename(saved.folder, staging.sandbox.folder.join("removed"))?)
    }

    /// In order of name.
    pub fn list(&self) -> Result<Vec<Sandbox>> {
        let mut names: Vec<Name> = entries(&self.folder)?.iter().filter_map(|name| name.parse().ok()).collect();
        names.sort();
        Ok(names.iter().filter_map(|name| self.find(name).ok()).collect())
    }

    fn find(&self, name: &Name) -> Result<Sandbox> {
        let item = Some(Sandbox { name: name.clone(), folder: self.folder.join(name.as_str()) })
            .filter(|item| item.folder.is_dir());
        item.ok_or_else(|| hinted(format!("there is no {} named {name}", self.noun), format!("sbx {} ls", self.noun)))
    }

    /// Refuses one that is not whole.
    pub fn get(&self, name: &Name) -> Result<Sandbox> {
        let item = self.find(name)?;
        let noun = self.noun;
        check_whole(&item)
            .with_context(|| format!("cannot use the {noun} {name}"))
            .hint(format!("sbx {noun} rm {name}"))?;
        Ok(item)
    }

    pub(crate) fn check_free(&self, name: &Name) -> Result<()> {
        self.find(name).map_or(Ok(()), |_| Err(self.taken(name)))
    }

    fn taken(&self, name: &Name) -> anyhow::Error {
        hinted(
            format!("there is a {} named {name} already", self.noun),
            format!("another name, or `sbx {} rm {name}`", self.noun),
        )
    }

    pub(crate) fn add(&self, staging: StagingDir) -> Result<()> {
        let name = staging.sandbox.name.clone();
        staging.publish(&self.folder)?.map(drop).ok_or_else(|| self.taken(&name))
    }
}
