//! Unpacks Debian's QEMU, with its libraries, for a host that has none.

use crate::debian::Archive;
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_packages::deb;
use std::path::Path;

const PACKAGE: &str = "qemu-system-x86";
/// Only what it takes to run the emulator.
const WANTED: [&str; 4] =
    ["usr/bin/qemu-system-x86_64", "usr/lib/x86_64-linux-gnu/", "usr/share/qemu/", "usr/share/seabios/"];

pub fn unpack(archive: &Archive, folder: &Path, progress: &dyn Progress) -> Result<()> {
    let packages = archive.catalogue().closure([PACKAGE].into_iter())?;
    let unpack = |package: &[u8]| {
        deb::read(package, "data", |path, entry| {
            if WANTED.iter().any(|wanted| path.starts_with(wanted)) && !entry.header().entry_type().is_dir() {
                entry.unpack_in(folder)?;
            }
            Ok(())
        })
    };
    archive.fetch(&packages, "Fetching QEMU", progress, unpack).map(drop)
}
