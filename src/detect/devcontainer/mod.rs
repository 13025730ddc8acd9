//! `devcontainer.json`: what sbx can honour of it, and the names of the rest.

mod commands;
#[cfg(test)]
mod tests;
mod tools;
mod variables;

pub use crate::Build;

use crate::formats::{self, entries, one_or_many, scalar};
use crate::image_name::is_reference;
use crate::project::{Folder, Project};
use crate::{ToolSpec, one_line, quoted};
use anyhow::{Context, Result, ensure};
use sbx_base::arch::Arch;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;
use variables::Variables;

const CREATE_COMMANDS: [&str; 3] = ["onCreateCommand", "updateContentCommand", "postCreateCommand"];
const START_COMMAND: &str = "postStartCommand";
const ATTACH_COMMAND: &str = "postAttachCommand";
/// Besides the commands.
const HONOURED: &[&str] =
    &["image", "build", "dockerFile", "context", "containerEnv", "remoteEnv", "forwardPorts", "appPort", "features"];
const HONOURED_IN_BUILD: &[&str] = &["dockerfile", "context", "args", "target"];
/// They mean something only to an editor, or to how it drives Docker.
const EDITOR_ONLY: &[&str] = &[
    "$schema",
    "name",
    "customizations",
    "portsAttributes",
    "otherPortsAttributes",
    "extensions",
    "settings",
    "waitFor",
    "shutdownAction",
    "overrideCommand",
    "overrideFeatureInstallOrder",
    "updateRemoteUserUID",
    "userEnvProbe",
    "init",
];
const MAX_PORTS: usize = 64;
const MAX_IGNORED: usize = 32;
const MAX_IGNORED_CHARS: usize = 100;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DevContainer {
    /// Relative to the project.
    pub file: String,
    /// A registry reference. Absent if there is a `build`.
    pub image: Option<String>,
    pub build: Option<Build>,
    /// `${NAME}` in a value stands for the guest's own variable.
    pub env: BTreeMap<String, String>,
    pub ports: Vec<u16>,
    /// Scripts for `sh`, in order.
    pub on_create: Vec<String>,
    pub on_start: Vec<String>,
    /// An editor gives these a terminal of their own, so they are often servers.
    pub on_attach: Vec<String>,
    /// What its features install.
    pub tools: Vec<ToolSpec>,
    pub wants_docker: bool,
    /// What the name of its image, or of its Dockerfile's base, says that it has.
    pub image_tools: Vec<ToolSpec>,
    /// The keys and features that are not honoured. Each is printable.
    pub ignored: Vec<String>,
}

/// The dev container of the project in `folder`, if it has one.
pub fn devcontainer(folder: &Path, workspace_in_guest: &str) -> Result<Option<DevContainer>> {
    let folder = folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
    let project = Project::beneath(&folder, &folder)?;
    let top = project.top();
    let mut files = find_files(&top).into_iter();
    let Some(file) = files.next() else { return Ok(None) };
    let mut found = DevContainer { file: file.clone(), ..DevContainer::default() };
    let settings = top.read(&file).and_then(|text| formats::json(&text));
    let variables = Variables::new(&folder, workspace_in_guest);
    let read = settings.and_then(|settings| found.read(&settings, &folder, &variables));
    read.with_context(|| format!("cannot use {file}"))?;
    files.for_each(|other| found.ignore(&other));
    Ok(Some(found))
}

/// In the specification's order of precedence.
fn find_files(top: &Folder<'_>) -> Vec<String> {
    let mut files = vec![".devcontainer/devcontainer.json".to_owned(), ".devcontainer.json".into()];
    if top.has(".devcontainer") {
        let folder = top.subfolder(".devcontainer");
        files.extend(folder.subfolder_names().map(|name| format!(".devcontainer/{name}/devcontainer.json")));
    }
    files.retain(|file| top.has(file));
    files
}

impl DevContainer {
    fn read(&mut self, settings: &Value, folder: &Path, variables: &Variables) -> Result<()> {
        let known = [HONOURED, EDITOR_ONLY, &CREATE_COMMANDS, &[START_COMMAND, ATTACH_COMMAND]].concat();
        self.ignore_other_keys(settings, &known, "");
        self.ignore_other_keys(&settings["build"], HONOURED_IN_BUILD, "build.");

        self.build = self.read_build(settings, folder, variables)?;
        if self.build.is_none() {
            self.image = self.text(&settings["image"], "image", variables).map(|image| image.trim().into());
        }
        if let Some(image) = &self.image {
            ensure!(is_reference(image), "{} is not an image in a registry", quoted(image));
        }
        let base_image = match &self.build {
            Some(build) => build.inputs(Arch::HOST)?.base_image,
            None => self.image.clone(),
        };
        self.image_tools = base_image.as_deref().map(tools::in_image).unwrap_or_default();

        self.read_env(settings, variables);
        self.read_ports(settings);
        self.on_create = self.scripts(settings, &CREATE_COMMANDS, variables);
        self.on_start = self.scripts(settings, &[START_COMMAND], variables);
        self.on_attach = self.scripts(settings, &[ATTACH_COMMAND], variables);
        self.read_features(&settings["features"], variables);
        Ok(())
    }

    fn ignore(&mut self, name: &str) {
        let name = match self.ignored.len() {
            ..MAX_IGNORED => one_line(name).chars().take(MAX_IGNORED_CHARS).collect(),
            _ => "and more".into(),
        };
        if !self.ignored.contains(&name) {
            self.ignored.push(name);
        }
    }

    fn ignore_other_keys(&mut self, object: &Value, known: &[&str], prefix: &str) {
        let is_empty =
            |value: &Value| one_or_many(value).is_empty() || value.as_object().is_some_and(|map| map.is_empty());
        for (key, _) in entries(object).filter(|(key, value)| !known.contains(&key.as_str()) && !is_empty(value)) {
            self.ignore(&format!("{prefix}{key}"));
        }
    }

    /// With its variables filled in. If it is there but cannot be had, `name` is recorded as ignored.
    fn text(&mut self, value: &Value, name: &str, variables: &Variables) -> Option<String> {
        let text = scalar(value).and_then(|text| variables.substitute(&text, None));
        if text.is_none() && !value.is_null() {
            self.ignore(name);
        }
        text
    }

    fn read_build(&mut self, settings: &Value, folder: &Path, variables: &Variables) -> Result<Option<Build>> {
        // Older files have these two at the top.
        let either = |new: &str, old: &str| {
            Some(&settings["build"][new]).filter(|value| !value.is_null()).unwrap_or(&settings[old])
        };
        let on_host = variables.for_host_paths();
        let Some(dockerfile) = self.text(either("dockerfile", "dockerFile"), "build.dockerfile", &on_host) else {
            return Ok(None);
        };
        let file = folder.join(&self.file);
        let beside_file = file.parent().unwrap_or(folder);
        let inside = |path: &str| {
            let resolved = beside_file.join(path).canonicalize().ok().filter(|resolved| resolved.starts_with(folder));
            resolved.with_context(|| format!("{} is missing, or outside the project", quoted(path)))
        };
        let dockerfile = inside(&dockerfile)?;
        let context = match self.text(either("context", "context"), "build.context", &on_host) {
            Some(context) => inside(&context)?,
            None => dockerfile.parent().unwrap_or(folder).into(),
        };
        let mut build = Build::new(&dockerfile, &context)?;
        ensure!(build.dockerfile == dockerfile && build.context == context, "its folders changed meanwhile");
        build.target =
            self.text(&settings["build"]["target"], "build.target", variables).filter(|name| !name.is_empty());
        for (name, value) in entries(&settings["build"]["args"]) {
            let label = format!("build.args.{name}");
            if !is_variable_name(name) {
                self.ignore(&label);
            } else if let Some(value) = self.text(value, &label, variables) {
                build.args.insert(name.clone(), value);
            }
        }
        Ok(Some(build))
    }

    fn read_env(&mut self, settings: &Value, variables: &Variables) {
        for key in ["containerEnv", "remoteEnv"] {
            let earlier = self.env.clone();
            for (name, value) in entries(&settings[key]) {
                let text = scalar(value).and_then(|text| variables.substitute(&text, Some(&earlier)));
                match text.filter(|_| is_variable_name(name)) {
                    Some(text) => {
                        self.env.insert(name.clone(), text);
                    }
                    None if value.is_null() => {
                        self.env.remove(name);
                    }
                    None => self.ignore(&format!("{key}.{name}")),
                }
            }
        }
    }

    /// Another container's port, such as `db:5432`, is not the sandbox's to publish.
    fn read_ports(&mut self, settings: &Value) {
        for key in ["forwardPorts", "appPort"] {
            for item in one_or_many(&settings[key]) {
                let text = scalar(item).unwrap_or_default();
                let port = match text.rsplit_once(':') {
                    Some((host, port)) if key == "appPort" || host == "localhost" || host == "127.0.0.1" => port,
                    _ => &text,
                };
                match port.parse() {
                    Ok(port) if self.ports.contains(&port) => {}
                    Ok(port @ 1..) if self.ports.len() < MAX_PORTS => self.ports.push(port),
                    _ => self.ignore(&format!("{key} {text}")),
                }
            }
        }
    }
}

fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
