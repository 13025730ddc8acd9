//! What a project needs in a guest: from its `sbx.toml`, its `devcontainer.json`, and its version and lock files.
//!
//! From the strongest to the weakest: a flag, `sbx.toml`, `devcontainer.json`, the other files.
//! One that leaves the version open takes that of a weaker one.

use super::EffectiveProject;
use super::requests::{OF_CONTAINER, container_requests, docker_request, host_request};
use crate::model::kit_options::KitOptions;
use sbx_base::error::causes;
use sbx_base::text::lines;
use sbx_detect::{Detected, Service, Tool, ToolSpec};
use sbx_detect::{DevContainer, devcontainer};
use sbx_kit::{Kit, Reference};
use sbx_policy::Target;
use std::path::Path;

pub const SBX_TOML: &str = "sbx.toml";

/// What a project's files say, whether or not the user trusts them.
#[derive(Clone, Default)]
pub struct Survey {
    pub detected: Detected,
    pub container: Option<DevContainer>,
}

/// What applies of all that, besides the flags.
#[derive(Clone, Default)]
pub struct Needs {
    pub tools: Vec<Tool>,
    pub services: Vec<Service>,
    pub has_docker: bool,
    /// Only if it is trusted.
    pub container: Option<DevContainer>,
    /// What needs a yes first, in the words that the user is shown.
    pub waiting: Vec<String>,
    pub notes: Vec<String>,
}

impl Survey {
    /// `in_guest` is where the guest has `folder`.
    pub fn of(folder: &Path, in_guest: &str, project: &EffectiveProject) -> Self {
        if project.skips_detection {
            return Self::default();
        }
        let mut detected = sbx_detect::detect(folder);
        let container = if project.skips_container { Ok(None) } else { devcontainer(folder, in_guest) };
        let mut container = container.unwrap_or_else(|error| {
            detected.notes.push(causes(&error));
            None
        });
        if let Some(container) = &mut container {
            // In a sandbox's own settings, these would tell the host where to send a key.
            let is_route = |name: &String| sbx_secrets::Service::all().iter().any(|it| it.is_route_variable(name));
            container.ignored.extend(container.env.extract_if(.., |name, _| is_route(name)).map(|(name, _)| name));
        }
        Self { detected, container }
    }
}

impl Needs {
    /// `is_allowed` says whether the rules have a group of hosts anyway.
    pub fn new(
        survey: Survey,
        project: &EffectiveProject,
        flags: &KitOptions,
        is_allowed: impl Fn(&Target) -> bool,
    ) -> Self {
        let Detected { tools, services, docker, notes } = survey.detected;
        let mixins = [&project.widening.kits[..], &flags.mixins].concat();
        let has_mixin = |name: &str| mixins.contains(&Reference::BuiltIn(name.into()));
        // Whoever chose Docker runs a Compose file's databases with that.
        let services = if has_mixin("docker") { Vec::new() } else { services };
        let mut needs = Self { tools, services, notes, ..Self::default() };

        if let Some(container) = survey.container.filter(|it| needs.is_accepted(project, container_requests(it))) {
            for spec in &container.tools {
                needs.add_tool(spec, &container.file);
            }
            needs.has_docker = container.wants_docker;
            needs.container = Some(container);
        }
        if let Some(file) = docker.filter(|_| !has_mixin("docker") && !needs.has_docker) {
            needs.has_docker = needs.is_accepted(project, vec![docker_request(&file)]);
        }
        for spec in &project.widening.tools {
            needs.add_tool(spec, SBX_TOML);
        }
        for service in &project.widening.services {
            needs.add_service(&service.0);
        }
        needs.tools.retain(|tool| flags.tools.iter().all(|it| it.name != tool.spec.name || it.version.is_any()));

        let is_settled = |name: &str| {
            let is_chosen = project.widening.tools.iter().chain(&flags.tools).any(|it| it.name == name);
            is_chosen || has_mixin(name) || sbx_kit::ToolRecipe::of(name).allow.iter().all(&is_allowed)
        };
        let unsettled = needs.tools.iter().filter(|tool| !is_settled(&tool.spec.name));
        for request in Vec::from_iter(unsettled.filter_map(|tool| host_request(&tool.spec.name))) {
            needs.is_accepted(project, vec![request]);
        }
        needs
    }

    /// If not, all of the `requests` wait.
    fn is_accepted(&mut self, project: &EffectiveProject, requests: Vec<String>) -> bool {
        let is_accepted = requests.iter().all(|request| project.accepted.contains(request));
        if !is_accepted {
            self.waiting.extend(requests.into_iter().filter(|request| !project.waiting.contains(request)));
        }
        is_accepted
    }

    /// Overrides what is known of that tool, unless it leaves the version open.
    pub fn add_tool(&mut self, spec: &ToolSpec, file: &str) {
        let new = Tool { spec: spec.clone(), file: file.into() };
        match self.tools.iter_mut().find(|tool| tool.spec.name == spec.name) {
            None => self.tools.push(new),
            Some(_) if spec.version.is_any() => {}
            Some(old) => {
                if !old.spec.version.is_any() && old.spec != *spec && file == SBX_TOML {
                    self.notes.push(format!("{file} has {spec}, which overrides {} in {}", old.spec, old.file));
                }
                *old = new;
            }
        }
    }

    /// The login and the port stay those of a Compose file.
    pub fn add_service(&mut self, spec: &ToolSpec) {
        match self.services.iter_mut().find(|service| service.name == spec.name) {
            Some(_) if spec.version.is_any() => {}
            Some(service) => {
                service.version = spec.version.clone();
                service.file = SBX_TOML.into();
            }
            None => self.services.push(Service {
                name: spec.name.clone(),
                version: spec.version.clone(),
                file: SBX_TOML.into(),
                host: None,
                port: None,
                user: None,
                password: None,
                database: None,
            }),
        }
    }

    /// Each tool and service.
    pub fn versions(&self) -> Vec<Tool> {
        let of_service = |service: &Service| Tool {
            spec: ToolSpec { name: service.name.clone(), version: service.version.clone() },
            file: service.file.clone(),
        };
        self.tools.iter().cloned().chain(self.services.iter().map(of_service)).collect()
    }

    /// In one line.
    pub fn summary(&self) -> Option<String> {
        let all = self.versions().into_iter().filter(|tool| tool.file != SBX_TOML);
        let all = all.map(|tool| format!("{} ({})", tool.spec, tool.file));
        let all = Vec::from_iter(all.chain(self.container.iter().map(|container| container.file.clone())));
        (!all.is_empty()).then(|| format!("found {}", all.join(", ")))
    }

    /// All that only a new guest takes of the project's, but for its tools. A change of these lines calls for one.
    pub fn describe(&self, project: &EffectiveProject) -> Vec<String> {
        let service = |it: &Service| {
            let login = [("user", it.user.clone()), ("database", it.database.clone())];
            let details = login.into_iter().chain([("port", it.port.map(|port| port.to_string()))]);
            let details = details.filter_map(|(name, value)| Some(format!("{name} {}", value?)));
            let details = sbx_base::text::some_of(details, 3).map(|it| format!(" ({it})")).unwrap_or_default();
            format!("{}{details}", ToolSpec { name: it.name.clone(), version: it.version.clone() })
        };
        [
            project.describe_guest(),
            lines("run the service ", self.services.iter().map(service)),
            lines("use the kit ", self.has_docker.then_some("docker")),
            self.container.iter().flat_map(container_requests).collect(),
        ]
        .concat()
    }

    /// The `old` lines of `describe` that no longer hold: those whose file only waits for trust, and the others.
    pub fn missing<'a>(&self, project: &EffectiveProject, old: &'a [String]) -> (Vec<&'a String>, Vec<&'a String>) {
        let now = self.describe(project);
        let waits = |start: &str| self.waiting.iter().any(|request| request.starts_with(start));
        old.iter().filter(|line| !now.contains(line)).partition(|line| match line.starts_with(OF_CONTAINER) {
            true => waits(OF_CONTAINER),
            false => !project.waiting.is_empty() || waits(line),
        })
    }

    /// Whether one of these mixins has an argument that chooses the tool's version, and so outranks the project.
    pub fn drop_tools_pinned_by<'a>(&mut self, kits: impl Iterator<Item = &'a Kit>) {
        for kit in kits {
            self.tools.retain(|tool| !kit.pins(&tool.spec.name));
        }
    }
}

#[cfg(test)]
mod tests;
