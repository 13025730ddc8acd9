//! The work in a clone that a fetch or a merge does not bring, as the guest reports it.

use crate::client;
use crate::model::clone_spec::Part;
use crate::model::sandbox::Sandbox;
use anyhow::Result;
use sbx_base::text::{count, some_of};
use sbx_workspace::clone::Repository;

#[derive(Debug, Default)]
pub(super) struct LeftOut {
    /// Uncommitted, in the clone's own working tree.
    pub files: usize,
    /// With commits that its `HEAD` lacks.
    pub branches: Vec<String>,
    tags: Vec<String>,
    stashes: usize,
    /// With uncommitted files.
    worktrees: usize,
    submodules: usize,
}

impl LeftOut {
    pub fn of(sandbox: &Sandbox, part: &Part) -> Result<Self> {
        let mut left_out = Self::parse(&client::run_git_text(sandbox, "left_out", &part.guest, &[])?);
        let repository = Repository::open(&part.host)?;
        left_out.tags.retain(|tag| !repository.has_tag(tag));
        Ok(left_out)
    }

    fn parse(text: &[u8]) -> Self {
        let mut left_out = Self::default();
        for line in String::from_utf8_lossy(text).lines() {
            match line.split_once(' ').unwrap_or((line, "")) {
                ("file", _) => left_out.files += 1,
                ("stash", _) => left_out.stashes += 1,
                ("worktree", _) => left_out.worktrees += 1,
                ("submodule", _) => left_out.submodules += 1,
                ("branch", name) => left_out.branches.push(name.into()),
                ("tag", name) => left_out.tags.push(name.into()),
                _ => {}
            }
        }
        left_out
    }

    /// `None` if there is nothing.
    pub fn in_words(&self) -> Option<String> {
        let named = |one: &str, several: &str, names: &[String]| {
            some_of(names.to_vec(), 5).map(|list| format!("{} {list}", if names.len() == 1 { one } else { several }))
        };
        let counted = |number: usize, words: String| Some(words).filter(|_| number > 0);
        let parts = [
            counted(self.files, count(self.files, "uncommitted file")),
            named("the branch", "the branches", &self.branches),
            named("the tag", "the tags", &self.tags),
            counted(self.stashes, format!("{} stash{}", self.stashes, if self.stashes == 1 { "" } else { "es" })),
            counted(self.worktrees, format!("uncommitted files in {}", count(self.worktrees, "other worktree"))),
            counted(self.submodules, format!("uncommitted files in {}", count(self.submodules, "submodule"))),
        ];
        Some(Vec::from_iter(parts.into_iter().flatten()).join("; ")).filter(|words| !words.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_is_named_and_any_other_line_is_not() {
        let words = LeftOut::parse(b"file\nfile\nbranch a\nbranch b\ntag v1\nstash\n\xff junk\nsubmodule\n").in_words();
        let all = "2 uncommitted files; the branches a, b; the tag v1; 1 stash; uncommitted files in 1 submodule";
        assert_eq!((words.as_deref(), LeftOut::parse(b"\n").in_words()), (Some(all), None));
    }
}
