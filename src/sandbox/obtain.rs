//! Finds the sandbox that `run` or `create` means, or makes it.

use super::env::{self, Variables};
use super::prepare::Prepared;
use super::store::Locked;
use super::{Environment, Name, Purpose, Sandbox, Spec, access};
use crate::error::hinted;
use crate::image::sparse;
use crate::kit::{Auth, Kit};
use crate::policy::{Effect, Entry, PolicyFile, Target};
use crate::proxy::Redirect;
use crate::registry::Registries;
use crate::size::Size;
use crate::stored::Format;
use crate::vm::{self, HostMachine};
use crate::workspace::{self, Share};
use anyhow::Result;
use std::fs::File;
use std::time::SystemTime;

/// What the user typed.
pub struct Wishes {
    /// A kit, or a sandbox's name.
    pub agent: String,
    pub paths: Vec<String>,
    pub name: Option<Name>,
    pub ephemeral: bool,
    pub env: Variables,
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub auth: Option<Auth>,
    pub allow: Vec<Target>,
    pub deny: Vec<Target>,
    pub add_host: Vec<Redirect>,
}

/// A running sandbox.
pub struct Obtained {
    pub sandbox: Sandbox,
    pub spec: Spec,
    /// For the agent's process only.
    pub tokens: Variables,
    /// Present if this process made an ephemeral sandbox, which then lasts at least as long as this does.
    pub owner: Option<File>,
}

fn entries(allow: &[Target], deny: &[Target]) -> Vec<Entry> {
    let with = |effect, targets: &[Target]| {
        targets.iter().map(|target| Entry::new(effect, target.clone())).collect::<Vec<_>>()
    };
    [with(Effect::Allow, allow), with(Effect::Deny, deny)].concat()
}

impl Environment<'_> {
    /// Checks all that can be checked before anything is downloaded, made or booted.
    pub fn obtain(&self, mut wishes: Wishes, purpose: Purpose) -> Result<Obtained> {
        self.store.sweep();
        if Kit::find(&wishes.agent).is_err()
            && wishes.name.is_none()
            && let Some(sandbox) = wishes.agent.parse().ok().and_then(|name| self.store.find(&name))
        {
            (wishes.agent, wishes.name) = (sandbox.spec()?.agent, Some(sandbox.name));
        }
        let kit = Kit::find(&wishes.agent)?;
        let is_named = wishes.name.as_ref().is_some_and(|name| self.store.find(name).is_some());
        wishes.ephemeral |= self.config.rm && !is_named;
        let shares = workspace::parse_all(&if wishes.paths.is_empty() && !is_named {
            vec![".".into()]
        } else {
            wishes.paths.clone()
        })?;
        shares.iter().try_for_each(|share| share.check(&self.home))?;
        access::policy(&self.home, None, &Registries::default())?;

        let mut draft = None;
        let (obtained, is_new) = loop {
            let existing = self.existing(&wishes, &shares)?;
            if existing.is_none() && draft.is_none() {
                draft = Some((self.draft(&wishes, &shares, purpose)?, self.prepare(&kit)?));
            }
            let locked = self.store.lock()?;
            // Another command may have made or removed it meanwhile.
            match (self.existing(&wishes, &shares)?, draft.take()) {
                (Some(sandbox), _) => break (self.update(sandbox, &wishes, &shares, purpose)?, false),
                (None, Some(((spec, tokens), prepared))) => {
                    break (self.create(&locked, &wishes, spec, tokens, &prepared)?, true);
                }
                (None, None) => {}
            }
        };
        let started = self.start_for(&obtained.sandbox, obtained.owner.is_some() && purpose != Purpose::Create);
        if started.is_err() && is_new {
            let _ = self.store.remove(&obtained.sandbox);
        }
        started.map(|()| obtained)
    }

    fn existing(&self, wishes: &Wishes, shares: &[Share]) -> Result<Option<Sandbox>> {
        if let Some(name) = &wishes.name {
            return match self.store.find(name) {
                Some(_) if wishes.ephemeral => {
                    Err(hinted(format!("--rm makes a fresh sandbox, but {name} exists"), "another --name"))
                }
                found => Ok(found),
            };
        }
        let Some(first) = shares.first().filter(|_| !wishes.ephemeral) else { return Ok(None) };
        let (usual, mut candidates) = (Name::derive(&wishes.agent, &first.host), Vec::new());
        for sandbox in self.store.list()? {
            match sandbox.spec() {
                Ok(spec) if spec.ephemeral || spec.agent != wishes.agent => {}
                Ok(spec) if spec.workspaces.first().is_some_and(|share| share.host == first.host) => {
                    candidates.push((spec.created, sandbox))
                }
                // It is most likely the one that is meant, and a new one would hide the damage.
                Err(error) if sandbox.name == usual && sandbox.folder.exists() => return Err(error),
                _ => {}
            }
        }
        Ok(candidates
            .into_iter()
            .max_by_key(|(created, sandbox)| (sandbox.name == usual, created.clone()))
            .map(|(_, sandbox)| sandbox))
    }

    fn draft(&self, wishes: &Wishes, shares: &[Share], purpose: Purpose) -> Result<(Spec, Variables)> {
        let (config, usual) = (&self.config, HostMachine::this_one().default_guest());
        let mut spec = Spec {
            agent: wishes.agent.clone(),
            created: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            workspaces: shares.into(),
            cpus: config.cpus.unwrap_or(usual.cpus),
            memory: config.memory.unwrap_or(usual.memory),
            backend: self.default_backend(),
            auth: None,
            env: env::collect(&config.env_file, &config.env)?,
            add_host: config.add_host.clone(),
            ephemeral: wishes.ephemeral,
        };
        self.apply(&mut spec, wishes)?;
        spec.backend.plan(vm::check_kvm)?;
        let tokens = self.settle_auth(&mut spec, None, wishes.auth.or(config.auth), purpose)?;
        Ok((spec, tokens))
    }

    fn apply(&self, spec: &mut Spec, wishes: &Wishes) -> Result<()> {
        spec.cpus = wishes.cpus.unwrap_or(spec.cpus);
        spec.memory = Size::mib(wishes.memory.unwrap_or(spec.memory).as_mib());
        spec.backend = self.backend.get().unwrap_or(spec.backend);
        spec.env.extend(wishes.env.clone());
        for redirect in &wishes.add_host {
            spec.add_host.retain(|earlier| earlier.host != redirect.host);
            spec.add_host.push(redirect.clone());
        }
        HostMachine::this_one().check_guest(spec.size())
    }

    fn create(
        &self,
        locked: &Locked<'_>,
        wishes: &Wishes,
        spec: Spec,
        tokens: Variables,
        prepared: &Prepared,
    ) -> Result<Obtained> {
        let usual = Name::derive(&spec.agent, spec.workspaces.first().map_or("", |share| &share.host));
        let mut name = wishes.name.clone().unwrap_or(usual.clone());
        for number in 2.. {
            if self.store.find(&name).is_none() && !(spec.ephemeral && wishes.name.is_none() && name == usual) {
                break;
            }
            name = usual.with_suffix(if spec.ephemeral { crate::random::hex::<3>()? } else { number.to_string() });
        }
        let rules =
            [entries(&self.config.allow_network, &self.config.deny_network), entries(&wishes.allow, &wishes.deny)]
                .concat();
        let (sandbox, owner) = locked.add(&name, |sandbox| {
            prepared.base.link_into(&sandbox.image(), &prepared.layer)?;
            sparse::copy(&prepared.base.blank(), &sandbox.disk())?;
            spec.save(&sandbox.spec_path())?;
            if !rules.is_empty() {
                PolicyFile::add(&sandbox.policy_path(), &rules)?;
            }
            let owner = spec.ephemeral.then(|| File::create(sandbox.owner_path())).transpose()?;
            owner.iter().try_for_each(File::lock)?;
            Ok(owner)
        })?;
        Ok(Obtained { sandbox, spec, tokens, owner })
    }

    /// Every wish takes effect, or none does.
    fn update(&self, sandbox: Sandbox, wishes: &Wishes, shares: &[Share], purpose: Purpose) -> Result<Obtained> {
        let (old, name) = (sandbox.spec()?, &sandbox.name);
        let folder = |shares: &[Share]| shares.first().map(|share| share.host.clone());
        if old.agent != wishes.agent || folder(shares).is_some_and(|wanted| Some(wanted) != folder(&old.workspaces)) {
            let message =
                format!("{name} is a {} sandbox for {}", old.agent, folder(&old.workspaces).unwrap_or_default());
            return Err(hinted(message, "another --name"));
        }
        let mut spec = old.clone();
        if !wishes.paths.is_empty() {
            spec.workspaces = shares.into();
        }
        self.apply(&mut spec, wishes)?;
        if sandbox.is_running()
            && let Some(difference) = self.fixed_difference(&sandbox, &old, &spec)
        {
            return Err(hinted(
                format!("{name} is running with {difference}"),
                format!("`sbx stop {name}`, then this command again"),
            ));
        }
        let stored = PolicyFile::load(&sandbox.policy_path())?.entries;
        if let Some(target) = wishes
            .allow
            .iter()
            .find(|&target| !wishes.deny.contains(target) && stored.contains(&Entry::new(Effect::Deny, target.clone())))
        {
            let hint = format!("sbx policy rm network --resource '{target}' --sandbox {name}");
            return Err(hinted(format!("{name} has a rule that denies {target}, and a deny always wins"), hint));
        }
        let tokens = self.settle_auth(&mut spec, Some(&sandbox), wishes.auth, purpose)?;
        // Rules first: if the rest fails, a deny is in force before any new host or key is.
        let rules = entries(&wishes.allow, &wishes.deny);
        if rules.iter().any(|rule| !stored.contains(rule)) {
            PolicyFile::add(&sandbox.policy_path(), &rules)?;
        }
        if spec != old {
            spec.save(&sandbox.spec_path())?;
        }
        Ok(Obtained { sandbox, spec, tokens, owner: None })
    }

    /// What differs among the things that only a boot can change.
    fn fixed_difference(&self, sandbox: &Sandbox, old: &Spec, new: &Spec) -> Option<String> {
        let paths = |spec: &Spec| spec.workspaces.iter().map(Share::to_string).collect::<Vec<_>>().join(" and ");
        let running = sandbox
            .run()
            .map(|run| run.backend)
            .filter(|kind| self.backend.get().is_some_and(|choice| !choice.admits(*kind)));
        [
            (old.cpus != new.cpus).then(|| format!("--cpus {}, not {}", old.cpus, new.cpus)),
            (old.memory != new.memory).then(|| format!("--memory {}, not {}", old.memory, new.memory)),
            (old.workspaces != new.workspaces).then(|| format!("{}, not {}", paths(old), paths(new))),
            running.map(|kind| format!("--backend {}", kind.name())),
        ]
        .into_iter()
        .flatten()
        .reduce(|all, next| format!("{all}; and {next}"))
    }
}
