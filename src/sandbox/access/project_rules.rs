//! The user's rules for every sandbox of one project. They are kept on the host, where no guest can change them.

use crate::context::Context;
use crate::create::here::sandboxes_here;
use crate::model::spec::Spec;
use anyhow::{Context as _, Result};
use sbx_base::home::Home;
use sbx_packages::PackageRules;
use sbx_policy::{Effect, PolicyFile};
use sbx_workspace::clone::{self, Repository};
use std::path::{Path, PathBuf};

/// The top of a project's repository, or its folder if it has none.
#[derive(Clone, Debug, PartialEq)]
pub struct ProjectRoot(pub PathBuf);

impl ProjectRoot {
    /// It goes by what was recorded before any guest ran, so that a guest cannot choose its project by making a `.git`.
    pub fn of(spec: &Spec) -> Option<Self> {
        let cloned = spec.clone.iter().flat_map(|cloning| cloning.parts()).next().map(|part| part.host.clone());
        let around = spec.outer_git.as_ref().map(|outer| outer.top.clone());
        cloned.or(around).or_else(|| Some(spec.project_share()?.host.clone().into())).map(Self)
    }

    /// That of a sandbox that would be made in `folder`.
    pub(crate) fn around(folder: &Path) -> Self {
        let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
        // A folder that merely lies beneath some repository, such as one of dotfiles, is not part of it.
        let repository = Repository::around(&folder).ok().flatten();
        let repository = repository.filter(|_| clone::tracked_files(&folder).next().is_some());
        Self(repository.map_or(folder, |repository| repository.top))
    }

    /// That of the current folder.
    pub fn here(ctx: &Context<'_>) -> Result<Self> {
        let folder = ctx.env.current_dir.as_ref().context("cannot find the current folder")?;
        let around = Self::around(folder);
        if around.0.join(".git").exists() {
            return Ok(around);
        }
        let of_sandbox = sandboxes_here(ctx)?.iter().find_map(|sandbox| Self::of(&sandbox.spec().ok()?));
        Ok(of_sandbox.unwrap_or(around))
    }

    pub fn policy_path(&self, home: &Home) -> PathBuf {
        let digest = sbx_base::hash::sha256(self.0.as_os_str().as_encoded_bytes());
        let name = self.0.file_name().unwrap_or_default().to_string_lossy();
        let name = String::from_iter(name.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(40));
        home.state.join("projects").join(format!("{name}-{}.toml", &digest[..24]))
    }

    /// After its folder has moved. Other sandboxes may still have the old path, and must not lose their denies.
    pub(crate) fn copy_rules(&self, home: &Home, to: &Self) -> Result<()> {
        let path = to.policy_path(home);
        let rules = PolicyFile::load(&self.policy_path(home))?;
        // The user may have removed an allow there since, and that must not come back.
        let rules = if path.exists() { denies(rules) } else { rules };
        rules.merge_into(&path)
    }
}

/// What the user has allowed for their own work on a project is not for code or callers that they do not trust.
pub(crate) fn takes_project_allows(spec: &Spec) -> bool {
    !spec.untrusted && !spec.is_for_api_caller()
}

/// The part of a project's rules that applies to this sandbox.
pub(crate) fn applicable(rules: PolicyFile, spec: &Spec) -> PolicyFile {
    if takes_project_allows(spec) { rules } else { denies(rules) }
}

fn denies(rules: PolicyFile) -> PolicyFile {
    let mut denies = PolicyFile::from(Vec::from_iter(rules.entries.into_iter().filter(|it| it.effect == Effect::Deny)));
    denies.packages = PackageRules::denying(rules.packages.deny);
    denies
}

pub(crate) fn load(home: &Home, spec: &Spec) -> Result<PolicyFile> {
    let Some(root) = ProjectRoot::of(spec) else { return Ok(PolicyFile::default()) };
    Ok(applicable(PolicyFile::load(&root.policy_path(home))?, spec))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stored_formats::fixture_sandbox;
    use sbx_policy::Entry;

    fn rules() -> PolicyFile {
        PolicyFile::from(Entry::list(&["a.test".parse().unwrap()], &[], &["b.test".parse().unwrap()]))
    }

    #[test]
    fn a_clone_and_a_direct_sandbox_have_one_project() {
        let fixtures = sbx_testing::Fixtures::new();
        let [direct, clone] = ["demo", "cloned"].map(|name| fixture_sandbox(&fixtures, name).spec().unwrap());
        assert!(ProjectRoot::of(&direct).is_some());
        assert_eq!(ProjectRoot::of(&direct), ProjectRoot::of(&clone));
    }

    #[test]
    fn an_untrusted_sandbox_and_an_api_callers_get_only_the_denies() {
        let fixtures = sbx_testing::Fixtures::new();
        let spec = fixture_sandbox(&fixtures, "demo").spec().unwrap();
        assert_eq!(applicable(rules(), &spec), rules());
        for spec in [Spec { untrusted: true, ..spec.clone() }, Spec { secrets: Some(Default::default()), ..spec }] {
            assert_eq!(applicable(rules(), &spec).entries, rules().entries[1..]);
        }
    }

    #[test]
    fn a_moved_project_keeps_its_rules() {
        let root = tempfile::tempdir().unwrap();
        let home = Home::under(root.path());
        let [old, new] = ["/a/project", "/b/project"].map(|path| ProjectRoot(path.into()));
        rules().merge_into(&old.policy_path(&home)).unwrap();
        assert!(!new.policy_path(&home).exists());
        old.copy_rules(&home, &new).unwrap();
        assert_eq!(PolicyFile::load(&new.policy_path(&home)).unwrap().entries, rules().entries);
    }
}
