//! Sets the kernel up: stage one of the boot, which is the same for every sandbox, and the clock, entropy and host name.

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::{MountFlags, mount};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, Timespec, clock_settime};
use sbx_protocol::{Identity, MODULES_FOLDER};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

const SYSCTLS: [(&str, &str); 4] = [
    ("fs/inotify/max_user_watches", "524288"),
    ("fs/inotify/max_user_instances", "1024"),
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("vm/max_map_count", "1048576"),
];

/// Mounts the kernel's own file systems and loads its drivers. It reads no disk and no share.
pub fn stage_one() -> Result<()> {
    for (kind, target, options) in [
        ("devtmpfs", "/dev", c"mode=755"),
        ("devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666"),
        ("tmpfs", "/dev/shm", c"mode=1777"),
        ("proc", "/proc", c""),
        ("sysfs", "/sys", c""),
        ("cgroup2", "/sys/fs/cgroup", c"favordynmods"),
        ("tmpfs", "/run", c"mode=755"),
        ("tmpfs", "/run/lock", c"mode=1777"),
    ] {
        fs::create_dir_all(target)?;
        mount(kind, target, kind, MountFlags::NOSUID, options).with_context(|| format!("cannot mount {target}"))?;
    }
    for (link, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        std::os::unix::fs::symlink(format!("/proc/self/{target}"), format!("/dev/{link}"))?;
    }
    for (key, value) in SYSCTLS {
        fs::write(format!("/proc/sys/{key}"), value).with_context(|| format!("cannot set {key}"))?;
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(65536), maximum: Some(1 << 20) })?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));

    let folder = Path::new("/").join(MODULES_FOLDER);
    let mut modules = fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))?;
    }
    Ok(fs::remove_dir_all(folder)?)
}

/// Opens a virtio-console port, which appears a moment after its device does.
pub fn open_port(wanted: &str) -> Result<OwnedFd> {
    for _ in 0..15_000 {
        for port in fs::read_dir("/sys/class/virtio-ports")?.flatten() {
            if fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == wanted) {
                let port = File::options().read(true).write(true).open(Path::new("/dev").join(port.file_name()))?;
                // It reads as hung up until the VM has said that its end is connected.
                let mut state = [PollFd::new(&port, PollFlags::OUT)];
                if poll(&mut state, None).is_ok() && !state[0].revents().contains(PollFlags::HUP) {
                    return Ok(port.into());
                }
            }
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    bail!("the VM has no port named {wanted}")
}

#[allow(unsafe_code)]
pub fn take_identity(identity: &Identity) -> Result<()> {
    const RNDRESEEDCRNG: rustix::ioctl::Opcode = rustix::ioctl::opcode::none(b'R', 7);
    set_clock(identity.clock)?;
    let mut pool = File::options().write(true).open("/dev/urandom")?;
    pool.write_all(&identity.entropy)?;
    // Otherwise guests restored from one snapshot would give the same random bytes for a minute.
    // SAFETY: RNDRESEEDCRNG takes no argument.
    unsafe { rustix::ioctl::ioctl(&pool, rustix::ioctl::NoArg::<RNDRESEEDCRNG>::new()) }.context("cannot reseed")?;
    Ok(rustix::system::sethostname(identity.hostname.as_bytes())?)
}

/// Steps the clock only if it is well off, so that the message's own delay never moves it.
pub fn set_clock(time: SystemTime) -> Result<()> {
    let error = time.duration_since(SystemTime::now()).unwrap_or_else(|behind| behind.duration());
    if error > Duration::from_millis(500) {
        clock_settime(ClockId::Realtime, Timespec::try_from(time.duration_since(SystemTime::UNIX_EPOCH)?)?)?;
    }
    Ok(())
}

/// Zeroes freed pages by allocating them: the kernel hands out recently freed memory first, and clears what it hands out.
#[allow(unsafe_code)]
pub fn clear_freed_memory() -> Result<()> {
    use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
    let length = (rustix::system::sysinfo().freeram as usize / 2).min(128 << 20);
    // SAFETY: the mapping is new, and nothing ever refers to it.
    unsafe {
        let start =
            mmap_anonymous(std::ptr::null_mut(), length, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)?;
        for advice in [Advice::LinuxNoHugepage, Advice::LinuxPopulateWrite] {
            // A failure only makes the snapshot larger.
            if let Err(error) = madvise(start, length, advice) {
                tracing::debug!("cannot clear freed memory: {error}");
            }
        }
        Ok(munmap(start, length)?)
    }
}

/// Returns only if it fails. It flushes nothing.
pub fn power_off() -> Result<()> {
    rustix::system::reboot(rustix::system::RebootCommand::PowerOff).context("cannot power off")
}
