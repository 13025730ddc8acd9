//! How far a file system's inode numbers, birth times and events can be relied on.

use crate::fs::{FileRef, Troublesome};
use rustix::fs::{self, Timestamps};
use rustix::io::Result;
use std::os::fd::AsFd;
use std::path::Path;

const BCACHEFS: u32 = 0xca45_1a4e;
const BTRFS: u32 = 0x9123_683e;
const ECRYPTFS: u32 = 0xf15f;
/// The Windows drives of WSL 1.
const DRVFS: u32 = 0x5346_4846;
const EXFAT: u32 = 0x2011_bab0;
const EXT4: u32 = 0xef53;
const F2FS: u32 = 0xf2f5_2010;
const FAT: u32 = 0x4d44;
/// Also virtiofs.
const FUSE: u32 = 0x6573_5546;
const NTFS3: u32 = 0x7366_746e;
pub(super) const OVERLAYFS: u32 = 0x794c_7630;
const PLAN9: u32 = 0x0102_1997;
const TMPFS: u32 = 0x0102_1994;
const XFS: u32 = 0x5846_5342;
const ZFS: u32 = 0x2fc1_2fc1;

/// These number a file anew whenever the kernel has forgotten it.
const UNSTABLE_INODES: [u32; 3] = [FAT, EXFAT, FUSE];
const LOCAL: [u32; 12] = [EXT4, XFS, BTRFS, F2FS, TMPFS, OVERLAYFS, ECRYPTFS, FAT, EXFAT, ZFS, BCACHEFS, NTFS3];

/// The number of the type of file system, whose own type varies with the C library.
pub(super) fn magic(file: impl AsFd) -> Result<u32> {
    Ok(fs::fstatfs(file)?.f_type as u32)
}

/// Whether every change to the file system of `file` passes through this kernel, so that a watcher sees it. That is
/// taken to be false of one that is not known.
pub fn is_local(file: impl AsFd) -> bool {
    magic(file).is_ok_and(|found| LOCAL.contains(&found))
}

/// Whether `file` will have the same inode number after a reboot.
pub fn has_stable_inodes(file: impl AsFd) -> Result<bool> {
    Ok(!UNSTABLE_INODES.contains(&magic(file)?))
}

/// Makes sure that the birth time of `folder` will not change, and returns whether that worked.
///
/// On overlayfs a folder is born anew at its first change, so that change is made now.
pub fn fix_birth_time(folder: impl AsFd) -> Result<bool> {
    if magic(&folder)? != OVERLAYFS {
        return Ok(true);
    }
    let folder = FileRef::of_open(folder)?;
    let found = folder.metadata()?;
    let same = Timestamps { last_access: found.accessed.into(), last_modification: found.modified.into() };
    Ok(folder.set_times(&same).is_ok())
}

pub(crate) fn troublesome(path: &Path) -> Option<Troublesome> {
    match fs::statfs(path).ok()?.f_type as u32 {
        ECRYPTFS => Some(Troublesome::Ecryptfs),
        DRVFS => Some(Troublesome::WindowsDrive),
        PLAN9 | FUSE => {
            let device = fs::stat(path).ok()?.st_dev;
            let device = format!("{}:{}", fs::major(device), fs::minor(device));
            let mounts = std::fs::read("/proc/self/mountinfo").ok()?;
            let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
            is_windows_drive(&String::from_utf8_lossy(&mounts), &device, &kernel).then_some(Troublesome::WindowsDrive)
        }
        _ => None,
    }
}

/// Other virtual machines have 9p and virtiofs too.
fn is_windows_drive(mounts: &str, device: &str, kernel: &str) -> bool {
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(device));
    match mount.and_then(|line| line.split_once(" - ")?.1.split_once(' ')) {
        Some(("9p", options)) => options.contains("aname=drvfs"),
        Some(("virtiofs", _)) => kernel.to_lowercase().contains("microsoft"),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str = r"85 70 8:48 / / rw,relatime - ext4 /dev/sdd rw
135 85 0:70 / /windows rw,noatime shared:3 - 9p C:\134 rw,aname=drvfs;path=C:\;uid=1000,trans=fd
136 85 0:71 / /mnt/d rw,relatime - virtiofs drvfsD1 rw
137 85 0:72 / /mnt/c rw,relatime - 9p shared rw,trans=virtio
138 85 0:7 / /mnt/e rw,relatime - fuse.sshfs me@there: rw";

    #[test]
    fn a_windows_drive_is_told_by_its_type_wherever_it_is_mounted() {
        let drives = |kernel| ["0:70", "0:71", "0:72", "0:7"].map(|device| is_windows_drive(MOUNTS, device, kernel));
        assert_eq!(drives("6.6.87.2-microsoft-standard-WSL2"), [true, true, false, false]);
        assert_eq!(drives("6.12.48+deb13-amd64"), [true, false, false, false]);
    }
}
