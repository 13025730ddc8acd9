//! A guest's saved memory: its RAM, its VM's state and its file server's, in a folder that is whole or not there.

use anyhow::{Context as _, Result, bail, ensure};
use sbx_base::hash::sha256;
use sbx_base::versioned_file::Format;
use sbx_host::sparse;
use sbx_protocol::resync::Token;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// All that must be as it was for a memory to be of use, by what the user would call it.
pub type CompatKey = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Memory(pub PathBuf);

/// All of a guest that is held still, but for its disk.
pub struct VmSnapshot {
    pub ram: File,
    pub machine: Vec<u8>,
    pub files: Vec<u8>,
    pub token: Token,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    fit: CompatKey,
    token: Token,
    ram_size: u64,
    /// Of `machine` and `files`.
    digests: [String; 2],
}

impl Format for Manifest {
    const VERSION: u32 = 1;
}

/// A file in memory, for another process to read.
pub fn in_memory(content: &[u8]) -> Result<File> {
    Ok(sbx_host::memory::file("sbx-state", content)?)
}

pub fn sync_parent(path: &Path) -> Result<()> {
    Ok(File::open(path.parent().context("it has no folder")?)?.sync_all()?)
}

impl Memory {
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    fn manifest(&self) -> Result<Manifest> {
        Manifest::load(&self.0.join("memory.json"))?.context("it has no memory.json")
    }

    pub fn fit(&self) -> Result<CompatKey> {
        Ok(self.manifest()?.fit)
    }

    pub fn write(&self, fit: CompatKey, still: &VmSnapshot) -> Result<()> {
        self.write_with(fit, still, |_| Ok(()))
    }

    /// `more` adds files to its folder.
    pub fn write_with(
        &self,
        fit: CompatKey,
        VmSnapshot { ram, machine, files, token }: &VmSnapshot,
        more: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let staging = self.0.with_extension("unfinished");
        let _ = fs::remove_dir_all(&staging);
        let fill = || {
            sbx_base::home::create_private(&staging)?;
            sparse::squeeze(ram, &staging.join("ram")).context("cannot save the guest's memory")?;
            sbx_base::versioned_file::write(&staging.join("machine"), machine)
                .and(sbx_base::versioned_file::write(&staging.join("files"), files))?;
            more(&staging)?;
            let digests = [machine, files].map(|bytes| sha256(bytes));
            Manifest { fit, token: *token, ram_size: ram.metadata()?.len(), digests }
                .save(&staging.join("memory.json"))?;
            fs::rename(&staging, &self.0)?;
            // A guest that goes on running must not leave a memory behind.
            sync_parent(&self.0).inspect_err(|_| drop(self.discard()))
        };
        fill().inspect_err(|_| drop(fs::remove_dir_all(&staging)))
    }

    /// Fails if a part of it is damaged or cut short.
    pub fn read(&self) -> Result<VmSnapshot> {
        let Manifest { token, ram_size, digests, .. } = self.manifest()?;
        let (ram, machine, files) =
            (File::open(self.0.join("ram"))?, fs::read(self.0.join("machine"))?, fs::read(self.0.join("files"))?);
        ensure!(
            ram.metadata()?.len() == ram_size && [&machine, &files].map(|bytes| sha256(bytes)) == digests,
            "its saved memory is cut short or damaged"
        );
        Ok(VmSnapshot { ram, machine, files, token })
    }

    /// The same, if it was saved from a machine like this.
    pub fn read_for(&self, fit: &CompatKey) -> Result<VmSnapshot> {
        let saved = self.fit()?;
        if let Some((what, _)) = fit.iter().find(|(what, now)| saved.get(*what) != Some(now)) {
            bail!("it was saved with another {what}");
        }
        self.read()
    }

    pub fn copy_to(&self, target: &Self) -> Result<()> {
        target.write(self.fit()?, &self.read()?)
    }

    /// Once its guest has run on, it no longer fits the disk. So this must have lasted before that.
    pub fn discard(&self) -> Result<()> {
        let spent = self.0.with_extension("spent");
        let _ = fs::remove_dir_all(&spent);
        if self.exists() {
            match fs::rename(&self.0, &spent) {
                // A `stop` and a resume may both be at it.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                other => other.with_context(|| format!("cannot remove {}", self.0.display()))?,
            }
            sync_parent(&spent)?;
            let _ = fs::remove_dir_all(spent);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memory_that_is_foreign_or_cut_short_is_refused() {
        let (folder, fit) =
            (tempfile::tempdir().unwrap(), |name: &str| CompatKey::from([("processor".into(), name.into())]));
        for part in ["ram", "machine", "files", "memory.json"] {
            let memory = Memory(folder.path().join("memory"));
            memory
                .write(
                    fit("a"),
                    &VmSnapshot {
                        ram: in_memory(&[7; 9000]).unwrap(),
                        machine: "mm".into(),
                        files: "ff".into(),
                        token: [1; 16],
                    },
                )
                .unwrap();
            assert_eq!(memory.read_for(&fit("a")).unwrap().machine, b"mm");
            assert_eq!(memory.read_for(&fit("b")).err().unwrap().to_string(), "it was saved with another processor");
            File::options().write(true).open(memory.0.join(part)).unwrap().set_len(1).unwrap();
            assert!(memory.read_for(&fit("a")).is_err(), "{part}");
            memory.discard().unwrap();
            assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        }
    }

    #[test]
    fn the_fixture_of_a_memory_opens() {
        let fixtures = sbx_testing::Fixtures::new();
        let memory = crate::stored_formats::fixture_sandbox(&fixtures, "demo").memory();
        let still =
            memory.read_for(&CompatKey::from([("image".into(), "05600d97d0faeb5a9cb99d7bf210f620".into())])).unwrap();
        assert_eq!((&still.machine[..4], still.token[0], still.files[0]), (&b"QEVM"[..], 250, b'{'));
    }
}
