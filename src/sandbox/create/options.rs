//! What the user asks of `run` or `create`, and what that does to a spec.

use crate::config::Config;
use crate::model::env_vars::Variables;
use crate::project::EffectiveProject;
use crate::{KitOptions, Name, Spec};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::size::Size;
use sbx_kit::Auth;
use sbx_net::{HostOverride, PortMapping};
use sbx_policy::{Effect, Entry, PolicyFile, Push, Target};
use sbx_vmm::Resources;
use sbx_workspace::guard::Settings;
use std::path::Path;

#[derive(Default)]
pub struct CreateOptions {
    /// A kit, or a sandbox's name.
    pub agent: String,
    pub kits: KitOptions,
    pub mcp: Vec<String>,
    pub paths: Vec<String>,
    pub name: Option<Name>,
    pub ephemeral: bool,
    pub is_detached: bool,
    pub env: Variables,
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    pub limits: crate::Limits,
    pub labels: Vec<(String, String)>,
    pub snapshot: Option<Name>,
    pub template: Option<Name>,
    pub auth: Option<Auth>,
    pub rules: PolicyFile,
    pub untrusted: bool,
    pub ports: Vec<PortMapping>,
    pub ssh_agent: Option<bool>,
    pub add_host: Vec<HostOverride>,
    /// Absent if the user said neither `--clone` nor `--direct`.
    pub clone: Option<bool>,
    pub wanted_ref: Option<String>,
    pub include_changes: bool,
    pub guard: GuardOptions,
    /// Set if it is a program that asks. Its folders then take the place of `paths`.
    pub portion: Option<super::api_scope::GrantedScope>,
}

#[derive(Default)]
pub struct GuardOptions {
    pub guard: Option<bool>,
    pub mask: Vec<String>,
    pub unmask: Vec<String>,
    pub guest_only: Vec<String>,
    pub share: Vec<String>,
    pub undo_limit: Option<Size>,
}

/// Adds each of `new` to `list`, and takes it out of the `opposite` one.
fn move_to(list: &mut Vec<String>, opposite: &mut Vec<String>, new: &[String]) -> Result<()> {
    for pattern in new.iter().map(|pattern| pattern.trim()) {
        if pattern.trim_matches(['/', '.', '!']).is_empty()
            || pattern.split('/').any(|part| part == "..")
            || pattern.len() > 1024
        {
            return Err(hinted(
                format!("`{pattern}` is not a pattern"),
                "a name or a path inside the workspace, such as '*.secret' or /build",
            ));
        }
        opposite.retain(|known| known != pattern);
        if !list.iter().any(|known| known == pattern) {
            list.push(pattern.into());
        }
    }
    Ok(())
}

/// The rules of `--policy` and the network flags, or of the keys like them. A policy file is looked for from `folder`.
pub fn wished_rules(
    policy: Option<&str>,
    folder: &Path,
    allow: &[Target],
    pushes: &[Push],
    deny: &[Target],
) -> Result<PolicyFile> {
    let mut rules = policy.map(|name| PolicyFile::named(name, folder)).transpose()?.unwrap_or_default();
    rules.entries.extend(Entry::list(allow, pushes, deny));
    Ok(rules)
}

impl GuardOptions {
    pub fn apply(&self, settings: &mut Settings) -> Result<()> {
        settings.guard = self.guard.unwrap_or(settings.guard);
        settings.undo_limit = self.undo_limit.unwrap_or(settings.undo_limit);
        move_to(&mut settings.unmask, &mut settings.mask, &self.unmask)?;
        move_to(&mut settings.mask, &mut settings.unmask, &self.mask)?;
        move_to(&mut settings.share, &mut settings.guest_only, &self.share)?;
        move_to(&mut settings.guest_only, &mut settings.share, &self.guest_only)
    }

    pub fn usual(config: &Config, project: &EffectiveProject) -> Result<Settings> {
        let mut settings = Settings { hold: config.hold.clone(), flag: config.flag.clone(), ..Settings::default() };
        let (mask, unmask, guest_only, share) =
            (config.mask.clone(), config.unmask.clone(), config.guest_only.clone(), config.share.clone());
        Self { guard: Some(!config.no_guard), mask, unmask, guest_only, share, undo_limit: config.undo_limit }
            .apply(&mut settings)?;
        let (narrow, wide) = (project.narrowing.clone(), project.widening.clone());
        Self {
            mask: narrow.mask,
            guest_only: narrow.guest_only,
            unmask: wide.unmask,
            share: wide.share,
            ..Self::default()
        }
        .apply(&mut settings)?;
        Ok(settings)
    }
}

impl CreateOptions {
    /// A host that it allows in vain, since `stored` denies just that.
    pub fn denied_by<'a>(&'a self, stored: &[Entry]) -> Option<&'a Target> {
        let allowed =
            self.rules.entries.iter().filter(|entry| entry.effect == Effect::Allow).map(|entry| &entry.network);
        allowed.into_iter().find(|&target| {
            let deny = Entry::new(Effect::Deny, target.clone());
            stored.contains(&deny) && !self.rules.entries.contains(&deny)
        })
    }

    pub fn apply(&self, spec: &mut Spec) -> Result<()> {
        spec.ssh_agent = self.ssh_agent.unwrap_or(spec.ssh_agent);
        if spec.untrusted
            && (spec.ssh_agent || self.rules.entries.iter().any(|entry| matches!(entry.network, Target::Push(_))))
        {
            return Err(hinted(
                "an untrusted sandbox gets no SSH agent, and no token to push with",
                "fetch its work, and push that yourself",
            ));
        }
        if spec.untrusted && self.mcp.iter().any(|name| !name.trim().eq_ignore_ascii_case(sbx_mcp::NONE)) {
            return Err(hinted("an untrusted sandbox gets no MCP server", "--clone in place of --untrusted"));
        }
        if self.ssh_agent == Some(true) && std::env::var_os("SSH_AUTH_SOCK").is_none_or(|path| path.is_empty()) {
            return Err(hinted("this shell has no SSH agent to forward", "eval \"$(ssh-agent)\"; ssh-add"));
        }
        spec.publish(&self.ports)?;
        spec.cpus = self.cpus.unwrap_or(spec.cpus);
        spec.memory = Size::mib(self.memory.unwrap_or(spec.memory).as_mib());
        spec.limits = self.limits.or(spec.limits);
        spec.labels.extend(self.labels.clone());
        spec.env.extend(self.env.clone());
        for redirect in &self.add_host {
            spec.add_host.retain(|earlier| earlier.host != redirect.host);
            spec.add_host.push(redirect.clone());
        }
        self.guard.apply(&mut spec.guard)?;
        Resources::this_one().check_guest(spec.size())
    }
}
