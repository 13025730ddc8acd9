//! Runs the checks: on a real file server, and on a guest that has nothing but a kernel and init.

use super::verdict::{Check, FailedCheck};
use crate::build::builder_guest::vm_config;
use crate::machine::boot::{InitMode, Machine, VmConfig};
use crate::machine::boot_error::BootError;
use crate::machine::console::Console;
use crate::machine::guest_client::Guest;
use crate::machine::memory_snapshot::MemorySnapshot;
use crate::machine::warm_cache::ENTRY_PREFIX;
use anyhow::{Context as _, Result, ensure};
use sbx_base::disk_reserve;
use sbx_base::error::{Hinted, causes};
use sbx_base::runtime::block_on;
use sbx_base::size::Size;
use sbx_host::confine::{self, Confinement, Role};
use sbx_image::Base;
use sbx_protocol::self_check::{Part, SHARE_FILES, TIMER_SLEEP, pattern};
use sbx_protocol::{Request, Root};
use sbx_vmm::{BackendKind, Disk, Engine, Resources};
use sbx_workspace::Transport;
use sbx_workspace::self_check::Scratch;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

const SIZE: Resources = Resources { cpus: 2, memory: Size::mib(256) };
const DISK_SIZE: u64 = 1 << 20;
/// Of each step. It is only there so that a hang fails.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REASON: usize = 2000;

fn failed(check: Check, error: &anyhow::Error) -> FailedCheck {
    FailedCheck { check, reason: sbx_base::text::printable(&causes(error)).chars().take(MAX_REASON).collect() }
}

/// An error means that nothing was found out.
pub fn run(engine: &Engine, image: &Base, cache: &Path) -> Result<Vec<FailedCheck>> {
    // Under this name, what a killed command leaves is evicted in time.
    let folder = tempfile::Builder::new().prefix(&format!("{ENTRY_PREFIX}000000000000")).tempdir_in(cache)?;
    // A full disk is no fault of the host's.
    disk_reserve::check(File::open(&folder)?, SIZE.memory.0).context("cannot check this host")?;
    let scratch = Scratch::create(folder.path())?;
    let (console, disk) = (Console::default(), folder.path().join("disk"));
    File::create(&disk)?.set_len(DISK_SIZE)?;
    let shares = scratch.shares();
    let base = vm_config(engine, image, Root::Sandbox, &disk, &console);
    let config = VmConfig { size: SIZE, shares: &shares, most_written: u64::MAX, ..base };
    block_on(async {
        if let Some(failure) = check_confinement().await? {
            return Ok(vec![failure]);
        }
        let mut failures = check_file_server(&config, &scratch).await?;
        // The guest's own use of a share then says nothing about the VMM.
        let parts = if failures.is_empty() { &PARTS[..] } else { &PARTS[..2] };
        failures.extend(check_guest(&config, parts).await?);
        Ok(failures)
    })
}

/// A Linux with no Landlock is known to confine less, and `doctor` says so.
async fn check_confinement() -> Result<Option<FailedCheck>> {
    for role in Role::ALL.into_iter().filter(|_| Confinement::of_this_host() == Confinement::Enforced) {
        let findings = confine::probe(role).await.context("cannot check this host").hint("sbx doctor")?;
        if !findings.is_confined() {
            return Ok(Some(FailedCheck {
                check: Check::Confinement,
                reason: format!("{}: {findings:?}", role.name()),
            }));
        }
    }
    Ok(None)
}

async fn check_file_server(config: &VmConfig<'_>, scratch: &Scratch) -> Result<Vec<FailedCheck>> {
    let log = config.console.open_logged("file server")?;
    let mut server = sbx_workspace::start(Transport::Stream, config.shares, &config.changes, None, u64::MAX, &log)?;
    server.for_vm.set_read_timeout(Some(TIMEOUT))?;
    let outcomes = [
        (Check::FileOperations, scratch.check_operations(&server.for_vm)),
        (Check::Containment, scratch.check_containment(&server.for_vm)),
    ];
    let has_ended = server.process.try_wait()?;
    server.process.kill().await?;
    if let Some(status) = has_ended {
        anyhow::bail!("the file server ended while this host was checked ({status}){}", config.console.ending().await);
    }
    Ok(outcomes.iter().filter_map(|(check, outcome)| Some(failed(*check, outcome.as_ref().err()?))).collect())
}

const PARTS: [(Check, Part); 3] =
    [(Check::Timers, Part::Timers), (Check::Disk, Part::Disk), (Check::Share, Part::Share)];

async fn check_guest(config: &VmConfig<'_>, parts: &[(Check, Part)]) -> Result<Option<FailedCheck>> {
    let mut machine = match config.boot(disks(config)?, None, || Ok(()), InitMode::Nothing).await {
        Ok(machine) => machine,
        // Only our VMM has another to stand in for it. Any other is tried again once the user has seen to it.
        Err(error) if config.engine.kind() == BackendKind::Kvm => match error.downcast_ref::<BootError>() {
            Some(failure) if !failure.is_transient => return Ok(Some(failed(Check::Boot, &error))),
            _ => return Err(error),
        },
        Err(error) => return Err(error),
    };
    let mut outcome = check_parts(config, &machine.guest, parts, 0).await;
    if outcome.is_ok() {
        outcome = check_restore(config, &mut machine, parts).await.map_err(|error| failed(Check::Restore, &error));
    }
    machine.processes.kill().await;
    Ok(outcome.err())
}

/// All three are the same file.
fn disks(config: &VmConfig<'_>) -> Result<[Disk; 3]> {
    let open = |writable| crate::file_ops::open_required(config.writable, writable).map(|file| Disk { file, writable });
    Ok([open(false)?, open(false)?, open(true)?])
}

/// Replaces `machine` with the one that is restored.
async fn check_restore(config: &VmConfig<'_>, machine: &mut Machine, parts: &[(Check, Part)]) -> Result<()> {
    let saved = MemorySnapshot(config.writable.with_file_name("memory"));
    ask(&machine.guest, Request::Freeze).await?;
    let snapshot = tokio::time::timeout(TIMEOUT, machine.controls.snapshot()).await.context("it was not saved")??;
    saved.write(Default::default(), &snapshot)?;
    machine.processes.kill().await;
    *machine = config.boot(disks(config)?, Some(saved.read()?), || Ok(()), InitMode::Nothing).await?;
    ask(&machine.guest, Request::Thaw(None)).await?;
    Ok(check_parts(config, &machine.guest, parts, 1).await?)
}

async fn check_parts(
    config: &VmConfig<'_>,
    guest: &Guest,
    parts: &[(Check, Part)],
    round: u8,
) -> Result<(), FailedCheck> {
    for &(check, part) in parts {
        check_part(config, guest, part, round).await.map_err(|error| failed(check, &error))?;
    }
    Ok(())
}

async fn check_part(config: &VmConfig<'_>, guest: &Guest, part: Part, round: u8) -> Result<()> {
    let in_guest = ask(guest, Request::SelfCheck(part, round));
    let sent = pattern(round);
    let mut returned = vec![0; sent.len()];
    match part {
        Part::Timers => {
            let began = Instant::now();
            in_guest.await?;
            ensure!(began.elapsed() >= TIMER_SLEEP * SIZE.cpus * 9 / 10, "its clock runs fast");
            return Ok(());
        }
        Part::Disk => {
            let disk = crate::file_ops::open_required(config.writable, true)?;
            disk.write_all_at(&sent, 0)?;
            in_guest.await?;
            disk.read_exact_at(&mut returned, sent.len() as u64)?;
        }
        Part::Share => {
            let [from, to] = SHARE_FILES.map(|name| Path::new(&config.shares[0].host).join(format!("{name}{round}")));
            fs::write(from, &sent)?;
            in_guest.await?;
            returned = fs::read(to)?;
        }
    }
    ensure!(returned == sent, "the host read other bytes than the guest wrote");
    Ok(())
}

async fn ask(guest: &Guest, request: Request) -> Result<()> {
    let reply = tokio::time::timeout(TIMEOUT, guest.ask(&request)).await;
    reply.ok().with_context(|| format!("the guest did not respond within {} s", TIMEOUT.as_secs()))?
}
