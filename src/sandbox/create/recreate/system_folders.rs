//! The part of a sandbox's disk that fits only its image, and so goes when that is replaced.

use crate::build::builder_guest::{as_root, in_guest, vm_config};
use crate::client::exec_capture::MAX_TEXT;
use crate::context::Context;
use crate::machine::boot_strategy::BootSources;
use crate::machine::console::Console;
use crate::machine::warm_cache::WarmStage;
use crate::model::disk;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::{build, client, driver};
use anyhow::{Context as _, Result};
use sbx_base::error::{causes, hinted};
use sbx_base::runtime::block_on;
use sbx_protocol::{DiskWork, Exec, Root};

const SYSTEM: [&str; 12] =
    ["/.sbx", "/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/opt", "/sbin", "/usr", "/var/cache", "/var/lib"];
/// Guest-only folders, among others.
const OWN_DATA: &str = "/var/lib/sbx";

/// What stays though it is in a system folder.
fn kept(spec: &Spec) -> Vec<String> {
    let outer = spec.outer_git.iter().map(|outer| outer.top.to_string_lossy().into());
    spec.clone.iter().map(|cloning| cloning.top.clone()).chain(outer).chain([OWN_DATA.into()]).collect()
}

fn has_system(sandbox: &Sandbox) -> bool {
    !sandbox.unused_mark().exists() && disk::pending_work(sandbox) != Some(DiskWork::Format)
}

fn installed_by_hand(sandbox: &Sandbox, spec: &Spec) -> Result<Vec<String>> {
    let kit = spec.kit()?;
    let written = kit.files(spec.mode(), &sbx_kit::TemplateValues(&[])).into_iter().map(|edit| edit.path);
    let mounted = spec.direct_shares().into_iter().map(|share| share.target);
    let known = Vec::from_iter(kept(spec).into_iter().chain(written).chain(mounted)).join("\n");
    let command = ["bash", "-c", include_str!("by-hand.sh"), "bash", &known].map(Into::into).into();
    let exec = Exec { command, user: Some("0".into()), folder: Some("/".into()), ..Exec::default() };
    let output = std::io::read_to_string(client::capture_exec(sandbox, exec, std::io::empty(), MAX_TEXT)?)?;
    Ok(output.lines().map(Into::into).collect())
}

/// Names what the new guest will lack, and on a terminal asks whether to go on.
pub(super) fn confirm_losses(
    ctx: &Context<'_>,
    sandbox: &Sandbox,
    spec: &Spec,
    options: &super::RecreateOptions,
) -> Result<()> {
    if !has_system(sandbox) {
        return Ok(());
    }
    // A guest that no longer starts is a reason to recreate it.
    let losses = match driver::while_running(ctx, sandbox, || installed_by_hand(sandbox, spec)) {
        Ok(found) => {
            sbx_base::text::some_of(found, 30).map(|all| format!("this was installed by hand, and will go: {all}"))
        }
        Err(error) => Some(format!("what was installed by hand will go, and cannot be listed: {}", causes(&error))),
    };
    let Some(losses) = losses else { return Ok(()) };
    if options.is_unasked {
        let command = [vec![format!("sbx recreate {}", sandbox.name)], options.kits.flags()].concat().join(" ");
        return Err(hinted(format!("{} must be recreated, and then {losses}", sandbox.name), command));
    }
    ctx.progress.notice(&format!("{losses}. The old disk goes to the trash"));
    if !options.kits.yes && ctx.progress.confirm("Go on?") == Some(false) {
        return Err(hinted(
            format!("{} was left as it is", sandbox.name),
            "[setup] in sbx.toml installs things in each new guest",
        ));
    }
    Ok(())
}

/// `next` has its image already. The sandbox is stopped.
pub(super) fn copy_disk_without_system(
    ctx: &Context<'_>,
    sandbox: &Sandbox,
    next: &Sandbox,
    spec: &Spec,
) -> Result<()> {
    let _step = ctx.progress.wait("Moving the home folder and the work to the new guest");
    let disk = next.disk();
    sbx_host::sparse::copy(&if sandbox.unused_mark().exists() { next.image().blank() } else { sandbox.disk() }, &disk)?;
    if !has_system(sandbox) {
        return Ok(());
    }
    let renewed = build::with_backend(ctx, ctx.backend.unwrap_or(spec.backend), &next.image(), |engine, _| {
        let image = next.image();
        let console = Console::default();
        let mut vm_config = vm_config(engine, &image, Root::Sandbox, &disk, &console);
        vm_config.size = spec.size();
        vm_config.disk_work = Some(DiskWork::Prune { folders: SYSTEM.map(Into::into).into(), kept: kept(spec) });
        let sources = BootSources { own: None, warm_cache: ctx.warm_cache(), stage: WarmStage::KernelOnly };
        block_on(in_guest(vm_config, sources, async |guest| guest.output(as_root("true", "")).await))
    });
    renewed.map(drop).context("cannot move the disk to the new guest")
}
