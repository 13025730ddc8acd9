//! Copies a disk image without filling its holes.

use anyhow::{Context, Result};
use rustix::fs::{SeekFrom, seek};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let attempt = || -> io::Result<()> {
        let (source, mut target) = (File::open(from)?, File::create_new(to)?);
        target.set_len(source.metadata()?.len())?;
        let mut end = 0;
        loop {
            let start = match seek(&source, SeekFrom::Data(end)) {
                Err(rustix::io::Errno::NXIO) => return target.sync_all(),
                other => other?,
            };
            end = seek(&source, SeekFrom::Hole(start))?;
            seek(&source, SeekFrom::Start(start))?;
            seek(&target, SeekFrom::Start(start))?;
            io::copy(&mut (&source).take(end - start), &mut target)?;
        }
    };
    attempt().with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    #[test]
    fn copy_has_the_same_bytes_and_keeps_its_holes() {
        let folder = tempfile::tempdir().unwrap();
        let (from, to) = (folder.path().join("from"), folder.path().join("to"));
        let file = std::fs::File::create(&from).unwrap();
        file.set_len(32 << 20).unwrap();
        file.write_all_at(b"one", 5000).unwrap();
        file.write_all_at(b"two", 20 << 20).unwrap();
        super::copy(&from, &to).unwrap();
        assert!(std::fs::read(&from).unwrap() == std::fs::read(&to).unwrap());
        assert!(to.metadata().unwrap().blocks() * 512 < 8 << 20);
    }
}
