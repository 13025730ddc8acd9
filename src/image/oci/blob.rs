//! Content that is read from part of a file, and may be compressed.

use sbx_base::decompress::{self, Compression};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// A range of a file. Each clone reads on its own.
#[derive(Clone)]
pub struct Slice {
    pub file: Arc<File>,
    pub start: u64,
    pub size: u64,
}

impl Slice {
    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { start: 0, size: file.metadata()?.len(), file: Arc::new(file) })
    }

    pub fn is_compressed(&self) -> io::Result<bool> {
        Ok(Compression::of(self.clone())?.is_some())
    }

    /// Its content, decompressed if need be.
    pub fn plain(&self) -> io::Result<Box<dyn Read>> {
        decompress::reader(self.clone())
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = self.size.min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..most], self.start)?;
        (self.start, self.size) = (self.start + length as u64, self.size - length as u64);
        Ok(length)
    }
}

/// Fails, where `take` would end quietly, once more than `left` bytes have come.
pub struct Limited<R> {
    pub inner: R,
    pub left: u64,
    pub message: String,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.left = self.left.checked_sub(length as u64).ok_or_else(|| io::Error::other(self.message.clone()))?;
        Ok(length)
    }
}
