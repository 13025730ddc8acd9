//! Random bytes from the kernel.

use anyhow::{Context, Result};
use std::io::Read;

pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    std::fs::File::open("/dev/urandom")
        .and_then(|mut source| source.read_exact(&mut bytes))
        .context("cannot read /dev/urandom")?;
    Ok(bytes)
}

pub fn hex<const N: usize>() -> Result<String> {
    bytes::<N>().map(hex::encode)
}
