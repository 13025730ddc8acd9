//! Builds the root file system from the three disks.

use crate::children::Children;
use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_move, unmount};
use sbx_protocol::{DiskWork, Root, TOOLS};
use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const BASE: &str = "/dev/vda";
const LAYER: &str = "/dev/vdb";
pub const WRITABLE: &str = "/dev/vdc";

/// The writable disk's own file system, beneath the overlay.
pub struct Disk(File);

impl Disk {
    #[allow(unsafe_code)]
    fn grow(&self) -> Result<()> {
        const EXT4_IOC_RESIZE_FS: rustix::ioctl::Opcode = rustix::ioctl::opcode::write::<u64>(b'f', 16);
        let blocks = rustix::fs::seek(File::open(WRITABLE)?, rustix::fs::SeekFrom::End(0))?
            / rustix::fs::fstatvfs(&self.0)?.f_bsize;
        // SAFETY: the call reads one 64-bit count of blocks.
        unsafe { rustix::ioctl::ioctl(&self.0, rustix::ioctl::Setter::<EXT4_IOC_RESIZE_FS, u64>::new(blocks)) }
            .context("cannot grow the disk")
    }

    /// Leaves the journal empty, as unmounting would: a layer is later mounted read-only.
    #[allow(unsafe_code)]
    pub fn freeze(&self) -> Result<()> {
        const FIFREEZE: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<i32>(b'X', 119);
        // SAFETY: FIFREEZE ignores its argument.
        unsafe { rustix::ioctl::ioctl(&self.0, rustix::ioctl::NoArg::<FIFREEZE>::new()) }
            .context("cannot flush the disk")
    }
}

pub fn mount_new(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(source, target, kind, flags, options).with_context(|| format!("cannot mount {source} as {kind}"))
}

pub async fn switch(root: Root, work: Option<&DiskWork>, children: &Children) -> Result<Disk> {
    mount_new(BASE, "/base", "erofs", MountFlags::RDONLY, c"")?;
    let blank_disks: &[&str] = match (root, work) {
        (Root::NewBase, _) => &[LAYER, WRITABLE],
        (_, Some(DiskWork::Format)) => &[WRITABLE],
        _ => &[],
    };
    for disk in blank_disks {
        let options = ["-qF", "-t", "ext4", "-m", "1", "-E", "assume_storage_prezeroed=1,nodiscard", disk];
        run_from_base(children, "mke2fs", &options).await?;
    }
    // The overlay writes as root. The reserved blocks go to an unused id, so all users have the room that `df` shows.
    let mut options = String::from("discard,noinit_itable,no_prefetch_block_bitmaps,resuid=65533");
    // With delayed allocation, a crash can keep a new file's name and lose its content. Git takes an empty object for a
    // whole one. An image's build is thrown away if it crashes, so it keeps the speed.
    if root == Root::Sandbox {
        options += ",nodelalloc";
    }
    mount_new(WRITABLE, "/disk", "ext4", MountFlags::NOATIME, &CString::new(options)?)?;
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
    if let Some(DiskWork::Prune { folders, kept }) = work {
        let in_upper = |path: &String| Path::new("/disk/upper").join(path.trim_start_matches('/'));
        let kept = Vec::from_iter(kept.iter().map(in_upper));
        for folder in folders {
            prune(&in_upper(folder), &kept).with_context(|| format!("cannot delete {folder}"))?;
        }
    }
    if root == Root::Sandbox {
        mount_new(LAYER, "/layer", "ext4", MountFlags::RDONLY, c"noload,no_prefetch_block_bitmaps")?;
    }
    // The layer of an OCI image is blank until a kit is installed.
    let options = if Path::new("/layer/upper").exists() {
        c"lowerdir=/layer/upper:/base,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on"
    } else {
        c"lowerdir=/base,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on"
    };
    mount_new("overlay", "/new", "overlay", MountFlags::NOATIME, options)?;
    let disk = Disk(File::open("/disk")?);
    for folder in ["/dev", "/proc", "/sys", "/run"] {
        mount_move(folder, format!("/new{folder}")).with_context(|| format!("cannot move {folder}"))?;
    }
    // Not a bare chroot: the kernel refuses user namespaces inside one.
    std::env::set_current_dir("/new")?;
    mount_move(".", "/")?;
    std::os::unix::fs::chroot(".")?;
    std::env::set_current_dir("/")?;
    if work == Some(&DiskWork::Grow) {
        disk.grow()?;
    }
    Ok(disk)
}

/// In the overlay's upper folder, while that is not mounted.
fn prune(path: &Path, kept: &[PathBuf]) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if kept.iter().any(|kept| path.starts_with(kept)) {
        return Ok(());
    }
    if !found.is_dir() {
        return fs::remove_file(path);
    }
    if !kept.iter().any(|kept| kept.starts_with(path)) {
        return fs::remove_dir_all(path);
    }
    // If the folder was once replaced or renamed, one of these would hide what the new image has there.
    for mark in ["trusted.overlay.opaque", "trusted.overlay.redirect"] {
        match rustix::fs::lremovexattr(path, mark) {
            Ok(()) | Err(rustix::io::Errno::NODATA) => {}
            Err(error) => return Err(error.into()),
        }
    }
    path.read_dir()?.try_for_each(|entry| prune(&entry?.path(), kept))
}

async fn run_from_base(children: &Children, program: &str, arguments: &[&str]) -> Result<()> {
    // The base of an OCI image has Debian's programs in a folder of their own.
    let tools = format!("/base{TOOLS}");
    let debian = if Path::new(&tools).exists() { tools } else { "/base".into() };
    let devices = format!("{debian}/dev");
    mount_bind("/dev", &devices)?;
    let mut command = Command::new(format!("/usr/sbin/{program}"));
    crate::spawn::chroot(command.args(arguments).env_clear().stdin(Stdio::null()), CString::new(debian)?);
    let status = children.spawn(&mut command).with_context(|| format!("cannot run {program}"))?.status.await?;
    ensure!(status == 0, "{program} failed with status {status}");
    Ok(unmount(devices, UnmountFlags::empty())?)
}
