//! A guest with no workspace, which sbx boots for work of its own.

use crate::file_ops::delete_or_warn;
use crate::machine::boot::{GuestFiles, VmConfig};
use crate::machine::boot_strategy::BootSources;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use crate::machine::guest_env;
use crate::machine::warm_cache::WarmStage;
use anyhow::{Context as _, Result, anyhow};
use sbx_base::error::causes;
use sbx_image::Base;
use sbx_protocol::{Exec, Root};
use sbx_vmm::{Engine, Resources};
use std::path::Path;
use std::time::Duration;

pub(crate) const HOSTNAME: &str = "sbx";

pub(crate) const COLD: BootSources = BootSources { own: None, warm_cache: None, stage: WarmStage::KernelOnly };

const TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) fn as_root(script: &str, argument: &str) -> Exec {
    let command = ["sh", "-ec", script, "sh", argument].map(Into::into).into();
    Exec { command, user: Some("0".into()), env: guest_env::variables(), ..Exec::default() }
}

/// Boots, does `work`, and powers off so that the disk is whole.
pub(crate) async fn in_guest<T>(
    vm_config: VmConfig<'_>,
    sources: BootSources,
    work: impl AsyncFnOnce(&Guest) -> Result<T>,
) -> Result<T> {
    let console = vm_config.console;
    let changes = vm_config.changes.clone();
    let mut machine = vm_config.start(sources).await?.machine;
    let result = tokio::time::timeout(TIMEOUT, work(&machine.guest))
        .await
        .unwrap_or_else(|_| Err(anyhow!("it took over an hour")));
    let stopped = machine.processes.power_off(&machine.guest).await;
    delete_or_warn(&changes);
    // The guest sees a full host disk as a broken disk of its own, and may not even notice.
    if has_lost_data(&console.text()) {
        return Err(rustix::io::Errno::NOSPC).context("the guest could not write to its disk; the likely cause");
    }
    match stopped {
        Ok(()) => result,
        Err(error) => Err(anyhow!("{}{}", causes(&result.err().unwrap_or(error)), console.ending().await)),
    }
}

/// Powering off fails the discards that are still queued, which loses nothing.
fn has_lost_data(console: &str) -> bool {
    console.lines().any(|line| line.contains("I/O error") && !line.contains("(DISCARD)"))
}

pub(crate) fn vm_config<'a>(
    engine: &'a Engine,
    image: &'a Base,
    root: Root,
    writable: &'a Path,
    console: &'a Console,
) -> VmConfig<'a> {
    let size = Resources::of_host().default_guest();
    VmConfig {
        engine,
        size,
        image,
        root,
        writable,
        disk_work: None,
        most_written: 0,
        shares: &[],
        changes: writable.with_file_name("changes"),
        hostname: HOSTNAME,
        common: GuestFiles::default(),
        own: GuestFiles::default(),
        proxy: None,
        console,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_loses_data_and_a_failed_discard_does_not() {
        let discard = "[ 13.78] I/O error, dev vdc, sector 5070264 op 0x3:(DISCARD) flags 0x800 phys_seg 1\n";
        assert!(!has_lost_data(&format!("{discard}[ 13.83] reboot: Power down\n")));
        assert!(has_lost_data(&format!("{discard}{}", discard.replace("0x3:(DISCARD)", "0x1:(WRITE)"))));
    }
}
