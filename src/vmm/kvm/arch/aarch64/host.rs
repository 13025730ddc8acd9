//! Whether an arm64 host can have KVM, and how it gets it.

use anyhow::Result;
use sbx_host::system::Cpu;

/// No flag tells: the kernel makes the device only if it was started at EL2.
pub fn check_cpu(_: &Cpu) -> Result<()> {
    Ok(())
}

pub fn how_to_enable_kvm(_: &Cpu) -> String {
    "the firmware must start Linux at EL2; if the host is itself a VM, enable nested virtualization for it".into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kvm::device::open_if_supported;
    use sbx_base::error::Report;
    use std::io::ErrorKind;

    #[test]
    fn each_reason_has_its_fix() {
        let hint = |kind: ErrorKind| {
            Report::from(&open_if_supported::<()>(&Cpu::default(), || Err(kind.into())).unwrap_err()).hint.unwrap()
        };
        assert!(hint(ErrorKind::PermissionDenied).contains("kvm group"));
        assert!(hint(ErrorKind::NotFound).contains("EL2"));
    }
}
