//! Whether the host can run a guest on its own CPU, and if not, what to do about that.

use anyhow::Result;
use sbx_base::arch::Arch;
use sbx_base::error::hinted;

/// Who can use the host's hypervisor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hypervisor {
    /// sbx's own VMM, and QEMU.
    ForBoth,
    ForQemu,
}

/// As QEMU's `-accel` has it.
pub(crate) const ACCELERATOR: &str = if cfg!(target_os = "macos") { "hvf" } else { "kvm" };

/// What users know it as.
pub const HYPERVISOR_NAME: &str = if cfg!(target_os = "macos") { "Hypervisor.framework" } else { "KVM" };

/// The device is not touched for a guest that could not run on it.
pub fn check_hypervisor(guest: Arch) -> Result<Hypervisor> {
    if guest != Arch::HOST {
        let problem = format!("the guest is {guest}, and the host is {}", Arch::HOST);
        return Err(hinted(problem, format!("a sandbox with `--arch {}`", Arch::HOST)));
    }
    check_device()?;
    Ok(if sbx_host::is_portable() { Hypervisor::ForQemu } else { Hypervisor::ForBoth })
}

#[cfg(target_os = "linux")]
fn check_device() -> Result<()> {
    crate::kvm::device::check_kvm().map_err(crate::wsl::with_its_fix)
}

#[cfg(target_os = "macos")]
fn check_device() -> Result<()> {
    let lack = || hinted("this Mac offers no hypervisor, as in most VMs", "a Mac that is not itself virtual");
    sbx_host::system::has_hypervisor().then_some(()).ok_or_else(lack)
}
