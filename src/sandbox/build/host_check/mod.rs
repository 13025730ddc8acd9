//! A host proves itself once for each build of sbx and each backend, before either is trusted with the user's files.

mod trials;
mod verdict;

pub use verdict::{Check, FailedCheck, Verdict};

use crate::context::Context;
use anyhow::Result;
use sbx_base::hash::sha256;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::{self, Format};
use sbx_host::system;
use sbx_image::{Base, initramfs};
use sbx_vmm::Engine;
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// So many verdicts stay, the newest.
const MAX_VERDICTS: usize = 24;

/// The newest is first.
#[derive(Default, Serialize, Deserialize)]
struct Verdicts {
    verdicts: Vec<Verdict>,
}

impl Format for Verdicts {
    const VERSION: u32 = 1;
}

fn path(ctx: &Context<'_>) -> PathBuf {
    ctx.writable_cache().join("host-checks.json")
}

/// What cannot be read is checked again.
fn load(ctx: &Context<'_>) -> Vec<Verdict> {
    let mut verdicts = Verdicts::load(&path(ctx)).ok().flatten().unwrap_or_default().verdicts;
    verdicts.retain(|verdict| !verdict.has_expired());
    verdicts
}

fn edit<T>(ctx: &Context<'_>, change: impl FnOnce(&mut Vec<Verdict>) -> Result<T>) -> Result<T> {
    sbx_base::home::create_private(&ctx.writable_cache())?;
    let _lock = versioned_file::lock_file(&path(ctx).with_extension("lock"))?;
    let mut verdicts = load(ctx);
    let result = change(&mut verdicts)?;
    verdicts.truncate(MAX_VERDICTS);
    Verdicts { verdicts }.save(&path(ctx))?;
    Ok(result)
}

/// Changes with the build of sbx, the CPU and the host's kernel.
fn host_id() -> Result<String> {
    let cpu = system::Cpu::of_host().unwrap_or_default().identity;
    let facts = (initramfs::build_id()?, cpu, system::kernel_version(), sbx_host::is_portable());
    Ok(sha256(format!("{facts:?}").as_bytes()))
}

/// Runs the checks on the kernel of `image`, unless they have run. It fails if `engine` cannot be trusted with any guest.
pub fn require(ctx: &Context<'_>, engine: &Engine, image: &Base) -> Result<Verdict> {
    let host = host_id()?;
    // A template brings its own kernel, which must have no say about any other.
    let kernel = crate::file_ops::open_required(&image.kernel(), false)?.metadata()?;
    let setup = sha256(format!("{} {} {:?}", engine.version(), kernel.ino(), kernel.modified()?).as_bytes());
    let is_it = |it: &&Verdict| it.host == host && it.backend == engine.kind() && it.setup == setup;
    let run = |verdicts: &mut Vec<Verdict>| {
        // Another command may have done so meanwhile.
        if let Some(verdict) = verdicts.iter().find(is_it) {
            return Ok(verdict.clone());
        }
        let _step = ctx.progress.wait("Checking this host");
        let mut failures = trials::run(engine, image, &ctx.writable_cache())?;
        // Our VMM gets no second chance to look sound, since QEMU can take its place. The rest has no stand-in.
        if let Some(failure) = failures.iter().find(|failure| !failure.is_covered_by_qemu(engine.kind())) {
            ctx.progress.notice(&format!("{failure}; trying again, since it may only be busy"));
            failures = trials::run(engine, image, &ctx.writable_cache())?;
        }
        let (host, setup, backend, arch) = (host.clone(), setup.clone(), engine.kind(), image.manifest()?.arch);
        let verdict = Verdict { host, backend, arch, setup, time: Timestamp::now(), failures };
        if let Err(failure) = verdict.passed(&[Check::Restore]) {
            ctx.progress.notice(&format!("{failure}; so guests boot cold, and cannot be paused"));
        }
        verdicts.insert(0, verdict.clone());
        Ok(verdict)
    };
    let verdict = load(ctx).iter().find(is_it).cloned().map_or_else(|| edit(ctx, run), Ok)?;
    verdict
        .require(&[Check::Confinement, Check::Boot, Check::Timers, Check::Disk, Check::Share], "no guest can run")?;
    Ok(verdict)
}

/// For this build and host, the newest of each backend and architecture.
pub fn verdicts(ctx: &Context<'_>) -> Result<Vec<Verdict>> {
    let host = host_id()?;
    let mut newest = Vec::<Verdict>::new();
    for verdict in load(ctx).into_iter().filter(|verdict| verdict.host == host) {
        if newest.iter().all(|newer| (newer.backend, newer.arch) != (verdict.backend, verdict.arch)) {
            newest.push(verdict);
        }
    }
    Ok(newest)
}

/// So that the next guest of this architecture tries again.
pub fn forget_failures(ctx: &Context<'_>) -> Result<()> {
    let stays = |verdict: &Verdict| verdict.failures.is_empty() || verdict.arch != ctx.arch();
    if load(ctx).iter().all(stays) {
        return Ok(());
    }
    edit(ctx, |verdicts| {
        verdicts.retain(stays);
        Ok(())
    })
}

#[test]
fn the_fixture_of_the_verdicts_opens() {
    let fixtures = sbx_testing::Fixtures::new();
    let stored = Verdicts::load(&fixtures.home().cache.join("host-checks.json")).unwrap().unwrap();
    assert_eq!(stored.verdicts[0].backend, sbx_vmm::BackendKind::Tcg);
    assert!(stored.verdicts[0].passed(&[Check::FileOperations]).is_err());
}
