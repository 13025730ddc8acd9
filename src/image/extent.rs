//! Where a file's content lies in an image.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub const BLOCK: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Extent {
    pub block: u64,
    pub size: u64,
}

impl Extent {
    pub fn read(self, image: &File) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size as usize];
        image.read_exact_at(&mut bytes, self.block * BLOCK).map(|()| bytes)
    }
}
