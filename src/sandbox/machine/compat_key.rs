//! Computes the [`CompatKey`] of a VM. Its keys and values are stored in `memory.json`, so their wording is fixed.

use super::boot::VmConfig;
use super::memory_snapshot::CompatKey;
use anyhow::Result;
use sbx_base::hash::sha256;
use sbx_image::initramfs;

pub const BUILD: &str = "build of sbx";
pub const IMAGE: &str = "image";

impl VmConfig<'_> {
    /// What every memory snapshot depends on.
    pub fn base_compat_key(&self) -> Result<CompatKey> {
        let sizes = self.disk_paths().map(|(path, _)| path.metadata().map(|found| found.len()).ok());
        let parts = [
            (BUILD, initramfs::build_id()?),
            ("processor", sha256(sbx_host::system::Cpu::of_host().unwrap_or_default().identity.as_bytes())),
            ("back end", format!("{} {}", self.engine.kind().name(), self.engine.version())),
            ("size", format!("{} {} {sizes:?}", self.size.cpus, self.size.memory)),
            (IMAGE, self.image.manifest()?.id),
        ];
        Ok(parts.into_iter().map(|(what, value)| (what.into(), value)).collect())
    }

    /// What a paused sandbox's memory snapshot depends on.
    pub fn compat_key(&self) -> Result<CompatKey> {
        let places = Vec::from_iter(self.shares.iter().map(|share| (&share.target, share.read_only)));
        Ok(self.base_compat_key()?.into_iter().chain([("set of folders".into(), format!("{places:?}"))]).collect())
    }
}
