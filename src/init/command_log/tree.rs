//! Decides by its ancestors whether a program is a command that someone ran, or only a part of one.

use sbx_protocol::{is_shell, shell_script};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// Each command may have so many of its own reported at once, and one more each second. The rest are counted.
const BURST: f64 = 100.0;
const MAX_DEPTH: usize = 64;
const PRUNE_ABOVE: usize = 4096;
/// A command that is no shell itself may be an agent, and runs its own commands with one of these. Builds use `sh`.
const AGENTS_SHELLS: [&str; 2] = ["bash", "zsh"];

/// From `/proc/PID/stat`.
#[derive(Clone)]
pub struct Stat {
    pub name: String,
    pub parent: u32,
    pub session: u32,
    /// It tells a process from an earlier one with its id.
    pub started: u64,
}

pub trait Processes {
    fn stat(&self, pid: u32) -> Option<Stat>;
    fn arguments(&self, pid: u32) -> Vec<String>;
    /// For a process that init has just started: whether what it runs is to be reported.
    fn claim_root(&self, pid: u32) -> Option<bool>;
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// A shell that the host started, or that reads its input. Each of its children is a command.
    Shell,
    /// Anything else that the host started. So is each of its children, but for its own bookkeeping.
    Agent,
    /// A command that is a program. Its children are counted, unless they are an agent's shells.
    Program,
    /// A shell's `-c`, which says it all. What it starts is counted, unless it is a wrapper that becomes another shell.
    Script,
    /// It is counted, and so is everything beneath it.
    Part,
    /// sbx's own scripts and services, and the kernel's helpers.
    Quiet,
}

#[derive(Clone)]
struct Node {
    started: u64,
    role: Role,
    /// That of the nearest command at or above it, so that one command's flood hides nothing of another's.
    allowance: Arc<Mutex<(f64, Instant)>>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Report(Vec<String>),
    /// Under this name.
    Count(String),
    Ignore,
}

#[derive(Default)]
pub struct Tree {
    /// The processes that have started a program. One that has only forked is a part of its parent.
    nodes: HashMap<u32, Node>,
    pruned_to: usize,
}

impl Node {
    fn new(started: u64, role: Role, now: Instant) -> Self {
        Self { started, role, allowance: Arc::new(Mutex::new((BURST, now))) }
    }

    fn take_allowance(&self, now: Instant) -> bool {
        let (left, filled) = &mut *crate::lock(&self.allowance);
        *left = BURST.min(*left + now.saturating_duration_since(*filled).as_secs_f64());
        *filled = now;
        let has_some = *left >= 1.0;
        if has_some {
            *left -= 1.0;
        }
        has_some
    }
}

fn role_of(arguments: &[String]) -> Role {
    match arguments {
        _ if shell_script(arguments).is_some() => Role::Script,
        [program, options @ ..] if is_shell(program) && options.iter().all(|word| word.starts_with('-')) => Role::Shell,
        _ => Role::Program,
    }
}

fn role_of_root(arguments: &[String]) -> Role {
    if arguments.first().is_some_and(|program| is_shell(program)) { Role::Shell } else { Role::Agent }
}

/// Agents run git with settings of their own many times a turn, to see what has changed.
fn is_bookkeeping(arguments: &[String]) -> bool {
    let [program, first, ..] = arguments else { return false };
    let is_plumbing = first.starts_with('-') || ["rev-parse", "ls-files", "check-ignore"].contains(&first.as_str());
    is_plumbing && program.rsplit('/').next() == Some("git")
}

impl Tree {
    /// The node of the process itself or of its nearest ancestor. An orphan's is that of its session's leader.
    fn nearest(&self, processes: &impl Processes, mut pid: u32, mut stat: Stat) -> Option<Node> {
        for _ in 0..MAX_DEPTH {
            if let Some(node) = self.nodes.get(&pid).filter(|node| node.started == stat.started) {
                return Some(node.clone());
            }
            match Some(stat.parent).filter(|parent| *parent > 2).and_then(|parent| processes.stat(parent)) {
                Some(parents) => (pid, stat) = (stat.parent, parents),
                None => break,
            }
        }
        self.nodes.get(&stat.session).cloned()
    }

    fn insert(&mut self, processes: &impl Processes, pid: u32, node: Node) {
        self.nodes.insert(pid, node);
        if self.nodes.len() > PRUNE_ABOVE.max(2 * self.pruned_to) {
            self.nodes.retain(|pid, _| processes.stat(*pid).is_some());
            self.pruned_to = self.nodes.len();
        }
    }

    /// For a process that has just started a program.
    pub fn judge(&mut self, processes: &impl Processes, pid: u32, now: Instant) -> Verdict {
        let Some(stat) = processes.stat(pid) else { return Verdict::Count("(unknown)".into()) };
        let started = stat.started;
        if stat.parent == 1
            && let Some(is_reported) = processes.claim_root(pid)
        {
            // The host has logged it.
            let role = if is_reported { role_of_root(&processes.arguments(pid)) } else { Role::Quiet };
            self.insert(processes, pid, Node::new(started, role, now));
            return Verdict::Ignore;
        }
        // Init's and the kernel's own children have no session.
        let unknown = || Node::new(started, if stat.session == 0 { Role::Quiet } else { Role::Program }, now);
        let above = self.nearest(processes, pid, stat.clone()).unwrap_or_else(unknown);
        let is_same_process = self.nodes.get(&pid).is_some_and(|node| node.started == started);
        let issues_commands = matches!(above.role, Role::Shell | Role::Agent);
        // What the host started may be a wrapper that becomes the agent.
        let is_root = is_same_process && issues_commands && stat.parent == 1 && stat.session == pid;
        let is_agents_shell = AGENTS_SHELLS.contains(&stat.name.as_str())
            && (above.role == Role::Program || (above.role == Role::Script && is_same_process));
        if issues_commands || is_agents_shell {
            let arguments = Some(processes.arguments(pid)).filter(|words| !words.is_empty());
            let arguments = arguments.unwrap_or_else(|| vec![stat.name.clone()]);
            let role = if is_root { role_of_root(&arguments) } else { role_of(&arguments) };
            let is_command = match above.role {
                Role::Shell => true,
                Role::Agent => !is_bookkeeping(&arguments),
                _ => role != Role::Program,
            };
            if is_command && above.take_allowance(now) {
                self.insert(processes, pid, Node::new(started, role, now));
                return Verdict::Report(arguments);
            }
        }
        let role = match above.role {
            Role::Shell | Role::Agent if !is_root => Role::Part,
            Role::Script if !is_same_process => Role::Part,
            role => role,
        };
        self.insert(processes, pid, Node { started, role, ..above });
        if role == Role::Quiet { Verdict::Ignore } else { Verdict::Count(stat.name) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Process 10 is one that the host started, and 20 one of sbx's own.
    #[derive(Default)]
    struct Guest {
        processes: HashMap<u32, (Stat, Vec<String>)>,
        roots: Mutex<HashMap<u32, bool>>,
    }

    impl Processes for Guest {
        fn stat(&self, pid: u32) -> Option<Stat> {
            Some(self.processes.get(&pid)?.0.clone())
        }

        fn arguments(&self, pid: u32) -> Vec<String> {
            self.processes[&pid].1.clone()
        }

        fn claim_root(&self, pid: u32) -> Option<bool> {
            self.roots.lock().unwrap().remove(&pid)
        }
    }

    /// Each step is a process, its parent, and the program that it starts, if any. Returns what is reported and counted.
    fn run(steps: &[(u32, u32, &str)]) -> (Vec<String>, usize) {
        let mut guest = Guest { roots: HashMap::from([(10, true), (20, false)]).into(), ..Guest::default() };
        let (mut tree, now) = (Tree::default(), Instant::now());
        let (mut reported, mut counted) = (Vec::new(), 0);
        for &(pid, parent, line) in [(10, 1, "agent"), (20, 1, "bash -c own")].iter().chain(steps) {
            let words = Vec::from_iter(line.split(' ').map(String::from));
            let stat = Stat { name: words[0].clone(), parent, session: 10, started: pid.into() };
            guest.processes.insert(pid, (stat, words));
            match if line.is_empty() { Verdict::Ignore } else { tree.judge(&guest, pid, now) } {
                Verdict::Report(words) => reported.push(words.join(" ")),
                Verdict::Count(_) => counted += 1,
                Verdict::Ignore => {}
            }
        }
        (reported, counted)
    }

    #[test]
    fn what_an_agents_command_starts_is_only_counted() {
        let steps = [(11, 10, "bash -c make"), (11, 10, "make"), (12, 11, "bash -c cc"), (13, 10, "git status")];
        assert_eq!(run(&steps), (vec!["bash -c make".into(), "git status".into()], 2));
    }

    #[test]
    fn an_agents_bookkeeping_is_counted_and_the_same_in_a_shell_is_a_command() {
        let steps = [(11, 10, "git -c a=b status"), (12, 10, "bash"), (13, 12, "git -c a=b log")];
        assert_eq!(run(&steps), (vec!["bash".into(), "git -c a=b log".into()], 1));
    }

    #[test]
    fn the_shell_that_a_wrapper_becomes_is_a_command() {
        assert_eq!(run(&[(11, 10, "bash -c wrap"), (11, 10, "bash -c ls")]).0, ["bash -c wrap", "bash -c ls"]);
    }

    #[test]
    fn an_agent_behind_a_launcher_is_heard_and_a_build_is_not() {
        let steps = [(11, 10, "real"), (12, 11, "bash -lc ls"), (13, 11, "sh -c cc"), (14, 11, "bash build.sh")];
        assert_eq!(run(&steps), (vec!["real".into(), "bash -lc ls".into()], 2));
    }

    #[test]
    fn a_lasting_shell_a_subshell_and_an_orphan_have_commands_too() {
        let steps = [(11, 10, "bash -i"), (12, 11, ""), (13, 12, "ls"), (14, 1, "nohup server")];
        assert_eq!(run(&steps).0, ["bash -i", "ls", "nohup server"]);
    }

    #[test]
    fn a_wrapper_that_becomes_the_agent_is_still_heard() {
        assert_eq!(run(&[(10, 1, "real"), (11, 10, "sh -c ls")]).0, ["real", "sh -c ls"]);
    }

    #[test]
    fn sbxs_own_scripts_are_left_out() {
        assert_eq!(run(&[(21, 20, "git status"), (22, 21, "bash -c x")]), (Vec::new(), 0));
    }

    #[test]
    fn a_flood_beneath_one_command_hides_no_other() {
        let flood = (100..10_100).map(|pid| (pid, 11, "bash -c cc"));
        let steps = Vec::from_iter([(11, 10, "make")].into_iter().chain(flood).chain([(12, 10, "git status")]));
        let (reported, counted) = run(&steps);
        assert_eq!((reported.len(), reported[101].as_str(), counted), (102, "git status", 9900));
    }
}
