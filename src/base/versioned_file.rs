//! Files that sbx stores: written whole or not at all, and each with a format version.

use crate::error::{Hinted, hinted};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// A JSON format. `VERSION` goes up when an older sbx would misread it.
pub trait Format: Serialize + DeserializeOwned {
    const VERSION: u32;

    /// `None` if the file does not exist.
    fn load(path: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return crate::text::ensure_absent(path).map(|()| None);
            }
            other => other.with_context(|| format!("cannot read {}", path.display()))?,
        };
        // The parser's own message may quote the file, which may hold secrets.
        let damaged = |error: serde_json::Error| {
            hinted(
                format!("{} is damaged at line {}", path.display(), error.line()),
                "restore it from a backup, or remove it",
            )
        };
        check_version(path, serde_json::from_slice::<Header>(&bytes).map_err(damaged)?.version, Self::VERSION)?;
        serde_json::from_slice(&bytes).map(Some).map_err(damaged)
    }

    fn save(&self, path: &Path) -> Result<()> {
        write(path, self.encode()?.as_bytes())
    }

    fn encode(&self) -> Result<String> {
        #[derive(Serialize)]
        struct Versioned<'a, T> {
            version: u32,
            #[serde(flatten)]
            body: &'a T,
        }
        Ok(serde_json::to_string_pretty(&Versioned { version: Self::VERSION, body: self })? + "\n")
    }
}

/// Parses a TOML file that people edit, and in which they may leave the version out.
pub fn parse_toml<T: DeserializeOwned>(content: &str, path: &Path, known: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: Option<u32>,
    }
    let header: Header = crate::text::parse_toml(content, path.display())?;
    check_version(path, header.version.unwrap_or(1), known)?;
    crate::text::parse_toml(content, path.display())
}

fn check_version(path: &Path, found: u32, known: u32) -> Result<()> {
    if found > known {
        let message = format!("{} has format version {found}, and this sbx reads up to {known}", path.display());
        return Err(hinted(message, "upgrade sbx"));
    }
    Ok(())
}

/// Replaces a file, readable by its owner only. A crash leaves the old content or the new.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    // People keep their settings in a dotfiles repository, behind a link.
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let attempt = || -> std::io::Result<()> {
        let folder = real.parent().ok_or(ErrorKind::InvalidInput)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(content)?;
        file.as_file().sync_all()?;
        file.persist(&real)?;
        File::open(folder)?.sync_all()
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// Holds a folder against other sbx processes until dropped. `waiting` runs if that takes a wait.
pub fn lock_folder(path: &Path, waiting: impl FnOnce()) -> Result<File> {
    crate::home::create_private(path)?;
    let attempt = || -> std::io::Result<File> {
        let folder = File::open(path)?;
        if folder.try_lock().is_err() {
            waiting();
            folder.lock()?;
            // Whoever had the lock may have moved the folder away. Work by its old path would make it anew.
            if path.metadata()?.ino() != folder.metadata()?.ino() {
                return Err(ErrorKind::NotFound.into());
            }
        }
        Ok(folder)
    };
    match attempt() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(hinted(format!("{} was moved or removed meanwhile", path.display()), "run the command again"))
        }
        other => {
            other.with_context(|| format!("cannot lock {}", path.display())).hint("keep sbx's folders on a local disk")
        }
    }
}

/// Locks a folder that exists, unless another process keeps it for more than a moment.
pub fn try_lock_folder(path: &Path) -> Option<File> {
    // Longer than a child that is being started keeps a copy of a lock that its parent has let go.
    const WAIT: Duration = Duration::from_millis(500);
    let folder = File::open(path).ok()?;
    let start = Instant::now();
    while folder.try_lock().is_err() {
        if start.elapsed() > WAIT {
            return None;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Some(folder)
}

/// The same with a file of its own, for a folder that has other uses for its lock.
pub fn lock_file(path: &Path) -> Result<File> {
    if let Some(folder) = path.parent() {
        crate::home::create_private(folder)?;
    }
    let locked = File::create(path).and_then(|file| file.lock().map(|()| file));
    locked.with_context(|| format!("cannot lock {}", path.display())).hint("keep sbx's folders on a local disk")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sample {
        count: u8,
    }

    impl Format for Sample {
        const VERSION: u32 = 1;
    }

    #[test]
    fn a_newer_or_damaged_file_is_refused_without_being_quoted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sample.json");
        assert_eq!(Sample::load(&path).unwrap(), None);
        Sample { count: 3 }.save(&path).unwrap();
        assert_eq!(Sample::load(&path).unwrap(), Some(Sample { count: 3 }));
        for (content, cause) in [(r#"{"version":2}"#, "version 2"), (r#"{"version":1,"count":"hush"}"#, "damaged")] {
            std::fs::write(&path, content).unwrap();
            let message = format!("{:#}", Sample::load(&path).unwrap_err());
            assert!(message.contains(cause) && !message.contains("hush"), "{message}");
        }
    }
}
