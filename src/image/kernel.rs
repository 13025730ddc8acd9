//! Takes the kernel, and the modules that stage one needs, out of Debian's package.

use anyhow::{Context, Result};
use sbx_base::arch::Arch;
use sbx_packages::deb;
use std::io::Read;
use std::path::Path;

/// Depends on the newest kernel for virtual machines.
pub fn package(arch: Arch) -> String {
    format!("linux-image-cloud-{arch}")
}

/// In load order. The other drivers of the fixed devices are built in.
const STAGE_ONE: [&str; 7] =
    ["virtio_mmio", "virtio_blk", "virtio_balloon", "virtio-rng", "overlay", "libcrc32c", "erofs"];

/// Saves `entry` in `base` if it is the kernel or one of those modules. Returns the content, if it was read.
pub fn extract(path: &str, entry: &mut deb::Entry<'_, '_>, arch: Arch, base: &crate::Base) -> Result<Option<Vec<u8>>> {
    let name = Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let place = STAGE_ONE.iter().position(|module| name.strip_suffix(".ko.xz") == Some(module));
    if place.is_none() && !path.starts_with("boot/vmlinuz-") {
        return Ok(None);
    }
    let packed = deb::content(entry)?;
    let mut plain = Vec::new();
    if let Some(place) = place {
        sbx_base::decompress::reader(&packed[..])?.read_to_end(&mut plain)?;
        std::fs::create_dir_all(base.modules())?;
        std::fs::write(base.modules().join(format!("{place:02}-{}.ko", STAGE_ONE[place])), plain)?;
    } else if arch == Arch::Arm64 {
        std::fs::write(base.kernel(), &packed)?;
    } else {
        // Unpacked here once, the ELF spares every boot the kernel's own decompressor.
        sbx_base::decompress::reader(payload(&packed).context("it is not a bzImage")?)?.read_to_end(&mut plain)?;
        std::fs::write(base.kernel(), plain)?;
    }
    Ok(Some(packed))
}

/// The compressed kernel inside a bzImage, as the x86 boot protocol locates it.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + word(0x248)?;
    // Its last four bytes are its size when unpacked.
    image.get(start..start + word(0x24c)?.checked_sub(4)?)
}
