//! Facts about the host: its CPUs, its memory, its kernel and its boot.

use sbx_base::size::Size;
use std::io::{self, Read};
use std::sync::LazyLock;

/// How many CPUs this process may use.
pub fn cpu_count() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

pub fn total_memory() -> Size {
    let info = rustix::system::sysinfo();
    Size(info.totalram * u64::from(info.mem_unit))
}

/// The kernel's release, as `uname -r` prints it.
pub fn kernel_version() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

/// Changes each time that the host boots. Empty if the kernel does not tell.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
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
        // The first CPU's entry is enough, and reading every one is slow.
        let mut bytes = Vec::new();
        std::fs::File::open("/proc/cpuinfo")?.take(4096).read_to_end(&mut bytes)?;
        Ok(Self::parse(&String::from_utf8_lossy(&bytes)))
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|found| found == flag)
    }

    fn parse(cpuinfo: &str) -> Self {
        const IDENTIFYING: [&str; 4] = ["vendor_id", "cpu family", "model", "flags"];
        let entry = || cpuinfo.lines().take_while(|line| !line.is_empty());
        let flags = entry().find_map(|line| line.strip_prefix("flags")?.trim_start().strip_prefix(':'));
        Self {
            identity: entry().filter(|line| IDENTIFYING.iter().any(|key| line.starts_with(key))).collect(),
            flags: flags.unwrap_or_default().split_whitespace().map(Into::into).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_word_of_the_first_cpus_flags_is_a_flag() {
        let cpu = Cpu::parse("model name\t: vmx\nflags\t\t: fpu svm_lock\nvmx flags\t: vmx\n\nflags\t\t: svm\n");
        assert_eq!(cpu.flags, ["fpu", "svm_lock"]);
        assert!(cpu.has("fpu") && !cpu.has("svm") && !cpu.has("vmx"));
    }

    #[test]
    fn the_identity_leaves_out_what_changes_while_the_host_runs() {
        let identity = |model, speed| Cpu::parse(&format!("model\t\t: {model}\ncpu MHz\t\t: {speed}\n")).identity;
        assert_eq!(identity(85, 1200), identity(85, 3400));
        assert_ne!(identity(85, 1200), identity(86, 1200));
    }
}
