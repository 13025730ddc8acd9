//! The files that hold a guest's RAM while it runs, is saved or is restored, for each [`RamMode`].

use anyhow::Result;
use sbx_base::disk_reserve;
use sbx_base::size::Size;
use sbx_host::sparse;
use sbx_vmm::RamMode;
use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

pub struct GuestRam {
    mode: RamMode,
    /// What a snapshot's RAM is read from.
    pub file: File,
    /// The same file, as the VM needs it opened.
    for_vm: File,
}

impl GuestRam {
    /// A stream passes through a nameless file in `folder`, which is on the disk that it is bound for.
    pub fn new(mode: RamMode, size: Size, folder: &Path) -> Result<Self> {
        if mode != RamMode::Streamed {
            let file = sbx_host::memory::guest_ram(size)?;
            return Ok(Self { mode, for_vm: file.try_clone()?, file });
        }
        let named = tempfile::NamedTempFile::with_prefix_in("ram-stream-", folder)?;
        Ok(Self { mode, for_vm: File::options().write(true).open(&named)?, file: named.into_file() })
    }

    pub fn for_vm(&self) -> io::Result<File> {
        self.for_vm.try_clone()
    }

    /// The bytes in use that do not count as the VM process's own.
    pub fn shared_bytes(&self) -> io::Result<u64> {
        if self.mode == RamMode::Streamed { Ok(0) } else { sparse::allocated(&self.file) }
    }

    /// Makes room for a stream from the process `vm`.
    pub fn before_save(&self, vm: Option<u32>) -> Result<()> {
        self.after_save()?;
        match vm.filter(|_| self.mode == RamMode::Streamed).and_then(sbx_host::process::memory_used) {
            Some(bytes) => disk_reserve::check(&self.file, bytes),
            None => Ok(()),
        }
    }

    /// Frees a stream, once it has been copied or has failed.
    pub fn after_save(&self) -> io::Result<()> {
        if self.mode == RamMode::Streamed {
            self.for_vm.set_len(0)?;
            (&self.for_vm).rewind()?;
        }
        Ok(())
    }
}
