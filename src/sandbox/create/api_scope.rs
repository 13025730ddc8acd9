//! What the user lets API callers have, and the sandboxes that are made for them. A caller is trusted with nothing
//! else: not the current folder, what a project's `sbx.toml` adds, or the personal parts of `config.toml`.

use super::options::{CreateOptions, GrantedScope, GuardOptions};
use super::plan::software::kits_and_image;
use super::plan::target::load_sources;
use crate::access::secret_grants::REGISTRY_LOGINS;
use crate::build::BuildNetworkPolicy;
use crate::config::Config;
use crate::context::Context;
use crate::model::env_vars::Variables;
use crate::model::kit_options::KitOptions;
use crate::model::name::Name;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::project;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_base::size::Size;
use sbx_kit::Kit;
use sbx_net::{HostOverride, Reach};
use sbx_policy::{Effect, Entry, PolicyFile, Target};
use sbx_secrets::Service;
use sbx_vmm::BackendChoice;
use sbx_workspace::Share;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub const PLAIN_AGENT: &str = "shell";

#[derive(Clone, Default)]
pub struct ApiScope {
    /// The server's.
    pub env: sbx_base::env::Env,
    pub shares: Vec<Share>,
    pub secrets: BTreeSet<String>,
    /// The rest is what every sandbox gets. These are from the folders' `sbx.toml`.
    pub masks: Vec<String>,
    pub kits: KitOptions,
    pub template: Option<Name>,
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    pub backend: Option<BackendChoice>,
    pub rules: PolicyFile,
    pub add_host: Vec<HostOverride>,
}

/// What an API caller asks for.
#[derive(Default)]
pub struct CreateRequest {
    pub agent: Option<String>,
    pub env: Variables,
    pub labels: BTreeMap<String, String>,
    pub rules: PolicyFile,
    pub granted: GrantedScope,
}

fn not_offered(what: String, offered: impl IntoIterator<Item = String>, flag: &str) -> anyhow::Error {
    let others = sbx_base::text::some_of(offered, 8).map(|all| format!("one of {all}; or ")).unwrap_or_default();
    hinted(format!("the server was not started with {what}"), format!("{others}restart it with {flag}"))
}

/// Whether the rule allows more than the public internet and downloads from the registries.
fn is_privileged(entry: &Entry) -> bool {
    match &entry.network {
        _ if entry.effect == Effect::Deny => false,
        _ if entry.private => true,
        Target::Pattern(hosts) => hosts.written_reach() != Reach::Public,
        Target::Push(_) => true,
        // A registry may be on a private address, and may get the user's login.
        Target::Group(_) => !entry.methods.is_empty() || !entry.paths.is_empty(),
        Target::Listed(_) => false,
    }
}

impl ApiScope {
    pub fn context<'a>(&'a self, progress: &'a dyn Progress) -> Result<Context<'a>> {
        let mut ctx = Context::load(&self.env, progress)?.with_boot_flags(self.backend, false);
        ctx.config = Config::load(&ctx.home)?.for_api_callers().into();
        Ok(ctx)
    }

    /// Finds the user's own mistakes, and has them approve the kits, before any caller has asked.
    pub fn validate(&mut self, progress: &dyn Progress) -> Result<()> {
        let given = self.clone();
        let ctx = given.context(progress)?;
        self.shares.iter().try_for_each(|share| share.check(&ctx.home))?;
        for share in self.shares.iter().map(|share| Path::new(&share.host)).filter(|path| path.is_dir()) {
            self.masks.extend(load_sources(&ctx, Some(&project::locate(share)))?.project.narrowing.mask);
        }
        self.add_host.splice(..0, ctx.config.add_host.clone());
        let stored = sbx_secrets::Store::open(&ctx.home.state)?.secrets;
        let known = Service::all().iter().map(|service| &*service.name).chain(stored.keys().map(String::as_str));
        let known = Vec::from_iter(known.chain([REGISTRY_LOGINS]));
        let spelled = |typed: &String| {
            let found = known.iter().find(|name| *name == typed);
            let found = found.or(known.iter().find(|name| name.eq_ignore_ascii_case(typed.trim())));
            // The name is not repeated: people paste the key itself here.
            found.map(ToString::to_string).ok_or_else(|| {
                hinted("--secret names neither a service nor a stored secret", "a name from `sbx secret ls`")
            })
        };
        self.secrets = self.secrets.iter().map(spelled).collect::<Result<_>>()?;
        self.template.iter().try_for_each(|name| ctx.templates.get(name).map(drop))?;
        let host = sbx_vmm::Resources::of_host();
        let mut kits = self.kits.clone();
        let default = host.default_guest();
        host.check_guest(sbx_vmm::Resources {
            cpus: self.cpus.unwrap_or(default.cpus),
            memory: self.memory.unwrap_or(default.memory),
        })?;
        kits.set_agent(PLAIN_AGENT)?;
        kits_and_image(&ctx, &kits, &Default::default(), &Default::default())?;
        // A kit that changes later needs a new approval.
        self.kits.yes = false;
        Ok(())
    }

    /// The share that the user gave as `host`. It is compared as text, so a caller learns nothing about other paths.
    pub fn share(&self, host: &str) -> Result<&Share> {
        let found = self.shares.iter().find(|share| Path::new(&share.host) == host);
        let offered = || self.shares.iter().map(|share| share.host.clone());
        found.ok_or_else(|| not_offered(format!("the folder {host:?}"), offered(), "--mount"))
    }

    fn check_granted(&self, shares: &[Share], secrets: &BTreeSet<String>) -> Result<()> {
        for share in shares {
            if self.share(&share.host)?.read_only && !share.read_only {
                return Err(hinted(format!("the server offers {} only for reading", share.host), "a read-only mount"));
            }
        }
        match secrets.difference(&self.secrets).next() {
            Some(_) => Err(not_offered("that secret".into(), self.secrets.iter().cloned(), "--secret")),
            None => Ok(()),
        }
    }

    /// Fails for a sandbox that has more than this, as one from an earlier server may.
    pub fn covers(&self, spec: &Spec) -> Result<()> {
        if let Some(redirect) = spec.add_host.iter().find(|redirect| !self.add_host.contains(redirect)) {
            return Err(not_offered(format!("the address of {}", redirect.host), [], "--add-host"));
        }
        self.check_granted(&spec.workspaces, spec.secrets.as_ref().unwrap_or(&BTreeSet::new()))
    }

    /// A caller could mount the outer one alone, and write the inner one through that.
    pub fn check_apart(&self) -> Result<()> {
        for inner in self.shares.iter().filter(|share| share.read_only) {
            if let Some(outer) =
                self.shares.iter().find(|it| !it.read_only && Path::new(&inner.host).starts_with(&it.host))
            {
                return Err(hinted(
                    format!("{inner} is inside {outer}, which callers may write"),
                    "folders that lie apart",
                ));
            }
        }
        Ok(())
    }

    /// Gives a sandbox of an earlier server today's denies, and takes away what only that server could allow.
    pub fn impose_on(&self, ctx: &Context<'_>, sandbox: &Sandbox) -> Result<()> {
        let users = BuildNetworkPolicy::new(ctx, &self.rules.entries, &[])?.rules;
        let own = PolicyFile::load(&sandbox.policy_path())?;
        let (stale, mut kept): (Vec<_>, Vec<_>) =
            own.entries.into_iter().partition(|it| is_privileged(it) && !users.contains(it));
        let denies = ctx.config.deny_network.iter().map(|target| Entry::new(Effect::Deny, target.clone()));
        kept.extend(denies.chain(self.rules.entries.iter().filter(|entry| entry.effect == Effect::Deny).cloned()));
        PolicyFile::from(kept)
            .replace_in(&sandbox.policy_path(), &Vec::from_iter(stale.into_iter().map(|it| it.network)))
    }

    /// Refuses the rules that an API caller may not ask for.
    pub fn check_rules(entries: &[Entry]) -> Result<()> {
        entries.iter().find(|entry| is_privileged(entry)).map_or(Ok(()), |entry| {
            Err(hinted(
                format!("a caller can allow only public names and whole groups, and not `{entry}`"),
                "restart the server with --allow-network",
            ))
        })
    }

    /// Fails only for what is not on offer.
    pub fn options(&self, request: CreateRequest, name: Name) -> Result<CreateOptions> {
        let agent = request.agent.unwrap_or(PLAIN_AGENT.into());
        if !Kit::agents().any(|known| known == agent) {
            let all = Vec::from_iter(Kit::agents()).join(", ");
            return Err(hinted(format!("the server offers no agent {agent:?}"), format!("one of {all}")));
        }
        if let Some(name) = request.env.keys().find(|name| Service::all().iter().any(|it| it.is_route_variable(name))) {
            return Err(hinted(format!("{name} would choose where a key is sent"), "export it for the server itself"));
        }
        let is_key = |name: &&String| Service::all().iter().any(|it| it.key_variables().any(|known| known == *name));
        if let Some(name) = request.env.keys().find(is_key).filter(|_| agent != PLAIN_AGENT) {
            return Err(hinted(format!("{name} would put an agent's key in the guest"), "one of the server's secrets"));
        }
        self.check_granted(&request.granted.shares, &request.granted.secrets)?;
        Self::check_rules(&request.rules.entries)?;
        let mut rules = self.rules.clone();
        rules.join(request.rules);
        Ok(CreateOptions {
            agent: Some(agent),
            kits: self.kits.clone(),
            mcp: vec![sbx_mcp::NONE.into()],
            name: Some(name),
            ephemeral: request.granted.lease.is_none(),
            env: request.env,
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            labels: request.labels.into_iter().collect(),
            template: self.template.clone(),
            rules,
            guard: GuardOptions { mask: self.masks.clone(), ..GuardOptions::default() },
            add_host: self.add_host.clone(),
            granted: Some(request.granted),
            ..CreateOptions::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_caller_gets_only_what_is_on_offer() {
        let share = |host: &str, read_only| Share { host: host.into(), target: "/w".into(), read_only };
        let offer = ApiScope {
            shares: vec![share("/data", true), share("/out", false)],
            secrets: ["github".into()].into(),
            ..ApiScope::default()
        };
        let gets = |request| offer.options(request, "a".parse().unwrap()).is_ok();
        let granted = |granted| gets(CreateRequest { granted, ..CreateRequest::default() });
        let mounts =
            |host, read_only| granted(GrantedScope { shares: vec![share(host, read_only)], ..GrantedScope::default() });
        assert!(mounts("/data", true) && mounts("/out", false) && mounts("/out/", true));
        assert!(!mounts("/data", false));
        let nested = ApiScope { shares: vec![share("/out", false), share("/out/kept", true)], ..ApiScope::default() };
        assert!(offer.check_apart().is_ok() && nested.check_apart().is_err());
        let env = Variables::from([("ANTHROPIC_API_KEY".into(), "own".into())]);
        let brings_key = |agent: &str| {
            gets(CreateRequest { agent: Some(agent.into()), env: env.clone(), ..CreateRequest::default() })
        };
        assert_eq!(["shell", "claude"].map(brings_key), [true, false]);
        assert!(["/", "/out/.git/hooks", "/out/../etc", "/outer", "out"].iter().all(|host| !mounts(host, true)));
        let uses = |name: &str| granted(GrantedScope { secrets: [name.into()].into(), ..GrantedScope::default() });
        assert_eq!(["github", "anthropic", REGISTRY_LOGINS].map(uses), [true, false, false]);
        let runs = |agent: &str| gets(CreateRequest { agent: Some(agent.into()), ..CreateRequest::default() });
        assert_eq!(["claude", "./kit", "claude@1", "rust", ""].map(runs), [true, false, false, false, false]);
        let sets = |name: &str| {
            gets(CreateRequest { env: [(name.into(), "https://a.test".into())].into(), ..CreateRequest::default() })
        };
        assert_eq!(["EDITOR", "ANTHROPIC_BASE_URL", "AWS_REGION"].map(sets), [true, false, false]);
    }

    #[test]
    fn an_api_caller_may_deny_anything_but_allow_only_public_hosts() {
        let may = |effect, rule: &str| ApiScope::check_rules(&[Entry::new(effect, rule.parse().unwrap())]).is_ok();
        assert!(["a.test", "**", "*.a.test:8443", "@npm", "@github"].iter().all(|rule| may(Effect::Allow, rule)));
        for rule in ["localhost:80", "host.sbx.internal:80", "192.0.2.1", "[::1]:80", "10.0.0.0/8", "push:a/b:x"] {
            assert!(!may(Effect::Allow, rule) && may(Effect::Deny, rule), "{rule}");
        }
        let whole_host =
            Entry { paths: vec!["/**".parse().unwrap()], ..Entry::new(Effect::Allow, "@npm".parse().unwrap()) };
        assert!(ApiScope::check_rules(&[whole_host]).is_err());
    }
}
