//! Keeps the trusted roots in Java's own format too. `jdk` has each JDK use that file.

use anyhow::{Context, Result};
use sbx_protocol::ALL_ROOTS;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub const PATH: &str = "/etc/sbx/cacerts";
const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
const CREATION_TIME: u64 = 0;
/// The checksum covers the usual password, and these words.
const PASSWORD: &str = "changeit";
const SALT: &[u8] = b"Mighty Aphrodite";
const HEADER_LENGTH: usize = 12;
const CHECKSUM_LENGTH: usize = 20;

/// Makes the store of the bundle, if the guest has one.
pub fn refresh() -> Result<()> {
    let Ok(bundle) = fs::read(ALL_ROOTS) else { return Ok(()) };
    let new = encode(0, &[], &certificates(&String::from_utf8_lossy(&bundle)));
    if fs::read(PATH).is_ok_and(|old| old == new) { Ok(()) } else { write(&new, HEADER_LENGTH) }
}

/// The same, if the bundle has changed since, as by `update-ca-certificates`.
pub fn refresh_if_stale() -> Result<()> {
    let modified = |path| fs::metadata(path).and_then(|found| found.modified()).ok();
    if modified(PATH) < modified(ALL_ROOTS) { refresh() } else { Ok(()) }
}

/// Appends roots in PEM. Each new sandbox waits for this, so it does not parse the bundle.
pub fn add(roots: &[String]) -> Result<()> {
    let old = fs::read(PATH).unwrap_or_default();
    match extended(&old, &certificates(&roots.concat())) {
        Some(new) => write(&new, old.len() - CHECKSUM_LENGTH),
        None => refresh(),
    }
}

/// Writes the header, and the rest from `changed_from` on. In place, since containers have the file mounted.
fn write(store: &[u8], changed_from: usize) -> Result<()> {
    let write = || {
        crate::files::create_folders(Path::new(PATH).parent().unwrap_or(Path::new("/")))?;
        let file = fs::File::options().write(true).create(true).truncate(false).open(PATH)?;
        file.write_all_at(&store[..HEADER_LENGTH], 0)?;
        file.write_all_at(&store[changed_from..], changed_from as u64)?;
        file.set_len(store.len() as u64)
    };
    write().with_context(|| format!("cannot write {PATH}"))
}

/// `None` if `store` is cut short.
fn extended(store: &[u8], roots: &[Vec<u8>]) -> Option<Vec<u8>> {
    let entries = store.get(HEADER_LENGTH..store.len().checked_sub(CHECKSUM_LENGTH)?)?;
    let count = u32::from_be_bytes(*store[..HEADER_LENGTH].last_chunk()?);
    Some(encode(count, entries, roots))
}

/// The DER of each certificate in a PEM bundle. A damaged one is left out.
fn certificates(bundle: &str) -> Vec<Vec<u8>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    let sections = bundle.split(BEGIN).skip(1).filter_map(|rest| pem::parse(format!("{BEGIN}{rest}")).ok());
    sections.map(pem::Pem::into_contents).collect()
}

/// As JKS, which every Java reads with no password. It starts with `count` entries that are encoded already.
fn encode(count: u32, entries: &[u8], roots: &[Vec<u8>]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, count + roots.len() as u32].map(u32::to_be_bytes).concat();
    store.extend(entries);
    for (number, root) in (count..).zip(roots) {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("root-{number}")));
        store.extend(CREATION_TIME.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((root.len() as u32).to_be_bytes());
        store.extend(root);
    }
    let mut checksum = sha1_smol::Sha1::new();
    checksum.update(&Vec::from_iter(PASSWORD.encode_utf16().flat_map(u16::to_be_bytes)));
    checksum.update(SALT);
    checksum.update(&store);
    store.extend(checksum.digest().bytes());
    store
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_keys_and_damaged_certificates_are_left_out() {
        let section = |tag: &str, body: &str| format!("-----BEGIN {tag}-----\n{body}\n-----END {tag}-----\n");
        let bundle = [
            section("CERTIFICATE", "AQID"),
            section("PRIVATE KEY", "BAUG"),
            section("CERTIFICATE", "!!!"),
            "# a comment\n".into(),
            section("CERTIFICATE", "Bw\r\ngJ"),
        ];
        assert_eq!(certificates(&bundle.concat()), [[1, 2, 3], [7, 8, 9]]);
    }

    #[test]
    fn the_store_ends_with_the_checksum_that_java_expects() {
        let store: String = encode(0, &[], &[vec![1, 2, 3]]).iter().map(|byte| format!("{byte:02x}")).collect();
        let (entries, checksum) = store.split_at(store.len() - 40);
        assert_eq!(
            entries,
            "feedfeed0000000200000001000000020006726f6f742d3000000000000000000005582e35303900000003010203"
        );
        assert_eq!(checksum, "eb0bb9bf0af36ba6e72405dd9cbadcb6d133f3f3");
    }

    #[test]
    fn adding_a_root_gives_the_store_of_the_longer_bundle() {
        let roots = [vec![1, 2, 3], vec![4, 5]];
        assert_eq!(extended(&encode(0, &[], &roots[..1]), &roots[1..]), Some(encode(0, &[], &roots)));
        assert_eq!(extended(b"", &roots), None);
    }
}
