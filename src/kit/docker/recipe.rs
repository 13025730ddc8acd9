//! The Dockerfile of a v3 kit, and what its build may reach.

use super::DockerTemplate;
use super::environment::without_comments;
use super::parts::Reading;
use crate::Kit;
use anyhow::{Context, Result};
use regex::Regex;
use sbx_detect::BuildInputs;
use sbx_net::Host;
use sbx_policy::{Entry, Target};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

const REGISTRIES: [&str; 4] = ["@apt", "@npm", "@pypi", "@cargo"];

#[derive(Clone, Debug)]
pub struct Recipe {
    pub text: String,
    pub args: BTreeMap<String, String>,
    /// Those that the host pulls.
    pub(crate) images: Vec<String>,
    /// The registries, and the hosts in its URLs.
    hosts: Vec<Target>,
    /// Whether its last stage is.
    pub(super) is_on_template: bool,
    /// Whether its image's command is the one to run, rather than that of the template's agent.
    pub(crate) has_command: bool,
}

/// Docker builds with an open network, so a kit's rules leave out what only its Dockerfile downloads from.
fn hosts_in_urls(text: &str) -> BTreeSet<String> {
    static URL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"https?://((?:[a-z0-9-]+\.)+[a-z]{2,})(?:$|[\s/'\x22?;)])").expect("a test compiles it")
    });
    let text = without_comments(text).replace("\\\n", " ");
    let lines =
        text.lines().filter(|line| !["LABEL ", "HEALTHCHECK "].iter().any(|it| line.trim_start().starts_with(it)));
    let hosts = lines.flat_map(|line| URL.captures_iter(line)).map(|found| found[1].to_owned());
    // GitHub's downloads are redirected to its other hosts.
    hosts.map(|host| if host == "github.com" { "@github".into() } else { host }).collect()
}

fn is_public(target: &Target) -> bool {
    match target {
        Target::Pattern(pattern) => {
            !pattern.is_loopback() && pattern.exact().is_none_or(|(host, _)| matches!(host, Host::Name(_)))
        }
        _ => true,
    }
}

impl Reading<'_> {
    pub fn recipe(&mut self, text: String, args: BTreeMap<String, String>) -> Result<()> {
        let inputs = BuildInputs::for_approval(&text, &args, None)
            .with_context(|| format!("the Dockerfile of {}", self.file))?;
        if let Some(line) = BuildInputs::mistake(&text) {
            let problem = format!("the Dockerfile of {} cannot be built: `{line}` is not an instruction", self.file);
            return Err(sbx_base::error::hinted(problem, "correct that line"));
        }
        let (templates, images): (Vec<_>, Vec<_>) =
            inputs.images.into_iter().partition(|image| DockerTemplate::of(image).is_some());
        for image in &templates {
            let is_beneath_agent = self.kit.docker.is_agent && inputs.base_image.as_ref() == Some(image);
            self.stand_in_for(image, is_beneath_agent);
        }
        // Another image has its own distribution's archive, and BuildKit pulls a frontend itself.
        let docker = (!images.is_empty() || inputs.frontend.is_some()).then_some("@docker");
        let named = REGISTRIES.into_iter().chain(docker).map(String::from).chain(hosts_in_urls(&text));
        let hosts = named.flat_map(|host| host.parse()).filter(is_public).collect();
        let is_on_template = inputs.base_image.is_some_and(|image| templates.contains(&image));
        let has_command = inputs.has_command || !is_on_template;
        self.kit.docker.recipe = Some(Recipe { text, args, images, hosts, is_on_template, has_command });
        Ok(())
    }
}

impl Kit {
    /// The rules for the build of its Dockerfile. Those for its agent count too, since an installer redirects to such hosts.
    pub fn build_entries(&self) -> Vec<Entry> {
        let Some(recipe) = &self.docker.recipe else { return Vec::new() };
        let allowed = recipe.hosts.iter().chain(self.runtime.allow.iter().filter(|it| is_public(it)));
        let mut entries = Vec::new();
        for entry in Entry::list(&Vec::from_iter(allowed.cloned()), &[], &[]).into_iter().chain(self.install.entries())
        {
            if !entries.contains(&entry) {
                entries.push(entry);
            }
        }
        entries
    }
}

#[cfg(test)]
mod tests {
    use crate::descriptor::tests::load;
    use crate::{Kit, KitStack, Mode};

    fn kit(kind: &str, dockerfile: &str) -> Kit {
        let descriptor = serde_json::json!({
            "schemaVersion": "3",
            "kind": kind,
            "build": dockerfile,
            "args": {"v": {"default": "2", "buildArg": "VERSION"}, "unset": {"buildArg": "UNSET"}},
            "capabilities": [{
                "type": "com.docker.sandbox/network-policy@1",
                "config": {"install": {"deny": ["no.test"]}, "runtime": {"allow": ["api.test", "localhost:80"]}},
            }],
        });
        load("k.yaml", &descriptor.to_string()).unwrap()
    }

    #[test]
    fn a_dockerfile_that_no_builder_takes_is_not_valid() {
        for dockerfile in ["FROM", "FROM ./p", "FROM scratch\nFRUN x"] {
            let descriptor = serde_json::json!({"schemaVersion": "3", "kind": "mixin", "build": dockerfile});
            assert!(format!("{:#}", load("k.yaml", &descriptor.to_string()).unwrap_err()).contains("cannot be built"));
        }
    }

    #[test]
    fn a_build_reaches_the_public_hosts_that_the_kit_names() {
        let dockerfile = "FROM docker/sandbox-templates:shell\n# https://comment.test/\nLABEL a=https://label.test/\n\
            RUN curl \"https://dl.test/$V\" http://github.com/a http://10.0.0.1/ http://host.docker.internal/ https://a.test$V";
        let entries = Vec::from_iter(kit("mixin", dockerfile).build_entries().iter().map(ToString::to_string));
        assert_eq!(
            entries.join(", ").replace("allow ", ""),
            "@apt, @npm, @pypi, @cargo, @github, dl.test, api.test, deny no.test"
        );
    }

    #[test]
    fn an_argument_with_a_value_reaches_the_build() {
        let recipe = kit("mixin", "ARG VERSION\nFROM acme/tool:$VERSION").docker.recipe.unwrap();
        assert_eq!((recipe.args, recipe.images), ([("VERSION".into(), "2".into())].into(), vec!["acme/tool:2".into()]));
    }

    #[test]
    fn a_workload_runs_its_templates_agent_unless_it_has_a_command() {
        let program = |dockerfile: &str| {
            let workload = kit("workload", &format!("FROM docker/sandbox-templates:claude-code\n{dockerfile}"));
            assert_eq!(workload.needs, ["claude"]);
            let claude = crate::KitRef::built_in("claude");
            let stack = KitStack::from(vec![(claude.clone(), claude.kit().unwrap()), (claude, workload)]);
            stack.merged().unwrap().command(Mode::default(), true, vec!["own".into()]).swap_remove(0)
        };
        assert_eq!([program(""), program("ENTRYPOINT [\"own\"]")], ["claude", "own"]);
    }

    #[test]
    fn a_mixins_template_brings_no_agent() {
        assert!(kit("mixin", "FROM docker/sandbox-templates:claude-code-docker").needs.is_empty());
    }
}
