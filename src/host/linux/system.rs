//! What the kernel tells of the host.

use crate::system::Cpu;
use std::io::{self, Read};

pub fn boot_id() -> io::Result<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

/// Whether Apple's Hypervisor.framework can run guests here.
pub fn has_hypervisor() -> bool {
    false
}

/// The most descriptors that a process can have, where that is less than its hard limit says.
pub fn descriptor_ceiling() -> Option<u64> {
    None
}

pub fn cpu() -> io::Result<Cpu> {
    // The first CPU's entry is enough, and reading every one is slow.
    let mut bytes = Vec::new();
    std::fs::File::open("/proc/cpuinfo")?.take(4096).read_to_end(&mut bytes)?;
    Ok(parse_cpu(&String::from_utf8_lossy(&bytes)))
}

fn parse_cpu(cpuinfo: &str) -> Cpu {
    // Those of x86-64, then those of arm64, where `CPU ` begins the implementer, architecture, variant, part and revision.
    const IDENTIFYING: [&str; 6] = ["vendor_id", "cpu family", "model", "flags", "CPU ", "Features"];
    let entry = || cpuinfo.lines().take_while(|line| !line.is_empty());
    let value = |key| entry().find_map(|line| line.strip_prefix(key)?.trim_start().strip_prefix(':'));
    Cpu {
        identity: entry().filter(|line| IDENTIFYING.iter().any(|key| line.starts_with(key))).collect(),
        flags: value("flags").or(value("Features")).unwrap_or_default().split_whitespace().map(Into::into).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_word_of_the_first_cpus_flags_is_a_flag() {
        let cpu = parse_cpu("model name\t: vmx\nflags\t\t: fpu svm_lock\nvmx flags\t: vmx\n\nflags\t\t: svm\n");
        assert_eq!(cpu.flags, ["fpu", "svm_lock"]);
        assert!(cpu.has("fpu") && !cpu.has("svm") && !cpu.has("vmx"));
    }

    #[test]
    fn the_identity_leaves_out_what_changes_while_the_host_runs() {
        let identity = |model, speed| parse_cpu(&format!("model\t\t: {model}\ncpu MHz\t\t: {speed}\n")).identity;
        assert_eq!(identity(85, 1200), identity(85, 3400));
        assert_ne!(identity(85, 1200), identity(86, 1200));
    }

    #[test]
    fn an_arm64_cpu_is_told_by_its_part_and_its_features() {
        let cpu = |part, features| {
            parse_cpu(&format!(
                "BogoMIPS\t: 50.00\nFeatures\t: {features}\nCPU implementer\t: 0x41\nCPU part\t: {part}\n"
            ))
        };
        assert!(cpu("0xd0c", "fp asimd").has("asimd"));
        assert_ne!(cpu("0xd0c", "fp").identity, cpu("0xd40", "fp").identity);
        assert_ne!(cpu("0xd0c", "fp").identity, cpu("0xd0c", "fp sve").identity);
    }
}
