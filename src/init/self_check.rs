//! The guest's side of the host's check of itself. It needs no root file system, and starts no program.

use crate::root::WRITABLE;
use crate::shares;
use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sbx_protocol::self_check::{Part, SHARE_FILES, TIMER_SLEEP, pattern};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Instant;

/// It blocks, so it needs a thread of its own.
pub fn run(part: Part, round: u8) -> Result<()> {
    match part {
        Part::Timers => timers(),
        Part::Disk => disk(round),
        Part::Share => share(round),
    }
}

/// A timer that is lost never ends its sleep, and the host stops waiting.
fn timers() -> Result<()> {
    let all = sched_getaffinity(None)?;
    ensure!(all.count() > 1, "only one vCPU has started");
    for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| all.is_set(*cpu)) {
        let before = Instant::now();
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only)?;
        std::thread::sleep(TIMER_SLEEP);
        ensure!(before.elapsed() >= TIMER_SLEEP, "the clock of vCPU {cpu} is behind");
    }
    Ok(sched_setaffinity(None, &all)?)
}

/// Reads what the host has written at the start, and writes it again after that.
fn disk(round: u8) -> Result<()> {
    let disk = File::options().read(true).write(true).open(WRITABLE)?;
    let wanted = pattern(round);
    let mut found = vec![0; wanted.len()];
    fadvise(&disk, 0, None, Advice::DontNeed)?;
    disk.read_exact_at(&mut found, 0)?;
    ensure!(found == wanted, "the guest read other bytes than the host wrote");
    disk.write_all_at(&found, found.len() as u64)?;
    Ok(disk.sync_all()?)
}

/// Copies the host's file.
fn share(round: u8) -> Result<()> {
    if shares::device_number().is_none() {
        shares::mount_device()?;
    }
    let [from, to] = SHARE_FILES.map(|name| format!("{}/0/{name}{round}", shares::DEVICE_ROOT));
    let found = fs::read(from).context("cannot read")?;
    ensure!(found == pattern(round), "the guest read other bytes than the host wrote");
    fs::write(to, found).context("cannot write")
}
