//! `trusted.json`: what the user has approved in each `sbx.toml`.

use super::requests::host_request;
use super::{Narrowing, Project, Widening};
use anyhow::Result;
use sbx_base::home::Home;
use sbx_base::text::lines;
use sbx_base::versioned_file::{self, Format};
use sbx_detect::KNOWN_TOOLS;
use sbx_kit::ToolRecipe;
use sbx_policy::{Entry, Inspect, PolicyFile, Preset};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Trust {
    projects: BTreeMap<PathBuf, Record>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    trusted: Vec<String>,
    /// All that the file has narrowed since then. To drop a deny is to widen, so that needs approval too.
    kept: Narrowing,
    /// What the user has agreed to of what was detected in its folder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    accepted: Vec<String>,
    /// What they have said no to, of either, and are not asked about again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    declined: Vec<String>,
}

/// A project's file, and how much of it applies.
#[derive(Clone, Default)]
pub struct EffectiveProject {
    pub narrowing: Narrowing,
    /// Empty unless it is trusted as it stands.
    pub widening: Widening,
    /// What `sbx trust` would change, in words.
    pub waiting: Vec<String>,
    pub(crate) accepted: Vec<String>,
    pub(crate) declined: Vec<String>,
    /// `detect = false`, and `devcontainer = false`.
    pub(crate) skips_detection: bool,
    pub(crate) skips_container: bool,
    /// The record after `sbx trust`.
    asked: Record,
}

impl Format for Trust {
    const VERSION: u32 = 1;
}

impl EffectiveProject {
    /// The hosts of the tools that the file names, and of those that were detected and got a yes, by tool.
    pub(crate) fn tool_entries(&self) -> Vec<(&str, Entry)> {
        let is_accepted = |name: &&str| host_request(name).is_some_and(|line| self.accepted.contains(&line));
        let known = KNOWN_TOOLS.iter().copied().filter(|_| !self.accepted.is_empty());
        let names = known.filter(is_accepted).chain(self.widening.tools.iter().map(|tool| tool.name.as_str()));
        names.flat_map(|name| ToolRecipe::of(name).entries().into_iter().map(move |entry| (name, entry))).collect()
    }

    pub fn has_accepted_any(&self) -> bool {
        !self.accepted.is_empty()
    }

    pub(super) fn describe_guest(&self) -> Vec<String> {
        let Narrowing { mask, guest_only, .. } = &self.narrowing;
        [self.widening.describe_guest(), lines("mask ", mask), lines("guest-only ", guest_only)].concat()
    }

    pub fn rules(&self) -> PolicyFile {
        let narrow = &self.narrowing;
        let wide = &self.widening;
        let mut rules = PolicyFile::from([&wide.allows[..], &narrow.denies].concat());
        rules.preset = narrow.preset.clone().or(wide.preset.clone());
        rules.inspect = narrow.inspects_all.then_some(Inspect::All);
        rules.refuse_fetching = narrow.refuse_fetching;
        rules.refuse_credentials = narrow.refuse_credentials;
        rules.packages.allow = wide.packages.clone();
        rules
    }
}

impl Trust {
    pub fn path(home: &Home) -> PathBuf {
        home.state.join("trusted.json")
    }

    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::load(path)?.unwrap_or_default())
    }

    /// `default_preset` is that of all sandboxes.
    pub fn judge(&self, file: &Path, project: Project, default_preset: &Preset) -> EffectiveProject {
        let Record { trusted, kept: mut narrowing, accepted, declined } =
            self.projects.get(file).cloned().unwrap_or_default();
        let [skips_detection, skips_container] = [project.detect, project.devcontainer].map(|it| it == Some(false));
        let (asked, widening) = project.split(default_preset);
        narrowing.join(&asked);
        // The user may have narrowed their own since.
        narrowing.preset.take_if(|preset| !preset.is_within(default_preset));
        let wanted = widening.describe();
        let still_there = HashSet::<String>::from_iter(asked.describe());
        let dropped = narrowing
            .describe()
            .into_iter()
            .filter(|line| !still_there.contains(line))
            .map(|line| format!("no longer: {line}"));
        let is_trusted = wanted == trusted;
        EffectiveProject {
            waiting: wanted.iter().filter(|_| !is_trusted).cloned().chain(dropped).collect(),
            widening: if is_trusted { widening } else { Widening::default() },
            narrowing,
            asked: Record { trusted: wanted, kept: asked, accepted: accepted.clone(), declined: Vec::new() },
            accepted,
            declined,
            skips_detection,
            skips_container,
        }
    }

    fn edit(home: &Home, file: &Path, change: impl Fn(&mut Record)) -> Result<()> {
        let path = Self::path(home);
        let changed = || {
            let mut trust = Self::open(&path)?;
            let record = trust.projects.entry(file.into()).or_default();
            let before = record.clone();
            change(record);
            anyhow::Ok((*record != before).then_some(trust))
        };
        if changed()?.is_none() {
            return Ok(());
        }
        let _lock = versioned_file::lock_file(&path.with_extension("lock"))?;
        changed()?.map_or(Ok(()), |trust| trust.save(&path))
    }

    /// Keeps what narrows, should the file lose it.
    pub fn remember(home: &Home, file: &Path, project: &EffectiveProject) -> Result<()> {
        Self::edit(home, file, |record| record.kept.join(&project.narrowing))
    }

    /// For what was shown, whatever the file has come to hold meanwhile.
    pub fn grant(home: &Home, file: &Path, shown: &EffectiveProject, detected: &[String]) -> Result<()> {
        let mut granted = shown.asked.clone();
        granted.accepted.retain(|line| !detected.contains(line));
        granted.accepted.extend_from_slice(detected);
        Self::edit(home, file, |record| *record = granted.clone())
    }

    /// For a project that has moved. An answer that the user has given at its new place stands.
    pub(crate) fn follow(home: &Home, from: &Path, to: &Path) -> Result<()> {
        let Some(old) = Self::open(&Self::path(home))?.projects.remove(from) else { return Ok(()) };
        Self::edit(home, to, |record| {
            if record.trusted.is_empty() && record.accepted.is_empty() && record.declined.is_empty() {
                let kept = std::mem::replace(record, old.clone()).kept;
                record.kept.join(&kept);
            }
        })?;
        Self::revoke(home, from)
    }

    pub(crate) fn decline(home: &Home, file: &Path, shown: &[String]) -> Result<()> {
        Self::edit(home, file, |record| record.declined = shown.into())
    }

    pub fn revoke(home: &Home, file: &Path) -> Result<()> {
        Self::edit(home, file, |record| *record = Record { kept: record.kept.clone(), ..Record::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Bench(tempfile::TempDir);

    impl Bench {
        fn judge(&self, text: &str) -> EffectiveProject {
            let home = Home::under(self.0.path());
            let file = self.0.path().join("sbx.toml");
            std::fs::write(&file, text).unwrap();
            let project = Trust::open(&Trust::path(&home)).unwrap().judge(
                &file,
                Project::load(&file).unwrap(),
                &Preset::default(),
            );
            Trust::remember(&home, &file, &project).unwrap();
            project
        }

        fn rules(&self, text: &str) -> Vec<String> {
            self.judge(text).rules().entries.iter().map(ToString::to_string).collect()
        }

        fn trust(&self, text: &str) {
            Trust::grant(&Home::under(self.0.path()), &self.0.path().join("sbx.toml"), &self.judge(text), &[]).unwrap();
        }
    }

    #[test]
    fn what_widens_needs_approval_again_whenever_it_changes() {
        let bench = Bench(tempfile::tempdir().unwrap());
        let file = "allow_network = ['a.test']\ndeny_network = ['b.test']\n";
        assert_eq!(bench.rules(file), ["deny b.test"]);
        assert_eq!(bench.judge(file).waiting, ["allow a.test"]);
        bench.trust(file);
        let untidy =
            "\u{feff}# note\r\n\r\n  allow-network = [ ' A.Test. ' ] \r\ndeny_network = ['b.test', 'c.test']\r\n";
        assert_eq!(bench.rules(untidy), ["allow a.test", "deny b.test", "deny c.test"]);
        assert_eq!(bench.rules(&format!("{untidy}env = ['HOME']")), ["deny b.test", "deny c.test"]);
    }

    #[test]
    fn what_narrows_outlasts_its_line_until_the_user_agrees() {
        let bench = Bench(tempfile::tempdir().unwrap());
        bench.judge("preset = 'agent-only'\ndeny_network = ['b.test']");
        let after = bench.judge("preset = 'balanced'");
        assert_eq!(after.waiting, ["no longer: preset agent-only", "no longer: deny b.test"]);
        assert_eq!((after.rules().preset.unwrap().to_string(), after.rules().entries.len()), ("agent-only".into(), 1));
        bench.trust("");
        assert!(bench.rules("").is_empty() && bench.judge("").waiting.is_empty());
    }

    #[test]
    fn trust_and_what_narrows_move_with_the_project() {
        let bench = Bench(tempfile::tempdir().unwrap());
        let home = Home::under(bench.0.path());
        let [here, there] = ["sbx.toml", "other/sbx.toml"].map(|name| bench.0.path().join(name));
        let file = "allow_network = ['a.test']";
        bench.trust(&format!("{file}\ndeny_network = ['b.test']"));
        Trust::follow(&home, &here, &there).unwrap();
        assert_eq!(bench.rules(file), ["deny b.test"]);
        Trust::follow(&home, &there, &here).unwrap();
        assert_eq!(bench.rules(file), ["allow a.test", "deny b.test"]);
    }

    #[test]
    fn a_wider_preset_or_a_negated_mask_is_no_narrowing() {
        let project = Bench(tempfile::tempdir().unwrap())
            .judge("preset = 'allow-all'\nmask = ['!.env']\nsetup.commands = [\"a\\nb\"]");
        assert_eq!(project.waiting, ["preset allow-all", "unmask .env", "at set-up, run a\\nb"]);
        assert!(
            project.rules().preset.is_none()
                && project.narrowing.mask.is_empty()
                && project.widening.setup.commands.is_empty()
        );
    }
}
