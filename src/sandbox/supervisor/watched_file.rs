//! A file that is read again whenever it has changed. While it is broken, its last good content stands.

use anyhow::Result;
use sbx_base::error::causes;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// An editor empties or removes a file on the way to saving it, and for that moment its denies would be gone.
const EMPTY_GRACE: Duration = Duration::from_millis(300);

/// A file's inode, size and time of change, if it exists.
type Stamp = Option<(u64, u64, i64, i64)>;

pub struct WatchedFile<T> {
    pub path: PathBuf,
    read: fn(&Path) -> Result<T>,
    stamp: Stamp,
    emptied: Option<Instant>,
    pub value: T,
    pub problem: Option<String>,
}

fn stamp(path: &Path) -> Stamp {
    path.metadata().ok().map(|found| (found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
}

impl<T> WatchedFile<T> {
    pub fn open(path: PathBuf, read: fn(&Path) -> Result<T>) -> Result<Self> {
        Ok(Self { stamp: stamp(&path), value: read(&path)?, path, read, emptied: None, problem: None })
    }

    /// Whether the value is new. Unless it `is_final`, a file that is empty or gone must stay so for a while.
    pub fn poll(&mut self, is_final: bool) -> bool {
        let now = stamp(&self.path);
        if now == self.stamp || now.is_some_and(|(_, size, ..)| size > 0) {
            self.emptied = None;
        } else if self.emptied.get_or_insert_with(Instant::now).elapsed() < EMPTY_GRACE && !is_final {
            return false;
        }
        if now == self.stamp {
            return false;
        }
        let read = (self.read)(&self.path);
        if stamp(&self.path) != now {
            return false;
        }
        self.stamp = now;
        self.emptied = None;
        match read {
            Ok(value) => {
                self.value = value;
                self.problem = None;
            }
            Err(error) => {
                // The error is left out, since it may quote the file.
                tracing::warn!("{} does not load, so its last good content stays in force", self.path.display());
                self.problem = Some(causes(&error));
            }
        }
        self.problem.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_or_half_saved_file_changes_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |path: &Path| Ok(format!("0{}", std::fs::read_to_string(path)?).parse::<u32>()?);
        let mut watched = WatchedFile::open(file.path().into(), read).unwrap();
        let mut after = |content: &str, is_final| {
            std::fs::write(file.path(), content).unwrap();
            (watched.poll(is_final), watched.value, watched.problem.is_some())
        };
        assert_eq!(after("7", false), (true, 7, false));
        assert_eq!(after("", false), (false, 7, false));
        assert_eq!(after("seven", false), (false, 7, true));
        assert_eq!(after("", true), (true, 0, false));
    }
}
