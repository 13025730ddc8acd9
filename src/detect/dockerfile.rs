//! A Dockerfile, read only so far as to know which images and files its build needs. BuildKit does the rest.

use crate::dockerfile_frontend;
use crate::image_name::is_reference;
use crate::project::{MAX_FILE, to_text};
use anyhow::{Context, Result, ensure};
use sbx_base::arch::Arch;
use sbx_base::error::hinted;
use sbx_base::hash::sha256;
use sbx_host::fs::{Symlinks, open_beneath};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// Of a word once its variables are expanded.
const MAX_WORD: usize = 4096;
const MAX_STAGES: usize = 256;

/// What `docker build` would be told.
#[derive(Clone, Debug, PartialEq)]
pub struct Build {
    /// Absolute, and through no link. So is `context`.
    pub dockerfile: PathBuf,
    pub context: PathBuf,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
    /// SHA-256 of the Dockerfile's text.
    pub digest: String,
}

/// What the stages that lead to the target use.
#[derive(Debug, Default, PartialEq)]
pub struct BuildInputs {
    /// Registry references, as they are written.
    pub images: BTreeSet<String>,
    /// The one among them that the target is built on.
    pub base_image: Option<String>,
    /// Paths in the context, which may have wildcards. An empty one is all of it.
    pub context_paths: BTreeSet<String>,
    /// Whether the target, or a stage beneath it, has an `ENTRYPOINT` or a `CMD`.
    pub has_command: bool,
    /// The image in `# syntax=`, unless BuildKit's own frontend will do.
    pub frontend: Option<String>,
}

#[derive(Default)]
struct Stage {
    name: Option<String>,
    /// An image or a stage.
    from: Option<String>,
    /// The images and stages that it copies or mounts.
    uses: Vec<String>,
    context_paths: Vec<String>,
    has_command: bool,
}

impl BuildInputs {
    pub fn of(text: &str, args: &BTreeMap<String, String>, target: Option<&str>, arch: Arch) -> Result<Self> {
        inputs(text, args, target, arch)
    }

    /// The host's, with the images of every architecture, since a user's approval holds for all.
    pub fn for_approval(text: &str, args: &BTreeMap<String, String>, target: Option<&str>) -> Result<Self> {
        let mut found = inputs(text, args, target, Arch::HOST)?;
        for arch in Arch::ALL {
            found.images.extend(inputs(text, args, target, arch)?.images);
        }
        Ok(found)
    }

    /// The first line that no builder would take.
    pub fn mistake(text: &str) -> Option<String> {
        const KEYWORDS: &str = "ADD ARG CMD COPY ENTRYPOINT ENV EXPOSE FROM HEALTHCHECK LABEL MAINTAINER ONBUILD RUN \
            SHELL STOPSIGNAL USER VOLUME WORKDIR";
        let is_wrong = |instruction: &String| {
            let (keyword, rest) = instruction.split_once(char::is_whitespace).unwrap_or((instruction, ""));
            let is_path = keyword.eq_ignore_ascii_case("FROM") && rest.trim_start().starts_with(['.', '/']);
            rest.is_empty() || is_path || !KEYWORDS.split(' ').any(|known| known.eq_ignore_ascii_case(keyword))
        };
        instructions(text).into_iter().filter(|it| !it.is_empty()).find(is_wrong).map(|it| crate::one_line(&it))
    }

    /// Those of every stage, whatever the arguments and the architecture.
    pub fn all_context_paths(text: &str) -> BTreeSet<String> {
        Arch::ALL
            .into_iter()
            .flat_map(|arch| stages(text, &BTreeMap::new(), arch))
            .flat_map(|stage| stage.context_paths)
            .collect()
    }
}

impl Build {
    /// With no arguments and no target.
    pub fn new(dockerfile: &Path, context: &Path) -> Result<Self> {
        let resolve = |path: &Path| path.canonicalize().with_context(|| format!("cannot find {}", shown(path)));
        let (dockerfile, context) = (resolve(dockerfile)?, resolve(context)?);
        ensure!(context.is_dir(), "the build context {} is not a folder", shown(&context));
        let digest = sha256(read(&dockerfile)?.as_bytes());
        Ok(Self { dockerfile, context, args: BTreeMap::new(), target: None, digest })
    }

    /// The Dockerfile's text. It fails if that has changed, since the user may have trusted the old one.
    pub fn text(&self) -> Result<String> {
        let text = read(&self.dockerfile)?;
        if sha256(text.as_bytes()) != self.digest {
            return Err(hinted(format!("{} has changed meanwhile", shown(&self.dockerfile)), "run sbx again"));
        }
        Ok(text)
    }

    pub fn inputs(&self, arch: Arch) -> Result<BuildInputs> {
        inputs(&self.text()?, &self.args, self.target.as_deref(), arch)
    }
}

fn shown(path: &Path) -> String {
    crate::one_line(&path.to_string_lossy())
}

fn read(path: &Path) -> Result<String> {
    let read = || {
        let file = open_beneath(File::open("/")?, path.strip_prefix("/")?, Symlinks::Refuse)?;
        ensure!(file.metadata()?.is_file(), "it is not a regular file");
        let mut bytes = Vec::new();
        file.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE, "it is larger than {} MiB", MAX_FILE >> 20);
        Ok(to_text(&bytes))
    };
    read().with_context(|| format!("cannot read {}", shown(path)))
}

fn inputs(text: &str, args: &BTreeMap<String, String>, target: Option<&str>, arch: Arch) -> Result<BuildInputs> {
    let stages = stages(text, args, arch);
    ensure!(stages.len() <= MAX_STAGES, "the Dockerfile has more than {MAX_STAGES} stages");
    let named = |name: &str, before: usize| {
        stages[..before].iter().rposition(|stage| stage.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
    };
    let last = match target {
        Some(name) => {
            named(name, stages.len()).with_context(|| format!("the Dockerfile has no stage {}", crate::quoted(name)))?
        }
        None => stages.len().checked_sub(1).context("the Dockerfile has no FROM line")?,
    };
    let is_image = |name: &&String| *name != "scratch" && is_reference(name);

    let mut lowest = last;
    let mut has_command = stages[last].has_command;
    while let Some(beneath) = stages[lowest].from.as_ref().and_then(|from| named(from, lowest)) {
        lowest = beneath;
        has_command |= stages[lowest].has_command;
    }
    let base_image = stages[lowest].from.as_ref().filter(is_image).cloned();

    let frontend = dockerfile_frontend::to_pull(text, &instructions(text));
    let mut found = BuildInputs { base_image, has_command, frontend, ..BuildInputs::default() };
    let mut seen = BTreeSet::new();
    let mut pending = vec![last];
    while let Some(index) = pending.pop() {
        let Some(stage) = stages.get(index).filter(|_| seen.insert(index)) else { continue };
        found.context_paths.extend(stage.context_paths.iter().cloned());
        let from = stage.from.iter().map(|name| (name, named(name, index)));
        let used = stage.uses.iter().map(|name| (name, name.parse().ok().or_else(|| named(name, stages.len()))));
        for (name, other_stage) in from.chain(used) {
            match other_stage {
                Some(other) => pending.push(other),
                None => found.images.extend(Some(name).filter(is_image).cloned()),
            }
        }
    }
    Ok(found)
}

fn stages(text: &str, args: &BTreeMap<String, String>, arch: Arch) -> Vec<Stage> {
    // BuildKit sets these itself, and a Dockerfile may choose a stage by them.
    let platform =
        [("TARGETOS", "linux"), ("TARGETARCH", arch.name()), ("BUILDOS", "linux"), ("BUILDARCH", arch.name())];
    // Those before the first stage, which are the only ones that FROM sees.
    let mut global_args = BTreeMap::from(platform.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let mut stages: Vec<Stage> = Vec::new();
    for instruction in instructions(text) {
        let (keyword, rest) = instruction.split_once(char::is_whitespace).unwrap_or((&instruction, ""));
        let (flags, operands) = split_flags(rest);
        match (keyword.to_ascii_uppercase().as_str(), stages.last_mut()) {
            ("ARG", None) => {
                for word in words(rest) {
                    let (name, default) = word.split_once('=').unwrap_or((&word, ""));
                    let earlier = global_args.get(name).filter(|_| name == word);
                    let value = args.get(name).or(earlier).cloned().or_else(|| expand(default, &global_args));
                    global_args.extend(value.map(|value| (name.to_owned(), value)));
                }
            }
            ("FROM", _) => {
                let words = words(operands);
                let from = words.first().and_then(|image| expand(image, &global_args));
                stages.push(Stage { name: words.get(2).cloned(), from, ..Stage::default() });
            }
            ("COPY" | "ADD", Some(stage)) => match flags.iter().find_map(|flag| flag.strip_prefix("--from=")) {
                Some(other) => stage.uses.push(other.into()),
                None => {
                    let mut paths = serde_json::from_str(operands).unwrap_or_else(|_| words(operands));
                    paths.pop();
                    paths.retain(|path| !path.starts_with("<<") && !path.contains("://") && !path.starts_with("git@"));
                    stage.context_paths.extend(paths.iter().map(|path| context_path(path)));
                }
            },
            ("RUN", Some(stage)) => {
                for mount in flags.iter().filter_map(|flag| flag.strip_prefix("--mount=")) {
                    let option =
                        |key: &str| mount.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
                    if let Some(other) = option("from") {
                        stage.uses.push(other.into());
                    } else if option("type").is_none_or(|kind| kind == "bind") {
                        stage.context_paths.push(context_path(option("source").or(option("src")).unwrap_or_default()));
                    }
                }
            }
            ("ENTRYPOINT" | "CMD", Some(stage)) => stage.has_command = true,
            _ => {}
        }
    }
    stages
}

/// Each on one line, without comments and the bodies of here-documents.
fn instructions(text: &str) -> Vec<String> {
    let escape = if dockerfile_frontend::directive(text, "escape") == Some("`") { '`' } else { '\\' };
    let mut instructions = Vec::new();
    let mut current = String::new();
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        if line.trim().is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        if let Some(start) = line.trim_end().strip_suffix(escape) {
            current.push_str(start);
            continue;
        }
        current.push_str(line);
        for end in current.split_whitespace().filter_map(here_document_end) {
            // Something like `$((1 <<n))` has no such line.
            let mut after = lines.clone();
            if after.any(|line| line.trim() == end) {
                lines = after;
            } else {
                break;
            }
        }
        instructions.push(std::mem::take(&mut current).trim().to_owned());
    }
    instructions.push(current.trim().into());
    instructions
}

/// `EOF` for `<<EOF` or `<<-"EOF"`.
fn here_document_end(word: &str) -> Option<&str> {
    let end = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
    Some(end.trim_start_matches('-').trim_matches(['"', '\''])).filter(|end| !end.is_empty() && !end.contains('<'))
}

fn split_flags(text: &str) -> (Vec<String>, &str) {
    let mut flags = Vec::new();
    let mut rest = text.trim_start();
    while rest.starts_with("--") {
        let (flag, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        flags.push(flag.replace(['"', '\''], ""));
        rest = after.trim_start();
    }
    (flags, rest)
}

/// Splits at spaces outside quotes, and drops the quotes.
fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut quote = None;
    for c in text.chars() {
        match (quote, c) {
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            (None, _) if c.is_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(c),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

/// Fills in `$NAME`, `${NAME}` and `${NAME:-default}`. `None` for another form, or a variable that only BuildKit knows.
fn expand(mut text: &str, variables: &BTreeMap<String, String>) -> Option<String> {
    let mut result = String::new();
    while let Some((before, after)) = text.split_once('$') {
        let name_length = after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len());
        let (expression, rest) = match after.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => after.split_at(name_length),
        };
        let value = match expression.split_once(":-") {
            Some((name, default)) => {
                variables.get(name).filter(|value| !value.is_empty()).map_or(default, |value| value)
            }
            None => variables.get(expression)?,
        };
        result.extend([before, value]);
        if result.len() > MAX_WORD {
            return None;
        }
        text = rest;
    }
    Some(result + text)
}

/// Without `.` and `..`, and cut before the first name with a variable, which may stand for anything beneath.
fn context_path(source: &str) -> String {
    let names = source.split('/').take_while(|name| !name.contains(['$', '\\']));
    sbx_base::path::beneath_top(&Vec::from_iter(names).join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const STAGES: &str = r#"
ARG VARIANT="3.11" OS
ARG IMAGE=python:${VARIANT}-${OS:-slim}
FROM --platform=$BUILDPLATFORM golang:1.23 AS tools
COPY go.mod ./
from $IMAGE as Base
copy --chown=1:1 a.txt \
    # why
    ./b/*.sh /opt/
COPY ["with space", "/opt"]
RUN <<EOF
COPY in-a-script /
EOF
COPY <<-"END" /file
END
FROM base AS dev
COPY --from=tools /go /go
COPY --from=example.com/uv:1 /uv /bin
ADD https://example.com/a ../conf/$NAME/x /
RUN --mount=type=cache,target=/c --mount=source=lock,target=/lock true
FROM scratch
COPY . /
"#;

    #[test]
    fn the_inputs_are_those_of_the_stages_that_the_target_needs() {
        let args = BTreeMap::from([("VARIANT".into(), "3.12".into())]);
        let found = inputs(STAGES, &args, Some("dev"), Arch::Amd64).unwrap();
        assert_eq!(Vec::from_iter(found.images), ["example.com/uv:1", "golang:1.23", "python:3.12-slim"]);
        assert_eq!(found.base_image.unwrap(), "python:3.12-slim");
        assert_eq!(Vec::from_iter(found.context_paths), ["a.txt", "b/*.sh", "conf", "go.mod", "lock", "with space"]);
    }

    #[test]
    fn the_last_stage_is_the_default_target() {
        let expected = BuildInputs { context_paths: [String::new()].into(), ..BuildInputs::default() };
        assert_eq!(inputs(STAGES, &BTreeMap::new(), None, Arch::Amd64).unwrap(), expected);
    }

    #[test]
    fn a_stage_may_be_chosen_by_the_architecture() {
        let text = "ARG TARGETARCH\nFROM a AS for-amd64\nCMD b\nFROM c AS for-arm64\nFROM for-$TARGETARCH";
        let found = inputs(text, &BTreeMap::new(), None, Arch::Amd64).unwrap();
        assert_eq!((Vec::from_iter(found.images), found.has_command), (vec!["a".into()], true));
        assert_eq!(inputs(text, &BTreeMap::new(), None, Arch::Arm64).unwrap().images, ["c".into()].into());
        assert_eq!(Vec::from_iter(BuildInputs::for_approval(text, &BTreeMap::new(), None).unwrap().images), ["a", "c"]);
    }

    #[test]
    fn a_missing_stage_is_an_error() {
        assert!(inputs(STAGES, &BTreeMap::new(), Some("prod"), Arch::Amd64).is_err());
        assert!(inputs("RUN true", &BTreeMap::new(), None, Arch::Amd64).is_err());
    }

    #[test]
    fn an_image_is_never_a_path() {
        for image in ["/home/a.tar", "./layout", "a.tar", "~/a", "oci://a"] {
            let found = inputs(&format!("FROM {image}\nCOPY --from={image} a b"), &BTreeMap::new(), None, Arch::Amd64);
            assert_eq!(found.unwrap(), BuildInputs::default(), "{image}");
        }
    }

    #[test]
    fn a_dockerfile_that_changed_is_refused() {
        let folder = crate::tests::project(&[("Dockerfile", "\u{feff}FROM a\r\n")]);
        let build = Build::new(&folder.path().join("Dockerfile"), folder.path()).unwrap();
        assert_eq!(build.text().unwrap(), "FROM a\n");
        std::fs::write(&build.dockerfile, "FROM b\n").unwrap();
        assert!(build.text().is_err());
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(1024))]
        #[test]
        fn no_path_leaves_the_context(text in r#"((FROM|COPY|ARG|RUN) (--from=|--mount=src=|a AS )?[a0./${}:=<"\\é -]{0,12}\n){0,6}"#) {
            let found = inputs(&format!("FROM a\n{text}"), &BTreeMap::new(), None, Arch::Amd64).unwrap();
            for path in found.context_paths {
                prop_assert!(!path.starts_with('/') && path.split('/').all(|name| name != ".."));
            }
        }
    }
}
