//! Files that live in memory, and can be passed to another process.

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use sbx_base::size::Size;
use std::fs::File;
use std::io::{self, Seek, Write};

/// A guest's RAM: one sparse file, which a snapshot is made from. Under QEMU the file server may map it too.
pub fn guest_ram(size: Size) -> io::Result<File> {
    let file = File::from(memfd_create("sbx-ram", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(size.0)?;
    // Or one process could shrink it under another.
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}

/// A file with no path that holds `content`, positioned at its start. `name` shows only in lists of open files.
pub fn file(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_ram_cannot_be_resized() {
        let ram = guest_ram(Size::mib(2)).unwrap();
        assert!(ram.set_len(1 << 20).is_err() && ram.set_len(3 << 20).is_err());
        assert_eq!(ram.metadata().unwrap().len(), 2 << 20);
    }

    #[test]
    fn a_file_in_memory_is_read_from_its_start() {
        assert_eq!(io::read_to_string(file("test", b"state").unwrap()).unwrap(), "state");
    }
}
