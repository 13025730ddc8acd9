//! Merges a guest's commit into what the user has checked out. Both steps run [the host's git](super::host_git).

use super::grafts::Grafts;
use super::host_git::printed;
use super::{Repository, as_path};
use crate::git::{Difference, Store};
use anyhow::{Context, Result, ensure};
use gix::ObjectId;
use gix::objs::tree::EntryKind;
use sbx_base::error::hinted;
use sbx_base::text::some_of;
use std::collections::HashSet;
use std::path::PathBuf;

/// A merge of more commits is refused, since each is searched for triggers.
const MAX_COMMITS: usize = 20_000;
/// The exit status of a git that does not know an option.
const USAGE_ERROR: i32 = 129;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MergeStyle {
    /// As `git merge` does it: a fast-forward, or else a merge commit.
    Merge,
    Squash,
}

/// What a merge would do. Making it changes no ref and no file.
pub struct MergePlan {
    pub style: MergeStyle,
    pub tip: ObjectId,
    /// The user's commit, unless their branch has none yet.
    pub(super) head: Option<ObjectId>,
    /// Those that the user's branch gains, the newest first.
    pub(super) commits: Vec<ObjectId>,
    /// The merged tree, with markers where it has conflicts, and how it differs from the user's.
    pub(super) tree: ObjectId,
    pub(super) changes: Vec<Difference>,
    is_clean: bool,
    grafts: Option<Grafts>,
}

#[derive(Debug, PartialEq)]
pub enum MergeOutcome {
    /// With what git printed.
    Merged(String),
    /// The files that wait for the user. There are none if only the commit failed, as when it cannot be signed.
    Unfinished { printed: String, conflicts: Vec<String> },
}

impl MergePlan {
    /// Whether the user's branch has all of it, as commits or as content.
    pub fn is_empty(&self) -> bool {
        self.commits.is_empty() || (self.is_clean && self.changes.is_empty())
    }

    pub fn paths(&self) -> impl Iterator<Item = String> {
        self.changes.iter().map(|change| change.path.to_string())
    }

    /// The submodules that it moves. As with `git merge`, their checkouts stay as they are.
    pub fn submodules(&self) -> impl Iterator<Item = String> {
        let is_submodule = |change: &&Difference| change.new.is_some_and(|new| new.kind == EntryKind::Commit);
        self.changes.iter().filter(is_submodule).map(|change| change.path.to_string())
    }
}

impl Repository {
    /// Reads objects within limits, which a guest's trees need.
    pub(super) fn store(&self) -> Result<Store> {
        Store::open(self.git.common_dir().join("objects"), self.git.object_hash())
            .with_context(|| format!("cannot read the objects of {}", self.top.display()))
    }

    /// The branch that is checked out, in words.
    pub fn checkout_name(&self) -> String {
        self.branch().map_or("your detached HEAD".into(), |branch| branch.shorten().to_string())
    }

    pub fn branch_tip(&self, branch: &str) -> Option<ObjectId> {
        Some(self.git.find_reference(format!("refs/heads/{branch}").as_str()).ok()?.try_id()?.detach())
    }

    pub fn has_tag(&self, name: &str) -> bool {
        self.git.find_reference(format!("refs/tags/{name}").as_str()).is_ok()
    }

    /// Whether `commit` is in the history of what is checked out.
    pub fn is_built_on(&self, commit: ObjectId) -> Result<bool> {
        let store = self.store()?;
        Ok(self.head()?.is_some_and(|head| store.is_ancestor(commit, head)))
    }

    fn conflicts(&self) -> Result<Vec<String>> {
        let listed = self.run_git(&["ls-files", "-z", "--unmerged"])?.stdout;
        let paths = String::from_utf8_lossy(&listed);
        let mut paths = Vec::from_iter(paths.split('\0').filter_map(|line| Some(line.split_once('\t')?.1.to_owned())));
        paths.dedup();
        Ok(paths)
    }

    fn check_ready_to_merge(&self) -> Result<()> {
        let top = self.top.display();
        if self.git.workdir().is_none() {
            return Err(hinted(format!("{top} is a bare repository"), "run this in one of its worktrees"));
        }
        if self.git.state().is_some() || !self.conflicts()?.is_empty() {
            let message = format!("{top} is in the middle of a merge, a rebase or the like");
            return Err(hinted(message, "`git status` says how to finish or abort it"));
        }
        // Git writes these through a link, and a guest that shares the folder may have left one.
        let written = ["MERGE_MSG", "MERGE_MODE", "MERGE_HEAD", "SQUASH_MSG", "COMMIT_EDITMSG", "logs/HEAD"];
        match written.iter().map(|name| self.git.git_dir().join(name)).find(|path| path.is_symlink()) {
            Some(link) => Err(hinted(format!("{} is a symbolic link", link.display()), "remove it")),
            None => Ok(()),
        }
    }

    /// Also says whether it has no conflict.
    pub(super) fn merged_tree(
        &self,
        store: &Store,
        head: Option<ObjectId>,
        tip: ObjectId,
        grafts: Option<&Grafts>,
    ) -> Result<(ObjectId, bool)> {
        let theirs = store.tree_of(Some(tip)).context("the sandbox did not send a commit that it named")?;
        let Some(head) = head else { return Ok((theirs, true)) };
        let Some(base) = self.git.merge_base(head, tip)? else {
            let message = format!("that work has no history in common with {}", self.top.display());
            return Err(hinted(message, "run this in a checkout of the repository that was cloned"));
        };
        if base == head {
            return Ok((theirs, true));
        }
        let ran = self.run_grafted(&["merge-tree", "--write-tree", &head.to_string(), &tip.to_string()], grafts)?;
        match (ran.status.code(), ran.stdout.split(|byte| *byte == b'\n').next().map(ObjectId::from_hex)) {
            (Some(status @ (0 | 1)), Some(Ok(tree))) => Ok((tree, status == 0)),
            // A git before 2.38 cannot tell. All that differs on the two sides is then taken to arrive.
            (Some(USAGE_ERROR), _) => Ok((theirs, false)),
            _ => Err(hinted(format!("git cannot merge that: {}", printed(&ran)), "`git fsck`")),
        }
    }

    /// `taken` are the commits that earlier merges and fetches have brought.
    pub fn plan_merge(&self, tip: ObjectId, style: MergeStyle, taken: &HashSet<ObjectId>) -> Result<MergePlan> {
        self.check_ready_to_merge()?;
        let store = self.store()?;
        let head = self.head()?;
        let mut commits = store.commits_beyond(tip, Vec::from_iter(head), MAX_COMMITS + 1);
        if commits.len() > MAX_COMMITS {
            return Err(hinted(format!("that is over {MAX_COMMITS} commits"), format!("git merge {tip}")));
        }
        let grafts = head.map(|head| self.find_grafts(&store, head, &commits, taken)).transpose()?.flatten();
        let (tree, is_clean) = self.merged_tree(&store, head, tip, grafts.as_ref())?;
        if let Some(grafts) =
            grafts.as_ref().filter(|grafts| style == MergeStyle::Squash || grafts.squashed.contains(&tip))
        {
            commits =
                store.commits_beyond(tip, Vec::from_iter(head.into_iter().chain(grafts.squashed.clone())), MAX_COMMITS);
        }
        let changes = store.tree_of(head).and_then(|ours| store.diff(ours, tree));
        let changes = changes.context("the sandbox's files are too many, or cannot be read")?;
        Ok(MergePlan { style, tip, head, commits, tree, changes, is_clean, grafts })
    }

    /// Git overwrites an ignored file without a word, and that may be the only copy of a `.env`.
    fn untracked_in_the_way(&self, plan: &MergePlan) -> Vec<String> {
        let tracked = HashSet::<PathBuf>::from_iter(super::tracked_files(&self.top));
        let is_added = |change: &&Difference| change.old.is_none();
        let mut found = Vec::new();
        for change in plan.changes.iter().filter(is_added) {
            let path = self.top.join(as_path(&change.path));
            let above = Vec::from_iter(path.ancestors().take_while(|step| *step != self.top));
            let is_file = |step: &&std::path::Path| step.symlink_metadata().is_ok_and(|found| !found.is_dir());
            if let Some(file) = above.into_iter().rev().find(is_file) {
                found.push(file.to_owned());
            } else if change.new.is_some_and(|new| new.kind != EntryKind::Commit) {
                let inside = walkdir::WalkDir::new(&path).into_iter().flatten();
                found.extend(inside.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path));
            }
        }
        found.retain(|path| !tracked.contains(path));
        found.dedup();
        found.iter().map(|path| path.strip_prefix(&self.top).unwrap_or(path).display().to_string()).collect()
    }

    /// `source` names the work in the commit's message. On an error, nothing has changed.
    pub fn merge(&self, plan: &MergePlan, source: &str) -> Result<MergeOutcome> {
        ensure!(self.head()? == plan.head, "{} has moved meanwhile, so nothing was merged", self.checkout_name());
        self.check_ready_to_merge()?;
        if let Some(names) = some_of(self.untracked_in_the_way(plan), 5) {
            return Err(hinted(format!("the merge would overwrite your untracked {names}"), "move that aside"));
        }
        let put_away = "commit or stash your changes, and merge again";
        let tip = plan.tip.to_string();
        let run_merge = |arguments: &[&str]| self.run_grafted(arguments, plan.grafts.as_ref());
        let ran = match plan.style {
            MergeStyle::Merge => {
                let message = format!("Merge {source}");
                run_merge(&["merge", "--no-squash", "--commit", "--no-edit", "--no-verify", "-m", &message, &tip])?
            }
            MergeStyle::Squash if plan.head.is_none() => {
                return Err(hinted("your branch has no commit to squash onto", "leave out --squash"));
            }
            MergeStyle::Squash => {
                if !self.run_git(&["diff-index", "--cached", "--quiet", "HEAD", "--"])?.status.success() {
                    return Err(hinted("your staged changes would become part of the squashed commit", put_away));
                }
                run_merge(&["merge", "--squash", "--ff", "--quiet", &tip])?
            }
        };
        if !ran.status.success() {
            let conflicts = self.conflicts()?;
            if conflicts.is_empty() && self.git.state().is_none() {
                let has_edits = !self.run_git(&["diff", "--quiet", "--no-ext-diff", "HEAD", "--"])?.status.success();
                let hint = if has_edits { put_away } else { "--squash, or `sbx fetch` and git itself" };
                return Err(hinted(format!("git refused the merge:\n{}", printed(&ran)), hint));
            }
            return Ok(MergeOutcome::Unfinished { printed: printed(&ran), conflicts });
        }
        match plan.style {
            MergeStyle::Merge => Ok(MergeOutcome::Merged(printed(&ran))),
            MergeStyle::Squash => self.commit_squash(plan, source),
        }
    }

    /// Git's own message follows the subject. It names the commits, by which [`super::merged`] knows them later.
    fn commit_squash(&self, plan: &MergePlan, source: &str) -> Result<MergeOutcome> {
        let store = self.store()?;
        let first = plan.commits.last().and_then(|id| store.subject(*id)).filter(|subject| !subject.trim().is_empty());
        let path = self.git.git_dir().join("SQUASH_MSG");
        let mut message = tempfile::NamedTempFile::new()?;
        let subject = first.unwrap_or(format!("Merge {source}"));
        std::io::Write::write_all(&mut message, &[subject.as_bytes(), b"\n\n", &std::fs::read(path)?].concat())?;
        let file = message.path().to_string_lossy();
        let ran = self.run_git(&["commit", "--no-verify", "--allow-empty", "--cleanup=whitespace", "-F", &file])?;
        Ok(if ran.status.success() {
            MergeOutcome::Merged(printed(&ran))
        } else {
            MergeOutcome::Unfinished { printed: printed(&ran), conflicts: Vec::new() }
        })
    }
}
