//! Opens `/dev/kvm`, or says why that is not possible and what to do about it.

use super::arch::host;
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

/// The device is opened only on a CPU that passes its architecture's check.
pub(super) fn open_if_supported<T>(cpu: &Cpu, open_device: impl FnOnce() -> io::Result<T>) -> Result<T> {
    host::check_cpu(cpu)?;
    open_device().map_err(|error| {
        let hint = match error.kind() {
            ErrorKind::PermissionDenied => {
                "join the kvm group with `sudo usermod -aG kvm $USER`, and log in again".into()
            }
            _ => host::how_to_enable_kvm(cpu),
        };
        hinted(format!("{PATH} does not open: {error}"), hint)
    })
}
