//! Reads, compares and hashes the bytes of one version of a file.

use super::state::Digest;
use crate::copy::{Source, read_anyway};
use aws_lc_rs::digest;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sbx_base::progress::Step;
use sbx_host::fs::{FileRef, errno};
use std::io::{BufRead, BufReader, Read};

/// Up to this size, a file is always compared by content, and text is shown and merged.
pub const MAX_SMALL: u64 = 1 << 20;

/// A file, and how many of its bytes are meant.
pub struct Opened {
    pub file: FileRef,
    pub size: u64,
}

impl Opened {
    pub fn whole(file: FileRef) -> Result<Self> {
        Ok(Self { size: file.metadata()?.size, file })
    }

    pub fn source<'a>(&'a self, progress: Option<&'a dyn Step>) -> Source<'a> {
        Source::Part { file: &self.file, range: 0..self.size, progress }
    }

    /// `FBIG` past `limit`.
    pub fn read(&self, limit: u64) -> Result<Vec<u8>> {
        let found = self.file.metadata()?;
        match found.kind() {
            FileType::Symlink => self.file.read(0),
            FileType::RegularFile if self.size > limit => Err(Errno::FBIG),
            FileType::RegularFile => {
                let mut bytes = Vec::with_capacity(self.size as usize);
                read_anyway(&self.file, &found)?.take(self.size).read_to_end(&mut bytes).map_err(errno)?;
                Ok(bytes)
            }
            _ => Ok(Vec::new()),
        }
    }

    fn reader(&self) -> Result<impl BufRead> {
        let file = read_anyway(&self.file, &self.file.metadata()?)?;
        Ok(BufReader::with_capacity(MAX_SMALL as usize, file.take(self.size)))
    }

    pub fn has_same_bytes(&self, other: &Self) -> Result<bool> {
        let mut ours = self.reader()?;
        let mut theirs = other.reader()?;
        loop {
            let a = ours.fill_buf().map_err(errno)?;
            let b = theirs.fill_buf().map_err(errno)?;
            let length = a.len().min(b.len());
            if length == 0 || a[..length] != b[..length] {
                return Ok(a.is_empty() && b.is_empty());
            }
            ours.consume(length);
            theirs.consume(length);
        }
    }

    pub fn digest(&self) -> Result<Digest> {
        if self.size <= MAX_SMALL {
            return self.read(MAX_SMALL).map(|bytes| sha256(&bytes));
        }
        let mut reader = self.reader()?;
        let mut context = digest::Context::new(&digest::SHA256);
        loop {
            let chunk = reader.fill_buf().map_err(errno)?;
            let length = chunk.len();
            if length == 0 {
                return Ok(finish(context.finish()));
            }
            context.update(chunk);
            reader.consume(length);
        }
    }
}

pub fn sha256(bytes: &[u8]) -> Digest {
    finish(digest::digest(&digest::SHA256, bytes))
}

fn finish(digest: digest::Digest) -> Digest {
    let mut bytes = [0; 32];
    bytes.copy_from_slice(digest.as_ref());
    Digest(bytes)
}
