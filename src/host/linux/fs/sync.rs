//! Makes writes durable.

use std::io;
use std::os::fd::AsFd;

/// Waits until all that was written to the file system that holds `file` is on the disk.
pub fn sync_file_system(file: impl AsFd) -> io::Result<()> {
    Ok(rustix::fs::syncfs(file)?)
}
