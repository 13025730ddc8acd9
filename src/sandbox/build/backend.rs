//! Runs a boot on the best backend that is allowed, with its retries and its fallback.

use super::debian_archive::DebianArchive;
use super::host_check::{self, FailedCheck, Verdict};
use crate::context::Context;
use crate::machine::boot_error::BootError;
use anyhow::Result;
use sbx_base::arch::Arch;
use sbx_base::error::Report;
use sbx_image::Base;
use sbx_vmm::qemu::{Program, Qemu};
use sbx_vmm::{BackendChoice, BackendKind, Engine, HYPERVISOR_NAME};

const RETRIES: usize = 3;
const NEVER_RUN_ON_A_MAC: &str = "sbx for macOS was only compiled, and has never run on a Mac; \
    please report what goes wrong, with `sbx doctor --report FILE`";

/// Runs `boot` on the best backend that `choice` allows, and that has passed the host's checks.
pub(crate) fn with_backend<T>(
    ctx: &Context<'_>,
    choice: BackendChoice,
    image: &Base,
    mut boot: impl FnMut(&Engine, &Verdict) -> Result<T>,
) -> Result<T> {
    let ctx = &ctx.with_arch(Some(image.manifest()?.arch));
    with_unchecked_backend(ctx, choice, None, |engine| boot(engine, &host_check::require(ctx, engine, image)?))
}

/// For when there is no image yet. If QEMU must be fetched, it shares its index and its downloads with the base that comes from `debian`.
pub(super) fn with_unchecked_backend<T>(
    ctx: &Context<'_>,
    choice: BackendChoice,
    debian: Option<&DebianArchive>,
    mut boot: impl FnMut(&Engine) -> Result<T>,
) -> Result<T> {
    if cfg!(target_os = "macos") && host_check::verdicts(ctx)?.is_empty() {
        ctx.macos_warning.call_once(|| ctx.progress.notice(NEVER_RUN_ON_A_MAC));
    }
    sbx_image::initramfs::init_files(ctx.arch())?;
    let plan = choice.plan(|| sbx_vmm::check_hypervisor(ctx.arch()))?;
    let kind = plan.kinds[0];
    if kind == BackendKind::Tcg {
        ctx.emulation_warning.call_once(|| warn_of_emulation(ctx, plan.why_emulated.as_ref()));
    }
    let best = engine(ctx, kind, debian)?;
    let mut booted = boot(&best);
    for retry in 1..=RETRIES {
        let Some(failure) = boot_error(&booted).filter(|failure| failure.is_transient) else { break };
        tracing::warn!("boot retry {retry} of {RETRIES}: {}", failure.cause);
        ctx.progress.notice("the VM crashed or stalled while the guest booted; trying again");
        booted = boot(&best);
    }
    let Some(&fallback) = plan.kinds.get(1) else { return booted };
    if let Some(failure) = failed_check(&booted).filter(|failure| failure.is_covered_by_qemu(kind)) {
        ctx.progress.notice(&format!("QEMU with KVM is used instead of sbx's own VMM, with which {failure}"));
        return boot(&engine(ctx, fallback, debian)?);
    }
    let Some(failure) = boot_error(&booted) else { return booted };
    ctx.progress.notice(&format!("sbx's own VMM failed, so QEMU with KVM is used instead: {failure}"));
    let result = boot(&engine(ctx, fallback, debian)?)?;
    ctx.progress.notice("to skip the failing try, put `backend = \"qemu\"` in config.toml, or pass `--backend qemu`");
    Ok(result)
}

fn boot_error<T>(result: &Result<T>) -> Option<&BootError> {
    result.as_ref().err()?.downcast_ref()
}

fn failed_check<T>(result: &Result<T>) -> Option<&FailedCheck> {
    result.as_ref().err()?.downcast_ref()
}

fn warn_of_emulation(ctx: &Context<'_>, why_emulated: Option<&anyhow::Error>) {
    let fix = match why_emulated.map(Report::from) {
        Some(Report { message, hint }) => format!("{message}; {}", hint.unwrap_or_default()),
        None => format!("`--backend auto` uses {HYPERVISOR_NAME} where there is any"),
    };
    ctx.progress.notice(&format!("using software emulation, which is slower and a weaker boundary ({fix})"));
}

fn engine(ctx: &Context<'_>, kind: BackendKind, debian: Option<&DebianArchive>) -> Result<Engine> {
    #[cfg(target_os = "linux")]
    if kind == BackendKind::Kvm {
        return Ok(Engine::Kvm);
    }
    let fetch = || {
        Program::check_fetchable()?;
        let debian = debian.filter(|_| ctx.arch() == Arch::HOST);
        let folder = ctx.cache.qemu();
        ctx.cache.fill(&folder, ctx.progress, |scratch| {
            let own = DebianArchive::default();
            let archive = &debian.unwrap_or(&own).get(&ctx.with_arch(Some(Arch::HOST)))?.archive;
            sbx_image::qemu::unpack(archive, ctx.arch(), scratch, ctx.progress)?;
            if debian.is_none() {
                ctx.cache.discard_downloads();
            }
            Ok(())
        })?;
        anyhow::Ok(Program::Fetched(folder))
    };
    Ok(Engine::Qemu(Qemu {
        program: Program::installed(ctx.env, ctx.arch()).map_or_else(fetch, Ok)?,
        arch: ctx.arch(),
        is_accelerated: kind == BackendKind::Qemu,
        is_relayed: is_relayed(ctx)? || sbx_host::is_portable(),
        nests: kind == BackendKind::Tcg && ctx.env.non_empty("SBX_TEST_NESTED").is_some(),
    }))
}

/// The setting is for tests and benchmarks.
fn is_relayed(ctx: &Context<'_>) -> Result<bool> {
    match ctx.env.var("SBX_SHARE_TRANSPORT").as_deref().map(str::trim) {
        None | Some("" | "virtio-fs") => Ok(false),
        Some("relay") => Ok(true),
        Some(other) => Err(sbx_base::error::hinted(
            format!("SBX_SHARE_TRANSPORT is `{other}`, which is not a transport"),
            "virtio-fs or relay",
        )),
    }
}
