//! What registries have served. A file is kept once, under its hash, and is only ever reached through an entry, whose key
//! is made of all that could have changed the response. Anything in here may go at any time.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::{Digest, Hasher};
use sbx_base::size::Size;

/// Each format has folders of its own, and those of an older one are trimmed away.
const VERSION: &str = "1";
const DEFAULT_LIMIT: Size = Size::mib(10 << 10);

#[derive(Clone, Serialize, Deserialize)]
pub struct Cache {
    folder: PathBuf,
    limit: Size,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Key(String);

/// A file on its way in. If there is no room for it, it is only hashed.
pub struct Spool {
    file: Option<NamedTempFile>,
    hasher: Hasher,
    pub size: u64,
    cache: Option<Cache>,
}

impl Key {
    pub fn of<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Self {
        let mut hasher = Hasher::new(None);
        for part in parts {
            hasher.update(&part.as_ref().len().to_be_bytes());
            hasher.update(part.as_ref());
        }
        Self(hasher.finish().unwrap_or_default())
    }

    pub fn and(&self, more: &str) -> Self {
        Self::of([&self.0, more])
    }

    pub fn and_all(&self, more: impl IntoIterator<Item = Vec<u8>>) -> Self {
        self.and(&Self::of(more).0)
    }
}

/// Marks it as used, so that it is the last to be trimmed.
fn open(path: &Path) -> Option<File> {
    let file = File::open(path).ok()?;
    // If this fails, the file is only trimmed sooner.
    let _ = file.set_modified(SystemTime::now());
    Some(file)
}

/// Packages are still served without a cache.
fn log_write_error(error: &anyhow::Error) {
    tracing::warn!("cannot write to the package cache: {error:#}");
}

impl Cache {
    pub const FOLDER: &str = "packages";

    pub fn new(cache: &Path, limit: Option<Size>) -> Self {
        Self { folder: cache.join(Self::FOLDER), limit: limit.unwrap_or(DEFAULT_LIMIT) }
    }

    fn path(&self, kind: &str, name: &str) -> PathBuf {
        self.folder.join(VERSION).join(kind).join(name)
    }

    /// `None` if the cache is turned off, or cannot be written.
    pub(crate) fn scratch(&self, kind: &str) -> Option<NamedTempFile> {
        if self.limit.0 == 0 {
            return None;
        }
        let folder = self.path(kind, "");
        let create = || {
            sbx_base::home::create_private(&folder)?;
            anyhow::Ok(NamedTempFile::new_in(&folder)?)
        };
        NamedTempFile::new_in(&folder).or_else(|_| create()).inspect_err(log_write_error).ok()
    }

    /// One that a crash has torn is not there.
    pub(crate) fn get<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        serde_json::from_str(&std::io::read_to_string(open(&self.path("entries", &key.0))?).ok()?).ok()
    }

    pub(crate) fn put(&self, key: &Key, entry: &impl Serialize) {
        let Some(mut file) = self.scratch("entries") else { return };
        let write = || {
            file.write_all(&serde_json::to_vec(entry)?)?;
            anyhow::Ok(file.persist(self.path("entries", &key.0))?)
        };
        if let Err(error) = write() {
            log_write_error(&error);
        }
    }

    /// Reads it through, and opens it only if it still is what its name says, and what was `expected`.
    pub(crate) fn file(&self, sha256: &str, expected: Option<&Digest>) -> Option<File> {
        Digest::from_hex("sha256", sha256)?;
        let mut file = open(&self.path("files", sha256))?;
        let mut hasher = Hasher::new(expected);
        let mut buffer = vec![0; 128 << 10];
        while let count @ 1.. = file.read(&mut buffer).ok()? {
            hasher.update(&buffer[..count]);
        }
        (hasher.finish().ok()? == sha256 && file.rewind().is_ok()).then_some(file)
    }

    /// Removes what was used longest ago, until the rest is within the limit.
    pub fn trim(&self) {
        let found =
            walkdir::WalkDir::new(&self.folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
        let mut files = Vec::from_iter(found.filter_map(|entry| {
            let status = entry.metadata().ok()?;
            Some((status.modified().ok()?, status.len().next_multiple_of(4096), entry.into_path()))
        }));
        files.sort();
        let mut size: u64 = files.iter().map(|(_, size, _)| size).sum();
        for (_, freed, path) in files {
            if size > self.limit.0 && std::fs::remove_file(path).is_ok() {
                size -= freed;
            }
        }
    }

    /// How much may be added between two trims.
    pub(crate) fn slack(&self) -> u64 {
        (self.limit.0 / 32).max(1)
    }
}

impl Spool {
    pub fn new(cache: Option<&Cache>, expected: Option<&Digest>) -> Self {
        Self {
            file: cache.and_then(|cache| cache.scratch("files")),
            hasher: Hasher::new(expected),
            size: 0,
            cache: cache.cloned(),
        }
    }

    /// Keeps it, and returns its hash, with the file if there was room. The error is the expected digest, which it does not have.
    pub fn finish(self) -> Result<(String, Option<File>), Digest> {
        let sha256 = self.hasher.finish()?;
        let file = self.file.zip(self.cache).and_then(|(file, cache)| file.persist(cache.path("files", &sha256)).ok());
        Ok((sha256, file))
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        let fits = self.cache.as_ref().is_some_and(|cache| self.size <= cache.limit.0 / 2);
        self.file.take_if(|file| !fits || file.write_all(bytes).is_err());
    }
}
