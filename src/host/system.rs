//! Facts about the host: its CPUs, its memory, its kernel and its boot.

pub use crate::os::system::has_hypervisor;

use crate::os;
use sbx_base::size::Size;
use std::io;
use std::sync::LazyLock;

/// How many CPUs this process may use.
pub fn cpu_count() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

#[allow(unsafe_code)]
pub fn total_memory() -> Size {
    // SAFETY: it only returns a number.
    let [pages, page_size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    Size(pages.max(0) as u64 * page_size.max(0) as u64)
}

/// The kernel's release, as `uname -r` prints it.
pub fn kernel_version() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

/// Changes each time that the host boots. Empty if the kernel does not tell.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| os::system::boot_id().unwrap_or_default());
    ID.trim()
}

/// The host's CPU model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cpu {
    /// Its make and its features, which a saved guest relies on. Only good for comparing.
    pub identity: String,
    /// Its features, by the kernel's names, such as `vmx`.
    pub flags: Vec<String>,
}

impl Cpu {
    pub fn of_host() -> io::Result<Self> {
        os::system::cpu()
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|found| found == flag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_tells_its_memory_its_boot_and_its_cpu() {
        assert!(total_memory() > Size::mib(64));
        assert_eq!(boot_id().len(), 36);
        assert!(!Cpu::of_host().unwrap().identity.is_empty());
    }
}
