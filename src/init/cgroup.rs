//! The control group of every program but init. So they can be frozen together, and cannot crowd init out.

use anyhow::Result;
use sbx_protocol::frame::Resource;
use std::fs::{self, File};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

/// It holds no process itself, or it could not give controllers to the containers that are put beneath it.
const FOLDER: &str = "/sys/fs/cgroup/work";
const COMMANDS: &str = "/sys/fs/cgroup/work/commands";

static MEMBERS: OnceLock<File> = OnceLock::new();

pub fn create() -> Result<()> {
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +pids")?;
    fs::create_dir(FOLDER)?;
    fs::create_dir(COMMANDS)?;
    let max_threads: u64 = fs::read_to_string("/proc/sys/kernel/threads-max")?.trim().parse()?;
    fs::write(format!("{FOLDER}/pids.max"), (max_threads.min(32_768) / 2).to_string())?;
    let members = File::options().write(true).open(format!("{COMMANDS}/cgroup.procs"))?;
    MEMBERS.get_or_init(|| members);
    Ok(())
}

/// For a child, before it runs its program. It makes one system call.
pub fn join() {
    if let Some(members) = MEMBERS.get() {
        // The agent may have rearranged the groups, and must still get its commands.
        let _ = rustix::io::write(members, b"0");
    }
}

/// Why the programs are frozen. They go on once no reason is left.
#[derive(Clone, Copy)]
pub enum Reason {
    Host = 1,
    StaleCache = 2,
}

/// Each program stops when it next leaves the kernel.
pub fn set_frozen(reason: Reason, is_frozen: bool) -> io::Result<()> {
    static REASONS: Mutex<u8> = Mutex::new(0);
    let mut reasons = crate::lock(&REASONS);
    *reasons = if is_frozen { *reasons | reason as u8 } else { *reasons & !(reason as u8) };
    fs::write(format!("{FOLDER}/cgroup.freeze"), if *reasons == 0 { "0" } else { "1" })
}

pub fn begin_freeze() -> io::Result<()> {
    set_frozen(Reason::Host, true)
}

/// Prepares for a snapshot: leaves the disk consistent without the RAM, and as little as possible in the RAM.
pub async fn freeze() -> Result<()> {
    begin_freeze()?;
    for _ in 0..500 {
        if fs::read_to_string(format!("{FOLDER}/cgroup.events"))?.contains("frozen 1") {
            break;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    rustix::fs::sync();
    crate::shares::settle().await;
    Ok(fs::write("/proc/sys/vm/drop_caches", "3")?)
}

pub fn thaw() -> io::Result<()> {
    set_frozen(Reason::Host, false)
}

/// What has run out since this was last asked.
pub fn shortages() -> Vec<Resource> {
    static KILLS: AtomicU64 = AtomicU64::new(0);
    static REFUSED_FORKS: AtomicU64 = AtomicU64::new(0);
    let has_risen = |path: &str, name: &str, known: &AtomicU64| {
        let text = fs::read_to_string(path).unwrap_or_default();
        let count = text.lines().find_map(|line| line.strip_prefix(name)?.parse().ok()).unwrap_or(0);
        known.swap(count, Ordering::Relaxed) < count
    };
    let mut shortages = Vec::new();
    if has_risen("/proc/vmstat", "oom_kill ", &KILLS) {
        shortages.push(Resource::Memory);
    }
    if has_risen(&format!("{FOLDER}/pids.events"), "max ", &REFUSED_FORKS) {
        shortages.push(Resource::Processes);
    }
    shortages
}
