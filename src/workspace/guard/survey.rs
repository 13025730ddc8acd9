//! Walks the shares for what no pattern can tell: where configs and guarded links lead, and what is hidden.

use super::unseen::own_worktrees;
use super::{Guarded, Rules, Settings, git_config, relative};
use crate::home::Home;
use crate::workspace::folders::Folders;
use crate::workspace::key::{Key, normalise};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

const MAX_LINKS: usize = 40;
const MAX_INCLUDES: usize = 64;

/// What bears on the shares from outside them. A command gathers it, since a supervisor has no environment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outside {
    home: Option<Key>,
    /// The user's own git configs, which apply to every repository.
    git_configs: Vec<Key>,
    /// sbx itself, and the links by which the home folder or sbx's settings may lead into a share.
    programs: Vec<Key>,
    /// Ignore rules, each with the folder that it is relative to.
    pub(super) ignores: Vec<(Key, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    pub settings: Settings,
    pub outside: Outside,
    /// The shares that need no protecting.
    pub read_only: BTreeSet<Key>,
    pub held: BTreeSet<Key>,
    pub masked: BTreeSet<Key>,
    pub git_folders: BTreeSet<Key>,
    /// Once here, always here: the guest can edit `.gitignore`.
    pub guest_only: BTreeSet<Key>,
    /// Folders with a guest-only name that the guest has been shown.
    pub shared: BTreeSet<Key>,
    /// The admin folder of each worktree on the guest's own disk, and the `.git` file that it names.
    #[serde(default)]
    pub own_worktrees: BTreeMap<Key, Key>,
}

/// A config's keys, in lower case but for the subsection, and values. Includes are not followed.
pub(super) fn entries(text: &[u8]) -> Option<Vec<(String, String)>> {
    let file =
        gix::config::File::from_bytes_no_includes(text, gix::config::file::Metadata::api(), Default::default()).ok()?;
    let mut entries = Vec::new();
    for section in file.sections() {
        let sub = section.header().subsection_name().map(|sub| format!(".{sub}")).unwrap_or_default();
        let prefix = format!("{}{sub}", section.header().name().to_string().to_ascii_lowercase());
        for name in BTreeSet::from_iter(section.value_names().map(|name| name.to_string().to_ascii_lowercase())) {
            entries.extend(section.values(&name).iter().map(|value| (format!("{prefix}.{name}"), value.to_string())));
        }
    }
    Some(entries)
}

/// Only a regular file: a guest may have left a pipe.
fn read_text(path: &Path) -> String {
    let is_small_file = path.metadata().is_ok_and(|found| found.is_file() && found.len() <= super::judge::MAX_JUDGED);
    is_small_file
        .then(|| std::fs::read(path).ok())
        .flatten()
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .unwrap_or_default()
}

/// Every link on the way to `path`, and then where it ends, which need not exist.
fn trail(path: &Path) -> Vec<PathBuf> {
    let (mut links, mut reached) = (Vec::new(), PathBuf::new());
    let parts = |path: &Path| path.components().rev().map(|part| PathBuf::from(part.as_os_str())).collect::<Vec<_>>();
    let mut pending = parts(path);
    while let Some(part) = pending.pop() {
        reached = normalise(&reached.join(part));
        if let Some(target) = reached.read_link().ok().filter(|_| links.len() < MAX_LINKS) {
            links.push(reached.clone());
            reached.pop();
            pending.extend(parts(&target));
        }
    }
    links.push(reached);
    links
}

impl Outside {
    pub fn gather(home: &Home, git_configs: Vec<PathBuf>, roots: &[&Path]) -> Self {
        let (user, config) = (dirs::home_dir(), dirs::config_dir());
        let mut programs: Vec<Key> = std::env::current_exe().into_iter().map(Key).collect();
        for folder in user.iter().chain(&config).chain([&home.config]) {
            programs.extend(
                folder
                    .read_dir()
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path())
                    .filter(|path| is_setting_link(path, user.as_deref()))
                    .map(Key),
            );
        }
        let named = git_configs
            .iter()
            .flat_map(|path| entries(read_text(path).as_bytes()))
            .flatten()
            .rfind(|(key, _)| key == "core.excludesfile");
        let excludes =
            named.map(|(_, path)| expand(&path, user.as_deref())).or(config.map(|folder| folder.join("git/ignore")));
        let mut ignores = Vec::new();
        for root in roots {
            ignores.extend(excludes.iter().map(|file| (Key::from(root), read_text(file))));
            let top = root.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0);
            for base in Vec::from_iter(root.ancestors().take(top + 1).skip(1)).into_iter().rev() {
                ignores.extend(
                    [".git/info/exclude", ".gitignore"].map(|file| (Key::from(base), read_text(&base.join(file)))),
                );
            }
        }
        Self { home: user.map(Key), git_configs: git_configs.into_iter().map(Key).collect(), programs, ignores }
    }
}

/// In the home folder itself, a link without a dot is only a short cut.
fn is_setting_link(path: &Path, home: Option<&Path>) -> bool {
    path.is_symlink()
        && (path.parent() != home || path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")))
}

fn expand(path: &str, home: Option<&Path>) -> PathBuf {
    path.strip_prefix("~/").zip(home).map_or(path.into(), |(rest, home)| home.join(rest))
}

#[derive(Default)]
struct Sightings {
    links: Vec<PathBuf>,
    /// Each git folder, and where git runs programs for it.
    repositories: Vec<(PathBuf, PathBuf)>,
    folders: Vec<PathBuf>,
}

impl Survey {
    /// Also returns the folders that are worth watching. `is_guests_own` knows the folders that the guest made.
    pub fn take(folders: &Folders, earlier: Self, is_guests_own: &dyn Fn(&Path) -> bool) -> (Self, Vec<PathBuf>) {
        let mut rules =
            Rules::new(Self { held: BTreeSet::new(), masked: BTreeSet::new(), shared: BTreeSet::new(), ..earlier });
        let seen = walk(folders, &mut rules, is_guests_own);
        let mut survey = rules.survey;
        survey.own_worktrees = own_worktrees(folders, &survey, is_guests_own);
        let inside = |paths: Vec<PathBuf>| paths.into_iter().filter(|path| folders.root_of(path).is_some()).map(Key);
        let mut programs: Vec<PathBuf> = survey.outside.programs.iter().map(|path| path.0.clone()).collect();
        for (folder, tree) in &seen.repositories {
            programs.extend(named_by_configs(&survey.outside, Some((folder, tree))));
        }
        programs.extend(named_by_configs(&survey.outside, None));
        survey.held.extend(programs.iter().flat_map(|path| inside(trail(path))));
        // A guarded link may lead to a folder that holds more links.
        loop {
            let rules = Rules::new(survey.clone());
            for link in &seen.links {
                if rules.guards(folders, link, FileType::Symlink).is_some_and(|why| why != Guarded::Pointer) {
                    survey.held.extend(inside(trail(link)));
                }
                let is_secret = |path: &Key| {
                    !path.is_dir() && !survey.settings.tracked.contains(path) && !path.ends_with(".env.example")
                };
                if rules.masks(folders, link, false) {
                    survey.masked.extend(Vec::from_iter(inside(trail(link)).next_back().filter(is_secret)));
                }
            }
            if survey == rules.survey {
                return (survey, seen.folders);
            }
        }
    }
}

fn walk(folders: &Folders, rules: &mut Rules, is_guests_own: &dyn Fn(&Path) -> bool) -> Sightings {
    let mut seen = Sightings::default();
    let roots = folders
        .0
        .iter()
        .map(|(root, _)| root)
        .filter(|root| folders.root_of(root).is_some_and(|(outer, _)| outer == *root));
    let mut pending: Vec<PathBuf> = roots.cloned().collect();
    // From a subfolder, hooks run at the top of the repository.
    seen.repositories.extend(
        pending
            .iter()
            .flat_map(|root| root.ancestors().skip(1).find_map(|top| Some((git_folder_at(top)?, top.to_owned())))),
    );
    while let Some(folder) = pending.pop() {
        let entries = folders.list(&folder).unwrap_or_default();
        let has = |wanted: &str| entries.iter().any(|(name, _)| name == wanted);
        let is_git_folder = has("HEAD") && (has("objects") || has("commondir"));
        if is_git_folder {
            rules.survey.git_folders.insert(Key::from(&folder));
            seen.repositories.push((folder.clone(), folder.clone()));
        }
        seen.repositories
            .extend(has(".git").then(|| git_folder_at(&folder)).flatten().map(|git| (git, folder.clone())));
        for (name, kind) in &entries {
            let path = folder.join(name);
            if is_git_folder && ["objects", "refs", "logs", "lfs"].iter().any(|bulk| name == bulk) {
                continue;
            } else if rules.masks(folders, &path, kind.is_dir()) && !kind.is_symlink() {
                rules.survey.masked.insert(Key(path));
            } else if kind.is_symlink() {
                seen.links.push(path);
            } else if kind.is_dir() {
                let has_the_name = rules.usual_guest_only.matches(&relative(folders, &path));
                let is_new = has_the_name
                    && !rules.survey.guest_only.contains(&*path)
                    && !rules.own_guest_only.matches(&relative(folders, &path));
                if rules.is_guest_only(folders, &path, true) && !(is_new && (is_guests_own(&path) || is_tracked(&path)))
                {
                    rules.survey.guest_only.insert(Key(path));
                    continue;
                }
                rules.survey.shared.extend(has_the_name.then(|| Key::from(&path)));
                pending.push(path);
            }
        }
        seen.folders.push(folder);
    }
    seen
}

fn is_tracked(folder: &Path) -> bool {
    crate::workspace::clone::tracked_files(folder).next().is_some()
}

/// Where `tree/.git` is, or leads.
pub(super) fn git_folder_at(tree: &Path) -> Option<PathBuf> {
    let entry = tree.join(".git");
    let target = read_text(&entry).strip_prefix("gitdir: ").map(|target| tree.join(target.trim_end()));
    target.unwrap_or(entry).canonicalize().ok()
}

/// The files and folders that a repository's configs, and the user's, have git read or run.
fn named_by_configs(outside: &Outside, repository: Option<(&Path, &Path)>) -> Vec<PathBuf> {
    let mut configs: Vec<PathBuf> = outside.git_configs.iter().map(|path| path.0.clone()).collect();
    let (mut named, tree) = (configs.clone(), repository.map_or(Path::new("/"), |(_, tree)| tree));
    if let Some((folder, _)) = repository {
        configs.extend([
            folder.join(read_text(&folder.join("commondir")).trim_end()).join("config"),
            folder.join("config.worktree"),
        ]);
    }
    let home = outside.home.as_deref();
    for index in 0..MAX_INCLUDES {
        let Some(config) = configs.get(index).cloned() else { break };
        for (key, value) in entries(read_text(&config).as_bytes()).unwrap_or_default() {
            if key == "include.path" || (key.starts_with("includeif.") && key.ends_with(".path")) {
                configs.push(config.with_file_name("").join(expand(&value, home)));
                named.extend(configs.last().cloned());
            } else if ["core.hookspath", "init.templatedir"].contains(&key.as_str()) {
                named.push(tree.join(expand(&value, home)));
            } else if !git_config::is_allowed_key(&key) && !key.ends_with("url") && key != "core.worktree" {
                // Any word of a command may be a script.
                let words = value
                    .split(|c: char| c.is_whitespace() || "!\"';|&()<>=".contains(c))
                    .map(|word| expand(word, home));
                let is_script = |word: &PathBuf| {
                    tree.join(word).is_file()
                        || (word.components().next() == Some(Component::CurDir) && !tree.join(word).exists())
                };
                named.extend(words.filter(is_script).map(|word| tree.join(word)));
            }
        }
    }
    named
}
