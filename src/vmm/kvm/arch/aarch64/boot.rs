//! Puts the kernel, its initramfs and the device tree into memory, as Linux's arm64 boot protocol has it.

use super::device_tree;
use super::layout::{DEVICE_TREE, KERNEL};
use crate::kvm::{Memory, initramfs};
use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use vm_memory::{Bytes, GuestAddress};

const MAGIC: &[u8] = b"ARM\x64";
const MAX_COMMAND_LINE: usize = 2048;

/// Returns where the first vCPU starts.
pub fn load(memory: &Memory, kernel: File, initramfs: File, command_line: &str, cpus: u8) -> Result<u64> {
    let kernel = load_image(memory, kernel).context("cannot load the kernel")?;
    let initramfs = initramfs::load(memory, initramfs, kernel.end)?;
    ensure!(command_line.len() < MAX_COMMAND_LINE, "the kernel's command line is too long");
    let tree = device_tree::build(memory, cpus, command_line, initramfs)?;
    ensure!(DEVICE_TREE + tree.len() as u64 <= KERNEL, "the device tree is too large");
    memory.write_slice(&tree, GuestAddress(DEVICE_TREE))?;
    Ok(kernel.start)
}

/// Returns the memory that the kernel will use, which is more than the file has.
fn load_image(memory: &Memory, mut image: File) -> Result<Range<u64>> {
    let mut header = [[0; 8]; 8];
    image.read_exact_at(header.as_flattened_mut(), 0)?;
    let [_code, text_offset, image_size, .., magic] = header;
    ensure!(magic.starts_with(MAGIC), "it is not an uncompressed arm64 Image");
    let file_size = image.seek(SeekFrom::End(0))?;
    let start = KERNEL.saturating_add(u64::from_le_bytes(text_offset));
    image.rewind()?;
    memory.read_exact_volatile_from(GuestAddress(start), &mut image, file_size as usize)?;
    Ok(start..start.saturating_add(u64::from_le_bytes(image_size).max(file_size)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::size::Size;
    use sbx_host::memory::{file, guest_ram};

    fn image(text_offset: u64, image_size: u64) -> Vec<u8> {
        let mut header = [0, text_offset, image_size, 0, 0, 0, 0, 0].map(u64::to_le_bytes).concat();
        header[..4].copy_from_slice(b"code");
        header[56..60].copy_from_slice(MAGIC);
        header
    }

    fn boot(image: &[u8]) -> Result<(Memory, u64)> {
        let memory = crate::kvm::layout::map(guest_ram(Size::mib(8))?)?;
        let entry = load(&memory, file("kernel", image)?, file("initramfs", b"init")?, "quiet", 2)?;
        Ok((memory, entry))
    }

    #[test]
    fn the_kernel_starts_at_the_offset_in_its_header_and_finds_a_device_tree() {
        let (memory, entry) = boot(&image(0x8_0000, 1 << 20)).unwrap();
        assert_eq!(entry, KERNEL + 0x8_0000);
        let word_at = |address| memory.read_obj::<[u8; 4]>(GuestAddress(address)).unwrap();
        assert_eq!([word_at(entry), word_at(DEVICE_TREE)], [*b"code", 0xd00d_feed_u32.to_be_bytes()]);
    }

    #[test]
    fn a_kernel_that_would_grow_over_the_initramfs_or_out_of_ram_is_refused() {
        for (text_offset, image_size) in [(0, 6 << 20), (0, u64::MAX), (6 << 20, 0), (u64::MAX, 0)] {
            assert!(boot(&image(text_offset, image_size)).is_err(), "{text_offset} {image_size}");
        }
    }

    #[test]
    fn a_file_of_another_kind_is_refused() {
        assert!(format!("{:#}", boot(&[0x7f; 64]).unwrap_err()).contains("not an uncompressed arm64 Image"));
        assert!(boot(b"short").is_err());
    }
}
