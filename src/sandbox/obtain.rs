//! Finds the sandbox that `run` or `create` means, or makes it.

use super::access::Sources;
use super::cloning::Cloning;
use super::env::{self, Variables};
use super::prepare::Prepared;
use super::store::Locked;
use super::wishes::GuardWishes;
use super::{Environment, Name, Purpose, Sandbox, Spec, Wishes, check_disk_size};
use crate::error::hinted;
use crate::image::sparse;
use crate::kit::Kit;
use crate::moment::Moment;
use crate::policy::{Entry, PolicyFile};
use crate::project::{self, Standing, Trust};
use crate::protocol::DiskWork;
use crate::stored::Format;
use crate::vm::{self, HostMachine};
use crate::workspace::clone::Address;
use crate::workspace::{self, Share};
use anyhow::{Context, Result};
use std::fs::File;
use std::path::{Path, PathBuf};

/// A running sandbox.
pub struct Obtained {
    pub sandbox: Sandbox,
    pub spec: Spec,
    /// For the agent's process only.
    pub tokens: Variables,
    /// Present if this process made an ephemeral sandbox, which then lasts at least as long as this does.
    pub owner: Option<File>,
}

/// What the paths turned out to be. Both are empty if a sandbox was named and no path given.
pub(super) struct Places {
    pub address: Option<Address>,
    pub shares: Vec<Share>,
    /// The `sbx.toml` of the first, unless that is to be ignored.
    project: Option<PathBuf>,
}

impl Places {
    fn first(&self) -> Option<String> {
        self.address.as_ref().map(Address::to_string).or(self.shares.first().map(|share| share.host.clone()))
    }

    pub fn fit(&self, spec: &Spec) -> bool {
        self.first().is_none_or(|first| first == spec.subject())
    }

    fn usual_name(&self, agent: &str) -> Name {
        Name::derive(
            agent,
            &self.address.as_ref().map_or(self.first().unwrap_or_default(), |address| address.project().into()),
        )
    }
}

impl Environment<'_> {
    /// Checks all that can be checked before anything is downloaded, made or booted.
    pub fn obtain(&self, mut wishes: Wishes, purpose: Purpose) -> Result<Obtained> {
        self.store.sweep();
        let Some(snapshot) = wishes.snapshot.as_ref().map(|name| self.snapshots().get(name)).transpose()? else {
            return self.find_or_create(wishes, purpose, None);
        };
        let (agent, name) = (snapshot.spec()?.agent, wishes.name.clone());
        let free = (1..)
            .map(|number| Name::derive("", snapshot.name.as_str()).with_suffix(number))
            .find(|name| self.store.find(name).is_none());
        let (sandbox, owner) = self.sprout(&snapshot, &name.or(free).context("no name is free")?, wishes.ephemeral)?;
        (wishes.agent, wishes.name, wishes.ephemeral) =
            (if wishes.agent.is_empty() { agent } else { wishes.agent }, Some(sandbox.name.clone()), false);
        self.find_or_create(wishes, purpose, owner).inspect_err(|_| drop(self.store.remove(&sandbox)))
    }

    /// What a new sandbox is made of.
    fn ingredients(&self, kit: &Kit, template: Option<&Name>) -> Result<Prepared> {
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

    /// `owner` is given for an ephemeral sandbox that has just been made from a snapshot.
    fn find_or_create(&self, mut wishes: Wishes, purpose: Purpose, owner: Option<File>) -> Result<Obtained> {
        if Kit::find(&wishes.agent).is_err()
            && wishes.name.is_none()
            && let Some(sandbox) = wishes.agent.parse().ok().and_then(|name| self.store.find(&name))
        {
            (wishes.agent, wishes.name) = (sandbox.spec()?.agent, Some(sandbox.name));
        }
        let kit = Kit::find(&wishes.agent)?;
        let places = self.complete(&mut wishes)?;

        let mut draft = None;
        let (mut obtained, is_new) = loop {
            if self.existing(&wishes, &places)?.is_none() {
                let new = self.draft(&wishes, &places, purpose)?;
                let prepared = self.ingredients(&kit, new.0.template.as_ref())?;
                draft = Some((new, prepared));
            }
            let locked = self.store.lock()?;
            // Another command may have made or removed it meanwhile.
            match (self.existing(&wishes, &places)?, draft.take()) {
                (Some(sandbox), _) => break (self.amend(sandbox, &wishes, &places, purpose)?, false),
                (None, Some((draft, prepared))) => {
                    break (self.create(&locked, &wishes, &places, draft, &prepared)?, true);
                }
                (None, None) => {}
            }
        };
        obtained.owner = obtained.owner.or(owner);
        let started = self.start_for(&obtained.sandbox, obtained.owner.is_some() && purpose != Purpose::Create);
        if started.is_err() && is_new {
            let _ = self.store.remove(&obtained.sandbox);
        }
        started.and_then(|()| self.begin_run(&obtained.sandbox, &obtained.spec))?;
        for (_, port) in if obtained.spec.ports.is_empty() { Vec::new() } else { obtained.sandbox.ports()? } {
            self.progress.notice(&format!("port {} is at {}", port.guest, port.host));
        }
        if let Some(file) = &obtained.spec.project
            && let Some(waiting) = crate::text::some_of(self.project(Some(file))?.waiting, 8)
        {
            self.progress
                .notice(&format!("until you run `sbx trust`, this is ignored in {}: {waiting}", file.display()));
        }
        Ok(obtained)
    }

    /// What applies of this `sbx.toml`. It fails if that, or the rules of all sandboxes, cannot be read.
    pub(super) fn project(&self, file: Option<&Path>) -> Result<Standing> {
        let standing = Sources::shared(&self.home, file)?.project;
        file.map_or(Ok(()), |file| Trust::remember(&self.home, file, &standing)).map(|()| standing)
    }

    /// Fills in the user's defaults, unless the sandbox is named and so has its own.
    fn complete(&self, wishes: &mut Wishes) -> Result<Places> {
        let address = wishes
            .paths
            .first()
            .filter(|path| !Path::new(path).exists())
            .map(|path| Address::parse(path))
            .transpose()?
            .flatten();
        let mut paths = wishes.paths[usize::from(address.is_some())..].to_vec();
        let named =
            wishes.name.as_ref().and_then(|name| self.store.find(name)).map(|sandbox| sandbox.spec()).transpose()?;
        if named.is_none() {
            wishes.ephemeral |= self.config.rm && !wishes.is_detached;
            wishes.untrusted |= self.config.untrusted && wishes.clone != Some(false);
            paths.extend(wishes.paths.is_empty().then(|| ".".into()));
        }
        let first = paths
            .first()
            .filter(|_| address.is_none() && !wishes.untrusted)
            .map(|path| Share::parse(path))
            .transpose()?;
        let file = named
            .as_ref()
            .map_or(first.map(|first| project::locate(Path::new(&first.host))), |spec| spec.project.clone());
        let standing = self.project(file.as_deref())?;
        if named.is_none() {
            wishes.clone = wishes.clone.or(Some(self.config.clone || wishes.untrusted || standing.narrowing.clone));
        }
        if !paths.is_empty() {
            paths.extend(standing.widening.mounts);
        }
        if wishes.clone == Some(false) && (address.is_some() || wishes.wanted_ref.is_some() || wishes.include_changes) {
            return Err(hinted("an address, --ref and --include-changes are for a clone", "add --clone"));
        }
        if wishes.include_changes && (address.is_some() || wishes.wanted_ref.is_some()) {
            return Err(hinted("--include-changes is for the commit that you have checked out", "leave it out"));
        }
        let shares = workspace::parse_all(&paths)?;
        shares.iter().try_for_each(|share| share.check(&self.home))?;
        match wishes.denied_by(&PolicyFile::load(&self.home.policy())?.entries) {
            Some(target) => Err(hinted(
                format!("{target} is denied for all sandboxes, and a deny always wins"),
                format!("sbx policy rm network --resource '{target}'"),
            )),
            None => Ok(Places { address, shares, project: file }),
        }
    }

    fn existing(&self, wishes: &Wishes, places: &Places) -> Result<Option<Sandbox>> {
        match wishes.name.as_ref().map(|name| self.store.find(name)) {
            Some(Some(found)) if wishes.ephemeral => {
                return Err(hinted(format!("--rm makes a fresh sandbox, but {} exists", found.name), "another --name"));
            }
            Some(found) => return Ok(found),
            None if wishes.ephemeral => return Ok(None),
            None => {}
        }
        let (usual, mut candidates) = (places.usual_name(&wishes.agent), Vec::new());
        for sandbox in self.store.list()? {
            match sandbox.spec() {
                Ok(spec)
                    if spec.ephemeral
                        || (&spec.agent, Some(spec.clone.is_some()), spec.untrusted)
                            != (&wishes.agent, wishes.clone, wishes.untrusted) => {}
                Ok(spec) if places.fit(&spec) => candidates.push((spec.created, sandbox)),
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

    fn draft(&self, wishes: &Wishes, places: &Places, purpose: Purpose) -> Result<(Spec, Variables)> {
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

    fn create(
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
