//! Opens `/dev/kvm`, or says why that is not possible and what to do about it.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_host::system::Cpu;
use std::fs::File;
use std::io::{self, ErrorKind};

pub const PATH: &str = "/dev/kvm";

/// Whether KVM can be used.
pub fn check_kvm() -> Result<()> {
    open().map(drop)
}

/// The only place that opens the device.
pub fn open() -> Result<File> {
    open_if_supported(&Cpu::of_host()?, || File::options().read(true).write(true).open(PATH))
}

/// The device is opened only on a CPU that says it can virtualize: some hosts show one that crashes them.
fn open_if_supported<T>(cpu: &Cpu, open_device: impl FnOnce() -> io::Result<T>) -> Result<T> {
    if !cpu.has("vmx") && !cpu.has("svm") {
        return Err(if cpu.has("hypervisor") {
            hinted(
                "the host is itself a VM, and its CPU reports neither vmx nor svm",
                "enable nested virtualization for it",
            )
        } else {
            hinted(
                "the CPU reports neither vmx nor svm",
                "enable virtualization (VT-x or SVM) in the firmware's settings",
            )
        });
    }
    open_device().map_err(|error| {
        let module = if cpu.has("vmx") { "kvm_intel" } else { "kvm_amd" };
        let hint = match error.kind() {
            ErrorKind::PermissionDenied => {
                "join the kvm group with `sudo usermod -aG kvm $USER`, and log in again".into()
            }
            _ => format!("`sudo modprobe {module}`; if that fails, enable virtualization in the firmware's settings"),
        };
        hinted(format!("{PATH} does not open: {error}"), hint)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::error::Report;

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
