//! Why KVM is not available under WSL, where the usual fixes do not work: there is no firmware to set, and often no udev.

use crate::kvm::device::PATH;
use sbx_base::arch::Arch;
use sbx_base::error::{Report, hinted};
use sbx_host::system::{Cpu, kernel_version};
use std::os::unix::fs::MetadataExt;

const RESTART: &str = "run `wsl --shutdown` in Windows";

#[derive(Clone, Copy)]
struct Facts<'a> {
    kernel: &'a str,
    arch: Arch,
    /// The one for this CPU, if that can virtualize.
    module: Option<&'a str>,
    /// Its group and its mode, if it exists.
    device: Option<(u32, u32)>,
}

/// Gives `error` the fix that works under WSL, if this is WSL.
pub fn with_its_fix(error: anyhow::Error) -> anyhow::Error {
    let cpu = Cpu::of_host().unwrap_or_default();
    let module = [("vmx", "kvm_intel"), ("svm", "kvm_amd")].into_iter().find(|(flag, _)| cpu.has(flag));
    let facts = Facts {
        kernel: &kernel_version(),
        arch: Arch::HOST,
        module: module.map(|(_, module)| module),
        device: std::fs::metadata(PATH).ok().map(|found| (found.gid(), found.mode())),
    };
    match fix(facts) {
        Some(fix) => hinted(Report::from(&error).message, fix),
        None => error,
    }
}

fn fix(Facts { kernel, arch, module, device }: Facts<'_>) -> Option<String> {
    let at_boot = |command: &str| format!("put `command = \"{command}\"` under [boot] in /etc/wsl.conf");
    let open_up = format!("chgrp kvm {PATH}; chmod 660 {PATH}");
    let join = "join that group with `sudo usermod -aG kvm $USER`";
    // WSL 1 has no kernel, and reports one such as `4.4.0-22621-Microsoft`.
    if kernel.ends_with("-Microsoft") {
        return Some("WSL 2: run `wsl --set-version DISTRIBUTION 2` in Windows".into());
    }
    if !kernel.contains("microsoft") {
        return None;
    }
    Some(match (module, device) {
        (None, None) if arch == Arch::Arm64 => "Linux itself, since WSL offers no KVM on most Arm computers".into(),
        (None, _) if arch == Arch::Amd64 => format!(
            "Windows 11, with `nestedVirtualization=true` under [wsl2] in %UserProfile%\\.wslconfig; then {RESTART}"
        ),
        (Some(module), None) => format!("{}, {join}, and {RESTART}", at_boot(&format!("modprobe {module}; {open_up}"))),
        (_, Some((group, mode))) if group != 0 && mode & 0o060 == 0o060 => {
            format!("join the device's group with `sudo usermod -aG $(stat -c %G {PATH}) $USER`, and {RESTART}")
        }
        _ => format!("{}, {join}, and {RESTART}", at_boot(&open_up)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const WSL2: Facts<'_> =
        Facts { kernel: "6.6.87.2-microsoft-standard-WSL2", arch: Arch::Amd64, module: Some("kvm_amd"), device: None };

    #[test]
    fn another_kernel_keeps_the_usual_fix() {
        assert_eq!(fix(Facts { kernel: "6.12.9-amd64", ..WSL2 }), None);
    }

    #[test]
    fn each_cause_has_its_fix() {
        for (facts, words) in [
            (Facts { kernel: "4.4.0-22621-Microsoft", ..WSL2 }, "--set-version"),
            (Facts { module: None, ..WSL2 }, "nestedVirtualization=true"),
            (Facts { module: None, arch: Arch::Arm64, ..WSL2 }, "most Arm"),
            (WSL2, "\"modprobe kvm_amd; chgrp kvm"),
            (Facts { device: Some((0, 0o600)), ..WSL2 }, "\"chgrp kvm /dev/kvm; chmod 660"),
            (Facts { device: Some((993, 0o660)), ..WSL2 }, "the device's group"),
        ] {
            assert!(fix(facts).unwrap().contains(words), "{words}");
        }
    }
}
