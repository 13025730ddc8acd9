//! Drops from the kernel's cache what the file server says is stale.
//!
//! virtio-fs has no way for a server to do that. So init makes calls that have the kernel look again.

use super::device::{call, open_node};
use crate::cgroup::{self, Reason};
use crate::{boot, lock};
use anyhow::Result;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, RawDir, StatxFlags};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_gid};
use sbx_protocol::DOORBELL_PORT;
use sbx_protocol::shares::{CacheHint, Call, NodeId, REFRESH_GROUP};
use std::io;
use std::mem::MaybeUninit;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

/// If it takes longer than this to catch up, the programs wait, rather than read what is stale.
const FREEZE_AFTER: Duration = Duration::from_millis(300);

/// git looks files up on this many threads, each in its own folder. Fewer would fall behind them.
const PREFETCH_THREADS: usize = 20;

/// Held from fetching hints until they are acted on.
static SYNCING: Mutex<()> = Mutex::new(());

pub fn follow_doorbell() -> Result<()> {
    let port = boot::open_port(DOORBELL_PORT)?;
    let (begin, begun) = mpsc::channel();
    let (end, ended) = mpsc::channel();
    std::thread::spawn(move || {
        for () in begun {
            sync();
            // The other thread never ends.
            let _ = end.send(());
        }
    });
    std::thread::spawn(move || {
        loop {
            // The port reads as ended while a guest is restored, and once the file server has gone.
            if !matches!(rustix::io::read(&port, &mut [0; 4096]), Ok(1..)) {
                std::thread::sleep(Duration::from_millis(50));
            } else if begin.send(()).is_ok() && ended.recv_timeout(FREEZE_AFTER).is_err() {
                let frozen = cgroup::set_frozen(Reason::StaleCache, true);
                let _ = ended.recv();
                if let Err(error) = frozen.and(cgroup::set_frozen(Reason::StaleCache, false)) {
                    tracing::warn!("cannot hold the programs back from a stale cache: {error}");
                }
            }
        }
    });
    Ok(())
}

/// Returns once the guest sees all that the host has changed by now.
pub fn sync() {
    sync_if(true);
}

/// The same, for a caller whom the file server has just told whether it has hints.
pub fn sync_if(mut has_more: bool) {
    let _syncing = lock(&SYNCING);
    while has_more {
        let answer = match call(&Call::Sync) {
            Ok(answer) => answer,
            Err(error) => return tracing::warn!("cannot ask the file server what is stale: {error}"),
        };
        has_more = answer.has_more;
        for hint in answer.hints {
            // Each mostly fails, once it has had its effect.
            let _ = match hint {
                CacheHint::Node(node) => drop_node(node),
                CacheHint::Name(folder, name) => drop_name(folder, &name),
                CacheHint::Prefetch(folder) => PREFETCHES.try_send(folder).map_err(io::Error::other),
            };
        }
    }
}

fn drop_node(node: NodeId) -> io::Result<()> {
    drop(open_node(node, libc::O_PATH)?);
    // It is in use, or the kernel would have forgotten it by now.
    let file = open_node(node, libc::O_PATH)?;
    let times = |sync: AtFlags| {
        let found = fs::statx(&file, c"", AtFlags::EMPTY_PATH | sync, StatxFlags::BASIC_STATS)?;
        io::Result::Ok([found.stx_mtime, found.stx_ctime].map(|time| (time.tv_sec, time.tv_nsec)))
    };
    // The kernel ignores the reply if another overtakes it, which may be an older one.
    as_refresh(|| {
        for _ in 0..4 {
            if times(AtFlags::STATX_FORCE_SYNC)? == times(AtFlags::STATX_DONT_SYNC)? {
                break;
            }
        }
        Ok(())
    })
}

fn as_refresh(work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    set_thread_gid(Gid::from_raw(REFRESH_GROUP))?;
    let outcome = work();
    set_thread_gid(Gid::ROOT)?;
    outcome
}

/// Before it makes a file, the kernel looks its name up afresh. Only then does it find that this may make no device.
fn drop_name(folder: NodeId, name: &[u8]) -> io::Result<()> {
    let folder = open_node(folder, libc::O_PATH)?;
    let usual = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: usual.effective - CapabilitySet::MKNOD, ..usual })?;
    let refused = as_refresh(|| Ok(fs::mknodat(folder, name, FileType::BlockDevice, Mode::empty(), 0)?));
    set_capabilities(None, usual)?;
    refused
}

static PREFETCHES: LazyLock<SyncSender<NodeId>> = LazyLock::new(|| {
    let (sender, folders) = mpsc::sync_channel(64);
    let folders = Arc::new(Mutex::new(folders));
    for folders in std::iter::repeat_n(folders, PREFETCH_THREADS) {
        let next = move || lock(&folders).recv().ok();
        // A folder that cannot be listed is looked into name by name.
        std::thread::spawn(move || std::iter::from_fn(next).for_each(|folder| drop(list(folder))));
    }
    sender
});

/// Each entry comes with its attributes.
fn list(folder: NodeId) -> io::Result<()> {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut entries = RawDir::new(open_node(folder, libc::O_RDONLY | libc::O_DIRECTORY)?, &mut buffer);
    while entries.next().transpose()?.is_some() {}
    Ok(())
}
