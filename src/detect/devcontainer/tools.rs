//! The tools that well-known features and images stand for.

use super::DevContainer;
use super::variables::Variables;
use crate::formats::{entries, scalar};
use crate::image_name::ImageName;
use crate::tool::{canonical_name, parse_version};
use crate::{KNOWN_TOOLS, ToolSpec, VersionReq};
use serde_json::Value;
use std::ops::RangeInclusive;

/// Images' names, a tool in them, and the majors by which its version is told from other numbers in a tag.
const IMAGES: &[(&[&str], &str, RangeInclusive<u64>)] = &[
    (&["node", "javascript-node", "typescript-node"], "node", 8..=99),
    (&["bun"], "bun", 1..=9),
    (&["deno"], "deno", 1..=9),
    (&["python"], "python", 3..=3),
    (&["rust"], "rust", 1..=1),
    (&["go", "golang"], "go", 1..=1),
    (&["ruby"], "ruby", 2..=4),
    (&["java", "openjdk", "eclipse-temurin", "amazoncorretto", "maven"], "java", 8..=99),
    (&["maven"], "maven", 3..=4),
    (&["php"], "php", 7..=9),
    (&["dotnet"], "dotnet", 6..=99),
    (&["elixir"], "elixir", 1..=1),
];
/// A feature, its switch for another tool, that tool, and the option with its version.
const EXTRAS: [(&str, &str, &str, &str); 2] =
    [("java", "installMaven", "maven", "mavenVersion"), ("java", "installGradle", "gradle", "gradleVersion")];

pub fn in_image(reference: &str) -> Vec<ToolSpec> {
    let image = ImageName::split(reference);
    let spec = |(_, tool, majors): &(_, &str, RangeInclusive<u64>)| {
        // A dev container image's own version comes first.
        let version = image.versions().filter(|version| majors.contains(&version.major())).last();
        ToolSpec { name: tool.to_string(), version: version.as_ref().map_or_else(VersionReq::any, VersionReq::series) }
    };
    IMAGES.iter().filter(|(names, ..)| names.contains(&image.name)).map(spec).collect()
}

impl DevContainer {
    pub(super) fn read_features(&mut self, features: &Value, variables: &Variables) {
        if !features.is_object() && !features.is_null() {
            self.ignore("features");
        }
        for (id, options) in entries(features).filter(|(_, options)| **options != false) {
            // One in a folder or at a URL is the project's own, whatever it is called.
            let is_published = crate::image_name::is_reference(id);
            let name = canonical_name(if is_published { ImageName::split(id).name } else { "" });
            if matches!(name.as_str(), "docker-in-docker" | "docker-outside-of-docker" | "docker-from-docker") {
                self.wants_docker = true;
            } else if KNOWN_TOOLS.contains(&name.as_str()) {
                self.add_feature(id, &name, options, variables);
            } else {
                self.ignore(id);
            }
        }
        self.tools.sort_by_key(|spec| KNOWN_TOOLS.iter().position(|known| *known == spec.name));
    }

    fn add_feature(&mut self, id: &str, name: &str, options: &Value, variables: &Variables) {
        // A string is short for the option `version`.
        let version = if options.is_string() { options } else { &options["version"] };
        self.add_tool(id, name, version, variables);
        for (feature, switch, tool, version) in EXTRAS {
            if feature == name && scalar(&options[switch]).is_some_and(|value| value == "true") {
                self.add_tool(id, tool, &options[version], variables);
            }
        }
        if name == "node" && !options["pnpmVersion"].is_null() {
            self.add_tool(id, "pnpm", &options["pnpmVersion"], variables);
        }
    }

    fn add_tool(&mut self, id: &str, name: &str, version: &Value, variables: &Variables) {
        let label = format!("the version of {name} in {id}");
        let version = match self.text(version, &label, variables).as_deref() {
            Some("none") => return,
            None | Some("" | "os-provided") => VersionReq::any(),
            Some(text) => parse_version(name, text).unwrap_or_else(|_| {
                self.ignore(&label);
                VersionReq::any()
            }),
        };
        if self.tools.iter().all(|spec| spec.name != name) {
            self.tools.push(ToolSpec { name: name.into(), version });
        }
    }
}
