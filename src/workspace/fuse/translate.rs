//! Turns the wire's flags and modes into the host's terms, and back.
//!
//! Device numbers do not cross: the guest can make no device, and is shown that of every file as zero.

use super::wire::{fallocate_flag, file_type, open_flag, permission, rename_flag, whence};
use rustix::fs::{FileType, Mode};
use rustix::io::{Errno, Result};
use sbx_host::fs::{Allocation, Metadata, RenameMode, SeekTo};

const FILE_TYPES: [(FileType, u32); 7] = [
    (FileType::RegularFile, file_type::REGULAR),
    (FileType::Directory, file_type::DIRECTORY),
    (FileType::Symlink, file_type::SYMLINK),
    (FileType::Fifo, file_type::FIFO),
    (FileType::Socket, file_type::SOCKET),
    (FileType::CharacterDevice, file_type::CHARACTER_DEVICE),
    (FileType::BlockDevice, file_type::BLOCK_DEVICE),
];

/// Those of the guest's open flags that the file server acts on. All others are dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenFlags {
    pub can_write: bool,
    pub is_exclusive: bool,
    /// That is carried out write by write.
    pub appends: bool,
}

impl OpenFlags {
    pub fn from_wire(flags: u32) -> Self {
        Self {
            can_write: flags & open_flag::ACCMODE != open_flag::RDONLY,
            is_exclusive: flags & open_flag::EXCL != 0,
            appends: flags & open_flag::APPEND != 0,
        }
    }
}

pub fn rename_mode(flags: u32) -> Result<RenameMode> {
    match flags {
        0 => Ok(RenameMode::Replace),
        rename_flag::NOREPLACE => Ok(RenameMode::NoReplace),
        rename_flag::EXCHANGE => Ok(RenameMode::Exchange),
        _ => Err(Errno::INVAL),
    }
}

/// The guest's kernel does every other kind of seek by itself.
pub fn seek_target(number: u32) -> Result<SeekTo> {
    match number {
        whence::DATA => Ok(SeekTo::Data),
        whence::HOLE => Ok(SeekTo::Hole),
        _ => Err(Errno::INVAL),
    }
}

/// The guest's kernel sends no other modes, and refuses them with this same error.
pub fn allocation(mode: u32) -> Result<Allocation> {
    let extends = mode & fallocate_flag::KEEP_SIZE == 0;
    match mode & !fallocate_flag::KEEP_SIZE {
        0 => Ok(Allocation::Reserve { extends }),
        fallocate_flag::ZERO_RANGE => Ok(Allocation::Zero { extends }),
        fallocate_flag::PUNCH_HOLE if !extends => Ok(Allocation::PunchHole),
        _ => Err(Errno::OPNOTSUPP),
    }
}

pub fn file_kind(mode: u32) -> FileType {
    FILE_TYPES.iter().find(|(_, bits)| *bits == mode & file_type::MASK).map_or(FileType::Unknown, |(kind, _)| *kind)
}

/// Zero for a type that Linux does not have.
pub fn file_kind_to_wire(kind: FileType) -> u32 {
    FILE_TYPES.iter().find(|(listed, _)| *listed == kind).map_or(0, |(_, bits)| *bits)
}

/// For a folder's listing, where zero is `DT_UNKNOWN`.
pub fn dirent_type(kind: FileType) -> u32 {
    file_kind_to_wire(kind) >> 12
}

/// The permissions that a guest may give a file of this kind. It must not leave a program that runs as the user for
/// anyone else on the host, so setuid is dropped, and so is setgid on all but folders.
pub fn safe_permissions(mode: u32, kind: FileType) -> Mode {
    let mut permissions = Mode::from_raw_mode((mode & permission::ACCESS) as _);
    permissions.set(Mode::SVTX, mode & permission::STICKY != 0);
    permissions.set(Mode::SGID, mode & permission::SETGID != 0 && kind.is_dir());
    permissions
}

pub fn mode_to_wire(metadata: &Metadata) -> u32 {
    let permissions = permission::ACCESS | permission::STICKY | permission::SETGID | permission::SETUID;
    file_kind_to_wire(metadata.kind()) | (u32::from(metadata.mode) & permissions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_or_combined_rename_flags_are_refused() {
        assert_eq!([3, 4, u32::MAX].map(rename_mode), [Err(Errno::INVAL); 3]);
    }

    #[test]
    fn unknown_fallocate_modes_are_refused() {
        let modes = [fallocate_flag::PUNCH_HOLE, 0x08, 0x13, 0x20, u32::MAX];
        assert_eq!(modes.map(allocation), [Err(Errno::OPNOTSUPP); 5]);
    }

    #[test]
    fn unknown_seeks_are_refused() {
        assert_eq!([0, 2, 5].map(seek_target), [Err(Errno::INVAL); 3]);
    }

    #[test]
    fn setuid_is_never_kept_and_setgid_only_on_a_folder() {
        let kept = [FileType::RegularFile, FileType::Directory].map(|kind| safe_permissions(u32::MAX, kind).bits());
        assert_eq!(kept, [0o1777, 0o3777]);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod libc_tests {
    use super::*;

    #[test]
    fn open_flags_agree_with_libc() {
        let parse = |flags: i32| OpenFlags::from_wire(flags as u32);
        assert_eq!(
            [libc::O_RDONLY, libc::O_WRONLY, libc::O_RDWR].map(|flags| parse(flags).can_write),
            [false, true, true]
        );
        let plain = parse(!(libc::O_ACCMODE | libc::O_EXCL | libc::O_APPEND));
        assert_eq!(parse(libc::O_EXCL), OpenFlags { is_exclusive: true, ..plain });
        assert_eq!(parse(libc::O_APPEND), OpenFlags { appends: true, ..plain });
        assert!(!plain.is_exclusive && !plain.appends);
    }

    #[test]
    fn rename_flags_agree_with_libc() {
        let modes = [0, libc::RENAME_NOREPLACE, libc::RENAME_EXCHANGE].map(rename_mode);
        assert_eq!(modes, [RenameMode::Replace, RenameMode::NoReplace, RenameMode::Exchange].map(Ok));
    }

    #[test]
    fn seeks_agree_with_libc() {
        let targets = [libc::SEEK_DATA, libc::SEEK_HOLE].map(|number| seek_target(number as u32));
        assert_eq!(targets, [Ok(SeekTo::Data), Ok(SeekTo::Hole)]);
    }

    #[test]
    fn fallocate_modes_agree_with_libc() {
        for (mode, expected) in [
            (0, Allocation::Reserve { extends: true }),
            (libc::FALLOC_FL_KEEP_SIZE, Allocation::Reserve { extends: false }),
            (libc::FALLOC_FL_ZERO_RANGE, Allocation::Zero { extends: true }),
            (libc::FALLOC_FL_ZERO_RANGE | libc::FALLOC_FL_KEEP_SIZE, Allocation::Zero { extends: false }),
            (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, Allocation::PunchHole),
        ] {
            assert_eq!(allocation(mode as u32), Ok(expected));
        }
    }

    #[test]
    fn file_and_dirent_types_agree_with_libc() {
        for (mode, dirent) in [
            (libc::S_IFREG, libc::DT_REG),
            (libc::S_IFDIR, libc::DT_DIR),
            (libc::S_IFLNK, libc::DT_LNK),
            (libc::S_IFIFO, libc::DT_FIFO),
            (libc::S_IFSOCK, libc::DT_SOCK),
            (libc::S_IFCHR, libc::DT_CHR),
            (libc::S_IFBLK, libc::DT_BLK),
            (0, libc::DT_UNKNOWN),
        ] {
            let kind = FileType::from_raw_mode(mode);
            assert_eq!((file_kind(mode | 0o7777), file_kind_to_wire(kind)), (kind, mode));
            assert_eq!(dirent_type(kind), u32::from(dirent));
        }
    }

    #[test]
    fn mode_bits_agree_with_libc() {
        let metadata = Metadata::of(tempfile::tempfile().unwrap()).unwrap();
        for bit in [libc::S_ISUID, libc::S_ISGID, libc::S_ISVTX, libc::S_IRWXU, libc::S_IRWXG, libc::S_IRWXO] {
            let mode = libc::S_IFREG | bit;
            assert_eq!(mode_to_wire(&Metadata { mode: mode as u16, ..metadata }), mode);
        }
    }
}
