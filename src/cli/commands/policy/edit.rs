//! `policy init`, `allow`, `deny` and `rm`.

use super::Scope;
use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_base::time::{HumanDuration, Timestamp};
use sbx_net::{Method, PathGlob};
use sbx_policy::{Effect, Entry, Handler, PolicyFile, Preset, Target};
use sbx_sandbox::Context;

#[derive(Clone, clap::ValueEnum)]
enum Subject {
    Network,
    #[value(alias = "packages")]
    Package,
}

/// What a rule is about depends on the word before it, so clap cannot parse it. A mistake is still a usage error.
fn parse_all<T: std::str::FromStr<Err = anyhow::Error>>(words: &[String]) -> Result<Vec<T>> {
    let invalid = |problem| clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{problem}\n"));
    Ok(words.iter().map(|word| parse(word)).collect::<Result<_, _>>().map_err(invalid)?)
}

#[derive(clap::Args)]
pub struct Init {
    /// One of deny-all, agent-only, balanced (the default) or allow-all
    preset: String,
    #[command(flatten)]
    scope: Scope,
}

#[derive(clap::Args)]
pub struct Add {
    /// What the rules are about
    subject: Subject,
    /// For the network, host, host:port, *.domain, **.domain, an IP, a CIDR, **, a group such as @npm, @docs or @github, or push:REPO:GLOB. For a package, ECOSYSTEM:NAME[@VERSION], in which * is any text
    #[arg(required = true, value_name = "RULE", value_delimiter = ',')]
    rules: Vec<String>,
    #[command(flatten)]
    scope: Scope,
    /// Only requests with this method
    #[arg(long, value_delimiter = ',', value_parser = parse::<Method>)]
    method: Vec<Method>,
    /// Only requests for this path. * is one part of it, and ** any number
    #[arg(long, value_name = "GLOB", value_parser = parse::<PathGlob>)]
    path: Vec<PathGlob>,
    /// Only GET, HEAD and git's fetch, and no WebSocket
    #[arg(long, conflicts_with = "method")]
    read_only: bool,
    /// Let the name resolve to a private IP address
    #[arg(long)]
    private: bool,
    /// Drop the rule after this long, such as 10m
    #[arg(long = "for", value_name = "TIME", value_parser = parse::<HumanDuration>)]
    lifetime: Option<HumanDuration>,
    /// Pass its requests to this server on the host, which may respond to them or change them
    #[arg(long, value_name = "URL", value_parser = parse::<Handler>)]
    handler: Option<Handler>,
}

#[derive(clap::Args)]
pub struct Remove {
    /// What the rules are about
    subject: Subject,
    /// The rule, as `sbx policy ls` shows it. A host with no rule of its own stands for each of its ports
    #[arg(required_unless_present = "resource", value_name = "RULE", value_delimiter = ',')]
    rules: Vec<String>,
    /// The rule, as a flag
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    resource: Vec<String>,
    #[command(flatten)]
    scope: Scope,
}

pub fn init(ui: &Ui, ctx: &Context<'_>, args: Init) -> Result<()> {
    let file = args.scope.file(ctx)?;
    let preset = args.preset.parse::<Preset>()?;
    PolicyFile::set_preset(&file.path, &preset)?;
    file.report(ui, format!("preset {preset}"));
    Ok(())
}

pub fn add(ui: &Ui, ctx: &Context<'_>, effect: Effect, args: Add) -> Result<()> {
    if let Subject::Package = args.subject {
        if !args.method.is_empty()
            || !args.path.is_empty()
            || args.read_only
            || args.private
            || args.lifetime.is_some()
            || args.handler.is_some()
        {
            return Err(hinted(
                "--method, --path, --read-only, --private, --for and --handler are for network rules",
                "leave them out",
            ));
        }
        return super::package::add(ui, ctx, effect, &args.scope, parse_all(&args.rules)?);
    }
    let rules = parse_all::<Target>(&args.rules)?;
    let file = args.scope.file(ctx)?;
    let entry = |network: &Target| Entry {
        effect,
        network: network.clone(),
        methods: args.method.clone(),
        paths: args.path.clone(),
        read_only: args.read_only,
        private: args.private,
        expires: args.lifetime.map(Timestamp::after),
        handler: args.handler.clone(),
    };
    // Whatever can fail comes before the change. A deny does not wait for a broken file to be mended.
    let mut others = PolicyFile::load(&file.path)?.entries;
    if effect == Effect::Allow {
        others.extend(PolicyFile::load(&ctx.home.policy())?.entries);
    }
    PolicyFile::add(&file.path, &rules.iter().map(entry).collect::<Vec<_>>())?;
    for rule in &rules {
        file.report(ui, entry(rule).to_string());
        if effect == Effect::Allow && others.contains(&Entry::new(Effect::Deny, rule.clone())) {
            ui.notice(&format!(
                "another rule denies {rule}, and a deny always wins: see `sbx policy ls` and `sbx policy rm`"
            ));
        }
    }
    Ok(())
}

pub fn remove(ui: &Ui, ctx: &Context<'_>, args: Remove) -> Result<()> {
    let words = [args.rules, args.resource].concat();
    if let Subject::Package = args.subject {
        return super::package::remove(ui, ctx, &args.scope, &parse_all(&words)?);
    }
    let rules = parse_all::<Target>(&words)?;
    let file = args.scope.file(ctx)?;
    let entries = PolicyFile::load(&file.path)?.entries;
    let mut found = Vec::new();
    for rule in &rules {
        let meant = meant_by(rule, &entries);
        if meant.is_empty() {
            let hint = "`sbx policy ls [NAME]` shows where each rule comes from: add --sandbox NAME or --project for theirs; to overrule a preset, deny the host";
            return Err(hinted(format!("you have no rule about {rule} for {}", file.whom), hint));
        }
        found.extend(meant);
    }
    for rule in found {
        PolicyFile::remove(&file.path, rule)?;
        file.report(ui, format!("removed the rules about {rule}"));
    }
    Ok(())
}

/// An approval's rule names a port. So a host that has no rule as it was typed stands for each of its ports.
fn meant_by<'a>(typed: &Target, entries: &'a [Entry]) -> Vec<&'a Target> {
    let targets = || entries.iter().map(|entry| &entry.network);
    if let Some(exact) = targets().find(|target| *target == typed) {
        return vec![exact];
    }
    let mut meant = Vec::new();
    for target in targets() {
        let is_a_port =
            matches!(target, Target::Pattern(hosts) if Target::Pattern(hosts.clone().on_any_port()) == *typed);
        if is_a_port && !meant.contains(&target) {
            meant.push(target);
        }
    }
    meant
}
