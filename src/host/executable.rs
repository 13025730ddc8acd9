//! Finds this process's own executable again. Its children must be of the same build, since they share private formats.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

static AT_START: LazyLock<Option<Executable>> = LazyLock::new(|| {
    #[expect(clippy::disallowed_methods, reason = "it asks the operating system, and no user sets it")]
    Executable::at(&std::env::current_exe().ok()?).ok()
});

#[derive(PartialEq)]
struct Executable {
    /// With no link in it, since an upgrade may point one elsewhere and leave this file alone.
    path: PathBuf,
    inode: u64,
    length: u64,
    modified: SystemTime,
}

impl Executable {
    fn at(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let found = path.metadata()?;
        Ok(Self { path, inode: found.ino(), length: found.len(), modified: found.modified()? })
    }

    fn is_unchanged(&self) -> bool {
        Self::at(&self.path).is_ok_and(|now| now == *self)
    }
}

pub fn remember() {
    if crate::is_portable() {
        LazyLock::force(&AT_START);
    }
}

/// Linux can name the running file even after an upgrade has replaced it. Elsewhere that is an error.
pub fn path() -> io::Result<&'static Path> {
    if !crate::is_portable() {
        return Ok(Path::new("/proc/self/exe"));
    }
    match &*AT_START {
        Some(executable) if executable.is_unchanged() => Ok(&executable.path),
        _ => Err(io::Error::other("sbx has been upgraded or moved since this command began; run it again")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_counts_only_if_it_replaces_or_removes_the_running_file() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new, link] = ["old", "new", "link"].map(|name| folder.path().join(name));
        std::fs::write(&old, "one").and(std::fs::write(&new, "two")).unwrap();
        std::os::unix::fs::symlink(&old, &link).unwrap();
        let running = Executable::at(&link).unwrap();

        std::fs::remove_file(&link).and(std::os::unix::fs::symlink(&new, &link)).unwrap();
        assert!(running.is_unchanged());
        std::fs::rename(&new, &old).unwrap();
        assert!(!running.is_unchanged());
        std::fs::remove_file(&old).unwrap();
        assert!(!running.is_unchanged());
    }
}
