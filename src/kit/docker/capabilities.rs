//! Docker's v3, in which a kit lists typed capabilities.

use super::parts::{Reading, Secret};
use super::shapes::{Shape, Unused};
use crate::{Assignment, Endpoint};
use anyhow::Result;
use sbx_base::text::Mistake;
use sbx_net::{Method, PathGlob};
use sbx_policy::Target;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::Spanned;
use std::collections::BTreeMap;

/// Every sandbox has these, or has no need of them.
const GIVEN: [&str; 7] = [
    "sbx@1",
    "long-running@1",
    "git-identity@1",
    "privileged@1",
    "agent-sessions@1",
    "agent-interactive-sessions@1",
    "agent-skills@1",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Descriptor {
    kind: String,
    display_name: String,
    description: String,
    provides: Vec<String>,
    requires: Vec<String>,
    conflicts: Vec<String>,
    kits: Vec<Member>,
    capabilities: Vec<Capability>,
    build: Unused,
    dockerfile: Unused,
    // These say nothing about a sandbox, or have been read already.
    schema_version: Unused,
    args: Unused,
    author: Unused,
    source_url: Unused,
    icon_url: Unused,
    version: Unused,
    licenses: Unused,
    integrates: Unused,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Member {
    r#ref: String,
    digest: Option<String>,
    #[serde(default)]
    args: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Capability {
    r#type: Spanned<String>,
    #[serde(default)]
    description: String,
    #[serde(default)]
    optional: bool,
    config: Option<Value>,
    #[serde(rename = "name")]
    _name: Unused,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Phases {
    install: Rules,
    runtime: Rules,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rules {
    allow: Vec<Shape<(), Narrow>>,
    deny: Vec<Shape<(), Narrow>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Narrow {
    hosts: Vec<String>,
    methods: Vec<Method>,
    paths: Vec<PathGlob>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Context {
    filename: Option<String>,
    directory: Option<String>,
    content: Option<String>,
    content_file: Option<String>,
    delivery: Unused,
}

/// Whole hosts, and what is narrower.
fn rules(reading: &mut Reading<'_>, list: Vec<Shape<(), Narrow>>, deny: bool) -> Result<(Vec<Target>, Vec<Endpoint>)> {
    let mut whole = Vec::new();
    let mut narrow = Vec::new();
    for rule in list {
        match rule {
            Shape::Word(host) => whole.extend(reading.targets(&[host], deny)?),
            Shape::List(()) => {}
            Shape::Map(Narrow { hosts, methods, paths }) => {
                let endpoint = Endpoint { methods, paths, deny, ..Endpoint::default() };
                let hosts = reading.hosts(&hosts, deny)?.into_iter();
                narrow.extend(hosts.map(|host| Endpoint { host: Some(host), ..endpoint.clone() }));
            }
        }
    }
    Ok((whole, narrow))
}

impl Capability {
    fn config<T: DeserializeOwned>(&self, reading: &Reading<'_>) -> Result<T> {
        let config = self.config.clone().unwrap_or(serde_json::json!({}));
        serde_path_to_error::deserialize(&config).map_err(|error| {
            let mistake = Mistake::explain::<T>(&config, error.path(), error.inner());
            let start = self.r#type.referenced.line() as usize;
            let line = mistake.word().map_or(start, |word| reading.line_of(word, start));
            mistake.at(reading.file, line)
        })
    }

    fn read(self, reading: &mut Reading<'_>) -> Result<()> {
        let whole = self.r#type.value.as_str();
        let is_required = !self.optional;
        match whole.strip_prefix("com.docker.sandbox/").unwrap_or_default() {
            "network-policy@1" | "network-policy@2" => {
                let Phases { install, runtime } = self.config(reading)?;
                let lists =
                    [(install.allow, false), (install.deny, true), (runtime.allow, false), (runtime.deny, true)];
                for (at, (list, deny)) in lists.into_iter().enumerate() {
                    let (whole, narrow) = rules(reading, list, deny)?;
                    let install = &mut reading.kit.install;
                    let runtime = &mut reading.kit.runtime;
                    [&mut install.allow, &mut install.deny, &mut runtime.allow, &mut runtime.deny][at].extend(whole);
                    if at < 2 { &mut install.network } else { &mut runtime.network }.extend(narrow);
                }
            }
            "credential@1" => {
                let secret = self.config(reading)?;
                reading.secret(Secret { description: self.description, required: is_required, ..secret })?
            }
            "lifecycle@1" => reading.lifecycle(self.config(reading)?)?,
            "agent-context@1" | "agent-context@2" => {
                let Context { filename, directory, content, content_file, .. } = self.config(reading)?;
                reading.instructions(filename.clone(), content)?;
                if let Some((folder, name)) = directory.filter(|it| it.starts_with(['/', '~'])).zip(filename) {
                    reading.kit.instructions_file = Some(format!("{folder}/{name}"));
                }
                reading
                    .kit
                    .instructions
                    .extend(content_file.map(|path| format!("\nThere is more to read in `{path}`.\n")));
            }
            "port@1" => reading.port(self.config(reading)?),
            "volume@1" => reading.volume(self.config(reading)?)?,
            "dockerd@1" => reading.kit.needs.push("docker".into()),
            known if GIVEN.contains(&known) => {}
            _ => reading.lack(whole, whole, is_required)?,
        }
        Ok(())
    }
}

impl Descriptor {
    pub fn read(self, reading: &mut Reading<'_>) -> Result<()> {
        if !["workload", "mixin", "set"].contains(&self.kind.as_str()) {
            return Err(reading.refusal("kind", "its `kind` must be workload, mixin or set"));
        }
        let is_built = reading.file.starts_with("oci://");
        if !is_built && (self.build.is_some() || self.dockerfile.is_some() || self.kind == "workload") {
            return Err(super::unbuilt(reading.file));
        }
        let name = |text: &String| text.split([' ', '@', '<', '>', '=']).next().unwrap_or_default().to_owned();
        for requirement in self.requires.iter().filter(|requirement| name(requirement) != **requirement) {
            reading.warn(format!("the version in `{requirement}` is not checked"));
        }
        let kit = &mut reading.kit;
        (kit.docker.format, kit.docker.is_agent) = (Some(super::V3), self.kind == "workload");
        kit.description = if self.description.is_empty() { self.display_name } else { self.description };
        [kit.docker.provides, kit.requires, kit.conflicts] =
            [self.provides, self.requires, self.conflicts].map(|list| list.iter().map(name).collect());
        for Member { r#ref, digest, args } in self.kits {
            kit.needs.push(digest.map_or(r#ref.clone(), |digest| format!("{ref}@{digest}")));
            kit.docker.passes.extend(args.into_iter().map(|(name, value)| Assignment { kit: None, name, value }));
        }
        self.capabilities.into_iter().try_for_each(|capability| capability.read(reading))
    }
}
