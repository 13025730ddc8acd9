//! Makes a new sandbox.

use super::cloning::Cloning;
use super::env::{self, Variables};
use super::obtain::{Obtained, Places};
use super::prepare::Prepared;
use super::store::Locked;
use super::wishes::GuardWishes;
use super::{Environment, Name, Purpose, Spec, Wishes, check_disk_size};
use crate::error::hinted;
use crate::image::sparse;
use crate::kit::Kit;
use crate::moment::Moment;
use crate::policy::{Entry, PolicyFile};
use crate::protocol::DiskWork;
use crate::stored::Format;
use crate::vm::{self, HostMachine};
use anyhow::Result;
use std::fs::File;

impl Environment<'_> {
    /// What a new sandbox is made of.
    pub(super) fn ingredients(&self, kit: &Kit, template: Option<&Name>) -> Result<Prepared> {
        let Some(template) = template.map(|name| self.templates().get(name)).transpose()? else {
            return self.prepare(kit);
        };
        match template.label()?.agent {
            agent if agent != kit.name && kit.install.is_some() => Err(hinted(
                format!("the template {} has {agent}, and not {}", template.name, kit.name),
                format!("a template that was saved from a {} sandbox", kit.name),
            )),
            _ => Ok(Prepared { layer: template.image().layer(), base: template.image(), disk: Some(template.disk()) }),
        }
    }

    pub(super) fn draft(&self, wishes: &Wishes, places: &Places, purpose: Purpose) -> Result<(Spec, Variables)> {
        let (config, usual, wanted) =
            (&self.config, HostMachine::this_one().default_guest(), wishes.wanted_ref.clone());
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
        let mut env = if wishes.untrusted { Variables::new() } else { env::collect(&config.env_file, &config.env)? };
        env.extend(env::collect(&[], &wide.env)?);
        let mut spec = Spec {
            agent: wishes.agent.clone(),
            id: crate::random::hex::<16>()?,
            limits: super::Limits {
                timeout: config.timeout,
                idle: config.idle,
                max_write: config.max_write,
                max_upload: config.max_upload,
            },
            labels: Default::default(),
            template: wishes.template.clone().or(config.template.as_deref().map(str::parse).transpose()?),
            created: Moment::now().to_string(),
            workspaces: places.shares.clone(),
            clone,
            outer_git: None,
            guard: GuardWishes::usual(config, &standing)?,
            cpus: wide.cpus.or(config.cpus).unwrap_or(usual.cpus),
            memory: wide.memory.or(config.memory).unwrap_or(usual.memory),
            backend: self.default_backend(),
            auth: None,
            env,
            add_host: config.add_host.clone(),
            routes: Default::default(),
            exported_keys: Default::default(),
            ports: Vec::new(),
            ssh_agent: config.ssh_agent && !wishes.untrusted,
            untrusted: wishes.untrusted,
            project: places.project.clone(),
            setup: wide.setup.clone(),
            ephemeral: wishes.ephemeral,
        };
        wishes.apply(&mut spec)?;
        spec.publish(&[&config.publish[..], &wide.publish].concat())?;
        let usual_rules = self.usual_rules(&spec)?.entries;
        spec.backend.plan(vm::check_kvm)?;
        let tokens = self.settle_auth(&mut spec, None, wishes.auth.or(config.auth), purpose)?;
        spec.name_services(&[&usual_rules[..], &wishes.rules.entries].concat());
        self.look_at_shares(&mut spec, None);
        Ok((spec, tokens))
    }

    /// Those that a new sandbox has before its flags are taken into account.
    fn usual_rules(&self, spec: &Spec) -> Result<PolicyFile> {
        let (config, pushes) = (&self.config, if spec.untrusted { &[][..] } else { &self.config.allow_push });
        let mut rules = config
            .policy
            .as_ref()
            .map(|name| PolicyFile::named(name, &self.home.config))
            .transpose()?
            .unwrap_or_default();
        rules.entries.extend(Entry::list(&config.allow_network, pushes, &config.deny_network));
        rules.entries.extend(spec.clone.as_ref().map(Cloning::rules).transpose()?.unwrap_or_default());
        Ok(rules)
    }

    pub(super) fn create(
        &self,
        locked: &Locked<'_>,
        wishes: &Wishes,
        places: &Places,
        (spec, tokens): (Spec, Variables),
        prepared: &Prepared,
    ) -> Result<Obtained> {
        let usual = places.usual_name(&spec.agent);
        let mut name = wishes.name.clone().unwrap_or(usual.clone());
        for number in 2.. {
            if self.store.find(&name).is_none() && !(spec.ephemeral && wishes.name.is_none() && name == usual) {
                break;
            }
            name = usual.with_suffix(if spec.ephemeral { crate::random::hex::<3>()? } else { number.to_string() });
        }
        let mut rules = self.usual_rules(&spec)?;
        rules.join(wishes.rules.clone());
        let (sandbox, owner) = locked.add(&name, |sandbox| {
            prepared.base.link_into(&sandbox.image(), &prepared.layer)?;
            let (start, size) = (
                prepared.disk.clone().unwrap_or(prepared.base.blank()),
                wishes.disk.or(self.config.disk).map(check_disk_size).transpose()?,
            );
            match size {
                None if prepared.disk.is_none() => {
                    sparse::copy(&start, &sandbox.disk()).and(Ok(std::fs::write(sandbox.unused_mark(), "")?))?
                }
                Some(size) if prepared.disk.is_none() && size.0 < start.metadata()?.len() => {
                    File::create(sandbox.disk())?.set_len(size.0)?;
                    sandbox.set_disk_work(Some(DiskWork::Format))?;
                }
                _ => sparse::copy(&start, &sandbox.disk())
                    .and_then(|()| size.map_or(Ok(()), |size| sandbox.grow_disk(size)))?,
            }
            spec.save(&sandbox.spec_path())?;
            rules.merge_into(&sandbox.policy_path())?;
            spec.ephemeral.then(|| sandbox.own()).transpose()
        })?;
        Ok(Obtained { sandbox, spec, tokens, owner })
    }
}
