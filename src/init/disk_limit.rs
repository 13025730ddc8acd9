//! Keeps the guest's disk from growing past what the host has room for.
//!
//! A write that the host failed would be lost, long after its program was told that all is well. So ext4 is made to
//! withhold its free blocks: `write` then fails at once, and what was written before still has its place.

use anyhow::Result;
use sbx_protocol::frame::Resource;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

const RESERVED: &str = "/sys/fs/ext4/vdc/reserved_clusters";
/// Of `s_r_blocks_count_lo`, in the superblock.
const PRIVILEGED_COUNT_OFFSET: u64 = 1024 + 8;
const NEARLY_FULL: u64 = 4 << 20;

static IS_WITHHOLDING: AtomicBool = AtomicBool::new(false);

fn read_number(path: &str) -> Result<u64> {
    Ok(fs::read_to_string(path)?.trim().parse()?)
}

/// Pages that programs have written and the host has yet to get. Each has taken a block.
fn pages_on_their_way() -> Result<u64> {
    let counters = fs::read_to_string("/proc/vmstat")?;
    let counts =
        counters.lines().filter_map(|line| line.strip_prefix("nr_dirty ").or(line.strip_prefix("nr_writeback ")));
    Ok(counts.map(str::parse::<u64>).sum::<Result<_, _>>()?)
}

/// The blocks that the file system was made to keep for privileged users.
fn privileged_blocks() -> Result<u64> {
    let mut count = [0; 4];
    File::open(crate::root::WRITABLE)?.read_exact_at(&mut count, PRIVILEGED_COUNT_OFFSET)?;
    Ok(u32::from_le_bytes(count).into())
}

/// From now on the host's file may grow by `bytes`, of which some may be on their way already.
pub fn limit(bytes: u64) -> Result<()> {
    static USUAL: OnceLock<u64> = OnceLock::new();
    let reserved = read_number(RESERVED)?;
    let usual = *USUAL.get_or_init(|| reserved);
    let disk = rustix::fs::statvfs("/")?;
    let unwritten = (disk.f_bfree + pages_on_their_way()?).saturating_sub(privileged_blocks()?);
    let withheld = unwritten.saturating_sub(bytes / disk.f_frsize).max(usual);
    fs::write(RESERVED, withheld.to_string())?;
    IS_WITHHOLDING.store(withheld > usual, Ordering::Relaxed);
    Ok(())
}

/// Which disk is full, if either is.
pub fn shortage() -> Option<Resource> {
    let disk = rustix::fs::statvfs("/").ok()?;
    if disk.f_favail == 0 {
        Some(Resource::Disk)
    } else if disk.f_bavail * disk.f_frsize >= NEARLY_FULL {
        None
    } else if IS_WITHHOLDING.load(Ordering::Relaxed) {
        Some(Resource::HostDisk)
    } else {
        Some(Resource::Disk)
    }
}
