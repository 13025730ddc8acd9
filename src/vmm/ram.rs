//! A guest's RAM: one sparse file in memory, since the file server maps it too, and a snapshot is copied into it.

use rustix::fs::{MemfdFlags, SealFlags};
use sbx_base::size::Size;
use std::fs::File;

pub fn new_ram(size: Size) -> std::io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("sbx-ram", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(size.0)?;
    // Or one process could shrink it under another.
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}
