//! `policy init`, `allow`, `deny` and `rm`.

use super::Scope;
use crate::cli::{Ui, parse};
use crate::error::hinted;
use crate::moment::{Moment, Span};
use crate::policy::{Effect, Entry, Handler, Method, PathGlob, PolicyFile, Preset, Target};
use crate::progress::Progress;
use crate::sandbox::Environment;
use anyhow::Result;
use std::path::PathBuf;

#[derive(Clone, clap::ValueEnum)]
enum Subject {
    Network,
}

#[derive(clap::Args)]
pub struct Init {
    /// deny-all, agent-only, balanced (the default) or allow-all
    preset: String,
    #[command(flatten)]
    scope: Scope,
}

#[derive(clap::Args)]
pub struct Add {
    subject: Subject,
    /// host, host:port, *.domain, **.domain, an address, a range, **, a group such as @npm or @github, or push:REPO:GLOB
    #[arg(required = true, value_name = "RULE", value_delimiter = ',', value_parser = parse::<Target>)]
    rules: Vec<Target>,
    #[command(flatten)]
    scope: Scope,
    /// Only requests with this method
    #[arg(long, value_delimiter = ',', value_parser = parse::<Method>)]
    method: Vec<Method>,
    /// Only requests for this path. * is one part of it, and ** any number
    #[arg(long, value_name = "GLOB", value_parser = parse::<PathGlob>)]
    path: Vec<PathGlob>,
    /// The name may lead to a private address
    #[arg(long)]
    private: bool,
    /// The rule goes after this long, such as 10m
    #[arg(long = "for", value_name = "TIME", value_parser = parse::<Span>)]
    lifetime: Option<Span>,
    /// Show its requests to this server on your computer, which may answer or change them
    #[arg(long, value_name = "URL", value_parser = parse::<Handler>)]
    handler: Option<Handler>,
}

#[derive(clap::Args)]
pub struct Remove {
    subject: Subject,
    /// As `sbx policy ls` shows it
    #[arg(long, required = true, value_name = "RULE", value_delimiter = ',', value_parser = parse::<Target>)]
    resource: Vec<Target>,
    #[command(flatten)]
    scope: Scope,
}

impl Scope {
    fn file(&self, environment: &Environment<'_>) -> Result<(PathBuf, String)> {
        Ok(match &self.sandbox {
            Some(name) => (environment.store.get(name)?.policy_path(), name.to_string()),
            None => (environment.home.policy(), "all sandboxes".into()),
        })
    }
}

pub fn init(ui: &Ui, environment: &Environment<'_>, args: Init) -> Result<()> {
    let ((path, whom), preset) = (args.scope.file(environment)?, args.preset.parse::<Preset>()?);
    PolicyFile::set_preset(&path, &preset)?;
    ui.line(format_args!("preset {preset} for {whom}"))
}

pub fn add(ui: &Ui, environment: &Environment<'_>, effect: Effect, args: Add) -> Result<()> {
    let (path, whom) = args.scope.file(environment)?;
    let entry = |network: &Target| Entry {
        effect,
        network: network.clone(),
        methods: args.method.clone(),
        paths: args.path.clone(),
        private: args.private,
        expires: args.lifetime.map(Moment::after),
        handler: args.handler.clone(),
    };
    PolicyFile::add(&path, &args.rules.iter().map(entry).collect::<Vec<_>>())?;
    let others = [PolicyFile::load(&path)?.entries, PolicyFile::load(&environment.home.policy())?.entries].concat();
    for rule in &args.rules {
        ui.line(format_args!("{} for {whom}", entry(rule)))?;
        if effect == Effect::Allow && others.contains(&Entry::new(Effect::Deny, rule.clone())) {
            ui.notice(&format!(
                "another rule denies {rule}, and a deny always wins: see `sbx policy ls` and `sbx policy rm`"
            ));
        }
    }
    Ok(())
}

pub fn remove(ui: &Ui, environment: &Environment<'_>, args: Remove) -> Result<()> {
    let (path, whom) = args.scope.file(environment)?;
    let entries = PolicyFile::load(&path)?.entries;
    if let Some(missing) = args.resource.iter().find(|&rule| entries.iter().all(|entry| entry.network != *rule)) {
        let hint = "`sbx policy ls [NAME]` shows where each rule comes from; to overrule a preset, deny the host";
        return Err(hinted(format!("you have no rule about {missing} for {whom}"), hint));
    }
    args.resource.iter().try_for_each(|rule| {
        PolicyFile::remove(&path, rule)?;
        ui.line(format_args!("removed the rules about {rule} for {whom}"))
    })
}
