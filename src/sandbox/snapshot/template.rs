//! Templates: a sandbox's installed tools, without its work or its logins, as a base for new ones.

use super::fork::copy_of;
use crate::build;
use crate::build::builder_guest::{in_guest, vm_config};
use crate::context::Context;
use crate::machine::boot_strategy::BootSources;
use crate::machine::console::Console;
use crate::machine::warm_cache::WarmStage;
use crate::model::clone_spec::SOURCE;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::{disk, snapshot_store};
use anyhow::{Context as _, Result};
use sbx_base::error::hinted;
use sbx_base::runtime::block_on;
use sbx_protocol::{AGENT_HOME, Exec, Root};
use sbx_secret_scan::LISTS;
use serde::Deserialize;
use std::path::Path;

/// `policies/template.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rules {
    leave_out: Vec<String>,
    not_searched: Vec<String>,
}

/// Where the guest's own disk may hold some of the project.
fn workspace(spec: &Spec) -> Vec<String> {
    let tops = spec
        .clone
        .iter()
        .map(|cloning| cloning.top.clone())
        .chain(spec.outer_git.iter().map(|outer| outer.top.to_string_lossy().into()));
    // A share may cover a folder that the guest has too.
    tops.filter(|top| !Path::new(AGENT_HOME).starts_with(top)).collect()
}

/// As ripgrep takes them.
fn anywhere(patterns: &[String], exceptions: &[String]) -> Vec<String> {
    let glob =
        |pattern: &String| pattern.strip_prefix('!').map_or(format!("**/{pattern}"), |rest| format!("!**/{rest}"));
    patterns.iter().map(glob).chain(exceptions.iter().map(|pattern| format!("!**/{pattern}"))).collect()
}

fn scrub(spec: &Spec, excluded: &[String]) -> Result<Exec> {
    let rules: Rules = sbx_base::text::parse_toml(include_str!("../template.toml"), "policies/template.toml")?;
    let private = spec.kit()?.private_paths()?;
    let leave_out = rules.leave_out.into_iter().chain(private).chain(excluded.iter().cloned()).collect();
    let sources =
        spec.workspaces.iter().map(|share| share.target.clone()).chain(workspace(spec)).chain([SOURCE.into()]);
    let sources = sources.chain(spec.clone.iter().filter_map(|cloning| Some(cloning.address()?.url.to_string())));
    let lists = [
        ("WORKSPACE", workspace(spec)),
        ("LEAVE_OUT", leave_out),
        ("CREDENTIALS", LISTS.shapes().cloned().collect()),
        ("CREDENTIAL_FILES", anywhere(&LISTS.files, &LISTS.examples)),
        ("DOTENV_FILES", anywhere(&LISTS.dotenv, &LISTS.examples)),
        ("SOURCES", sources.collect()),
        (
            "NOT_SEARCHED",
            [rules.not_searched, anywhere(&[&LISTS.dependencies[..], &LISTS.fixtures].concat(), &[])].concat(),
        ),
    ];
    Ok(Exec {
        command: ["bash", "-c", include_str!("scrub.sh")].map(Into::into).into(),
        env: lists.into_iter().map(|(name, list)| (name.into(), list.join("\n"))).collect(),
        user: Some("0".into()),
        folder: Some("/".into()),
        ..Exec::default()
    })
}

/// The sandbox itself is not changed. `excluded` are more paths in the guest to leave out.
pub fn save_template(ctx: &Context<'_>, sandbox: &Sandbox, name: &Name, excluded: &[String]) -> Result<()> {
    if let Some(path) = excluded.iter().find(|path| !path.starts_with(['/', '~']) || path.contains('\n')) {
        return Err(hinted(format!("`{path}` is not a whole path in the guest"), "one like /home/agent/.ssh"));
    }
    ctx.templates.check_free(name)?;
    let staging = copy_of(ctx, sandbox, name, false)?;
    let spec = sandbox.spec()?;
    let copy = &staging.sandbox;
    let _step = ctx.progress.wait("Taking out what is private");
    let found = build::with_backend(ctx, ctx.backend.unwrap_or(spec.backend), &copy.image(), |engine, _| {
        let image = copy.image();
        let disk = copy.disk();
        let console = Console::default();
        let mut vm_config = vm_config(engine, &image, Root::Sandbox, &disk, &console);
        (vm_config.size, vm_config.disk_work) = (spec.size(), disk::pending_work(copy));
        let sources = BootSources { own: None, warm_cache: ctx.warm_cache(), stage: WarmStage::KernelOnly };
        block_on(in_guest(vm_config, sources, async |guest| guest.output(scrub(&spec, excluded)?).await))
    });
    let found = String::from_utf8_lossy(&found.context("cannot make the template")?).into_owned();
    if let Some(files) = sbx_base::text::some_of(found.lines().map(|file| file.trim_start_matches('.').into()), 10) {
        return Err(hinted(
            format!("{} has what looks like a credential in {files}", sandbox.name),
            "delete it there, or leave it out with --exclude PATH",
        ));
    }
    for entry in
        copy.folder.read_dir()?.flatten().filter(|entry| ![copy.disk(), copy.image().0].contains(&entry.path()))
    {
        std::fs::remove_dir_all(entry.path()).or_else(|_| std::fs::remove_file(entry.path()))?;
    }
    snapshot_store::write_label(copy, &spec, &sandbox.name)?;
    ctx.templates.add(staging)
}
