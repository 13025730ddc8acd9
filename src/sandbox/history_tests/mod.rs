//! The model test: agents and a user take turns in one repository, with undo, apply and removal in between.
//! Every third history has `accept` and `undo -p` too.
//!
//! Every line that anyone writes is unique and names its author, so the `oracle` can tell whose work went where.
//! The histories in `guarded` do the same with secrets in the folder, and with triggers that are committed.
//! `SBX_HISTORIES=N` sets how many histories run, and `SBX_HISTORY=SEED` starts from that seed, by default for one.

#![allow(clippy::disallowed_methods, reason = "tests read their own environment")]

mod commands;
mod guarded;
mod oracle;

use commands::Commands;
use oracle::{Oracle, View};
use sbx_workspace::server::test_agent::{TestAgent, Tree, git, read_tree, write_tree};
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

const HISTORIES: u64 = 200;
const TURNS: usize = 16;
const NAMES: [&str; 2] = ["first", "second"];
const FILES: [&str; 8] = ["a", "b", "c", "notes", "new", "dir/d", "dir/e", "moved/d"];
/// Ignored, and too large to be merged.
const LOG: &str = "big.log";
/// `{}` stands for a new word, and `%` for a file.
const GIT: [&str; 26] = [
    "status --short",
    "add %",
    "add -A",
    "commit -qm {}",
    "commit -qam {}",
    "commit -qam {}",
    "commit -qam {}",
    "commit -qa --amend -m {}",
    "checkout -q .",
    "checkout -qb topic",
    "checkout -q topic",
    "checkout -q side",
    "checkout -q main",
    "checkout -q main",
    "branch -qD side",
    "merge -q --ff-only side",
    "reset -q",
    "reset -q --soft HEAD~",
    "reset -q --hard HEAD~",
    "stash push -qm {}",
    "stash push -qum {}",
    "stash pop -q",
    "stash drop -q",
    "clean -qfd",
    "gc -q",
    "gc -q --prune=now",
];

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % end as u64) as usize
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())]
    }
}

#[derive(Debug)]
enum Action {
    Write { path: &'static str, text: String, by_rename: bool },
    Append { path: &'static str, text: String },
    Rename { from: &'static str, to: &'static str },
    Remove(&'static str),
    SetMode(&'static str, u32),
    Git(String),
}

struct History {
    project: PathBuf,
    random: Random,
    commands: Commands,
    agents: [Option<TestAgent>; 2],
    oracle: Oracle,
    words: u32,
    /// What has happened, to be shown if a check fails.
    trace: Vec<String>,
}

/// A repository with a second branch, packed refs, a stash, and files that are untracked or ignored.
fn template(folder: &Path) -> Tree {
    let project = folder.join("template");
    fs::create_dir_all(project.join("dir")).unwrap();
    let fill = |name: &str, word: &str| {
        fs::write(project.join(name), String::from_iter((0..6).map(|line| format!("user_{word}{line}=1\n")))).unwrap()
    };
    let run = |lines: &[&str]| lines.iter().for_each(|line| _ = git(&project, line).unwrap());
    fs::write(project.join(".gitignore"), ".env\n.envrc\n*.log\n").unwrap();
    ["a", "b", "dir/d"].into_iter().for_each(|name| fill(name, &name.replace('/', "_")));
    run(&["init -q -b main --template=", "add -A", "commit -qm user_one", "checkout -qb side"]);
    fill("dir/e", "e");
    run(&["add -A", "commit -qm user_side", "checkout -q main"]);
    fill("c", "c");
    run(&["add -A", "commit -qm user_two", "gc -q"]);
    fill("b", "stashed");
    run(&["stash push -qm user_stash"]);
    [("notes", "notes"), (".env", "key"), (".envrc", "rc")].into_iter().for_each(|(name, word)| fill(name, word));
    read_tree(&project, |_| true)
}

impl History {
    fn word(&mut self, author: &str) -> String {
        self.words += 1;
        format!("{author}_{}", self.words)
    }

    fn line(&mut self, author: &str) -> String {
        format!("{}=1\n", self.word(author))
    }

    /// With a line added, replaced or dropped.
    fn edited(&mut self, old: Option<&[u8]>, author: &str) -> String {
        let old = String::from_utf8_lossy(old.unwrap_or_default());
        let mut lines = Vec::from_iter(old.split_inclusive('\n').map(String::from));
        let at = self.random.below(lines.len() + 1);
        let kind = self.random.below(6);
        if at < lines.len() && kind < 3 {
            lines.remove(at);
        }
        if kind > 0 || lines.is_empty() {
            lines.insert(at, self.line(author));
        }
        lines.concat()
    }

    fn choose(&mut self, author: &str) -> Action {
        let project = self.project.clone();
        let can_be_made = |path: &str| project.join(path).parent().unwrap().is_dir();
        loop {
            let path = self.random.pick(&FILES);
            let other = self.random.pick(&FILES);
            let old = fs::read(project.join(path)).ok();
            return match self.random.below(24) {
                0..=5 if can_be_made(path) => Action::Write {
                    path,
                    text: self.edited(old.as_deref(), author),
                    by_rename: self.random.below(2) == 0,
                },
                6 if old.is_some() => Action::Append { path, text: self.line(author) },
                7 | 8 if old.is_some() && other != path && can_be_made(other) => {
                    Action::Rename { from: path, to: other }
                }
                9 if old.is_some() => Action::Remove(path),
                10 if old.is_some() => Action::SetMode(path, self.random.pick(&[0o755, 0o644])),
                11 if project.join("dir").exists() && !project.join("moved").exists() => match self.random.below(3) {
                    0 => Action::Remove("dir"),
                    _ => Action::Rename { from: "dir", to: "moved" },
                },
                12 | 13 if project.join(LOG).exists() => match self.random.below(5) {
                    0 => Action::Remove(LOG),
                    1 => Action::Rename { from: LOG, to: "old.log" },
                    _ => Action::Append { path: LOG, text: self.line(author) },
                },
                14 => Action::Append { path: self.random.pick(&[".env", ".envrc"]), text: self.line(author) },
                15 if author == "user" => {
                    let old = fs::read(project.join(".envrc")).ok();
                    Action::Write { path: ".envrc", text: self.edited(old.as_deref(), author), by_rename: true }
                }
                16.. => Action::Git(self.random.pick(&GIT).replace("{}", &self.word(author)).replace('%', path)),
                _ => continue,
            };
        }
    }

    fn user_does(&mut self, action: Action) {
        self.trace.push(format!("user: {action:?}"));
        let place = |path: &str| self.project.join(path);
        match &action {
            Action::Write { path, text, by_rename: false } => fs::write(place(path), text).unwrap(),
            Action::Write { path, text, by_rename: true } => {
                fs::write(place("saving"), text).and_then(|()| fs::rename(place("saving"), place(path))).unwrap()
            }
            Action::Append { path, text } => fs::File::options()
                .append(true)
                .create(true)
                .open(place(path))
                .unwrap()
                .write_all(text.as_bytes())
                .unwrap(),
            Action::Rename { from, to } => fs::rename(place(from), place(to)).unwrap(),
            Action::Remove(path) => fs::remove_file(place(path)).or_else(|_| fs::remove_dir_all(place(path))).unwrap(),
            Action::SetMode(path, mode) => fs::set_permissions(place(path), fs::Permissions::from_mode(*mode)).unwrap(),
            Action::Git(line) => self.trace.extend(git(&self.project, line).err()),
        }
        self.oracle.after_user(&action);
    }

    fn agent(&mut self, which: usize) -> &mut TestAgent {
        if self.agents[which].is_none() {
            self.agents[which] = Some(self.commands.start(NAMES[which]));
            self.begin_run(which);
        }
        self.agents[which].as_mut().unwrap()
    }

    fn begin_run(&mut self, which: usize) {
        self.trace.push(format!("{} begins a run", NAMES[which]));
        self.commands.begin_run(NAMES[which]);
        self.oracle.begin_run(which);
    }

    fn agent_does(&mut self, which: usize, action: Action) {
        self.agent(which);
        self.trace.push(format!("{}: {action:?}", NAMES[which]));
        let agent = self.agents[which].as_mut().unwrap();
        match &action {
            Action::Write { path, text, by_rename: false } => agent.write(path, text.as_bytes()),
            Action::Write { path, text, by_rename: true } => agent.replace(path, text.as_bytes(), 0o644),
            Action::Append { path, text } => agent.append(path, text.as_bytes()),
            Action::Rename { from, to } => agent.rename(from, to),
            Action::Remove(path) => agent.remove(path),
            Action::SetMode(path, mode) => agent.set_mode(path, *mode),
            Action::Git(line) => self.trace.extend(agent.git(line).err()),
        }
        self.oracle.after_agent(which, &action);
    }

    /// The user saves a file that the agent has open, and the agent writes on.
    fn write_together(&mut self, which: usize) {
        let path = self.random.pick(&FILES);
        if !self.project.join(path).exists() {
            return;
        }
        let first = self.line("agent");
        let second = self.line("agent");
        let agent = self.agent(which);
        let file = agent.open(path);
        agent.append_to(file, first.as_bytes());
        self.trace.push(format!("{}: appends {first:?} to {path}, and keeps it open", NAMES[which]));
        self.oracle.after_agent(which, &Action::Append { path, text: first });
        let text = self.edited(fs::read(self.project.join(path)).ok().as_deref(), "user");
        self.user_does(Action::Write { path, text, by_rename: false });
        if self.random.below(2) == 0 {
            self.agent_does(which, Action::Write { path, text: second, by_rename: false });
        }
        self.agent(which).guest.release(file);
    }

    fn undo(&mut self, which: usize, force: bool, all: bool) {
        if !self.commands.exists(NAMES[which]) {
            return;
        }
        self.oracle.check_diff(which, &self.commands.added_by_agent(NAMES[which]));
        self.trace.push(format!("undo {}, force: {force}, all: {all}", NAMES[which]));
        let left = self.commands.undo(NAMES[which], force, all);
        self.trace.extend(left.iter().map(|line| format!("  left alone {line}")));
        self.oracle.after_undo(which, force, all, left.is_empty());
        self.oracle.check_versions(&self.commands.kept_versions());
    }

    fn turn(&mut self) {
        let which = usize::from(self.random.below(4) == 0);
        match self.random.below(40) {
            0..=16 => {
                let action = self.choose("agent");
                self.agent_does(which, action);
            }
            17..=29 => {
                let action = self.choose("user");
                self.user_does(action);
            }
            30 => self.write_together(which),
            31 | 32 if self.agents[which].is_some() => self.begin_run(which),
            33..=35 => {
                let force = self.random.below(6) == 0;
                self.undo(which, force, false);
            }
            36 | 37 if self.commands.exists(NAMES[which]) => {
                self.trace.push(format!("apply {}", NAMES[which]));
                self.commands.apply(NAMES[which]);
                self.oracle.after_apply(which);
            }
            38 if self.agents[which].take().is_some() => {
                if self.random.below(2) == 0 {
                    self.trace.push(format!("{} restarts", NAMES[which]));
                    self.agents[which] = Some(self.commands.start(NAMES[which]));
                } else {
                    self.trace.push(format!("rm {}", NAMES[which]));
                    self.commands.remove(NAMES[which]);
                }
            }
            39 => {
                self.agent_does(which, Action::Remove(".git"));
                self.undo(which, false, false);
            }
            _ => {}
        }
    }

    /// The user accepts changes, or undoes some hunks.
    fn review(&mut self) {
        let which = usize::from(self.random.below(4) == 0);
        let name = NAMES[which];
        if !self.commands.exists(name) {
            return;
        }
        if self.random.below(2) == 0 {
            let file = Some(self.random.pick(&FILES)).filter(|_| self.random.below(3) > 0);
            self.trace.push(format!("accept {name} {file:?}"));
            assert!(!self.commands.accept(name, file), "diff still lists what was accepted");
            self.oracle.after_accept(which);
        } else {
            self.trace.push(format!("undo -p {name}"));
            let left = self.commands.undo_hunks(name, || self.random.below(3) > 0);
            self.trace.extend(left.iter().map(|line| format!("  left alone {line}")));
            self.oracle.after_undoing_hunks();
        }
        self.oracle.check_versions(&self.commands.kept_versions());
    }

    fn play(&mut self, has_reviews: bool) {
        for _ in 0..TURNS {
            self.turn();
            if has_reviews && self.random.below(4) == 0 {
                self.review();
            }
        }
        for which in [1, 0] {
            if self.random.below(3) == 0 && self.agents[which].take().is_some() {
                self.trace.push(format!("rm {}", NAMES[which]));
                self.commands.remove(NAMES[which]);
            }
            let all = self.random.below(2) == 0;
            self.undo(which, false, all);
        }
        self.oracle.check_versions(&self.commands.kept_versions());
        // That brings back the objects which an agent's `git gc` has pruned.
        self.trace.push("undo --all of every sandbox that there has been".into());
        self.commands.undo_everything();
        self.oracle.finish(&self.commands.kept_versions());
    }
}

/// Whether it passed.
/// The error is the steps that led to a failure.
type Outcome = Result<(), Vec<String>>;

fn play(root: &Path, project: PathBuf, seed: u64) -> Outcome {
    let mut random = Random(seed);
    if random.below(10) == 0 {
        fs::write(project.join(LOG), format!("{}\n", "x".repeat(1 << 20))).unwrap();
    }
    let mut history = History {
        commands: Commands::new(root, &project),
        oracle: Oracle::new(View::of(&project)),
        agents: [None, None],
        words: 0,
        trace: Vec::new(),
        project,
        random,
    };
    catch_unwind(AssertUnwindSafe(|| history.play(seed % 3 == 2))).map_err(|_| history.trace)
}

#[test]
fn no_history_loses_or_reverts_the_users_work() {
    play_all(HISTORIES, template, play);
}

fn play_all(histories: u64, template: fn(&Path) -> Tree, play: fn(&Path, PathBuf, u64) -> Outcome) {
    let number = |name| std::env::var(name).ok().map(|text: String| text.parse::<u64>().unwrap());
    let first = number("SBX_HISTORY");
    let count = number("SBX_HISTORIES");
    let seeds = first.map_or(0..count.unwrap_or(histories), |first| first..first + count.unwrap_or(1));
    // Every undo flushes the file system that it is on.
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let template = template(folder.path());
    let next = AtomicU64::new(seeds.start);
    let fails = |seed: &u64| {
        let root = tempfile::tempdir_in(&folder).unwrap();
        let project = root.path().join("project");
        write_tree(&project, &template);
        let report = |trace: &Vec<String>| eprintln!("SBX_HISTORY={seed} failed after:\n  {}", trace.join("\n  "));
        play(root.path(), project, *seed).inspect_err(report).is_err()
    };
    let failures = || {
        let taken =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < seeds.end);
        Vec::from_iter(taken.filter(fails))
    };
    let failed = std::thread::scope(|scope| {
        let other = scope.spawn(failures);
        [failures(), other.join().unwrap()].concat()
    });
    assert!(failed.is_empty(), "{} of {} histories failed: {failed:?}", failed.len(), seeds.end - seeds.start);
}
