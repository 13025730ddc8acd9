//! Runs a boot on the best backend that is allowed, with its retries and its fallback.

use super::debian_archive::DebianArchive;
use crate::context::Context;
use crate::machine::boot_error::BootError;
use anyhow::Result;
use sbx_base::error::Report;
use sbx_vmm::qemu::{Program, Qemu};
use sbx_vmm::{BackendChoice, BackendKind, Engine};

const RETRIES: usize = 3;

/// Runs `boot` on the best backend that `choice` allows.
pub(crate) fn with_backend<T>(
    ctx: &Context<'_>,
    choice: BackendChoice,
    boot: impl FnMut(&Engine) -> Result<T>,
) -> Result<T> {
    with_backend_from(ctx, choice, None, boot)
}

/// The same. If QEMU must be fetched, it shares its index and its downloads with the base that comes from `debian`.
pub(super) fn with_backend_from<T>(
    ctx: &Context<'_>,
    choice: BackendChoice,
    debian: Option<&DebianArchive>,
    mut boot: impl FnMut(&Engine) -> Result<T>,
) -> Result<T> {
    let plan = choice.plan(sbx_vmm::check_kvm)?;
    let kind = plan.kinds[0];
    if kind == BackendKind::Tcg {
        ctx.emulation_warning.call_once(|| warn_of_emulation(ctx, plan.why_no_kvm.as_ref()));
    }
    let best = engine(ctx, kind, debian)?;
    let mut booted = boot(&best);
    for retry in 1..=RETRIES {
        let Some(failure) = boot_error(&booted).filter(|failure| failure.is_transient) else { break };
        tracing::warn!("boot retry {retry} of {RETRIES}: {}", failure.cause);
        ctx.progress.notice("the VM crashed or stalled while the guest booted; trying again");
        booted = boot(&best);
    }
    let (Some(failure), Some(&fallback)) = (boot_error(&booted), plan.kinds.get(1)) else { return booted };
    ctx.progress.notice(&format!("sbx's own VMM failed, so QEMU with KVM is used instead: {failure}"));
    let result = boot(&engine(ctx, fallback, debian)?)?;
    ctx.progress.notice("to skip the failing try, put `backend = \"qemu\"` in config.toml, or pass `--backend qemu`");
    Ok(result)
}

fn boot_error<T>(result: &Result<T>) -> Option<&BootError> {
    result.as_ref().err()?.downcast_ref()
}

fn warn_of_emulation(ctx: &Context<'_>, why_no_kvm: Option<&anyhow::Error>) {
    let fix = match why_no_kvm.map(Report::from) {
        Some(Report { message, hint }) => format!("{message}; {}", hint.unwrap_or_default()),
        None => "`--backend auto` uses KVM where there is any".into(),
    };
    ctx.progress.notice(&format!("using software emulation, which is slower and a weaker boundary ({fix})"));
}

fn engine(ctx: &Context<'_>, kind: BackendKind, debian: Option<&DebianArchive>) -> Result<Engine> {
    if kind == BackendKind::Kvm {
        return Ok(Engine::Kvm);
    }
    let fetch = || {
        let folder = ctx.cache.qemu();
        ctx.cache.fill(&folder, ctx.progress, |scratch| {
            let own = DebianArchive::default();
            sbx_image::qemu::unpack(&debian.unwrap_or(&own).get(ctx)?.archive, scratch, ctx.progress)?;
            if debian.is_none() {
                ctx.cache.discard_downloads();
            }
            Ok(())
        })?;
        anyhow::Ok(Program::Fetched(folder))
    };
    Ok(Engine::Qemu(Qemu {
        program: Program::installed(ctx.env).map_or_else(fetch, Ok)?,
        kvm: kind == BackendKind::Qemu,
        is_relayed: is_relayed(ctx)?,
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
