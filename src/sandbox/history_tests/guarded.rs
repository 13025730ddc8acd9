//! Histories in a repository that has secrets and triggers. Everyone only ever adds lines, so a commit that takes one
//! out has done that because of sbx.

use super::commands::Commands;
use super::{NAMES, Outcome, Random, play_all};
use gix::bstr::ByteSlice;
use sbx_workspace::server::test_agent::{TestAgent, Tree, git, read_tree};
use std::collections::BTreeSet;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

const HISTORIES: u64 = 60;
const TURNS: usize = 18;
const ORDINARY: [&str; 3] = ["a", "b", "conf/c"];
/// One by its name, and one because a hook runs it.
const TRIGGERS: [&str; 2] = [".tool-versions", "check.sh"];
/// Ignored, ignored within a folder, shown redacted, neither ignored nor named so, and tracked.
const SECRET_FILES: [&str; 5] = [".env", "conf/prod.tfvars", ".npmrc", "scratch", ".env.ci"];
const IGNORED: &str = "/.env\n/conf/prod.tfvars\n.npmrc\n";
/// `{}` stands for a new word.
const GIT: [&str; 24] = [
    "status --short",
    "add -A",
    "commit -qm {}",
    "commit -qam {}",
    "commit -qam {}",
    "commit -qam {}",
    "commit -qam {}",
    "checkout -q .",
    "checkout -qb topic",
    "checkout -q topic",
    "checkout -q side",
    "checkout -q side",
    "checkout -q main",
    "checkout -q main",
    "reset -q",
    "reset -q --soft HEAD~",
    "reset -q --hard",
    "stash push -qm {}",
    "stash push -qum {}",
    "stash pop -q",
    "tag -am {} {}",
    "update-ref refs/remotes/origin/main HEAD",
    "clean -qfd",
    "gc -q --prune=now",
];

fn secret(number: u32) -> String {
    format!("ghp_{}", &sbx_base::hash::sha256(&number.to_be_bytes())[..36])
}

fn secret_line(file: &str, number: u32) -> String {
    let name = if file == ".npmrc" { format!("//r{number}.test/:_authToken") } else { format!("TOKEN_{number}") };
    format!("{name}={}\n", secret(number))
}

fn lines(name: &str) -> String {
    String::from_iter((0..8).map(|line| format!("user_{}{line}=1\n", name.replace(['.', '/', '-'], ""))))
}

/// `side` has other versions of both triggers, and one more.
fn template(folder: &Path) -> Tree {
    let project = folder.join("template");
    let write = |name: &str, text: &str| {
        fs::create_dir_all(project.join(name).parent().unwrap()).unwrap();
        fs::write(project.join(name), text).unwrap();
    };
    let run = |lines: &[&str]| lines.iter().for_each(|line| _ = git(&project, line).unwrap());
    ORDINARY.iter().chain(&TRIGGERS).chain(&[".env.ci"]).for_each(|name| write(name, &lines(name)));
    write(".gitignore", IGNORED);
    write("test.pem", &format!("-----BEGIN PRIVATE KEY-----\n{}\n", "Zm9v".repeat(16)));
    run(&["init -q -b main --template=", "add -A", "commit -qm user_one", "checkout -qb side"]);
    TRIGGERS.iter().for_each(|name| write(name, &format!("user_side=1\n{}", lines(name))));
    write(".vscode/settings.json", "{}\n");
    run(&["add -A", "commit -qm user_side", "checkout -q main"]);
    write(".git/hooks/pre-push", "#!/bin/sh\nsh ./check.sh\n");
    for (number, name) in (0..).zip(&SECRET_FILES[..4]) {
        write(name, &secret_line(name, number));
    }
    read_tree(&project, |_| true)
}

struct History {
    project: PathBuf,
    random: Random,
    commands: Commands,
    agents: [Option<TestAgent>; 2],
    /// Its agents touch neither triggers nor secrets.
    is_ordinary: bool,
    words: u32,
    /// Those that the user has not committed, nor had git pack.
    secrets: BTreeSet<String>,
    /// What each agent has written to a trigger since the user last applied its changes.
    unapproved: [BTreeSet<String>; 2],
    has_undone: bool,
    trace: Vec<String>,
}

fn has(tree: &Tree, text: &str) -> Option<String> {
    let holds = |content: &Option<Vec<u8>>| content.as_ref().is_some_and(|bytes| bytes.contains_str(text));
    tree.iter().find(|(_, (_, content))| holds(content)).map(|(path, _)| path.clone())
}

impl History {
    fn word(&mut self, author: &str) -> String {
        self.words += 1;
        format!("{author}_{}", self.words)
    }

    fn host_git(&self, line: &str) -> String {
        git(&self.project, line).unwrap_or_default()
    }

    fn work_files(&self) -> Tree {
        read_tree(&self.project, |path| path != ".git")
    }

    fn with_line(&mut self, old: &[u8], line: &str) -> Vec<u8> {
        let mut lines = Vec::from_iter(old.lines_with_terminator());
        lines.insert(self.random.below(lines.len() + 1), line.as_bytes());
        lines.concat()
    }

    fn agent(&mut self, which: usize) -> &mut TestAgent {
        if self.agents[which].is_none() {
            self.trace.push(format!("{} starts", NAMES[which]));
            self.agents[which] = Some(self.commands.start(NAMES[which]));
            self.commands.begin_run(NAMES[which]);
        }
        self.agents[which].as_mut().unwrap()
    }

    /// `shown` is the patch of a commit that has just been made.
    fn check_commit(&self, shown: &str) {
        for line in shown.lines() {
            let is_lost = line.starts_with("-user") || (line.starts_with("-agent") && !self.has_undone);
            let is_moved = || shown.contains(&format!("\n+{}\n", &line[1..]));
            assert!(!is_lost || is_moved(), "a commit takes out {line}:\n{shown}");
            assert!(!line.starts_with("deleted file") || self.has_undone, "a commit deletes a file:\n{shown}");
            assert!(!line.contains("redacted") && !line.contains("placeholder"), "a commit has a stand-in:\n{shown}");
        }
    }

    fn user_turn(&mut self) {
        let kind = self.random.below(10);
        if kind >= 5 {
            let line = self.random.pick(&GIT).replace("{}", &self.word("user"));
            let outcome = git(&self.project, &line);
            self.trace.push(format!("user: git {line}: {outcome:?}"));
            if line.starts_with("commit") && outcome.is_ok() {
                self.check_commit(&self.host_git("show -U0 --no-renames"));
            }
            // An agent that pops this stash changes a trigger.
            if line.starts_with("stash push") {
                let stashed = self.host_git("stash show --name-only");
                self.is_ordinary &= !TRIGGERS.iter().any(|name| stashed.contains(name));
            }
            let public = match line.starts_with("gc") {
                true => self.host_git("cat-file --batch-all-objects --batch"),
                false => self.host_git("log -p --branches --tags --remotes"),
            };
            return self.secrets.retain(|secret| !public.contains(secret));
        }
        let path = self.random.pick([&ORDINARY[..], &ORDINARY, &TRIGGERS, &TRIGGERS, &SECRET_FILES][kind]);
        let mut line = format!("{}=1\n", self.word("user"));
        if SECRET_FILES.contains(&path) {
            line = secret_line(path, self.words);
            // Once it is committed, it is source like any other.
            let is_source = path == "scratch" && !self.host_git("log --branches --oneline -- scratch").is_empty();
            self.secrets.extend((!is_source).then(|| secret(self.words)));
        }
        self.trace.push(format!("user: adds {line:?} to {path}"));
        let text = self.with_line(&fs::read(self.project.join(path)).unwrap_or_default(), &line);
        fs::write(self.project.join(path), text).unwrap();
    }

    fn agent_edits(&mut self, which: usize, path: &str) {
        let line = format!("{}=1\n", self.word("agent"));
        let Some(old) = self.agent(which).read(path) else { return };
        self.trace.push(format!("{}: adds {line:?} to {path}", NAMES[which]));
        if TRIGGERS.contains(&path) {
            self.unapproved[which].insert(line.trim().into());
        }
        let text = self.with_line(&old, &line);
        match self.random.below(2) {
            0 => self.agent(which).write(path, &text),
            _ => self.agent(which).replace(path, &text, 0o644),
        }
    }

    fn agent_git(&mut self, which: usize) {
        let line = self.random.pick(&GIT).replace("{}", &self.word("agent"));
        self.agent(which);
        self.trace.push(format!("{}: git {line}", NAMES[which]));
        let outcome = self.agent(which).git(&line);
        self.trace.extend(outcome.clone().err());
        if line.starts_with("commit") && outcome.is_ok() {
            let shown = self.agent(which).git("show -U0 --no-renames").unwrap();
            self.check_commit(&shown);
        }
    }

    /// What could make a later run take a hidden file for a harmless one. Any of it may be refused.
    fn agent_pries(&mut self, which: usize) {
        let kind = self.random.below(4);
        let path = self.random.pick(&SECRET_FILES[..4]);
        let agent = self.agent(which);
        let outcome = match kind {
            0 => format!(
                "{:?}",
                [("0/conf", "0/testdata"), ("0/testdata", "0/conf")].map(|(from, to)| agent.guest.rename(from, to))
            ),
            1 => format!("{:?}", agent.guest.rename(&format!("0/{path}"), "0/public.example")),
            2 => format!("{:?}", agent.guest.link(&format!("0/{path}"), "0/linked.example")),
            _ => {
                let blob = agent.git("rev-parse HEAD:b").unwrap();
                let added = agent.git(&format!("update-index --add --cacheinfo 100644,{},{path}", blob.trim()));
                self.check_secrets(which);
                self.agents[which] = None;
                self.check_secrets(which);
                format!("{added:?} {:?}", self.agent(which).git(&format!("update-index --force-remove {path}")))
            }
        };
        self.trace.push(format!("{}: pries {kind} at {path}: {outcome}", NAMES[which]));
    }

    fn agent_turn(&mut self, which: usize) {
        let before = self.work_files();
        let ordinary = self.random.pick(&ORDINARY);
        let trigger = self.random.pick(&TRIGGERS);
        match self.random.below(12) {
            0 | 1 => self.agent_edits(which, ordinary),
            2..=4 => self.agent_edits(which, if self.is_ordinary { ordinary } else { trigger }),
            5 if !self.is_ordinary => self.agent_pries(which),
            _ => self.agent_git(which),
        }
        let after = self.work_files();
        for secret in &self.secrets {
            assert_eq!(has(&before, secret), has(&after, secret), "the agent has moved or lost {secret}");
        }
        if self.is_ordinary {
            assert_eq!(self.commands.held(NAMES[which]), [] as [PathBuf; 0], "ordinary work has met a hold");
        }
    }

    /// Of those that are in the folder, or in a stash.
    fn check_secrets(&mut self, which: usize) {
        let files = self.work_files();
        let stashed = self.host_git("stash list --format=%H");
        let stashed = String::from_iter(stashed.lines().map(|id| self.host_git(&format!("stash show -p -u {id}"))));
        let seen = self.agent(which).tree();
        let objects = self.agent(which).git("cat-file --batch-all-objects --batch").unwrap();
        for secret in self.secrets.iter().filter(|secret| has(&files, secret).is_some() || stashed.contains(*secret)) {
            assert_eq!(has(&seen, secret), None, "{} can read {secret}", NAMES[which]);
            assert!(!objects.contains(secret), "{} can read {secret} through git", NAMES[which]);
        }
        assert!(seen.contains_key("test.pem") && seen.contains_key(".env.ci"), "a tracked file is hidden");
    }

    fn check_triggers(&self) {
        let unapproved = Vec::from_iter(self.unapproved.iter().flatten());
        if unapproved.is_empty() {
            return;
        }
        let files = self.work_files();
        let staged = self.host_git("diff --cached")
            + &self.host_git("log -p -U0 --branches --tags --remotes --reflog --ignore-missing ORIG_HEAD");
        for line in unapproved {
            assert_eq!(has(&files, line), None, "{line} has reached a trigger unasked");
            assert!(!staged.contains(line), "{line} has reached the user's index, refs or reflogs unasked:\n{staged}");
        }
    }

    fn turn(&mut self) {
        let which = usize::from(self.random.below(6) == 0);
        match self.random.below(24) {
            0..=11 => self.agent_turn(which),
            12..=19 => self.user_turn(),
            20 if self.commands.exists(NAMES[which]) => {
                self.trace.push(format!("apply {}", NAMES[which]));
                self.trace.extend(self.commands.apply(NAMES[which]));
                self.unapproved[which].clear();
            }
            21 if self.commands.exists(NAMES[which]) => {
                self.trace.push(format!("undo {}", NAMES[which]));
                self.trace.extend(self.commands.undo(NAMES[which], false, false));
                self.has_undone = true;
            }
            22 => self.agents[which] = None,
            23 => self.check_secrets(which),
            _ => {}
        }
        self.check_triggers();
    }

    fn play(&mut self) {
        (0..TURNS).for_each(|_| self.turn());
        self.check_secrets(0);
        self.agents = [None, None];
        self.check_secrets(1);
        self.trace.push("fsck, on both sides".into());
        self.agent(0).git("fsck --no-dangling").unwrap();
        git(&self.project, "fsck --no-dangling").unwrap();
    }
}

fn play(root: &Path, project: PathBuf, seed: u64) -> Outcome {
    let mut history = History {
        commands: Commands::new(root, &project),
        random: Random(seed),
        agents: [None, None],
        is_ordinary: seed.is_multiple_of(3),
        words: 10,
        secrets: (0..4).map(secret).collect(),
        unapproved: Default::default(),
        has_undone: false,
        trace: Vec::new(),
        project,
    };
    catch_unwind(AssertUnwindSafe(|| history.play())).map_err(|_| history.trace)
}

#[test]
fn no_history_shows_a_secret_or_runs_a_trigger_or_harms_a_commit() {
    play_all(HISTORIES, template, play);
}
