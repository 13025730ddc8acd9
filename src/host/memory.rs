//! Files with no path, which can be passed to another process.

use sbx_base::size::Size;
use std::fs::File;
use std::io::{self, Seek, Write};

/// A guest's RAM: one sparse file, which a snapshot is made from. Under QEMU the file server may map it too.
///
/// Its length is sealed, or one process could shrink it under another. Only Linux has such a file.
pub fn guest_ram(size: Size) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    return crate::os::memory::file_of_fixed_length("sbx-ram", size.0);
    #[cfg(not(target_os = "linux"))]
    Err(io::Error::new(io::ErrorKind::Unsupported, format!("this system cannot share {size} of RAM as a file")))
}

/// A file with no path that holds `content`, positioned at its start. `name` shows only in lists of open files.
///
/// Never give it a secret: on the portable path it is on a disk, where it was unlinked while still empty.
pub fn file(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = empty_file(name)?;
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}

fn empty_file(name: &str) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    if !crate::is_portable() {
        return crate::os::memory::empty_file(name);
    }
    let explain = |error: io::Error| io::Error::new(error.kind(), format!("cannot make a file in TMPDIR: {error}"));
    Ok(tempfile::Builder::new().prefix(name).tempfile().map_err(explain)?.into_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn guest_ram_cannot_be_resized() {
        let ram = guest_ram(Size::mib(2)).unwrap();
        assert!(ram.set_len(1 << 20).is_err() && ram.set_len(3 << 20).is_err());
        assert_eq!(ram.metadata().unwrap().len(), 2 << 20);
    }

    #[test]
    fn a_file_has_no_path_and_is_read_from_its_start() {
        let file = file("test", b"state").unwrap();
        assert_eq!(std::os::unix::fs::MetadataExt::nlink(&file.metadata().unwrap()), 0);
        assert_eq!(io::read_to_string(file).unwrap(), "state");
    }
}
