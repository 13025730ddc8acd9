//! The `sbx.toml` that `sbx init` writes.

use super::{Needs, Survey, container_startup};
use sbx_detect::{DevContainer, Tool};
use std::fmt::Write;
use toml::Value;

const HEADING: &str =
    "# This project's settings for sbx. What widens a sandbox applies once each user has run `sbx trust`.\n";

#[derive(Default)]
struct Text(String);

impl Text {
    fn comment(&mut self, comment: &str) {
        self.0 += &format!("\n# {}\n", sbx_base::text::printable(comment).replace('\n', " "));
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.0, "{key} = {}", value.into());
    }

    /// An empty list gives way to the `example`, as a comment.
    fn list(&mut self, comment: &str, key: &str, items: Vec<String>, example: Option<&str>) {
        match example {
            _ if !items.is_empty() => {
                self.comment(comment);
                self.set(key, items);
            }
            Some(example) => {
                self.comment(comment);
                self.0 += &format!("# {key} = [\"{example}\"]\n");
            }
            None => {}
        }
    }
}

/// Whether `sbx.toml` can say all of it. If not, that file stays in charge.
fn can_be_copied(container: &DevContainer) -> bool {
    let has_no_image = container.build.is_none() && container.image.is_none();
    let mut texts =
        container.env.values().chain(&container.on_create).chain(&container.on_start).chain(&container.on_attach);
    has_no_image && container.ignored.is_empty() && texts.all(|text| !text.contains("${"))
}

pub fn text(survey: Survey) -> String {
    let has_docker = survey.detected.docker.is_some();
    let (copied, left): (Vec<_>, Vec<_>) = survey.container.into_iter().partition(can_be_copied);
    let mut needs = Needs { tools: survey.detected.tools, ..Needs::default() };
    for container in &copied {
        container.tools.iter().for_each(|tool| needs.add_tool(tool, &container.file));
    }
    let mut text = Text(HEADING.into());
    text.comment("What a plain `sbx run` starts.");
    text.0 += "# agent = \"claude\"\n";

    // A version stays in the file that has it, unless sbx will no longer read that.
    let entry = |tool: &Tool, is_read: bool| if is_read { tool.spec.name.clone() } else { tool.spec.to_string() };
    let tools = needs.tools.iter().map(|tool| entry(tool, copied.iter().all(|it| it.file != tool.file))).collect();
    text.list(
        "A name alone follows the project's version files. NAME@VERSION outranks them.",
        "tools",
        tools,
        Some("node@22"),
    );
    needs = Needs { services: survey.detected.services, ..Needs::default() };
    let needs_docker = (has_docker && needs.services.is_empty()) || copied.iter().any(|it| it.wants_docker);
    let services = needs.versions().iter().map(|service| entry(service, !needs_docker)).collect();
    text.list("Started at each boot: postgres, redis or mariadb.", "services", services, Some("postgres@17"));
    text.list("Mixins, from `sbx kit ls`.", "kit", Vec::from_iter(needs_docker.then(|| "docker".into())), None);
    text.list("Hosts besides the agent's and the registries.", "allow_network", Vec::new(), Some("api.example.com"));

    for container in &left {
        text.comment(&format!("The rest comes from {}.", container.file));
    }
    let Some(container) = copied.first() else {
        text.comment("Run once in each new guest.");
        return text.0 + "# [setup]\n# commands = [\"make deps\"]\n";
    };
    text.comment(&format!("What follows takes the place of {}.", container.file));
    text.set("devcontainer", false);
    let env = container.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    text.list("Environment variables.", "env", env, None);
    text.list("Ports on localhost.", "publish", container.ports.iter().map(|it| format!("{it}:{it}")).collect(), None);
    if !container.on_create.is_empty() {
        text.comment(
            "Run once in each new guest. Here they must succeed, so add the hosts that they need as allow_network.",
        );
        text.0 += "[setup]\n";
        text.set("commands", container.on_create.clone());
    }
    for step in container_startup(container) {
        text.comment("Run at each boot.");
        text.0 += "[[startup]]\n";
        text.set("run", step.text());
        if step.background {
            text.set("background", true);
        }
    }
    text.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::project::Project;

    fn trusted_lines(files: &[(&str, &str)]) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            std::fs::write(folder.path().join(name), content).unwrap();
        }
        let file = folder.path().join("sbx.toml");
        std::fs::write(&file, text(Survey::of(folder.path(), "/p", &Default::default()))).unwrap();
        Project::load(&file).unwrap().split(&Default::default()).1.describe()
    }

    #[test]
    fn an_empty_project_gets_only_comments() {
        assert_eq!(trusted_lines(&[]), [""; 0]);
    }

    #[test]
    fn a_dev_containers_version_is_copied_though_it_is_a_range() {
        let container = r#"{"features": {"ghcr.io/devcontainers/features/python:1": {"version": ">=3.10,<3.13"}}}"#;
        assert_eq!(trusted_lines(&[(".devcontainer.json", container)])[0], "install python@>=3.10,<3.13");
    }

    #[test]
    fn what_was_found_is_read_back_the_same_whatever_it_holds() {
        let container =
            r#"{"postCreateCommand": "a\"\nmounts = ['/']", "postStartCommand": "b", "forwardPorts": [3000]}"#;
        let compose = "services: {db: {image: 'redis:7'}}";
        assert_eq!(
            trusted_lines(&[(".nvmrc", "v22"), (".devcontainer.json", container), ("compose.yml", compose)]),
            [
                "install node",
                "run the service redis",
                "publish 127.0.0.1:3000:3000",
                "at set-up, run a\"\\nmounts = ['/']",
                "at each boot, run b"
            ]
        );
    }
}
