//! Makes a new sandbox.

use super::find_or_create::{Places, RunningSandbox};
use super::options::GuardOptions;
use crate::build::kit_layers::BuildNetworkPolicy;
use crate::git::clone::Cloning;
use crate::model::env_vars::{self, Variables};
use crate::model::store::Locked;
use crate::project::Widening;
use crate::{CreateOptions, Environment, KitOptions, Purpose, Spec, check_disk_size, wished_rules};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::size::Size;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_host::sparse;
use sbx_image::{Base, oci};
use sbx_kit::{Auth, Kit, KitRef};
use sbx_net::HostOverride;
use sbx_policy::{Entry, PolicyFile};
use sbx_protocol::DiskWork;
use sbx_vmm::Resources;
use std::fs::File;
use std::path::PathBuf;

/// What a new sandbox is made from.
pub struct Prepared {
    base: Base,
    /// A template's. Otherwise the disk starts empty.
    pub(crate) disk: Option<PathBuf>,
}

impl Environment<'_> {
    /// The user's `rules` and `redirects`, with their rules for all sandboxes.
    pub fn bounds(&self, rules: &[Entry], redirects: &[HostOverride]) -> Result<BuildNetworkPolicy> {
        let (global, denied) =
            (PolicyFile::load(&self.home.policy())?.entries, Entry::list(&[], &[], &self.config.deny_network));
        let named = self.config.policy.as_ref().map(|name| PolicyFile::named(name, &self.home.config)).transpose()?;
        Ok(BuildNetworkPolicy {
            rules: [&global[..], &named.unwrap_or_default().entries, &denied, rules].concat(),
            redirects: redirects.into(),
        })
    }

    /// The kits and the image of a new sandbox: those of `config.toml`, then the project's, then those of the flags.
    pub fn usual_stack(&self, wishes: &KitOptions, project: &Widening) -> Result<(Vec<KitRef>, Option<oci::Source>)> {
        let mixins = [self.usual_mixins()?, project.kits.clone(), wishes.mixins.clone()].concat();
        let stack = self
            .stack(&KitOptions { mixins, ..wishes.clone() }, &[&self.config.kit_arg[..], &project.kit_args].concat())?;
        let of_kit = Kit::fold(&stack)?.image.map(|image| image.parse()).transpose()?;
        Ok((stack, wishes.image.clone().or(of_kit).or(project.image.clone()).or(self.config.image.clone())))
    }

    pub(crate) fn ingredients(&self, spec: &Spec, wishes: &CreateOptions) -> Result<Prepared> {
        let Some(template) = spec.template.as_ref().map(|name| self.templates().get(name)).transpose()? else {
            let rules = [self.project(spec.project.as_deref())?.rules().entries, wishes.rules.entries.clone()].concat();
            let base = self.prepare(&spec.kits, spec.image.as_ref(), &self.bounds(&rules, &spec.add_host)?)?;
            return Ok(Prepared { base, disk: None });
        };
        let label = template.label()?;
        for (name, recipe) in spec.recipes()? {
            let (template, had) = (&template.name, label.kits.get(&name));
            if had.is_none() && name != label.agent {
                return Err(hinted(
                    format!("the template {template} has {}, and not {name}", label.agent),
                    format!("a template that was saved from a sandbox with {name}"),
                ));
            } else if had.is_some_and(|had| *had != recipe) {
                self.progress
                    .notice(&format!("the template {template} has another version of {name}, and that is used"));
            }
        }
        Ok(Prepared { base: template.image(), disk: Some(template.disk()) })
    }

    /// What the user should know about the kits and the image of a new sandbox.
    fn remark(&self, spec: &Spec, kit: &Kit) {
        if spec.untrusted && kit.foreign.is_trusting {
            self.progress
                .notice(&format!("{} may still run the hooks and MCP servers that the workspace names", spec.agent));
        }
        let folder = spec.workspaces.first().filter(|_| spec.image.is_none() && spec.template.is_none());
        if let Some(image) = folder.and_then(|share| oci::devcontainer_image(share.host.as_ref())) {
            let flag = shlex::try_quote(&image).unwrap_or_default();
            self.progress
                .notice(&format!("devcontainer.json names an image; to use it, make a sandbox with --image {flag}"));
        }
    }

    /// What the settings and the flags come to. It says nothing, and looks at neither credentials nor workspaces.
    fn outline(&self, wishes: &CreateOptions, places: &Places) -> Result<Spec> {
        let (config, usual, wanted) = (&self.config, Resources::this_one().default_guest(), wishes.wanted_ref.clone());
        let clone = match (&places.address, places.shares.first().filter(|_| wishes.clone == Some(true))) {
            (Some(address), _) => Some(Cloning::of_address(address.clone(), wanted)?),
            (None, Some(folder)) => {
                Some(Cloning::of_folder(folder, wanted, wishes.include_changes || config.include_changes, &self.home)?)
            }
            (None, None) => None,
        };
        let standing = self.project(places.project.as_deref())?;
        let wide = &standing.widening;
        // The user's usual variables may well hold secrets.
        let mut env =
            if wishes.untrusted { Variables::new() } else { env_vars::collect(&config.env_file, &config.env)? };
        env.extend(env_vars::collect(&[], &wide.env)?);
        let (kits, image) = self.usual_stack(&wishes.kits, wide)?;
        let (kit, host) = (Kit::fold(&kits)?, Resources::this_one());
        let secrets = wishes.portion.as_ref().map(|portion| portion.secrets.clone());
        let mut spec = Spec {
            agent: wishes.agent.clone(),
            kits,
            image,
            mcp: self.select_mcp(&wishes.mcp)?.or(self.select_mcp(&config.mcp)?),
            id: sbx_base::random::hex::<16>()?,
            limits: crate::Limits {
                timeout: config.timeout,
                idle: config.idle,
                max_write: config.max_write,
                max_upload: config.max_upload,
            },
            labels: Default::default(),
            template: wishes.template.clone().or(config
                .template
                .as_deref()
                .filter(|_| wishes.kits.image.is_none())
                .map(str::parse)
                .transpose()?),
            created: Timestamp::now().to_string(),
            workspaces: places.shares.clone(),
            clone,
            outer_git: None,
            guard: GuardOptions::usual(config, &standing)?,
            cpus: wide.cpus.or(config.cpus).unwrap_or(usual.cpus.max(kit.cpus.unwrap_or(0).min(host.cpus))),
            memory: wide
                .memory
                .or(config.memory)
                .unwrap_or(usual.memory.max(kit.memory.unwrap_or(usual.memory).min(Size(host.memory.0 / 2)))),
            backend: self.default_backend(),
            auth: None,
            env,
            add_host: config.add_host.clone(),
            routes: Default::default(),
            exported_keys: secrets.clone().unwrap_or_default(),
            secrets,
            ports: Vec::new(),
            ssh_agent: config.ssh_agent && !wishes.untrusted,
            untrusted: wishes.untrusted,
            project: places.project.clone(),
            setup: wide.setup.clone(),
            ephemeral: wishes.ephemeral,
        };
        wishes.apply(&mut spec)?;
        spec.publish(&[&config.publish[..], &wide.publish].concat())?;
        let unpublished = kit.ports.iter().filter(|port| !spec.ports.iter().any(|known| known.guest == **port));
        spec.publish(&unpublished.map(|port| port.to_string().parse()).collect::<Result<Vec<_>>>()?)?;
        Ok(spec)
    }

    /// That of a shell, with this `sbx.toml` and no flags.
    pub(crate) fn usual_spec(&self, project: Option<PathBuf>) -> Result<Spec> {
        let mut wishes = CreateOptions { agent: "shell".into(), ..CreateOptions::default() };
        wishes.kits.set_agent("shell")?;
        self.outline(&wishes, &Places { address: None, shares: Vec::new(), project })
    }

    pub(crate) fn draft(&self, wishes: &CreateOptions, places: &Places, purpose: Purpose) -> Result<(Spec, Variables)> {
        let mut spec = self.outline(wishes, places)?;
        self.remark(&spec, &spec.kit()?);
        let usual_rules = self.usual_rules(&spec)?.entries;
        spec.backend.plan(sbx_vmm::check_kvm)?;
        let usual_auth = self.config.auth.filter(|auth| !(spec.untrusted && *auth == Auth::Login));
        let tokens = self.settle_auth(&mut spec, None, wishes.auth.or(usual_auth), purpose)?;
        spec.name_services(&[&usual_rules[..], &wishes.rules.entries].concat());
        self.look_at_shares(&mut spec, None);
        Ok((spec, tokens))
    }

    /// Those that a new sandbox has before its flags are taken into account.
    pub(crate) fn usual_rules(&self, spec: &Spec) -> Result<PolicyFile> {
        let (config, pushes) = (&self.config, if spec.untrusted { &[][..] } else { &self.config.allow_push });
        let mut rules = wished_rules(
            config.policy.as_deref(),
            &self.home.config,
            &config.allow_network,
            pushes,
            &config.deny_network,
        )?;
        rules.entries.extend(spec.clone.as_ref().map(Cloning::rules).transpose()?.unwrap_or_default());
        Ok(rules)
    }

    pub(crate) fn create(
        &self,
        locked: &Locked<'_>,
        wishes: &CreateOptions,
        places: &Places,
        (spec, tokens): (Spec, Variables),
        prepared: &Prepared,
    ) -> Result<RunningSandbox> {
        let usual = places.usual_name(&spec.agent);
        let mut name = wishes.name.clone().unwrap_or(usual.clone());
        for number in 2.. {
            if self.store.find(&name).is_none() && !(spec.ephemeral && wishes.name.is_none() && name == usual) {
                break;
            }
            name = usual.with_suffix(if spec.ephemeral { sbx_base::random::hex::<3>()? } else { number.to_string() });
        }
        let mut rules = self.usual_rules(&spec)?;
        rules.join(wishes.rules.clone());
        let (sandbox, owner) = locked.add(&name, |sandbox| {
            prepared.base.link_into(&sandbox.image(), &prepared.base.layer())?;
            let (start, size) = (
                prepared.disk.clone().unwrap_or(prepared.base.blank()),
                wishes.disk.or(self.config.disk).map(check_disk_size).transpose()?,
            );
            match size {
                None if prepared.disk.is_none() => {
                    File::create(sandbox.disk())?.set_len(start.metadata()?.len())?;
                    std::fs::write(sandbox.unused_mark(), "")?;
                }
                Some(size) if prepared.disk.is_none() && size.0 < start.metadata()?.len() => {
                    File::create(sandbox.disk())?.set_len(size.0)?;
                    sandbox.set_disk_work(Some(DiskWork::Format))?;
                }
                _ => sparse::copy(&start, &sandbox.disk())
                    .and_then(|()| size.map_or(Ok(()), |size| sandbox.grow_disk(size)))?,
            }
            spec.save(&sandbox.spec_path())?;
            if let Some((server, ttl)) = wishes.portion.as_ref().and_then(|portion| portion.lease.as_ref()) {
                sandbox.set_lease(&crate::Lease::from_now(server, *ttl))?;
            }
            rules.merge_into(&sandbox.policy_path())?;
            spec.ephemeral.then(|| sandbox.own()).transpose()
        })?;
        let event = Event::new(Kind::Lifecycle, "create")
            .with("id", &spec.id)
            .with("agent", &spec.agent)
            .with("for", spec.subject());
        self.store.note(&name, event.with("template", &spec.template));
        Ok(RunningSandbox { sandbox, spec, tokens, owner })
    }
}
