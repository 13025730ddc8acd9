//! `policy allow`, `deny`, `rm` and `check` for packages, and `policy packages`.

use anyhow::Result;

use super::Scope;
use crate::Ui;
use crate::parse;
use sbx_base::error::hinted;
use sbx_base::time::{HumanDuration, Timestamp};
use sbx_packages::{Package, PackageGlob, PackageRules, Unlisted, Withheld};
use sbx_policy::{Effect, Policy, PolicyFile};
use sbx_sandbox::Context;

pub const PACKAGES: &str = "Packages";

/// These are flags of `run` and `create` too.
#[derive(clap::Args)]
pub struct Settings {
    /// Serve packages from the cache alone. The agent still reaches its model
    #[arg(long, overrides_with = "online", help_heading = PACKAGES)]
    offline: bool,
    /// Turn off --offline
    #[arg(long, help_heading = PACKAGES)]
    online: bool,
    /// Skip releases on npm and PyPI that are newer than this, such as 7d. 0 allows any
    #[arg(long, alias = "min-release-age", value_name = "TIME", value_parser = parse::<HumanDuration>, help_heading = PACKAGES)]
    min_age: Option<HumanDuration>,
    /// What becomes of a package that is in none of the project's lock files [default: allow]
    #[arg(long, value_name = "ACTION", ignore_case = true, help_heading = PACKAGES)]
    unlisted: Option<Unlisted>,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    scope: Scope,
}

impl Settings {
    pub fn rules(&self) -> PackageRules {
        let offline = (self.offline || self.online).then_some(self.offline);
        PackageRules { min_age: self.min_age, unlisted: self.unlisted, offline, ..PackageRules::default() }
    }
}

fn merge(ui: &Ui, ctx: &Context<'_>, scope: &Scope, rules: PackageRules) -> Result<()> {
    let mut added = PolicyFile::default();
    let lines = rules.describe();
    added.packages = rules;
    let file = scope.file(ctx)?;
    added.merge_into(&file.path)?;
    for line in lines {
        file.report(ui, line);
    }
    Ok(())
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<()> {
    if args.settings.rules() != PackageRules::default() {
        return merge(ui, ctx, &args.scope, args.settings.rules());
    }
    let lines = super::in_force(ctx, args.scope.sandbox.as_ref())?.packages.describe();
    ui.line(if lines.is_empty() { "any package is allowed".into() } else { lines.join("\n") })
}

pub(super) fn add(ui: &Ui, ctx: &Context<'_>, effect: Effect, scope: &Scope, globs: Vec<PackageGlob>) -> Result<()> {
    merge(ui, ctx, scope, effect.on_packages(globs))
}

pub(super) fn remove(ui: &Ui, ctx: &Context<'_>, scope: &Scope, globs: &[PackageGlob]) -> Result<()> {
    let file = scope.file(ctx)?;
    let PackageRules { allow, deny, .. } = PolicyFile::load(&file.path)?.packages;
    if let Some(missing) = globs.iter().find(|glob| !allow.contains(glob) && !deny.contains(glob)) {
        return Err(hinted(
            format!("you have no rule about {missing} for {}", file.whom),
            "`sbx policy packages [--sandbox NAME]` lists them",
        ));
    }
    for glob in globs {
        PolicyFile::remove_packages(&file.path, glob)?;
        file.report(ui, format!("removed the rules about {glob}"));
    }
    Ok(())
}

/// Why it is allowed, or why not. Its registry is not asked.
pub fn check(policy: &Policy, package: &Package) -> Result<String, String> {
    let age = match policy.admit(package, None, Timestamp::now()) {
        Err(Withheld::TooNew(_, min_age)) => format!(", if it is {min_age} old"),
        other => other.map(|()| String::new()).map_err(|withheld| withheld.to_string())?,
    };
    let locked = match policy.packages.unless_locked(&package.name, Some(package).filter(|it| !it.version.is_empty())) {
        Unlisted::Allow => "",
        Unlisted::Ask => ", if a lock file has it or you approve",
        Unlisted::Deny => ", if a lock file has it",
    };
    Ok(format!("no rule denies it{age}{locked}"))
}
