//! What registries have served. A file is kept once, under its hash, and is only ever reached through an entry, whose key
//! is made of all that could have changed the answer. Anything in here may go at any time.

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
const USUAL_LIMIT: Size = Size::mib(10 << 10);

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

/// It is then the last to go.
fn open(path: &Path) -> Option<File> {
    File::open(path).ok().inspect(|file| drop(file.set_modified(SystemTime::now())))
}

impl Cache {
    pub const FOLDER: &str = "packages";

    pub fn new(cache: &Path, limit: Option<Size>) -> Self {
        Self { folder: cache.join(Self::FOLDER), limit: limit.unwrap_or(USUAL_LIMIT) }
    }

    fn path(&self, kind: &str, name: &str) -> PathBuf {
        self.folder.join(VERSION).join(kind).join(name)
    }

    fn scratch(&self, kind: &str) -> Option<NamedTempFile> {
        let folder = Some(self.path(kind, "")).filter(|_| self.limit.0 > 0)?;
        NamedTempFile::new_in(&folder)
            .ok()
            .or_else(|| sbx_base::home::create_private(&folder).ok().and(NamedTempFile::new_in(&folder).ok()))
    }

    /// One that a crash has torn is not there.
    pub fn get<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        serde_json::from_str(&std::io::read_to_string(open(&self.path("entries", &key.0))?).ok()?).ok()
    }

    pub fn put(&self, key: &Key, entry: &impl Serialize) -> Option<()> {
        let mut file = self.scratch("entries")?;
        file.write_all(&serde_json::to_vec(entry).ok()?).ok()?;
        file.persist(self.path("entries", &key.0)).ok().map(drop)
    }

    /// Reads it through, and opens it only if it still is what its name says, and what was `promised`.
    pub fn file(&self, sha256: &str, promised: Option<&Digest>) -> Option<File> {
        Digest::from_hex("sha256", sha256)?;
        let (mut file, mut hasher, mut buffer) =
            (open(&self.path("files", sha256))?, Hasher::new(promised), vec![0; 128 << 10]);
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
    pub fn slack(&self) -> u64 {
        (self.limit.0 / 32).max(1)
    }
}

impl Spool {
    pub fn new(cache: Option<&Cache>, promised: Option<&Digest>) -> Self {
        Self {
            file: cache.and_then(|cache| cache.scratch("files")),
            hasher: Hasher::new(promised),
            size: 0,
            cache: cache.cloned(),
        }
    }

    /// Keeps it, and returns its hash, with the file if there was room. The error is the promise that it has broken.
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
