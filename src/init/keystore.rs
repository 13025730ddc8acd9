//! Keeps the trusted roots in Java's own format too, where a kit asks for that by making the file.
//!
//! A kit's start-up command could not: a fork gets a new CA without a boot.

use anyhow::{Context, Result};
use sbx_protocol::ALL_ROOTS;
use std::fs;

const PATH: &str = "/etc/sbx/cacerts";
const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
const CREATION_TIME: u64 = 0;
/// The checksum covers the usual password, and these words.
const PASSWORD: &str = "changeit";
const SALT: &[u8] = b"Mighty Aphrodite";

/// Writes in place, since containers have the file mounted.
pub fn refresh() -> Result<()> {
    let Ok(old) = fs::read(PATH) else { return Ok(()) };
    let new = encode(&certificates(&String::from_utf8_lossy(&fs::read(ALL_ROOTS)?)));
    if new != old {
        fs::write(PATH, new).with_context(|| format!("cannot write {PATH}"))?;
    }
    Ok(())
}

/// The DER of each certificate in a PEM bundle. A damaged one is left out.
fn certificates(bundle: &str) -> Vec<Vec<u8>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    let sections = bundle.split(BEGIN).skip(1).filter_map(|rest| pem::parse(format!("{BEGIN}{rest}")).ok());
    sections.map(pem::Pem::into_contents).collect()
}

/// As JKS, which every Java reads with no password.
fn encode(roots: &[Vec<u8>]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, roots.len() as u32].map(u32::to_be_bytes).concat();
    for (number, root) in roots.iter().enumerate() {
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
        let store: String = encode(&[vec![1, 2, 3]]).iter().map(|byte| format!("{byte:02x}")).collect();
        let (entries, checksum) = store.split_at(store.len() - 40);
        assert_eq!(
            entries,
            "feedfeed0000000200000001000000020006726f6f742d3000000000000000000005582e35303900000003010203"
        );
        assert_eq!(checksum, "eb0bb9bf0af36ba6e72405dd9cbadcb6d133f3f3");
    }
}
