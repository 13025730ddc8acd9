//! Memory snapshots: a guest's RAM, its VM's state and its file server's, in a folder that is whole or not there.

use crate::file_ops::{delete_or_warn, sync_parent};
use anyhow::{Context as _, Result, bail, ensure};
use sbx_base::error::causes;
use sbx_base::hash::sha256;
use sbx_base::versioned_file::Format;
use sbx_host::sparse;
use sbx_protocol::resync::Token;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// What must match for a memory snapshot to be restored. Each key names its part in the error for a mismatch.
pub type CompatKey = BTreeMap<String, String>;

/// The folder of a snapshot on disk, which need not exist.
#[derive(Clone)]
pub struct MemorySnapshot(pub PathBuf);

/// All the state of a guest whose vCPUs are paused, but for its disk.
pub struct VmSnapshot {
    pub ram: File,
    pub vmm_state: Vec<u8>,
    pub file_server_state: Vec<u8>,
    pub token: Token,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(rename = "fit")]
    compat_key: CompatKey,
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

impl MemorySnapshot {
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    fn manifest(&self) -> Result<Manifest> {
        Manifest::load(&self.0.join("memory.json"))?.context("it has no memory.json")
    }

    pub fn compat_key(&self) -> Result<CompatKey> {
        Ok(self.manifest()?.compat_key)
    }

    pub fn write(&self, compat_key: CompatKey, vm_snapshot: &VmSnapshot) -> Result<()> {
        self.write_with(compat_key, vm_snapshot, |_| Ok(()))
    }

    /// `more` adds files to its folder.
    pub fn write_with(
        &self,
        compat_key: CompatKey,
        VmSnapshot { ram, vmm_state, file_server_state, token }: &VmSnapshot,
        more: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let staging = self.0.with_extension("unfinished");
        delete_or_warn(&staging);
        let fill = || {
            sbx_base::home::create_private(&staging)?;
            sparse::copy_without_zeros(ram, &staging.join("ram")).context("cannot save the guest's memory")?;
            sbx_base::versioned_file::write(&staging.join("machine"), vmm_state)
                .and(sbx_base::versioned_file::write(&staging.join("files"), file_server_state))?;
            more(&staging)?;
            let digests = [vmm_state, file_server_state].map(|bytes| sha256(bytes));
            Manifest { compat_key, token: *token, ram_size: ram.metadata()?.len(), digests }
                .save(&staging.join("memory.json"))?;
            fs::rename(&staging, &self.0)?;
            // A guest that goes on running must not leave a snapshot behind.
            sync_parent(&self.0).inspect_err(|_| self.discard_or_warn())
        };
        fill().inspect_err(|_| delete_or_warn(&staging))
    }

    /// Fails if a part of it is damaged or cut short.
    pub fn read(&self) -> Result<VmSnapshot> {
        let Manifest { token, ram_size, digests, .. } = self.manifest()?;
        let ram = File::open(self.0.join("ram"))?;
        let vmm_state = fs::read(self.0.join("machine"))?;
        let file_server_state = fs::read(self.0.join("files"))?;
        ensure!(
            ram.metadata()?.len() == ram_size && [&vmm_state, &file_server_state].map(|bytes| sha256(bytes)) == digests,
            "its saved memory is cut short or damaged"
        );
        Ok(VmSnapshot { ram, vmm_state, file_server_state, token })
    }

    /// Fails unless the snapshot was saved from a VM with this `compat_key`, and names what differs.
    pub fn check_compatible(&self, compat_key: &CompatKey) -> Result<()> {
        let saved = self.compat_key()?;
        if let Some((what, _)) = compat_key.iter().find(|(what, now)| saved.get(*what) != Some(now)) {
            bail!("it was saved with another {what}");
        }
        Ok(())
    }

    /// Fails if the snapshot is incompatible, damaged or cut short.
    pub fn read_compatible(&self, compat_key: &CompatKey) -> Result<VmSnapshot> {
        self.check_compatible(compat_key)?;
        self.read()
    }

    pub fn copy_to(&self, target: &Self) -> Result<()> {
        target.write(self.compat_key()?, &self.read()?)
    }

    /// Once its guest has run on, a snapshot no longer matches the disk. So this is durable when it returns.
    pub fn discard(&self) -> Result<()> {
        let spent = self.0.with_extension("spent");
        delete_or_warn(&spent);
        if self.exists() {
            match fs::rename(&self.0, &spent) {
                // A `stop` and a resume may both be at it.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                other => other.with_context(|| format!("cannot remove {}", self.0.display()))?,
            }
            sync_parent(&spent)?;
            delete_or_warn(&spent);
        }
        Ok(())
    }

    pub fn discard_or_warn(&self) {
        if let Err(error) = self.discard() {
            tracing::warn!("cannot discard a memory snapshot: {}", causes(&error));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(cpu: &str) -> CompatKey {
        CompatKey::from([("processor".into(), cpu.into())])
    }

    fn saved_in(folder: &Path) -> MemorySnapshot {
        let memory = MemorySnapshot(folder.join("memory"));
        let ram = in_memory(&[7; 9000]).unwrap();
        memory
            .write(
                key("a"),
                &VmSnapshot { ram, vmm_state: "mm".into(), file_server_state: "ff".into(), token: [1; 16] },
            )
            .unwrap();
        memory
    }

    #[test]
    fn a_snapshot_is_read_only_with_the_key_that_it_was_saved_with() {
        let folder = tempfile::tempdir().unwrap();
        let memory = saved_in(folder.path());
        assert_eq!(memory.read_compatible(&key("a")).unwrap().vmm_state, b"mm");
        assert_eq!(memory.read_compatible(&key("b")).err().unwrap().to_string(), "it was saved with another processor");
    }

    #[test]
    fn a_snapshot_that_is_cut_short_is_refused_and_can_be_discarded() {
        let folder = tempfile::tempdir().unwrap();
        for part in ["ram", "machine", "files", "memory.json"] {
            let memory = saved_in(folder.path());
            File::options().write(true).open(memory.0.join(part)).unwrap().set_len(1).unwrap();
            assert!(memory.read_compatible(&key("a")).is_err(), "{part}");
            memory.discard().unwrap();
            assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        }
    }

    #[test]
    fn the_fixture_of_a_memory_opens() {
        let fixtures = sbx_testing::Fixtures::new();
        let memory = crate::stored_formats::fixture_sandbox(&fixtures, "demo").memory_snapshot();
        let vm_snapshot = memory
            .read_compatible(&CompatKey::from([("image".into(), "05600d97d0faeb5a9cb99d7bf210f620".into())]))
            .unwrap();
        assert_eq!(
            (&vm_snapshot.vmm_state[..4], vm_snapshot.token[0], vm_snapshot.file_server_state[0]),
            (&b"QEVM"[..], 250, b'{')
        );
    }
}
