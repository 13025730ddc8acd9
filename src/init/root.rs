//! Builds the root file system from the three disks, and mounts the shares in it.

use crate::children::Children;
use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_move, mount_remount, unmount};
use sbx_protocol::{AGENT_HOME, DiskWork, Mount, Root, SHARES_TAG, TOOLS};
use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

const BASE: &str = "/dev/vda";
const LAYER: &str = "/dev/vdb";
pub const WRITABLE: &str = "/dev/vdc";
const SHARES: &str = "/run/sbx/shares";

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

fn mount_new(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(source, target, kind, flags, options).with_context(|| format!("cannot mount {source} as {kind}"))
}

pub async fn switch(root: Root, work: Option<DiskWork>, children: &Children) -> Result<Disk> {
    mount_new(BASE, "/base", "erofs", MountFlags::RDONLY, c"")?;
    let blank = [(LAYER, root == Root::NewBase), (WRITABLE, root == Root::NewBase || work == Some(DiskWork::Format))];
    for (disk, _) in blank.into_iter().filter(|(_, is_blank)| *is_blank) {
        let options = ["-qF", "-t", "ext4", "-m", "1", "-E", "assume_storage_prezeroed=1,nodiscard", disk];
        run_from_base(children, "mke2fs", &options).await?;
    }
    // The overlay writes as root. With the privileged blocks another's, all users have the room that `df` shows.
    let mut options = String::from("discard,noinit_itable,no_prefetch_block_bitmaps,resuid=65533");
    // With delayed allocation, a crash can keep a new file's name and lose its content. Git takes an empty object for a
    // whole one. An image's build is thrown away if it crashes, so it keeps the speed.
    if root == Root::Sandbox {
        options += ",nodelalloc";
    }
    mount_new(WRITABLE, "/disk", "ext4", MountFlags::NOATIME, &CString::new(options)?)?;
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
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
    if work == Some(DiskWork::Grow) {
        disk.grow()?;
    }
    Ok(disk)
}

async fn run_from_base(children: &Children, program: &str, arguments: &[&str]) -> Result<()> {
    let debian = Some(format!("/base{TOOLS}")).filter(|tools| Path::new(tools).exists()).unwrap_or("/base".into());
    let devices = format!("{debian}/dev");
    mount_bind("/dev", &devices)?;
    let mut command = Command::new(format!("/usr/sbin/{program}"));
    crate::spawn::inside(command.args(arguments).env_clear().stdin(Stdio::null()), CString::new(debian)?);
    let status = children.spawn(&mut command).with_context(|| format!("cannot run {program}"))?.status.await?;
    ensure!(status == 0, "{program} failed with status {status}");
    Ok(unmount(devices, UnmountFlags::empty())?)
}

/// The device's root. It can be mounted before the file server has any share.
pub fn mount_device() -> Result<()> {
    mount_new(SHARES_TAG, SHARES, "virtiofs", MountFlags::NOSUID | MountFlags::NODEV, c"")?;
    // The kernel's own choice is an eighth of what one request can carry. It has made that by the time this is answered.
    let device = rustix::fs::stat(SHARES)?.st_dev;
    let setting = format!("/sys/class/bdi/{}:{}/read_ahead_kb", rustix::fs::major(device), rustix::fs::minor(device));
    Ok(fs::write(setting, "1024")?)
}

pub fn mount_shares(mounts: &[Mount]) -> Result<()> {
    let mut numbered: Vec<_> = mounts.iter().enumerate().collect();
    // Outer folders first, or they would cover the shares inside them.
    numbered.sort_by_key(|(_, share)| Path::new(&share.target).components().count());
    for (number, share) in numbered {
        let source = Path::new(SHARES).join(number.to_string());
        bind(&source, share).with_context(|| format!("cannot mount {}", share.target))?;
    }
    if !mounts.is_empty() {
        // It is only clutter, so the first command need not wait for this.
        tokio::spawn(async {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            unmount(SHARES, UnmountFlags::DETACH)
        });
    }
    Ok(())
}

/// Leaves nothing behind, but that what a mount reads is then in memory.
pub fn try_out(mount: &Mount) -> Result<()> {
    bind(Path::new("/run/lock"), mount)?;
    unmount(&mount.target, UnmountFlags::empty())?;
    Ok(fs::remove_dir(&mount.target)?)
}

fn bind(source: &Path, share: &Mount) -> Result<()> {
    let target = Path::new(&share.target);
    if source.is_dir() {
        crate::files::create_folders(target)?;
    } else if !target.exists() {
        crate::files::create_folders(target.parent().unwrap_or(Path::new(AGENT_HOME)))?;
        File::create(target)?;
    }
    mount_bind(source, target)?;
    if share.read_only {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV, "")?;
    }
    Ok(())
}
