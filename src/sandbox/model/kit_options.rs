//! The flags that decide what is installed in a guest. A sandbox stores them, so that it can be recreated.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_detect::ToolSpec;
use sbx_image::oci;
use sbx_kit::{Assignment, Kit, Reference};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KitOptions {
    /// Absent if a sandbox or a snapshot was named instead.
    pub agent: Option<Reference>,
    pub mixins: Vec<Reference>,
    pub args: Vec<Assignment>,
    pub image: Option<oci::Source>,
    pub tools: Vec<ToolSpec>,
    pub services: Vec<ServiceSpec>,
    pub no_detect: bool,
    #[serde(skip)]
    pub yes: bool,
}

/// `--service`.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceSpec(pub ToolSpec);

impl std::str::FromStr for ServiceSpec {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let spec: ToolSpec = text.parse()?;
        if !Kit::services().any(|name| name == spec.name) {
            let known = Vec::from_iter(Kit::services()).join(", ");
            return Err(hinted(format!("there is no service named {}", spec.name), format!("one of {known}")));
        }
        if spec.version.to_string().contains(['<', '>', '|']) {
            return Err(hinted(format!("{spec} is a range"), "one version or series, as in postgres@16"));
        }
        Ok(Self(spec))
    }
}

impl std::fmt::Display for ServiceSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

sbx_base::serde_as_text!(ServiceSpec);

impl KitOptions {
    /// Takes `claude@2.1.0` too.
    pub fn set_agent(&mut self, typed: &str) -> Result<Reference> {
        let reference: Reference = match typed.trim().split_once('@') {
            Some((name, version)) if Kit::names().any(|known| known == name) => {
                self.args.push(format!("{name}.version={version}").parse()?);
                name.parse()?
            }
            _ => typed.parse()?,
        };
        Ok(self.agent.insert(reference).clone())
    }

    /// Adds `later`, which overrides what is here about the same thing.
    pub(crate) fn join(&mut self, later: Self) {
        self.agent = later.agent.or(self.agent.take());
        self.image = later.image.or(self.image.take());
        self.mixins.retain(|old| !later.mixins.contains(old));
        self.mixins.extend(later.mixins);
        self.args.retain(|old| !later.args.iter().any(|new| new.is_for(old.kit.as_deref().unwrap_or(""), &old.name)));
        self.args.extend(later.args);
        self.tools.retain(|old| later.tools.iter().all(|new| new.name != old.name));
        self.tools.extend(later.tools);
        self.services.retain(|old| later.services.iter().all(|new| new.0.name != old.0.name));
        self.services.extend(later.services);
        self.no_detect |= later.no_detect;
        self.yes = later.yes;
    }

    /// As they would be typed, without the agent.
    pub(crate) fn flags(&self) -> Vec<String> {
        fn flag<T: ToString>(name: &str, values: impl IntoIterator<Item = T>) -> Vec<String> {
            values.into_iter().map(|value| format!("--{name} {}", sbx_base::text::shell_word(value))).collect()
        }
        [
            flag("kit", &self.mixins),
            flag("kit-arg", &self.args),
            flag("tool", &self.tools),
            flag("service", &self.services),
            flag("image", &self.image),
        ]
        .concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_flags_override_those_about_the_same_thing() {
        let options = |args: &[&str], tools: &[&str]| KitOptions {
            args: args.iter().map(|text| text.parse().unwrap()).collect(),
            tools: tools.iter().map(|text| text.parse().unwrap()).collect(),
            ..KitOptions::default()
        };
        let mut all = options(&["claude.version=1", "node.version=24", "uv=1"], &["node@22", "go"]);
        all.join(options(&["claude.version=2", "uv=2"], &["node@24"]));
        assert_eq!(all, options(&["node.version=24", "claude.version=2", "uv=2"], &["go", "node@24"]));
    }
}
