//! Tells git's everyday files from those that would make it run something.

use super::{GIT, Guarded, Rules, git_config, rebase_todo, references};
use crate::rooted_dirs::RootedDirs;
use rustix::fs::FileType;
use sbx_base::path::normalise;
use sbx_base::path_patterns::folded;
use std::path::{Component, Path, PathBuf};

/// A larger file is never found harmless.
pub const MAX_CHECKED: u64 = 4 << 20;
const STRATEGIES: [&str; 6] = ["ort", "recursive", "resolve", "octopus", "ours", "subtree"];

/// A regular file as it would be after a change.
pub struct Proposal<'a> {
    pub old: &'a str,
    pub new: &'a str,
    pub is_executable: bool,
    /// The host had no such file before the guest made it.
    pub is_guests_own: bool,
}

/// A ref or a reflog, since a branch may be called `config` or `hooks/x`, beside a `HEAD`.
fn is_ref(text: &str) -> bool {
    text.lines().all(|line| line.get(..40).is_some_and(|start| start.bytes().all(|byte| byte.is_ascii_hexdigit())))
}

impl Rules {
    pub fn is_harmless(&self, folders: &RootedDirs, path: &Path, why: &Guarded<'_>, change: &Proposal<'_>) -> bool {
        let new = change.new;
        match why {
            Guarded::Listed | Guarded::IgnoreRules => false,
            Guarded::Manifest => references::hook_settings(new)
                .is_none_or(|settings| Some(settings) == references::hook_settings(change.old)),
            Guarded::Pointer => self.points_home(folders, path, new),
            Guarded::Head(folder) => {
                self.git_files(folders, folder).iter().all(|file| self.is_harmless_as_it_is(folders, folder, file))
            }
            Guarded::InGitFolder(folder, names) => match Vec::from_iter(names.iter().map(String::as_str))[..] {
                ["hooks", name] if name.ends_with(".sample") => true,
                ["hooks", _, ..] => {
                    !change.is_executable
                        && !new.is_empty()
                        && is_ref(new)
                        && folded(folder).iter().any(|name| name == "refs")
                }
                ["config" | "config.worktree"] => {
                    (is_ref(change.old) && is_ref(new))
                        || git_config::is_harmless(change.old, new, change.is_guests_own)
                }
                ["commondir"] => {
                    let list = folder.parent().filter(|list| list.ends_with("worktrees"));
                    new.trim_end_matches('\n') == "../.."
                        && list.and_then(Path::parent).is_some_and(|common| self.is_known_git_folder(common))
                }
                _ if rebase_todo::is_list(names) => rebase_todo::adds_only_picks(change.old.as_bytes(), new.as_bytes()),
                ["rebase-merge", "strategy"] => STRATEGIES.contains(&new.trim_end_matches('\n')),
                // A strategy with a slash in it is a path to a program.
                ["sequencer", "opts"] => !new.contains(['/', '\\']),
                _ => false,
            },
        }
    }

    /// Taking away a pointer or a rebase's state runs nothing. Taking away the user's hook or setting is theirs to
    /// allow.
    pub fn is_harmless_to_remove(
        &self,
        folders: &RootedDirs,
        path: &Path,
        why: &Guarded<'_>,
        is_guests_own: bool,
    ) -> bool {
        match why {
            Guarded::Listed | Guarded::IgnoreRules => false,
            Guarded::Manifest => {
                let text = folders.read(path, MAX_CHECKED).unwrap_or_default();
                references::hook_settings(&String::from_utf8_lossy(&text)).is_none()
            }
            Guarded::InGitFolder(folder, names) if names[0] == "hooks" || names[0].starts_with("config") => {
                is_guests_own || self.is_harmless_as_it_is(folders, folder, path)
            }
            _ => true,
        }
    }

    fn is_harmless_as_it_is(&self, folders: &RootedDirs, folder: &Path, file: &Path) -> bool {
        // With a second name, it could be rewritten through that.
        let metadata = folders
            .metadata(file)
            .ok()
            .flatten()
            .filter(|metadata| metadata.kind() == FileType::RegularFile && metadata.links == 1);
        let text = folders.read(file, MAX_CHECKED).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let why = Guarded::InGitFolder(folder, file.strip_prefix(folder).map(folded).unwrap_or_default());
        metadata.zip(text).is_some_and(|(metadata, new)| {
            self.is_harmless(
                folders,
                file,
                &why,
                &Proposal { old: "", new: &new, is_executable: metadata.mode & 0o111 != 0, is_guests_own: false },
            )
        })
    }

    /// What would be guarded if `folder` were a git folder.
    pub(super) fn git_files(&self, folders: &RootedDirs, folder: &Path) -> Vec<PathBuf> {
        let mut files = Vec::new();
        let mut pending = vec![folder.to_owned()];
        while let Some(at) = pending.pop() {
            // What cannot be listed counts as a file, which is then not found harmless.
            let Ok(entries) = folders.list(&at).inspect_err(|_| files.push(at.clone())) else { continue };
            for (path, kind) in entries.into_iter().map(|(name, kind)| (at.join(name), kind)) {
                let names = path.strip_prefix(folder).map(folded).unwrap_or_default();
                match (GIT.covers(&names), GIT.pass_through(&names), kind) {
                    (true, _, FileType::Directory) | (_, true, FileType::Directory) => pending.push(path),
                    (true, _, _) | (_, true, FileType::Symlink) => files.push(path),
                    _ => {}
                }
            }
        }
        files
    }

    /// Whether a `.git` file leads to a worktree's or a submodule's part of a git folder that is guarded.
    fn points_home(&self, folders: &RootedDirs, path: &Path, text: &str) -> bool {
        let Some(target) = text
            .strip_prefix("gitdir: ")
            .map(|rest| Path::new(rest.trim_end_matches('\n')))
            .filter(|_| text.lines().count() == 1)
        else {
            return false;
        };
        // After a name, which could be a link, `..` could lead anywhere.
        let is_plain = !target
            .components()
            .skip_while(|part| *part == Component::ParentDir)
            .any(|part| part == Component::ParentDir);
        let target = normalise(&path.with_file_name("").join(target));
        let is_part = |list: &Path| {
            (list.ends_with("worktrees") || list.ends_with("modules"))
                && list.parent().is_some_and(|folder| self.is_known_git_folder(folder))
        };
        is_plain
            && target.ancestors().skip(1).any(is_part)
            && folders.metadata(&target).is_ok_and(|found| found.is_some_and(|found| found.kind().is_dir()))
    }
}
