//! Whether an x86-64 host can have KVM, and how it gets it.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_host::system::Cpu;

/// The CPU must say that it can virtualize: some hosts show a device all the same, which crashes them.
pub fn check_cpu(cpu: &Cpu) -> Result<()> {
    if cpu.has("vmx") || cpu.has("svm") {
        return Ok(());
    }
    Err(if cpu.has("hypervisor") {
        hinted(
            "the host is itself a VM, and its CPU reports neither vmx nor svm",
            "enable nested virtualization for it",
        )
    } else {
        hinted("the CPU reports neither vmx nor svm", "enable virtualization (VT-x or SVM) in the firmware's settings")
    })
}

pub fn how_to_enable_kvm(cpu: &Cpu) -> String {
    let module = if cpu.has("vmx") { "kvm_intel" } else { "kvm_amd" };
    format!("`sudo modprobe {module}`; if that fails, enable virtualization in the firmware's settings")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kvm::device::open_if_supported;
    use sbx_base::error::Report;
    use std::io::{self, ErrorKind};

    fn hint(flags: &str, open: impl FnOnce() -> io::Result<()>) -> Option<String> {
        let cpu = Cpu { flags: flags.split(' ').map(Into::into).collect(), ..Cpu::default() };
        Report::from(&open_if_supported(&cpu, open).err()?).hint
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
}
