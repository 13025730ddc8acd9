//! Scans the shares for what no pattern can tell: where configs, triggers and guarded links lead.

use super::{GUEST_ONLY, Guarded, Rules, Settings, git_config, references};
use crate::git::config::entries;
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use rustix::fs::FileType;
use sbx_base::env::Env;
use sbx_base::home::Home;
use sbx_base::path::normalise;
use sbx_base::path_patterns::fold;
use sbx_secret_scan::FileKind;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

const MAX_LINKS: usize = 40;
const MAX_INCLUDES: usize = 64;
/// Of the files whose names say nothing, so many are offered for a look at their content.
const MAX_CANDIDATES: usize = 5000;

/// What bears on the shares from outside them. A command gathers it, since a supervisor has no environment variables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ScanContext {
    home: Option<PathKey>,
    /// The user's own git configs, which apply to every repository.
    git_configs: Vec<PathKey>,
    /// sbx itself, and the links by which the home folder or sbx's settings may lead into a share.
    programs: Vec<PathKey>,
    /// Ignore rules, each with the folder that it is relative to.
    pub(super) ignores: Vec<(PathKey, String)>,
    /// Where in the guest its git reads the user's own ignore rules, without the first slash, and those rules.
    #[serde(default)]
    pub ignore_files: Vec<(String, String)>,
}

/// What a walk of the shares has found. The event log keeps the latest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scan {
    pub settings: Settings,
    pub outside: ScanContext,
    /// The shares that need no protecting.
    pub read_only: BTreeSet<PathKey>,
    /// All the shares. A command may reach folders around them too.
    #[serde(default)]
    pub roots: BTreeSet<PathKey>,
    pub held: BTreeSet<PathKey>,
    /// The files that triggers run.
    #[serde(default)]
    pub referenced: BTreeSet<PathKey>,
    /// Those of git's hooks again, from the top of a worktree.
    #[serde(default)]
    pub run_from_top: BTreeSet<PathKey>,
    /// The first trigger that runs the project itself, and its command.
    #[serde(default)]
    pub unfollowed: Option<(PathKey, String)>,
    #[serde(default)]
    pub has_hooks_in_manifests: bool,
    /// What was found to be hidden, in whole or in part. The file server checks each file for itself.
    pub masked: BTreeSet<PathKey>,
    /// Those of them that git has in a pack, where they cannot be hidden.
    #[serde(default)]
    pub packed: BTreeSet<PathKey>,
    /// Where the links with a credential's name lead.
    #[serde(default)]
    pub linked: BTreeSet<PathKey>,
    /// The top of the worktree of each git folder.
    #[serde(default)]
    pub worktrees: BTreeMap<PathKey, PathKey>,
    pub git_folders: BTreeSet<PathKey>,
    /// Once here, always here: the guest can edit `.gitignore`.
    pub guest_only: BTreeSet<PathKey>,
    /// Folders with a guest-only name that the guest has been shown.
    pub shared: BTreeSet<PathKey>,
    /// The admin folder of each worktree on the guest's own disk, and the `.git` file that it names.
    #[serde(default)]
    pub own_worktrees: BTreeMap<PathKey, PathKey>,
}

/// Only a regular file: a guest may have left a pipe.
fn read_text(path: &Path) -> String {
    let is_small_file =
        path.metadata().is_ok_and(|found| found.is_file() && found.len() <= super::git_hazards::MAX_CHECKED);
    is_small_file
        .then(|| std::fs::read(path).ok())
        .flatten()
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .unwrap_or_default()
}

/// Every link on the way to `path`, and then where it ends, which need not exist.
fn trail(path: &Path) -> Vec<PathBuf> {
    let mut links = Vec::new();
    let mut reached = PathBuf::new();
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

impl ScanContext {
    pub fn home(&self) -> Option<&Path> {
        self.home.as_deref()
    }

    /// Each of `roots` comes with the user's own ignore rules for it.
    pub fn gather(env: &Env, home: &Home, git_configs: Vec<PathBuf>, roots: &[(&Path, &str)]) -> Self {
        let user = env.home_dir.clone();
        let config = env.config_dir.clone();
        let mut programs: Vec<PathKey> = env.executable.iter().cloned().map(PathKey).collect();
        for folder in user.iter().chain(&config).chain([&home.config]) {
            programs.extend(
                folder
                    .read_dir()
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path())
                    .filter(|path| is_setting_link(path, user.as_deref()))
                    .map(PathKey),
            );
        }
        let mut ignores = Vec::new();
        for (root, excludes) in roots {
            ignores.push((PathKey::from(root), excludes.to_string()));
            let top = root.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0);
            for base in Vec::from_iter(root.ancestors().take(top + 1).skip(1)).into_iter().rev() {
                ignores.extend(
                    [".git/info/exclude", ".gitignore"].map(|file| (PathKey::from(base), read_text(&base.join(file)))),
                );
            }
        }
        Self {
            home: user.map(PathKey),
            git_configs: git_configs.into_iter().map(PathKey).collect(),
            programs,
            ignores,
            ignore_files: Vec::new(),
        }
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

/// What a scan has seen besides.
#[derive(Default)]
pub struct Candidates {
    /// The folders that are worth watching.
    pub folders: Vec<PathBuf>,
    /// What the user has masked, and the files whose names say that they may hold a credential.
    pub named: Vec<PathBuf>,
    /// Other files, the shallowest first.
    pub others: Vec<PathBuf>,
}

#[derive(Default)]
struct WalkResult {
    links: Vec<PathBuf>,
    /// Each git folder, and where git runs programs for it.
    repositories: Vec<(PathBuf, PathBuf)>,
    /// The files whose commands are followed.
    triggers: Vec<PathBuf>,
    candidates: Candidates,
}

impl Scan {
    /// `is_guests_own` knows the folders that the guest made.
    pub fn take(folders: &RootedDirs, earlier: Self, is_guests_own: &dyn Fn(&Path) -> bool) -> (Self, Candidates) {
        let lasting = Self {
            settings: earlier.settings,
            outside: earlier.outside,
            read_only: earlier.read_only,
            roots: earlier.roots,
            masked: earlier.masked,
            packed: earlier.packed,
            git_folders: earlier.git_folders,
            guest_only: earlier.guest_only,
            own_worktrees: earlier.own_worktrees,
            ..Self::default()
        };
        let mut rules = Rules::new(lasting);
        let mut seen = walk(folders, &mut rules, is_guests_own);
        let mut scan = rules.scan;
        scan.own_worktrees = own_worktrees(folders, &scan, is_guests_own);
        let worktrees = seen.repositories.iter().filter(|(git, top)| git != top);
        scan.worktrees = worktrees.map(|(git, top)| (git.into(), top.into())).collect();
        scan.follow_triggers(folders, &seen);
        scan.follow_links(folders, &seen.links);
        seen.candidates.named.extend(scan.linked.iter().map(|path| path.0.clone()));
        (scan, seen.candidates)
    }

    fn hold_trail(&mut self, folders: &RootedDirs, path: &Path) {
        self.held.extend(trail(path).into_iter().filter(|step| folders.root_of(step).is_some()).map(PathKey));
    }

    fn follow_triggers(&mut self, folders: &RootedDirs, seen: &WalkResult) {
        let programs = self.outside.programs.iter().map(|path| path.0.clone());
        for path in Vec::from_iter(programs.chain(named_by_configs(&self.outside, None))) {
            self.hold_trail(folders, &path);
        }
        for (git, top) in &seen.repositories {
            let named = named_by_configs(&self.outside, Some((git, top)));
            for path in &named {
                self.hold_trail(folders, path);
            }
            if git == top {
                continue;
            }
            // A folder among them has hooks, and a file may be a script.
            let mut scripts = vec![crate::git::common_folder(git).join("hooks")];
            scripts.extend(named);
            let hooks = scripts.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
            let hooks = Vec::from_iter(hooks.map(|hook| hook.path()).filter(|hook| references::is_hook(hook)));
            let manifest = top.join("package.json");
            self.has_hooks_in_manifests |= references::hook_settings(&read_text(&manifest)).is_some();
            scripts.retain(|script| references::is_program(script, &read_text(script)));
            for trigger in hooks.iter().chain(&scripts).chain([&manifest]) {
                let run = self.follow(folders, trigger, top);
                self.run_from_top.extend(run.iter().filter_map(|path| path.strip_prefix(top).ok()).map(PathKey::from));
            }
        }
        for trigger in &seen.triggers {
            let tops = self.worktrees.values().filter(|top| trigger.starts_with(&***top)).map(|top| top.0.clone());
            let top = tops.max().or_else(|| Some(folders.root_of(trigger)?.0.clone())).unwrap_or_default();
            self.follow(folders, trigger, &top);
        }
    }

    /// Returns the files that it runs.
    fn follow(&mut self, folders: &RootedDirs, trigger: &Path, top: &Path) -> Vec<PathBuf> {
        let read = |path: &Path| read_text(path).into_bytes();
        let found = references::follow(trigger, top, self.outside.home(), &read);
        self.has_hooks_in_manifests |= found.reads_manifests;
        self.unfollowed = self.unfollowed.take().or(found.unfollowed.map(|command| (trigger.into(), command)));
        for folder in &found.folders {
            self.hold_trail(folders, folder);
        }
        let files = found.files.iter().flat_map(|file| trail(file)).filter(|step| folders.root_of(step).is_some());
        let files = Vec::from_iter(files);
        self.referenced.extend(files.iter().map(PathKey::from));
        files
    }

    /// A guarded link may lead to a folder that holds more links.
    fn follow_links(&mut self, folders: &RootedDirs, links: &[PathBuf]) {
        while !links.is_empty() {
            let rules = Rules::new(self.clone());
            for link in links {
                let why = rules.guards(folders, link, FileType::Symlink);
                if why.is_some_and(|why| matches!(why, Guarded::Listed | Guarded::InGitFolder(..) | Guarded::Head(_))) {
                    self.hold_trail(folders, link);
                }
                let names = rules.relative(folders, link);
                let is_named = matches!(FileKind::of_names(&names), FileKind::Dotenv | FileKind::Credential);
                if (is_named && !rules.unmasks(&names)) || rules.masks_names(&names) {
                    let target =
                        trail(link).pop().filter(|target| folders.root_of(target).is_some() && !target.is_dir());
                    self.linked.extend(target.filter(|target| FileKind::of(target) != FileKind::Example).map(PathKey));
                }
            }
            if *self == rules.scan {
                return;
            }
        }
    }
}

fn walk(folders: &RootedDirs, rules: &mut Rules, is_guests_own: &dyn Fn(&Path) -> bool) -> WalkResult {
    let mut seen = WalkResult::default();
    let roots = folders
        .0
        .iter()
        .map(|(root, _)| root)
        .filter(|root| folders.root_of(root).is_some_and(|(outer, _)| outer == *root));
    let mut pending: VecDeque<PathBuf> = roots.cloned().collect();
    // From a subfolder, hooks run at the top of the repository.
    for root in &pending {
        let outer = root.ancestors().skip(1).find_map(|top| Some((git_folder_at(top)?, top.to_owned())));
        seen.triggers.extend(outer.iter().flat_map(|(_, top)| references::usual_triggers(top)));
        seen.repositories.extend(outer);
    }
    while let Some(folder) = pending.pop_front() {
        let entries = folders.list(&folder).unwrap_or_default();
        let has = |wanted: &str| entries.iter().any(|(name, _)| name == wanted);
        let is_git_folder = has("HEAD") && (has("objects") || has("commondir"));
        if is_git_folder {
            rules.scan.git_folders.insert(PathKey::from(&folder));
            seen.repositories.push((folder.clone(), folder.clone()));
        }
        if has(".git")
            && let Some(git) = git_folder_at(&folder)
        {
            seen.repositories.push((git, folder.clone()));
        }
        let is_in_git_folder = rules.git_folder_of(&folder).is_some();
        let mut names = rules.relative(folders, &folder);
        let mut whole = sbx_base::path_patterns::folded(&folder);
        let depths = (names.len(), whole.len());
        for (name, kind) in &entries {
            if is_git_folder && ["objects", "refs", "logs", "lfs"].iter().any(|bulk| name == bulk) {
                continue;
            }
            names.truncate(depths.0);
            whole.truncate(depths.1);
            names.push(fold(name.as_encoded_bytes()));
            whole.extend(names.last().cloned());
            if !kind.is_dir() && references::is_followed(&whole) {
                seen.triggers.push(folder.join(name));
            }
            let Candidates { named, others, .. } = &mut seen.candidates;
            if kind.is_symlink() {
                seen.links.push(folder.join(name));
            }
            if rules.masks_names(&names) {
                named.push(folder.join(name));
            } else if kind.is_dir() {
                let path = folder.join(name);
                if enters(folders, rules, &path, &names, is_guests_own) {
                    pending.push_back(path);
                }
            } else if !is_in_git_folder {
                match FileKind::of_names(&names) {
                    FileKind::Exempt => {}
                    kind if kind.is_suspect() => named.push(folder.join(name)),
                    _ if others.len() < MAX_CANDIDATES => others.push(folder.join(name)),
                    _ => {}
                }
            }
        }
        seen.candidates.folders.push(folder);
    }
    seen
}

/// Notes whether a folder is guest-only, and says whether the walk goes into it.
fn enters(
    folders: &RootedDirs,
    rules: &mut Rules,
    path: &Path,
    names: &[String],
    is_guests_own: &dyn Fn(&Path) -> bool,
) -> bool {
    let has_the_name = GUEST_ONLY.matches(names);
    let is_new = has_the_name && !rules.scan.guest_only.contains(path) && !rules.own_guest_only.matches(names);
    if rules.is_guest_only(folders, path, true) && !(is_new && (is_guests_own(path) || is_tracked(path))) {
        rules.scan.guest_only.insert(path.into());
        return false;
    }
    if has_the_name {
        rules.scan.shared.insert(path.into());
    }
    true
}

fn is_tracked(folder: &Path) -> bool {
    crate::clone::tracked_files(folder).next().is_some()
}

/// Where `tree/.git` is, or leads.
fn git_folder_at(tree: &Path) -> Option<PathBuf> {
    let entry = tree.join(".git");
    let target = read_text(&entry).strip_prefix("gitdir: ").map(|target| tree.join(target.trim_end()));
    target.unwrap_or(entry).canonicalize().ok()
}

/// The files and folders that a repository's configs, and the user's, have git read or run.
fn named_by_configs(outside: &ScanContext, repository: Option<(&Path, &Path)>) -> Vec<PathBuf> {
    let mut configs: Vec<PathBuf> = outside.git_configs.iter().map(|path| path.0.clone()).collect();
    let mut named = configs.clone();
    let tree = repository.map_or(Path::new("/"), |(_, tree)| tree);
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

/// Where an admin folder says that its worktree's `.git` file is. The path may be relative to that folder.
pub(super) fn worktree_pointer(folders: &RootedDirs, admin: &Path) -> Option<PathBuf> {
    let text = folders.read(&admin.join("gitdir"), super::git_hazards::MAX_CHECKED).ok()?;
    Some(OsStr::from_bytes(text.trim_ascii_end()).into())
}

/// The worktrees that this guest made on its own disk. They stay its own after the record of that has aged.
fn own_worktrees(
    folders: &RootedDirs,
    scan: &Scan,
    is_guests_own: &dyn Fn(&Path) -> bool,
) -> BTreeMap<PathKey, PathKey> {
    let mut own = BTreeMap::new();
    for admin in scan.git_folders.iter().filter(|it| scan.own_worktrees.contains_key(*it) || is_guests_own(it)) {
        let Some(pointer) = worktree_pointer(folders, admin) else { continue };
        let is_on_host = git_folder_at(&admin.join(&pointer).with_file_name("")).is_some_and(|found| found == **admin);
        if !is_on_host {
            own.insert(admin.clone(), PathKey(pointer));
        }
    }
    own
}
