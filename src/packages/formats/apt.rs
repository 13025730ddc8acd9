//! Finds the hash of a `.deb` in the lists that apt has fetched.

use std::io::{BufRead, BufReader, Read, Write};

use anyhow::{Result, ensure};

use super::listing::Release;
use crate::Digest;

/// Debian's own is some 60 MiB.
const MAX_LIST: u64 = 1 << 30;
const MAX_LINE: u64 = 1 << 20;

/// The folder that it is the list of packages for, if `path` is such a list.
pub fn listed_folder(path: &str) -> Option<&str> {
    let (folder, file) = path.split_once("/by-hash/").or_else(|| path.rsplit_once('/'))?;
    let is_list = ["Packages", "Packages.xz", "Packages.gz"].contains(&file) || file.contains('/');
    Some(folder).filter(|folder| is_list && folder.rsplit('/').next().is_some_and(|last| last.starts_with("binary-")))
}

/// Makes a table of `list` that is quick to search: a line for each file, with its hash and its version.
pub fn tabulate(list: impl Read, mut table: impl Write) -> Result<()> {
    let mut lines = BufReader::new(sbx_base::decompress::reader(list)?.take(MAX_LIST));
    let mut line = Vec::new();
    let mut row = <[Vec<u8>; 3]>::default();
    loop {
        line.clear();
        let length = (&mut lines).take(MAX_LINE).read_until(b'\n', &mut line)?;
        ensure!(
            length < MAX_LINE as usize && lines.get_ref().limit() > 0,
            "it is larger than 1 GiB, or has a line of over 1 MiB"
        );
        for (name, cell) in [&b"Filename:"[..], b"SHA256:", b"Version:"].into_iter().zip(&mut row) {
            if let Some(value) = line.strip_prefix(name) {
                *cell = value.trim_ascii().into();
            }
        }
        if line.trim_ascii().is_empty() {
            table.write_all(&[b"\n", &std::mem::take(&mut row).join(&b' ')[..]].concat())?;
        }
        if length == 0 {
            return Ok(table.flush()?);
        }
    }
}

/// `file` is its path from the archive's root.
pub fn find(table: &str, file: &str) -> Option<Release> {
    let mut cells = table[table.find(&format!("\n{file} "))? + 1..].lines().next()?.split(' ').skip(1);
    Some(Release {
        digest: Digest::from_hex("sha256", cells.next()?),
        version: cells.next()?.into(),
        ..Release::default()
    })
}
