//! `sbx secret import`.

use super::Scope;
use crate::Ui;
use anyhow::{Context as _, Result};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_net::Pattern;
use sbx_sandbox::model::env_vars;
use sbx_sandbox::{Context, setup};
use sbx_secrets::{ImportResult, Record, Service, Store, Variable};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    /// Only this service's exported key [default: all]
    #[arg(conflicts_with = "env_file")]
    service: Option<String>,
    /// Store this file's keys instead. Guests get a copy of it with placeholders
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
    /// Where one of its keys may be sent. Those of built-in services are known
    #[arg(long, value_name = "VAR=RULE", requires = "env_file")]
    host: Vec<String>,
    /// An environment variable whose value guests may have, though sbx does not know it to be harmless
    #[arg(long, value_name = "VAR", requires = "env_file", value_delimiter = ',')]
    show: Vec<String>,
    /// Replace the keys of services that have one stored
    #[arg(short, long)]
    force: bool,
    /// Ignored: this is the default
    #[arg(long, hide = true)]
    all: bool,
    #[command(flatten)]
    scope: Scope,
}

/// Its folder is resolved, as a share's is. The file itself may be a link.
pub fn absolute_path(file: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(file)?;
    let resolved =
        path.parent().zip(path.file_name()).and_then(|(folder, name)| Some(folder.canonicalize().ok()?.join(name)));
    Ok(resolved.unwrap_or(path))
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<()> {
    args.scope.check(ctx, args.service.as_deref())?;
    let folder = args.scope.folder(ctx)?;
    let Some(file) = args.env_file.as_deref().map(absolute_path).transpose()? else {
        return from_shell(ui, ctx, &folder, &args);
    };
    // A bare name would bring in a value from this shell.
    let variables = Vec::from_iter(env_vars::read_file(&file)?.into_iter().filter_map(|one| {
        let (value, written) = one.value?;
        Some(Variable { is_shown: args.show.contains(&one.name), name: one.name, value, written })
    }));
    if args.show.iter().any(|name| variables.iter().all(|known| known.name != *name)) {
        return Err(hinted(format!("--show names no variable of {}", file.display()), "--show MY_SETTING"));
    }
    let mut hosts = BTreeMap::<String, Vec<Pattern>>::new();
    for binding in &args.host {
        let known = binding.split_once('=').filter(|(name, _)| variables.iter().any(|known| known.name == name.trim()));
        let (name, rules) = known.ok_or_else(|| {
            hinted(format!("--host names no variable of {}", file.display()), "--host MY_KEY=api.example.com")
        })?;
        let rules = rules
            .split(',')
            .map(|rule| rule.trim().parse())
            .collect::<Result<Vec<_>>>()
            .context("cannot use --host")?;
        super::set::check_hosts(&rules)?;
        hosts.entry(name.trim().into()).or_default().extend(rules);
    }
    let backend = super::backend(ui, ctx, &folder);
    let results = Store::edit(&folder, |store| store.import(&file, &variables, &hosts, &backend))?;
    let row = |(Variable { name, .. }, result): (&Variable, &ImportResult)| match result {
        ImportResult::Copied => [name.clone(), "its value".into(), String::new()],
        ImportResult::Withheld => [name.clone(), "a placeholder".into(), "nowhere".into()],
        ImportResult::Brokered(hosts) => {
            [name.clone(), "a placeholder".into(), Vec::from_iter(hosts.iter().map(ToString::to_string)).join(",")]
        }
    };
    ui.table(["VARIABLE", "THE GUEST GETS", "THE KEY GOES TO"], variables.iter().zip(&results).map(row))?;
    if results.contains(&ImportResult::Withheld) {
        ui.notice(
            "a key that goes nowhere will not work in the guest. Import again with --host VAR=HOST to have it added to web \
             requests, or with --show VAR if the guest may have it, as for a local database",
        );
        ui.notice(
            "to give a guest the real file instead: `sbx secret rm --env-file FILE`, and then `sbx run --unmask FILE`",
        );
    }
    for sandbox in ctx.store.list()? {
        if sandbox.run().is_some() {
            setup::place_env_placeholders(ctx, &sandbox, &sandbox.spec()?)?;
        }
    }
    Ok(())
}

fn from_shell(ui: &Ui, ctx: &Context<'_>, folder: &Path, args: &Args) -> Result<()> {
    let only = args.service.as_deref().map(Service::find).transpose()?;
    let mut found = Vec::new();
    for service in Service::all().iter().filter(|service| only.is_none_or(|only| only.name == service.name)) {
        let exported = service.exported(&|name| crate::env().var(name))?;
        // A gateway's key would later go to the usual host, and AWS credentials are for far more than a model.
        if exported.key.is_some() && (exported.route.gateway.is_some() || service.needs_region()) && only.is_none() {
            ui.notice(&format!("left out {0}; `sbx secret import {0}` stores it", service.name));
        } else {
            found.extend(exported.key.map(|key| (&service.name, key)));
        }
    }
    if found.is_empty() {
        return Err(hinted(
            "this shell exports no key to import",
            "export one such as ANTHROPIC_API_KEY, or name a file with --env-file",
        ));
    }
    let backend = super::backend(ui, ctx, folder);
    Store::edit(folder, |store| {
        for (name, key) in found {
            if store.secrets.contains_key(name) && !args.force {
                ui.notice(&format!("{name} has a stored key already; --force replaces it"));
                continue;
            }
            store.insert(name, Record::new(backend.put(name, key)?)?);
            ui.notice(&format!("stored the key for {name}"));
        }
        Ok(())
    })
}
