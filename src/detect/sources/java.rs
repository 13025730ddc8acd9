//! The JDK that a Maven or Gradle build needs. Gradle's files are programs, so only literal versions are read.

use super::Source;
use crate::claim::Strength;
use crate::tool::{JAVA_LTS, java_version};
use crate::{VersionReq, formats, quoted};
use anyhow::Result;
use roxmltree::Node;

/// In the order in which Maven's compiler plugin prefers them.
const SETTINGS: [&str; 3] = ["release", "source", "target"];
const PROPERTIES: [&str; 5] =
    ["maven.compiler.release", "maven.compiler.source", "maven.compiler.target", "java.version", "jdk.version"];
/// How many times one property may stand for another.
const MAX_INDIRECTIONS: usize = 8;
/// What comes before the version of the one JDK that Gradle will use.
const GRADLE_TOOLCHAINS: [&str; 2] = ["JavaLanguageVersion.of", "jvmToolchain"];
/// What comes before the version of Java that it compiles for.
const GRADLE_TARGETS: [&str; 3] = ["options.release", "sourceCompatibility", "targetCompatibility"];

pub fn pom(source: &mut Source<'_>) -> Result<()> {
    let text = source.text()?;
    let document = formats::xml(&text)?;
    let project = document.root_element();
    let property = |name: &str| text_of(child(project, "properties")?, name);
    let is_compiler = |plugin: &Node<'_, '_>| text_of(*plugin, "artifactId") == Some("maven-compiler-plugin");
    let compiler = child(project, "build").and_then(|build| build.descendants().find(is_compiler));
    let setting = |name| text_of(child(compiler?, "configuration")?, name);
    // A property that a parent defines stays unresolved. That parent is read too, if it is in the project.
    let resolve = |mut value| {
        for _ in 0..MAX_INDIRECTIONS {
            match str::strip_prefix(value, "${") {
                Some(name) => value = property(name.strip_suffix('}')?)?,
                None => return Some(value),
            }
        }
        None
    };
    let mut values = SETTINGS.into_iter().filter_map(setting).chain(PROPERTIES.into_iter().filter_map(property));
    if let Some(value) = values.find_map(resolve) {
        match java_version(value) {
            Some(version) => compiles_for(source, version.major()),
            None => source.note(format_args!("has {}, which is not a version of Java", quoted(value))),
        }
    }
    Ok(())
}

fn child<'a, 'text>(node: Node<'a, 'text>, name: &str) -> Option<Node<'a, 'text>> {
    node.children().find(|child| child.tag_name().name() == name)
}

fn text_of<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    child(node, name)?.text().map(str::trim)
}

pub fn gradle(source: &mut Source<'_>) -> Result<()> {
    // A subproject is built by its parent's wrapper.
    let has_wrapper = source.findings.claims.iter().any(|claim| claim.file.ends_with("gradlew"));
    if !has_wrapper {
        source.uses("gradle");
    }
    let text = source.text()?;
    let lines = text.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    let lines: Vec<_> = lines.filter(|line| !line.starts_with(['*', '/'])).collect();
    let first = |keys: &[&str]| keys.iter().find_map(|key| lines.iter().find_map(|line| major_after(line, key)));
    if let Some(major) = first(&GRADLE_TOOLCHAINS) {
        source.claim("java", Strength::Range, VersionReq::series(&major.into()));
    } else if let Some(major) = first(&GRADLE_TARGETS) {
        compiles_for(source, major);
    }
    Ok(())
}

/// The version in `KEY(17)`, `KEY.set(17)`, `KEY = '1.8'` or `KEY = JavaVersion.VERSION_1_8`.
fn major_after(line: &str, key: &str) -> Option<u64> {
    let (_, rest) = line.split_once(key)?;
    let rest = rest.trim_start_matches(".set").trim_start_matches([' ', '\t', '=', '(', '"', '\'']);
    let rest = rest.trim_start_matches("JavaVersion.").trim_start_matches("VERSION_").replace('_', ".");
    let version = java_version(&rest).filter(|_| rest.starts_with(|c: char| c.is_ascii_digit()))?;
    Some(version.major())
}

/// Any later JDK should do, but plugins break on new ones, so that very one is preferred if it is still supported.
fn compiles_for(source: &mut Source<'_>, major: u64) {
    source.claim("java", Strength::Range, VersionReq::at_least(&major.into()));
    // Current JDKs no longer compile for Java 7.
    let preferred = major.max(JAVA_LTS[0]);
    if JAVA_LTS.contains(&preferred) {
        source.claim("java", Strength::Hint, VersionReq::series(&preferred.into()));
    }
}
