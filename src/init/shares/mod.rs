//! Mounts the host's shared folders, and tells their files from the guest's own.

mod cache;
mod closes;
mod device;
mod relay;
mod respell;

pub use cache::sync_if;
pub use closes::watch_closes_of;
pub use device::{call, device_number, node_of};
pub use relay::{pause, resume};
pub use respell::{differs_only_in_case, respell};

use crate::files::create_folders;
use crate::root::mount_new;
use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use sbx_protocol::{AGENT_HOME, INIT_RELAY, Mount, SHARES_TAG};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

pub const DEVICE_ROOT: &str = "/run/sbx/shares";

pub fn is_share(file: impl AsFd) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|found| found.f_type == libc::FUSE_SUPER_MAGIC)
}

pub fn is_on_share(path: &Path) -> bool {
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).is_ok_and(is_share)
}

/// Mounts the root of the shares. That works before the file server has any.
pub fn mount_device() -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    if std::env::var_os(INIT_RELAY).is_some() {
        relay::start(|options| mount_new(SHARES_TAG, DEVICE_ROOT, "fuse", flags, options))?;
    } else {
        mount_new(SHARES_TAG, DEVICE_ROOT, "virtiofs", flags, c"")?;
    }
    // The kernel's own read-ahead is an eighth of what one request can carry. It has set that once this `stat` returns.
    let device = rustix::fs::stat(DEVICE_ROOT)?.st_dev;
    let setting = format!("/sys/class/bdi/{}:{}/read_ahead_kb", rustix::fs::major(device), rustix::fs::minor(device));
    fs::write(setting, "1024")?;
    device::open(DEVICE_ROOT)?;
    closes::report().context("cannot watch for files that are closed")?;
    cache::follow_doorbell()
}

/// Returns once the guest sees all that the host has changed by now.
pub async fn catch_up() {
    if device_number().is_some() {
        // It is only a panic that could fail this.
        let _ = tokio::task::spawn_blocking(cache::sync).await;
    }
}

/// Returns once the host knows of every file that was closed by now, and of the locks that ended with it.
pub async fn settle() {
    if closes::has_news() || crate::locks::has_any() {
        let work = || {
            closes::settle();
            crate::locks::review();
        };
        // It is only a panic that could fail this.
        let _ = tokio::task::spawn_blocking(work).await;
    }
}

pub fn mount_all(mounts: &[Mount]) -> Result<()> {
    let mut numbered: Vec<_> = mounts.iter().enumerate().collect();
    // Outer folders first, or they would cover the shares inside them.
    numbered.sort_by_key(|(_, share)| Path::new(&share.target).components().count());
    for (number, share) in numbered {
        let source = Path::new(DEVICE_ROOT).join(number.to_string());
        bind(&source, share).with_context(|| format!("cannot mount {}", share.target))?;
    }
    if !mounts.is_empty() {
        // The device's root is now only clutter, so the first command need not wait for it to go.
        tokio::spawn(async {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            if let Err(error) = unmount(DEVICE_ROOT, UnmountFlags::DETACH) {
                tracing::debug!("cannot unmount {DEVICE_ROOT}: {error}");
            }
        });
    }
    Ok(())
}

/// Makes a mount and undoes it, so that what mounting reads from the disk is cached.
pub fn warm_up(mount: &Mount) -> Result<()> {
    bind(Path::new("/run/lock"), mount)?;
    unmount(&mount.target, UnmountFlags::empty())?;
    Ok(fs::remove_dir(&mount.target)?)
}

fn bind(source: &Path, share: &Mount) -> Result<()> {
    let target = Path::new(&share.target);
    if source.is_dir() {
        create_folders(target)?;
    } else if !target.exists() {
        create_folders(target.parent().unwrap_or(Path::new(AGENT_HOME)))?;
        File::create(target)?;
    }
    mount_bind(source, target)?;
    if share.read_only {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV, "")?;
    }
    Ok(())
}
