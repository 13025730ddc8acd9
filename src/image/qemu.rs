//! Unpacks Debian's QEMU, with its libraries, for a host that has none.

use crate::debian::{Archive, Package};
use anyhow::Result;
use sbx_base::arch::Arch;
use sbx_base::progress::Progress;
use sbx_packages::deb;
use std::path::Path;

/// Plug-ins for sound, displays and USB, and the firmware of network cards. A guest has none of those devices.
const UNUSED: [&str; 2] = ["qemu-system-common", "ipxe-qemu"];

/// `archive` has the host's packages.
pub fn unpack(archive: &Archive, guest: Arch, folder: &Path, progress: &dyn Progress) -> Result<()> {
    let package = match guest {
        Arch::Amd64 => "qemu-system-x86",
        Arch::Arm64 => "qemu-system-arm",
    };
    // Only what it takes to run the emulator.
    let program = format!("usr/bin/qemu-system-{}", guest.machine());
    let wanted = [&program, &archive.arch.library_folder(), "usr/share/qemu/", "usr/share/seabios/"];
    let packages = archive.catalogue().closure([package].into_iter(), &UNUSED)?;
    let unpack = |_: &Package<'_>, deb: &[u8]| {
        deb::read(deb, "data", |path, entry| {
            if wanted.iter().any(|wanted| path.starts_with(wanted)) && !entry.header().entry_type().is_dir() {
                entry.unpack_in(folder)?;
            }
            Ok(())
        })
    };
    archive.fetch(&packages, "Fetching QEMU", progress, unpack).map(drop)
}
