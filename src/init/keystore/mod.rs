//! Keeps the trusted roots in Java's own format too, beside whatever `keytool` has added. `jdk` has each JDK use them.

mod format;

use anyhow::{Context, Result};
use format::{CHECKSUM_LENGTH, HEADER_LENGTH, Origin};
use sbx_protocol::ALL_ROOTS;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub const PATH: &str = "/etc/sbx/cacerts";

/// Makes the store of the bundle, if the guest has one.
pub fn refresh() -> Result<()> {
    let Ok(bundle) = fs::read(ALL_ROOTS) else { return Ok(()) };
    let old = fs::read(PATH).unwrap_or_default();
    let new = format::replaced(&old, Origin::Guest, &certificates(&String::from_utf8_lossy(&bundle)));
    if old == new { Ok(()) } else { write(Path::new(PATH), &new, HEADER_LENGTH) }
}

/// The same, if the bundle has changed since, as by `update-ca-certificates`.
pub fn refresh_if_stale() -> Result<()> {
    let modified = |path| fs::metadata(path).and_then(|found| found.modified()).ok();
    if modified(PATH) < modified(ALL_ROOTS) { refresh() } else { Ok(()) }
}

/// Appends roots in PEM. Each new sandbox waits for this, so it does not parse the bundle.
pub fn add(roots: &[String]) -> Result<()> {
    let old = fs::read(PATH).unwrap_or_default();
    match format::extended(&old, &certificates(&roots.concat())) {
        Some(new) => write(Path::new(PATH), &new, old.len() - CHECKSUM_LENGTH),
        None => refresh(),
    }
}

/// Brings the store at `path` up to date with the guest's roots, and with those in a JDK's `own` store.
pub fn merge_into(path: &Path, own: Option<&Path>) -> Result<()> {
    let old = fs::read(path).unwrap_or_default();
    // It is the user's, in a format that sbx cannot write.
    if !old.is_empty() && !format::is_jks(&old) {
        return Ok(());
    }
    let guests = fs::read(PATH)?;
    let mut new = format::replaced(&old, Origin::Guest, &format::certificates_from(&guests, Origin::Guest));
    if let Some(own) = own {
        new = format::replaced(&new, Origin::Jdk, &format::certificates(&fs::read(own)?));
    }
    if old == new { Ok(()) } else { write(path, &new, HEADER_LENGTH) }
}

/// Writes the header, and the rest from `changed_from` on. In place, since containers have the file mounted.
fn write(path: &Path, store: &[u8], changed_from: usize) -> Result<()> {
    let write = || {
        crate::files::create_folders(path.parent().unwrap_or(Path::new("/")))?;
        let file = fs::File::options().write(true).create(true).truncate(false).open(path)?;
        file.write_all_at(&store[..HEADER_LENGTH], 0)?;
        file.write_all_at(&store[changed_from..], changed_from as u64)?;
        crate::files::cut_to(&file, store.len())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The DER of each certificate in a PEM bundle. A damaged one is left out.
fn certificates(bundle: &str) -> Vec<Vec<u8>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    let sections = bundle.split(BEGIN).skip(1).filter_map(|rest| pem::parse(format!("{BEGIN}{rest}")).ok());
    sections.map(pem::Pem::into_contents).collect()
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
}
