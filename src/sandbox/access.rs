//! Gathers a sandbox's rules and keys. `policy check` and the proxy both ask here, so they agree.

use super::{Sandbox, Spec};
use crate::home::Home;
use crate::kit::{Auth, Kit};
use crate::policy::{Destination, Effect, Entry, Policy, PolicyFile, Preset, Target};
use crate::registry::Registries;
use crate::secret::{self, Broker, Secret, Service};
use anyhow::{Context, Result};
use std::collections::BTreeMap;

/// Keys from a command's environment, by service. They live in the supervisor's memory only.
pub type Keys = BTreeMap<String, Secret>;

/// With no sandbox, the rules that all share, and those of each agent.
pub fn policy(home: &Home, sandbox: Option<(&Sandbox, &Spec)>, registries: &Registries) -> Result<Policy> {
    let global = PolicyFile::load(&home.policy())?;
    let own = sandbox.map(|(sandbox, _)| PolicyFile::load(&sandbox.policy_path())).transpose()?.unwrap_or_default();
    let name = own.preset.as_deref().or(global.preset.as_deref()).unwrap_or(Preset::DEFAULT);
    let preset = Preset::find(name).context("cannot use policy.toml")?;

    let mut rules = Vec::new();
    let mut add = |entry: &Entry, origin: &str| rules.extend(entry.rules(origin, &|group| registries.of(group)));
    let agents = match sandbox {
        _ if !preset.agent => Vec::new(),
        Some((_, spec)) => vec![(spec.agent.as_str(), spec.auth_mode())],
        None => Kit::names().map(|name| (name, Some(Auth::Key))).collect(),
    };
    for (agent, auth) in agents {
        for endpoint in Kit::find(agent)?.endpoints(auth) {
            let (network, methods, paths) =
                (Target::Pattern(endpoint.host.clone()), endpoint.methods.clone(), endpoint.paths.clone());
            // A company may route an agent's own hosts through a private address.
            add(
                &Entry { effect: Effect::Allow, network, methods, paths, private: true },
                &format!("for {agent} sandboxes"),
            );
        }
    }
    preset.allow.into_iter().for_each(|target| add(&Entry::new(Effect::Allow, target), &format!("preset {name}")));
    global.entries.iter().for_each(|entry| add(entry, "global"));
    own.entries.iter().for_each(|entry| add(entry, "this sandbox"));
    Ok(Policy { rules })
}

fn own_service(spec: &Spec) -> Result<Option<String>> {
    Ok(Kit::find(&spec.agent)?.auth.map(|credentials| credentials.service))
}

/// A sandbox's own key outranks one stored for all, which outranks an exported one.
pub(super) fn broker(home: &Home, sandbox: &Sandbox, spec: &Spec, exported: &Keys) -> Result<Broker> {
    let sources =
        [&secret::Store::open(&sandbox.folder)?.secrets, &secret::Store::open(&home.state)?.secrets, exported];
    let own = own_service(spec)?;
    let brokered = |service: Service| {
        let key = sources.iter().find_map(|keys| keys.get(&service.name)).cloned();
        let is_brokered =
            if own.as_ref() == Some(&service.name) { spec.auth_mode() == Some(Auth::Key) } else { key.is_some() };
        is_brokered.then_some((service, key))
    };
    Ok(Broker { services: Service::all()?.into_iter().filter_map(brokered).collect() })
}

/// A key that merely happens to be exported is not spent by every sandbox: only by its own
/// agent, or where the user has let this sandbox reach the service by name.
pub(super) fn exported_keys(sandbox: &Sandbox, spec: &Spec) -> Result<Keys> {
    let (own, entries) = (own_service(spec)?, PolicyFile::load(&sandbox.policy_path())?.entries);
    let names = |service: &Service, entry: &Entry| match &entry.network {
        Target::Pattern(pattern) if entry.effect == Effect::Allow && pattern.is_exact() => {
            service.hosts.iter().any(|host| pattern.matches(&Destination { host: host.clone(), port: 443 }))
        }
        _ => false,
    };
    let mut keys = Keys::new();
    for service in Service::all()? {
        let is_own = own.as_ref() == Some(&service.name);
        if if is_own { spec.auth_mode() == Some(Auth::Key) } else { entries.iter().any(|entry| names(&service, entry)) }
        {
            keys.extend(service.exported_key()?.map(|key| (service.name, key)));
        }
    }
    Ok(keys)
}
