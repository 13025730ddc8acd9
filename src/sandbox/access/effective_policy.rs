//! Gathers a sandbox's rules. `policy check` and the proxy both ask here, so they agree.

use super::project_rules;
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::project::{EffectiveProject, Project, Trust};
use anyhow::Result;
use sbx_base::home::Home;
use sbx_kit::{Auth, Endpoint, Kit, KitStack, Mode, ToolRecipe};
use sbx_mcp::Catalog;
use sbx_net::{Destination, Method};
use sbx_packages::{Ecosystem, Group, Registries};
use sbx_policy::{Effect, Entry, Inspect, ModelApi, Offline, OrgPolicy, Policy, PolicyFile, Preset, Rule, Target};
use sbx_secrets::{Route, Service};
use std::path::Path;

/// The places that the user's rules come from.
#[derive(Clone, Default)]
pub struct PolicySources {
    pub global: PolicyFile,
    pub project: EffectiveProject,
    /// The user's own rules for the project, as far as they apply to this sandbox.
    pub project_rules: PolicyFile,
    pub own: PolicyFile,
    pub mcp: Catalog,
    pub org: OrgPolicy,
    /// The sandbox is yet to be made, and could be for any built-in agent.
    pub is_for_any_agent: bool,
}

/// The origin that is shown for the rules which an agent brings.
pub(crate) fn agents_origin(agent: &str) -> String {
    format!("for {agent} sandboxes")
}

/// What an agent's kit allows of one host, now that its service is at `route`.
fn kit_entries(endpoint: &Endpoint, service: Option<&Service>, route: &Route) -> Vec<Entry> {
    let (hosts, paths) = match (&endpoint.host, service) {
        (host, None) | (host @ Some(_), _) => (Vec::from_iter(host.clone()), endpoint.paths.clone()),
        (None, Some(service))
            if let Some(catalog) = service.catalog_on(route).filter(|it| it.paths == endpoint.paths) =>
        {
            (catalog.hosts, catalog.paths)
        }
        (None, Some(service)) => {
            let default_hosts = service.hosts.iter().filter_map(|host| host.to_string().parse().ok());
            let servers = service.moved_to(route).map_or(Vec::from_iter(default_hosts), |server| vec![server]);
            (
                servers.into_iter().map(Into::into).collect(),
                endpoint.paths.iter().filter_map(|path| service.path_on(route, path)).collect(),
            )
        }
    };
    hosts.into_iter().map(|host| endpoint.entry(host, paths.clone())).collect()
}

/// What the sandbox's kits know to be of no use.
fn noise(spec: &Spec) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for (kit_ref, kit) in spec.kits.each()? {
        let service = kit.service(spec.mode().auth).map(Service::find).transpose()?;
        let route = service.map(|service| spec.route(service)).unwrap_or_default();
        let entries = kit.noise.iter().flat_map(|endpoint| kit_entries(endpoint, service, &route));
        rules.extend(entries.flat_map(|entry| entry.rules(&kit_ref.name, &|_| Vec::new())));
    }
    Ok(rules)
}

impl PolicySources {
    /// The sources that a new sandbox with this `sbx.toml` would have.
    pub fn shared(home: &Home, project: Option<&Path>) -> Result<Self> {
        let global = PolicyFile::load(&home.policy())?;
        let judge = |file| {
            anyhow::Ok(Trust::open(&Trust::path(home))?.judge(
                file,
                Project::load(file)?,
                &global.preset.clone().unwrap_or_default(),
            ))
        };
        let project = project.map(judge).transpose()?.unwrap_or_default();
        let mcp = Catalog::open(&Catalog::path(home))?;
        Ok(Self { project, global, mcp, org: OrgPolicy::of_this_host()?, ..Self::default() })
    }

    pub fn of(home: &Home, sandbox: &Sandbox, spec: &Spec) -> Result<Self> {
        Ok(Self {
            project_rules: project_rules::load(home, spec)?,
            own: PolicyFile::load(&sandbox.policy_path())?,
            ..Self::shared(home, spec.project.as_deref())?
        })
    }

    fn joined(&self) -> PolicyFile {
        let mut all = self.global.clone();
        all.join(self.project.rules());
        all.join(self.project_rules.clone());
        all.join(self.own.clone());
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

    pub fn intercepts_all_tls(&self) -> bool {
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

    pub(crate) fn is_offline(&self) -> bool {
        self.joined().packages.is_offline()
    }

    /// Whether there is no point in asking for this group: the rules allow it, deny it, or allow nothing unasked.
    pub(crate) fn settles(&self, group: &Target) -> bool {
        let is_named = self.joined().entries.iter().any(|entry| entry.network == *group && !entry.has_expired());
        is_named || self.preset().allows().contains(group) || !self.allows_agent()
    }

    /// `setup` is allowed while set-up commands run.
    pub fn policy(&self, spec: &Spec, registries: &Registries, setup: &[Target]) -> Result<Policy> {
        let (mut rules, models) = self.rules(spec, registries, setup)?;
        for (name, server) in spec.mcp_servers(&self.mcp) {
            for entry in server.entries().iter().filter(|entry| entry.effect == Effect::Deny || self.allows_agent()) {
                rules.extend(entry.rules(&format!("the MCP server {name}"), &|group| registries.of(group)));
            }
        }
        let mut policy = Policy::new(rules).under(&self.org);
        policy.packages = self.joined().packages;
        policy.models = models;
        policy.noise = noise(spec)?;
        policy.offline = spec.model_server.as_ref().filter(|_| self.is_offline()).map(|server| {
            let cached = Group::all().filter(|group| Ecosystem::of(*group).is_some()).flat_map(|it| registries.of(it));
            let cached = cached.filter_map(|url| Destination::of_host_url(&url)).collect();
            Offline { server: server.url.destination.clone(), cached }
        });
        Ok(policy)
    }

    /// All rules but those of MCP servers, and where the agent's model is.
    pub(crate) fn rules(
        &self,
        spec: &Spec,
        registries: &Registries,
        setup: &[Target],
    ) -> Result<(Vec<Rule>, Vec<ModelApi>)> {
        let all = self.joined();
        let mut rules = Vec::new();
        let mut models = Vec::new();
        let expand = |entry: &Entry, origin: &str| entry.rules(origin, &|group| registries.of(group));
        let preset = self.preset();
        let mut stacks = vec![(spec.kits.clone(), spec.mode())];
        if self.is_for_any_agent {
            let mode = Mode { auth: Some(Auth::Key), untrusted: false };
            stacks.extend(Kit::agents().map(|name| (KitStack::built_in(name), mode)));
        }
        let applies = |rule: &Rule| rule.effect == Effect::Deny || preset.allows_agent();
        let mut kits = Vec::new();
        for (stack, mode) in &stacks {
            kits.extend(stack.each()?.map(|(kit_ref, kit)| (&kit_ref.name, kit, *mode)));
        }
        for (name, kit, mode) in kits {
            let origin = if kit.is_agent() { agents_origin(name) } else { format!("the kit {name}") };
            let service = kit.service(mode.auth).map(Service::find).transpose()?;
            let route = service.map(|service| spec.route(service)).unwrap_or_default();
            rules.extend(kit.entries(mode).flat_map(|entry| expand(&entry, &origin)).filter(applies));
            for (endpoint, entry) in kit.endpoints(mode).flat_map(|endpoint| {
                kit_entries(endpoint, service, &route).into_iter().map(move |entry| (endpoint, entry))
            }) {
                rules.extend(expand(&entry, &origin).into_iter().filter(applies));
                let is_strict = mode.untrusted || all.refuse_fetching;
                models.extend(expand(&entry, &origin).into_iter().filter(|_| endpoint.model || endpoint.search).map(
                    |rule| ModelApi {
                        hosts: rule.hosts,
                        paths: rule.paths,
                        is_strict,
                        is_search: endpoint.search,
                        fetching: kit.fetching.clone(),
                    },
                ));
            }
        }
        if let Some(server) = &spec.model_server {
            let kit = spec.kit()?;
            let own = super::model_server::rules(server, &kit);
            // The server downloads what a request links to, from wherever it is.
            let is_strict = spec.untrusted || all.refuse_fetching || self.is_offline();
            models.extend(own.iter().filter(|rule| rule.methods.contains(&Method::POST)).map(|rule| ModelApi {
                hosts: rule.hosts.clone(),
                paths: rule.paths.clone(),
                is_strict,
                is_search: false,
                fetching: kit.fetching.clone(),
            }));
            rules.extend(own);
        }
        let of_flags =
            spec.provenance.iter().flat_map(|it| &it.flags.tools).flat_map(|tool| {
                ToolRecipe::of(&tool.name).entries().into_iter().map(|entry| (tool.name.as_str(), entry))
            });
        for (name, entry) in self.project.tool_entries().into_iter().chain(of_flags) {
            rules.extend(expand(&entry, &format!("the tool {name}")).into_iter().filter(applies));
        }
        for (entries, origin) in [
            (&Entry::list(preset.allows(), &[], &[]), format!("preset {preset}").as_str()),
            (&self.global.entries, Rule::GLOBAL),
            (&self.project.rules().entries, "sbx.toml"),
            (&self.project_rules.entries, Rule::PROJECT),
            (&self.own.entries, Rule::OWN),
            (&Entry::list(setup, &[], &[]), "for set-up"),
        ] {
            rules.extend(entries.iter().filter(|entry| !entry.has_expired()).flat_map(|entry| expand(entry, origin)));
        }
        Ok((rules, models))
    }
}

/// The rules that a sandbox has now, and the preset that they start from.
pub fn policy_of(ctx: &Context<'_>, sandbox: &Sandbox) -> Result<(Policy, Preset)> {
    let spec = sandbox.spec()?;
    let sources = PolicySources::of(&ctx.home, sandbox, &spec).map_err(|error| {
        if sandbox.is_running() { error.context(format!("{} keeps its old rules", sandbox.name)) } else { error }
    })?;
    Ok((sources.policy(&spec, &ctx.registries_of(sandbox)?, &[])?, sources.preset()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::create;
    use proptest::prelude::*;
    use sbx_base::progress::Silent;
    use sbx_base::versioned_file::Format;
    use sbx_policy::Request;
    use std::fs;

    const HOST: &str = r"(\*\*|\*\.test|[ab]\.test|a\.test:80|b\.test:443)";
    const PRESET: &str = "|deny-all|agent-only|balanced|allow-all";

    fn hosts() -> impl Strategy<Value = Vec<String>> {
        prop::collection::vec(HOST, 0..2)
    }

    fn setting(key: &str, value: &str) -> String {
        if value.is_empty() { String::new() } else { format!("{key} = {value:?}\n") }
    }

    /// Whether a proxy with this access carries a request over plain HTTP. The host leads to a server on loopback.
    async fn carries(mut access: sbx_proxy::Access, method: &str, host: &str, target: &str) -> bool {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        access.host_overrides =
            vec![sbx_net::HostOverride { host: host.parse().unwrap(), to: server.local_addr().unwrap() }];
        let proxy = sbx_proxy::Proxy::fixed(
            access,
            sbx_proxy::CertAuthority::temporary().unwrap(),
            &sbx_net::HostNetwork::direct(&[]),
        )
        .unwrap();
        let (mut guest, stream) = tokio::io::duplex(1 << 16);
        tokio::spawn(proxy.serve_connection(stream));
        sbx_protocol::send(&mut guest, &sbx_protocol::GuestRequest::Connect { host: host.into(), port: 80 })
            .await
            .unwrap();
        guest.write_all(format!("{method} {target} HTTP/1.1\r\nhost: {host}\r\n\r\n").as_bytes()).await.unwrap();
        let mut status = [0; 12];
        tokio::select! {
            _ = server.accept() => true,
            _ = guest.read_exact(&mut status) => {
                assert_eq!(&status, b"HTTP/1.1 403");
                false
            }
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(60))]
        #[test]
        fn what_check_says_of_a_new_sandbox_is_what_its_proxy_does(
            (default_hosts, allowed, denied) in (PRESET, hosts(), hosts()),
            (global, rules) in (PRESET, prop::collection::vec(("allow|deny", HOST, "GET|POST", "/x|/\\*\\*"), 0..3)),
            denied_by_project in hosts(),
            (method, host, target) in ("GET|POST", r"[ab]\.test", "/x|/y"),
        ) {
            let root = tempfile::tempdir().unwrap();
            let home = Home::under(&root.path().join("home"));
            let folder = root.path().join("project");
            [&home.config, &folder].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
            let config = format!("{}allow_network = {allowed:?}\ndeny_network = {denied:?}\n", setting("policy", &default_hosts));
            fs::write(home.config.join("config.toml"), config).unwrap();
            fs::write(home.policy(), setting("preset", &global)).unwrap();
            for (effect, host, method, path) in &rules {
                let methods = vec![method.parse().unwrap()];
                let paths = vec![path.parse().unwrap()];
                let entry = Entry { methods, paths, ..Entry::new(effect.parse().unwrap(), host.parse().unwrap()) };
                PolicyFile::add(&home.policy(), &[entry]).unwrap();
            }
            fs::write(folder.join("sbx.toml"), format!("deny_network = {denied_by_project:?}\n")).unwrap();
            let env = Default::default();
            let ctx = Context::at(home.clone(), &env, &Silent).unwrap();
            let request = Request::new(&Destination::parse(&host, 80).unwrap(), &method, &target);
            let said = create::policy_of_new(&ctx, Some(&folder)).unwrap().explain_request(&request);

            let sandbox = Sandbox { name: "new".parse().unwrap(), folder: root.path().join("new") };
            let (create::plan::Plan { spec, rules, .. }, _) = create::plan::Plan::without_flags(&ctx, Some(&folder)).unwrap();
            fs::create_dir_all(sandbox.image().0).unwrap();
            let manifest = sbx_image::Manifest { id: String::new(), arch: ctx.arch(), registries: Registries::default(), image: None, versions: Default::default(), env: Default::default() };
            manifest.save(&sandbox.image().manifest_path()).unwrap();
            spec.save(&sandbox.spec_path()).unwrap();
            rules.merge_into(&sandbox.policy_path()).unwrap();
            let live = crate::supervisor::settings::LiveSettings::new(home, sandbox, Registries::default(), Default::default()).unwrap();
            let carrying = carries((*live.access()).clone(), &method, &host, &target);
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            prop_assert_eq!(said.is_ok(), runtime.block_on(carrying), "{:?}", said);
        }
    }

    #[test]
    fn settings_behind_a_link_that_leads_nowhere_are_an_error() {
        let root = tempfile::tempdir().unwrap();
        let home = Home::under(&root.path().join("home"));
        let fails = || {
            let policy =
                Context::at(home.clone(), &Default::default(), &Silent).and_then(|it| create::policy_of_new(&it, None));
            policy.is_err_and(|error| sbx_base::error::causes(&error).contains("does not exist"))
        };
        assert!(!fails());
        fs::create_dir_all(&home.state).unwrap();
        for link in [home.config.clone(), home.policy(), home.config.join("config.toml"), Catalog::path(&home)] {
            std::os::unix::fs::symlink("moved", &link).unwrap();
            assert!(fails(), "{link:?}");
            fs::remove_file(link).unwrap();
            fs::create_dir_all(&home.config).unwrap();
        }
    }

    #[test]
    fn a_projects_preset_outranks_the_sandboxs_only_if_it_is_narrower() {
        for (own, in_force) in [("allow-all", "agent-only"), ("deny-all", "deny-all")] {
            let mut sources = PolicySources::default();
            sources.project.narrowing.preset = Some("agent-only".parse().unwrap());
            sources.own.preset = Some(own.parse().unwrap());
            assert_eq!(sources.preset().to_string(), in_force);
        }
    }
}
