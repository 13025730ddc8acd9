//! Gathers a sandbox's rules. `policy check` and the proxy both ask here, so they agree.

use super::{Environment, Sandbox, Spec};
use crate::home::Home;
use crate::kit::{Auth, Chosen, Endpoint, Kit, Mode};
use crate::mcp::Catalog;
use crate::policy::Ceiling;
use crate::policy::{Condition, Effect, Entry, Inspect, Policy, PolicyFile, Preset, Rule, Target};
use crate::project::{Project, Standing, Trust};
use crate::registry::Registries;
use crate::secret::{Route, Service};
use anyhow::Result;
use std::path::Path;

/// The places that the user's rules come from.
#[derive(Clone, Default)]
pub struct Sources {
    pub global: PolicyFile,
    pub project: Standing,
    pub own: PolicyFile,
    pub mcp: Catalog,
    pub ceiling: Ceiling,
}

/// That of the rules which an agent brings.
pub(super) fn agents_origin(agent: &str) -> String {
    format!("for {agent} sandboxes")
}

/// What an agent's kit allows of one host, now that its service is at `route`.
fn kit_entries(endpoint: &Endpoint, service: Option<&Service>, route: &Route) -> Vec<Entry> {
    let (hosts, paths) = match (&endpoint.host, service) {
        (host, None) | (host @ Some(_), _) => (Vec::from_iter(host.clone()), endpoint.paths.clone()),
        (None, Some(service)) => {
            let usual = service.hosts.iter().filter_map(|host| host.to_string().parse().ok());
            let servers = service.moved_to(route).map_or(Vec::from_iter(usual), |server| vec![server]);
            (
                servers.into_iter().map(Into::into).collect(),
                endpoint.paths.iter().filter_map(|path| service.path_on(route, path)).collect(),
            )
        }
    };
    hosts.into_iter().map(|host| endpoint.entry(host, paths.clone())).collect()
}

impl Sources {
    /// Those that a new sandbox with this `sbx.toml` would have.
    pub fn shared(home: &Home, project: Option<&Path>) -> Result<Self> {
        let global = PolicyFile::load(&home.policy())?;
        let judge = |file| {
            anyhow::Ok(Trust::open(&Trust::path(home))?.judge(
                file,
                Project::load(file)?,
                &global.preset.clone().unwrap_or_default(),
            ))
        };
        let (project, mcp) =
            (project.map(judge).transpose()?.unwrap_or_default(), Catalog::open(&Catalog::path(home))?);
        Ok(Self { project, global, own: PolicyFile::default(), mcp, ceiling: Ceiling::of_this_computer()? })
    }

    pub fn of(home: &Home, sandbox: &Sandbox, spec: &Spec) -> Result<Self> {
        Ok(Self { own: PolicyFile::load(&sandbox.policy_path())?, ..Self::shared(home, spec.project.as_deref())? })
    }

    fn joined(&self) -> PolicyFile {
        let mut all = self.global.clone();
        [self.project.rules(), self.own.clone()].into_iter().for_each(|file| all.join(file));
        // Like a deny, a project's narrower preset outranks the sandbox's.
        let narrower = self
            .project
            .narrowing
            .preset
            .clone()
            .filter(|narrower| all.preset.as_ref().is_some_and(|preset| narrower.is_within(preset)));
        all.preset = narrower.or(all.preset);
        all.packages.narrow(&self.project.narrowing.packages);
        all
    }

    pub fn opens_all(&self) -> bool {
        self.joined().inspect == Some(Inspect::All)
    }

    pub fn refuses_credentials(&self) -> bool {
        self.joined().refuse_credentials
    }

    fn preset(&self) -> Preset {
        self.joined().preset.unwrap_or_default()
    }

    pub fn allows_agent(&self) -> bool {
        self.preset().allows_agent()
    }

    /// With no `spec`, each agent's rules are in it. `setup` is allowed while set-up commands run.
    pub fn policy(&self, spec: Option<&Spec>, registries: &Registries, setup: &[Target]) -> Result<Policy> {
        let mut rules = self.rules(spec, registries, setup)?;
        for (name, server) in spec.iter().flat_map(|spec| spec.mcp_servers(&self.mcp)) {
            for entry in server.entries().iter().filter(|entry| entry.effect == Effect::Deny || self.allows_agent()) {
                rules.extend(entry.rules(&format!("the MCP server {name}"), &|group| registries.of(group)));
            }
        }
        let mut policy = Policy::new(rules).under(&self.ceiling);
        policy.packages = self.joined().packages;
        Ok(policy)
    }

    /// All but those of MCP servers.
    pub(super) fn rules(&self, spec: Option<&Spec>, registries: &Registries, setup: &[Target]) -> Result<Vec<Rule>> {
        let (all, mut rules) = (self.joined(), Vec::new());
        let expand = |entry: &Entry, origin: &str| entry.rules(origin, &|group| registries.of(group));
        let preset = self.preset();
        let stacks = match spec {
            Some(spec) => vec![(spec.stack(), spec.mode())],
            None => Kit::agents()
                .map(|name| (vec![Chosen::built_in(name)], Mode { auth: Some(Auth::Key), untrusted: false }))
                .collect(),
        };
        let applies = |rule: &Rule| rule.effect == Effect::Deny || preset.allows_agent();
        for (chosen, mode) in stacks.iter().flat_map(|(stack, mode)| stack.iter().map(|chosen| (chosen, *mode))) {
            let (kit, name) = (chosen.kit()?, &chosen.name);
            let origin = if kit.is_agent() { agents_origin(name) } else { format!("the kit {name}") };
            let service = kit.service(mode.auth).map(Service::find).transpose()?;
            let route = spec.zip(service).map(|(spec, service)| spec.route(service)).unwrap_or_default();
            rules.extend(kit.entries(mode).flat_map(|entry| expand(&entry, &origin)).filter(applies));
            for (endpoint, entry) in kit.endpoints(mode).flat_map(|endpoint| {
                kit_entries(endpoint, service, &route).into_iter().map(move |entry| (endpoint, entry))
            }) {
                rules.extend(expand(&entry, &origin).into_iter().filter(applies));
                if endpoint.model && (mode.untrusted || all.refuse_fetching) {
                    let whole_host = expand(&Entry::new(Effect::Deny, entry.network), &origin).into_iter();
                    rules.extend(
                        whole_host
                            .map(|rule| Rule { condition: Some(Condition::HasField(kit.fetching.clone())), ..rule }),
                    );
                }
            }
        }
        for (entries, origin) in [
            (&Entry::list(preset.allows(), &[], &[]), format!("preset {preset}").as_str()),
            (&self.global.entries, Rule::GLOBAL),
            (&self.project.rules().entries, "sbx.toml"),
            (&self.own.entries, Rule::OWN),
            (&Entry::list(setup, &[], &[]), "for set-up"),
        ] {
            rules.extend(entries.iter().filter(|entry| !entry.has_expired()).flat_map(|entry| expand(entry, origin)));
        }
        Ok(rules)
    }
}

impl Environment<'_> {
    /// The rules that a sandbox has now, and the preset that they start from.
    pub fn policy_of(&self, sandbox: &Sandbox) -> Result<(Policy, Preset)> {
        let spec = sandbox.spec()?;
        let sources = Sources::of(&self.home, sandbox, &spec).map_err(|error| {
            if sandbox.is_running() { error.context(format!("{} keeps its old rules", sandbox.name)) } else { error }
        })?;
        Ok((sources.policy(Some(&spec), &self.registries_of(sandbox)?, &[])?, sources.preset()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_projects_preset_outranks_the_sandboxs_only_if_it_is_narrower() {
        for (own, in_force) in [("allow-all", "agent-only"), ("deny-all", "deny-all")] {
            let mut sources = Sources::default();
            sources.project.narrowing.preset = Some("agent-only".parse().unwrap());
            sources.own.preset = Some(own.parse().unwrap());
            assert_eq!(sources.preset().to_string(), in_force);
        }
    }
}
