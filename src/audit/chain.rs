//! One sandbox's log on disk: files of records, and a head that says where they begin and end.

use crate::hmac::Key;
use anyhow::{Result, bail};
use sbx_base::error::hinted;
use serde::{Deserialize, Serialize};
use std::fs::{File, TryLockError};
use std::io::BufRead;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// No sandbox's name starts so.
const FOLDER_OF_ALL: &str = "_all";
/// A head is padded to this, so that one write within one page replaces it.
const HEAD_SIZE: usize = 640;
/// Above any record, whose fields are limited.
const MAX_LINE: u64 = 4 << 20;
/// Each holds the lock for a few writes. One that was stopped meanwhile must not hang the others.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Chain {
    pub sandbox: String,
    pub folder: PathBuf,
}

/// The end of a record.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub seq: u64,
    pub mac: String,
    /// A file is named for its first record.
    pub file: u64,
    pub length: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Head {
    pub version: u32,
    pub sandbox: String,
    /// If the host has been restarted since, what was not yet `synced` may be lost.
    pub boot: String,
    /// Retention has dropped those before it.
    pub first: u64,
    pub last: Position,
    pub synced: Position,
}

/// What of a record ties it into the chain.
#[derive(Deserialize)]
pub struct Link<'a> {
    pub seq: u64,
    pub sandbox: &'a str,
    pub kind: &'a str,
    pub action: &'a str,
    pub log: Option<&'a str>,
    pub prev: &'a str,
}

impl Chain {
    pub fn new(logs: &Path, sandbox: &str) -> Self {
        Self { sandbox: sandbox.into(), folder: logs.join(if sandbox == crate::ALL { FOLDER_OF_ALL } else { sandbox }) }
    }

    pub fn names(logs: &Path) -> Vec<String> {
        let folders = logs.read_dir().into_iter().flatten().flatten();
        let folders = folders.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let names = folders.filter_map(|entry| entry.file_name().into_string().ok());
        let mut names = Vec::from_iter(names.map(|name| if name == FOLDER_OF_ALL { crate::ALL.into() } else { name }));
        names.sort();
        names
    }

    pub fn head_path(&self) -> PathBuf {
        self.folder.join("head")
    }

    pub fn path(&self, file: u64) -> PathBuf {
        self.folder.join(format!("{file:012}.jsonl"))
    }

    /// The oldest first.
    pub fn files(&self) -> Vec<u64> {
        let number = |entry: std::fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok();
        let mut files = Vec::from_iter(self.folder.read_dir().into_iter().flatten().flatten().filter_map(number));
        files.sort_unstable();
        files
    }

    /// `None` if it is not this chain's own, under this key.
    pub fn read_head(&self, file: &File, key: &Key) -> Result<Option<Head>> {
        let mut bytes = [0; HEAD_SIZE];
        let length = file.read_at(&mut bytes, 0)?;
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let line = bytes[..length].trim_ascii_end();
        let head = key.unseal::<Head>(line).map(|(head, _)| head);
        let version = head.as_ref().map(|head| head.version).or_else(|| Some(key.unseal::<Versioned>(line)?.0.version));
        if let Some(version) = version.filter(|version| *version > crate::VERSION) {
            return Err(hinted(format!("{} has format version {version}", self.folder.display()), "upgrade sbx"));
        }
        Ok(head.filter(|head| head.sandbox == self.sandbox))
    }
}

impl Head {
    pub fn write(&self, file: &File, key: &Key) -> Result<()> {
        let mut line = key.seal(self)?.0.into_bytes();
        line.resize(HEAD_SIZE - 1, b' ');
        line.push(b'\n');
        Ok(file.write_all_at(&line, 0)?)
    }
}

pub fn lock(head: &File) -> Result<()> {
    let start = Instant::now();
    loop {
        match head.try_lock() {
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => {
                std::thread::sleep(Duration::from_micros(200))
            }
            Err(TryLockError::WouldBlock) => bail!("another sbx still holds its lock"),
            other => return Ok(other?),
        }
    }
}

/// Replaces `line` with the next, its end included. False if there is none.
pub fn read_line(from: &mut impl BufRead, line: &mut Vec<u8>) -> std::io::Result<bool> {
    line.clear();
    Ok(std::io::Read::take(from, MAX_LINE).read_until(b'\n', line)? > 0)
}
