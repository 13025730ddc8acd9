//! Finds the sandbox that `run` or `create` means, or has one made.

use crate::access::effective_policy::Sources;
use crate::model::env_vars::Variables;
use crate::project::{self, EffectiveProject, Trust};
use crate::{CreateOptions, Environment, Name, Purpose, Sandbox, Spec};
use anyhow::{Context, Result};
use sbx_base::error::{Report, hinted};
use sbx_base::size::Size;
use sbx_kit::Kit;
use sbx_policy::PolicyFile;
use sbx_workspace::Share;
use sbx_workspace::clone::Address;
use std::fs::File;
use std::path::{Path, PathBuf};

/// A running sandbox.
pub struct RunningSandbox {
    pub sandbox: Sandbox,
    pub spec: Spec,
    /// For the agent's process only.
    pub tokens: Variables,
    /// Present if this process made an ephemeral sandbox, which then lasts at least as long as this does.
    pub owner: Option<File>,
}

/// What the paths turned out to be. Both are empty if a sandbox was named and no path given.
pub(crate) struct Places {
    pub address: Option<Address>,
    pub shares: Vec<Share>,
    /// The `sbx.toml` of the first, unless that is to be ignored.
    pub project: Option<PathBuf>,
}

impl Places {
    fn first(&self) -> Option<String> {
        self.address.as_ref().map(Address::to_string).or(self.shares.first().map(|share| share.host.clone()))
    }

    pub fn fit(&self, spec: &Spec) -> bool {
        self.first().is_none_or(|first| first == spec.subject())
    }

    pub fn usual_name(&self, agent: &str) -> Name {
        Name::derive(
            agent,
            &self.address.as_ref().map_or(self.first().unwrap_or_default(), |address| address.project().into()),
        )
    }
}

impl Environment<'_> {
    /// Checks all that can be checked before anything is downloaded, made or booted.
    pub fn obtain(&self, mut wishes: CreateOptions, purpose: Purpose) -> Result<RunningSandbox> {
        self.store.sweep();
        let Some(snapshot) = wishes.snapshot.as_ref().map(|name| self.snapshots().get(name)).transpose()? else {
            return self.find_or_create(wishes, purpose, None);
        };
        let (agent, name) = (snapshot.spec()?.agent, wishes.name.clone());
        let free = (1..)
            .map(|number| Name::derive("", snapshot.name.as_str()).with_suffix(number))
            .find(|name| self.store.find(name).is_none());
        let name = name.or(free).context("no name is free")?;
        let (sandbox, owner) = self.sprout(&snapshot, &name, wishes.ephemeral, None)?;
        (wishes.agent, wishes.name, wishes.ephemeral) =
            (if wishes.agent.is_empty() { agent } else { wishes.agent }, Some(sandbox.name.clone()), false);
        let obtained = self.relink_copy(&sandbox).and_then(|()| self.find_or_create(wishes, purpose, owner));
        obtained.inspect_err(|_| drop(self.store.remove(&sandbox)))
    }

    /// `owner` is given for an ephemeral sandbox that has just been made from a snapshot.
    fn find_or_create(
        &self,
        mut wishes: CreateOptions,
        purpose: Purpose,
        owner: Option<File>,
    ) -> Result<RunningSandbox> {
        if !Kit::names().any(|name| name == wishes.agent)
            && wishes.name.is_none()
            && let Some(sandbox) = wishes.agent.parse().ok().and_then(|name| self.store.find(&name))
        {
            (wishes.agent, wishes.name) = (String::new(), Some(sandbox.name));
        }
        let named =
            wishes.name.as_ref().and_then(|name| self.store.find(name)).map(|sandbox| sandbox.spec()).transpose()?;
        wishes.agent = match named {
            Some(spec) if wishes.agent.is_empty() || wishes.agent == spec.agent => spec.agent,
            _ => {
                let reference = wishes.kits.set_agent(&wishes.agent)?;
                self.look_up(&reference, false)?.0.name
            }
        };
        let places = self.complete(&mut wishes)?;

        let mut draft = None;
        let (mut obtained, is_new) = loop {
            if self.existing(&wishes, &places)?.is_none() {
                let new = self.draft(&wishes, &places, purpose)?;
                self.check_ceiling(None, &new.0, wishes.disk.or(self.config.disk).unwrap_or(Size(0)), None)?;
                let prepared = self.ingredients(&new.0, &wishes)?;
                self.make_room_for_new(prepared.disk.as_deref())?;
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
        if is_new {
            self.point_out_predecessors(&obtained.spec);
        }
        obtained.sandbox.stop_if_outdated(self.progress)?;
        let started = self.start_for(&obtained.sandbox, obtained.owner.is_some() && purpose != Purpose::Create);
        if started.is_err() && is_new {
            let _ = self.store.remove(&obtained.sandbox);
        }
        started?;
        let RunningSandbox { sandbox, spec, .. } = &obtained;
        self.restart_for(sandbox, || self.begin_run(sandbox, spec))?;
        if let Err(error) = self.restart_for(sandbox, || self.bring_personal(sandbox, spec)) {
            let Report { message, hint } = (&error).into();
            let hint = hint.map(|hint| format!("; try {hint}")).unwrap_or_default();
            self.progress.notice(&format!("your personal files were not copied: {message}{hint}"));
        }
        for (_, port) in if obtained.spec.ports.is_empty() { Vec::new() } else { obtained.sandbox.ports()? } {
            self.progress.notice(&format!("port {} is at {}", port.guest, port.host));
        }
        if let Some(file) = &obtained.spec.project
            && let Some(waiting) = sbx_base::text::some_of(self.project(Some(file))?.waiting, 8)
        {
            self.progress
                .notice(&format!("until you run `sbx trust`, this is ignored in {}: {waiting}", file.display()));
        }
        Ok(obtained)
    }

    /// What applies of this `sbx.toml`. It fails if that, or the rules of all sandboxes, cannot be read.
    pub(crate) fn project(&self, file: Option<&Path>) -> Result<EffectiveProject> {
        let standing = Sources::shared(&self.home, file)?.project;
        file.map_or(Ok(()), |file| Trust::remember(&self.home, file, &standing)).map(|()| standing)
    }

    /// Fills in the user's defaults, unless the sandbox is named and so has its own.
    fn complete(&self, wishes: &mut CreateOptions) -> Result<Places> {
        if let Some(portion) = &wishes.portion {
            return Ok(Places { address: None, shares: portion.shares.clone(), project: None });
        }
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
        let shares = sbx_workspace::parse_all(&paths)?;
        shares.iter().try_for_each(|share| share.check(&self.home))?;
        match wishes.denied_by(&PolicyFile::load(&self.home.policy())?.entries) {
            Some(target) => Err(hinted(
                format!("{target} is denied for all sandboxes, and a deny always wins"),
                format!("sbx policy rm network --resource '{target}'"),
            )),
            None => Ok(Places { address, shares, project: file }),
        }
    }

    fn existing(&self, wishes: &CreateOptions, places: &Places) -> Result<Option<Sandbox>> {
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
                        || spec.is_for_a_program()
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
}
