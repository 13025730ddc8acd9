//! What this computer can offer a guest.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::size::Size;
use std::io::{self, ErrorKind, Read};

pub(crate) const KVM_DEVICE: &str = "/dev/kvm";

/// Whether KVM can be used, and if not, why and what to do about it.
pub fn check_kvm() -> Result<()> {
    open_kvm().map(drop)
}

/// The first processor's entry is enough, and reading every one is slow.
fn cpuinfo() -> io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open("/proc/cpuinfo")?.take(4096).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Its make and its features, which a saved guest relies on.
pub fn processor() -> String {
    let all = cpuinfo().unwrap_or_default();
    let lines = all.lines().take_while(|line| !line.is_empty());
    lines.filter(|line| ["vendor_id", "cpu family", "model", "flags"].iter().any(|key| line.starts_with(key))).collect()
}

/// The only place that opens the device.
pub(crate) fn open_kvm() -> Result<std::fs::File> {
    judge(&cpuinfo()?, || std::fs::File::options().read(true).write(true).open(KVM_DEVICE))
}

/// The device is opened only on a CPU that says it can virtualize: some hosts show one that crashes them.
fn judge<T>(cpuinfo: &str, open_device: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    let has = |flag| flags.split_whitespace().any(|found| found == flag);
    if !has("vmx") && !has("svm") {
        return Err(match has("hypervisor") {
            true => hinted(
                "this computer is itself a VM, and its CPU reports neither vmx nor svm",
                "enable nested virtualization for it",
            ),
            false => hinted(
                "the CPU reports neither vmx nor svm",
                "enable virtualization (VT-x or SVM) in the firmware's settings",
            ),
        });
    }
    open_device().map_err(|error| {
        let module = if has("vmx") { "kvm_intel" } else { "kvm_amd" };
        let hint = match error.kind() {
            ErrorKind::PermissionDenied => {
                "join the kvm group with `sudo usermod -aG kvm $USER`, and log in again".into()
            }
            _ => format!("`sudo modprobe {module}`; if that fails, enable virtualization in the firmware's settings"),
        };
        hinted(format!("{KVM_DEVICE} does not open: {error}"), hint)
    })
}

#[derive(Clone, Copy)]
pub struct Machine {
    pub cpus: u32,
    pub memory: Size,
}

impl Machine {
    pub fn this_one() -> Self {
        let info = rustix::system::sysinfo();
        let cpus = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        Self { cpus, memory: Size(info.totalram * u64::from(info.mem_unit)) }
    }

    /// Half the cores, and a quarter of the memory.
    pub fn default_guest(self) -> Self {
        let mib = (self.memory.as_mib() / 4).next_multiple_of(256).clamp(2048, 8192);
        Self { cpus: (self.cpus / 2).clamp(2, Self::MAX_CPUS), memory: Size::mib(mib) }
    }

    const MAX_CPUS: u32 = 64;
    const MIN_MEMORY: Size = Size::mib(256);

    /// Refuses a guest that could not boot, or that this computer could not hold.
    pub fn check_guest(self, guest: Self) -> Result<()> {
        if !(1..=Self::MAX_CPUS).contains(&guest.cpus) {
            return Err(hinted(
                format!("a sandbox cannot have {} CPUs", guest.cpus),
                format!("--cpus from 1 to {}", Self::MAX_CPUS),
            ));
        }
        let most = Size::mib(self.memory.max(self.default_guest().memory).as_mib());
        if !(Self::MIN_MEMORY..=most).contains(&guest.memory) {
            let hint = format!("--memory from {} to {most}, which is all that this computer has", Self::MIN_MEMORY);
            return Err(hinted(format!("a sandbox cannot have {} of memory", guest.memory), hint));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::error::Report;

    fn hint(flags: &str, open: impl FnOnce() -> io::Result<()>) -> Option<String> {
        Report::from(&judge(&format!("processor\t: 0\nflags\t\t: fpu {flags}\n"), open).err()?).hint
    }

    #[test]
    fn device_is_not_opened_without_the_cpu_flag() {
        assert!(hint("hypervisor svm_lock", || panic!("opened")).unwrap().contains("nested"));
        assert!(hint("sse2", || panic!("opened")).unwrap().contains("firmware"));
    }

    #[test]
    fn each_reason_has_its_fix() {
        assert!(hint("vmx", || Err(ErrorKind::PermissionDenied.into())).unwrap().contains("kvm group"));
        assert!(hint("svm", || Err(ErrorKind::NotFound.into())).unwrap().contains("kvm_amd"));
        assert_eq!(hint("svm hypervisor", || Ok(())), None);
    }

    #[test]
    fn default_size_follows_the_host() {
        for (cpus, gib, expected) in [(1, 4, (2, 2048)), (8, 16, (4, 4096)), (256, 512, (64, 8192))] {
            let host = Machine { cpus, memory: Size::mib(gib << 10) };
            let guest = host.default_guest();
            assert_eq!((guest.cpus, guest.memory.as_mib()), expected);
            assert!(host.check_guest(guest).is_ok());
        }
    }
}
