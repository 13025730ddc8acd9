//! Keeps the trusted roots in Java's own format too, where a kit asks for that by making the file.
//!
//! A kit's start-up command could not: a fork gets a new CA without a boot.

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sbx_protocol::ALL_ROOTS;
use std::fs;

const PATH: &str = "/etc/sbx/cacerts";
const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// The checksum covers the usual password, and these words.
const PASSWORD: &str = "changeit";
const SALT: &[u8] = b"Mighty Aphrodite";

/// In place, since containers have it mounted.
pub fn refresh() -> Result<()> {
    let Ok(old) = fs::read(PATH) else { return Ok(()) };
    let new = encode(&Vec::from_iter(CertificateDer::pem_slice_iter(&fs::read(ALL_ROOTS)?).flatten()));
    if new == old { Ok(()) } else { fs::write(PATH, new).with_context(|| format!("cannot write {PATH}")) }
}

/// As JKS, which every Java reads with no password.
fn encode(roots: &[CertificateDer<'_>]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, roots.len() as u32].map(u32::to_be_bytes).concat();
    for (number, root) in roots.iter().enumerate() {
        let (alias, date, length) = (text(&format!("root-{number}")), [0; 8], (root.len() as u32).to_be_bytes());
        store.extend([&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &date, &text("X.509"), &length, root].concat());
    }
    let password = Vec::from_iter(PASSWORD.encode_utf16().flat_map(u16::to_be_bytes));
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, SALT, &store].concat());
    [&store, checksum.as_ref()].concat()
}
