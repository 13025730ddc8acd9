//! Unpacks Debian's QEMU, with its libraries, for a host that has none.

use crate::debian::{Archive, Package};
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_packages::deb;
use std::path::Path;

const PACKAGE: &str = "qemu-system-x86";
/// Plug-ins for sound, displays and USB, and the firmware of network cards. A guest has none of those devices.
const UNUSED: [&str; 2] = ["qemu-system-common", "ipxe-qemu"];
/// Only what it takes to run the emulator.
const WANTED: [&str; 4] =
    ["usr/bin/qemu-system-x86_64", "usr/lib/x86_64-linux-gnu/", "usr/share/qemu/", "usr/share/seabios/"];

pub fn unpack(archive: &Archive, folder: &Path, progress: &dyn Progress) -> Result<()> {
    let packages = archive.catalogue().closure([PACKAGE].into_iter(), &UNUSED)?;
    let unpack = |_: &Package<'_>, deb: &[u8]| {
        deb::read(deb, "data", |path, entry| {
            if WANTED.iter().any(|wanted| path.starts_with(wanted)) && !entry.header().entry_type().is_dir() {
                entry.unpack_in(folder)?;
            }
            Ok(())
        })
    };
    archive.fetch(&packages, "Fetching QEMU", progress, unpack).map(drop)
}
