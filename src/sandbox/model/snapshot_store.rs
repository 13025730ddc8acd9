//! Snapshots and templates: folders like a sandbox's, which never run.

use super::staging_dir::StagingDir;
use super::store::entries;
use crate::{Environment, Name, Sandbox};
use anyhow::{Context, Result, ensure};
use sbx_base::error::{Hinted, hinted};
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

pub struct Shelf {
    /// `snapshot` or `template`.
    pub noun: &'static str,
    folder: PathBuf,
}

/// `label.json`.
#[derive(Serialize, Deserialize)]
pub struct Label {
    pub agent: String,
    /// As [`Spec::recipes`] had them.
    #[serde(default)]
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

impl Sandbox {
    pub(crate) fn label_path(&self) -> PathBuf {
        self.folder.join("label.json")
    }

    pub fn label(&self) -> Result<Label> {
        Label::load(&self.label_path())?.context("it has no label.json")
    }

    fn lengths(&self) -> [u64; 4] {
        let image = self.image();
        [image.kernel(), image.root(), image.layer(), self.disk()]
            .map(|path| path.metadata().map_or(0, |found| found.len()))
    }

    pub(crate) fn write_label(&self, spec: &crate::Spec, source: &Name) -> Result<()> {
        Label {
            agent: spec.agent.clone(),
            kits: spec.recipes()?,
            source: source.clone(),
            created: Timestamp::now(),
            has_memory: self.is_paused(),
            lengths: self.lengths(),
        }
        .save(&self.label_path())
    }

    pub(crate) fn check_whole(&self) -> Result<()> {
        let label = self.label()?;
        ensure!(label.lengths == self.lengths(), "one of its disks is cut short or missing");
        if label.has_memory { self.memory().read().map(drop) } else { Ok(()) }
    }
}

impl Shelf {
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
        let (item, noun) = (self.find(name)?, self.noun);
        item.check_whole()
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

    pub(crate) fn add(&self, draft: StagingDir) -> Result<()> {
        let name = draft.sandbox.name.clone();
        draft.publish(&self.folder)?.map(drop).ok_or_else(|| self.taken(&name))
    }
}

impl Environment<'_> {
    pub fn snapshots(&self) -> Shelf {
        Shelf { noun: "snapshot", folder: self.home.state.join("snapshots") }
    }

    pub fn templates(&self) -> Shelf {
        Shelf { noun: "template", folder: self.home.state.join("templates") }
    }

    /// It is gone at once, however long the deleting takes.
    pub fn take_off(&self, shelf: &Shelf, name: &Name) -> Result<()> {
        Ok(std::fs::rename(shelf.find(name)?.folder, self.store.draft(name)?.sandbox.folder.join("removed"))?)
    }
}
