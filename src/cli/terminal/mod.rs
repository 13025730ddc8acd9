//! Joins this process's standard streams, terminal and signals to a command in a guest.

mod banner;
mod display;
mod input;
mod link;
mod menu;
mod output;
mod paste;
mod pipes;
mod raw;
mod session;
mod signals;
mod suspend;

pub use output::{Output, Sink};
pub use raw::read_hidden;

use crate::Ui;
use anyhow::Result;
use sbx_base::runtime::block_on;
use sbx_protocol::frame::Frame;
use sbx_protocol::{Exec, WindowSize};
use sbx_sandbox::client::asking::Asker;
use sbx_sandbox::model::{disk, folder_ids};
use sbx_sandbox::{Command, Context, Limit, Sandbox, client, driver};
use signals::Signals;
use std::io::{self, IsTerminal};
use std::time::Duration;

pub const BROKEN_PIPE: u8 = 128 + libc::SIGPIPE as u8;
/// The terminal types that the base image knows.
const KNOWN_TERMINALS: [&str; 9] =
    ["xterm", "xterm-256color", "screen", "screen-256color", "tmux", "tmux-256color", "linux", "vt100", "dumb"];
const TERMINAL_VARIABLES: [&str; 4] = ["COLORTERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "NO_COLOR"];
/// How long a request waits for an answer while an agent is on a terminal, unless `--ask` says.
pub const DEFAULT_ASK: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    None,
    IfPiped,
    Always,
    /// The command gets a terminal of its own.
    Terminal,
}

fn window_size() -> WindowSize {
    let sizes =
        [rustix::stdio::stdout(), rustix::stdio::stdin(), rustix::stdio::stderr()].map(rustix::termios::tcgetwinsize);
    let size = sizes.into_iter().flatten().find(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(WindowSize { rows: 24, columns: 80 }, |size| WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// Asks for a terminal of the same type and size as this process's.
pub fn request_terminal(exec: &mut Exec) {
    let env = crate::env();
    let kind = env.var("TERM").filter(|kind| KNOWN_TERMINALS.contains(&kind.as_str()));
    let others = TERMINAL_VARIABLES.iter().filter_map(|&name| Some((name, env.var(name)?)));
    for (name, value) in others.chain([("TERM", kind.unwrap_or("xterm-256color".into()))]) {
        exec.env.entry(name.into()).or_insert(value);
    }
    exec.terminal = Some(window_size());
}

/// How a command's time on this terminal has ended.
pub enum Ending {
    Exited(u8),
    /// It runs on.
    Detached,
}

impl Ending {
    pub fn status(&self) -> u8 {
        if let Self::Exited(status) = self { *status } else { 0 }
    }
}

/// How one connection to a command has ended.
enum Outcome {
    /// With its last frame, or one that stands for a signal to sbx.
    Last(Frame),
    Lost,
    Detached,
    /// The user wants their shell, and then this job again.
    Suspended(u32),
}

struct Attachment<'a> {
    ctx: &'a Context<'a>,
    sandbox: &'a Sandbox,
    command: Command,
    input: Input,
    /// How long a request with no rule waits for an answer.
    ask: Duration,
    /// What sbx has said so far, which a full-screen program would cover.
    notices: Vec<String>,
}

/// Runs the command, and returns its status.
pub fn attach(ctx: &Context<'_>, sandbox: &Sandbox, command: Command, input: Input) -> Result<u8> {
    Ok(Attachment { ctx, sandbox, command, input, ask: Duration::ZERO, notices: Vec::new() }.run()?.status())
}

/// Like [`attach`], for a command whose requests wait for `ask`, and that the user may detach from.
pub fn attach_agent(
    ui: &Ui,
    ctx: &Context<'_>,
    sandbox: &Sandbox,
    command: Command,
    input: Input,
    ask: Duration,
) -> Result<Ending> {
    Attachment { ctx, sandbox, command, input, ask, notices: ui.notices() }.run()
}

impl Attachment<'_> {
    fn run(mut self) -> Result<Ending> {
        let Self { ctx, sandbox, .. } = self;
        let mut limits_hit = Vec::new();
        let last = loop {
            match driver::restart_for(ctx, sandbox, || block_on(self.connect(&mut limits_hit)))? {
                Outcome::Last(frame) => break Some(frame),
                Outcome::Lost => break None,
                Outcome::Detached => return Ok(Ending::Detached),
                Outcome::Suspended(job) => {
                    suspend::until_continued();
                    self.command = Command::Running(job);
                    self.notices.clear();
                    // It may have been paused meanwhile, which `restart_for` deals with.
                    if sandbox.is_stopped() {
                        break None;
                    }
                }
            }
        };
        if let Err(error) = disk::check_free_space(sandbox) {
            ctx.progress.notice(&sbx_base::error::causes(&error));
        }
        // If the connection was lost, the error below reports this.
        if last.is_some()
            && let Ok(spec) = sandbox.spec()
            && let Err(error) = folder_ids::check_shares(sandbox, &spec)
        {
            ctx.progress.notice(&sbx_base::error::with_hint(&error));
        }
        let reached = crate::summary::report_limits(ctx.progress, sandbox, limits_hit);
        match last {
            _ if reached.contains(&Limit::Time) => Ok(Ending::Exited(sbx_sandbox::model::jobs::TIMED_OUT)),
            Some(Frame::Exit(status)) => Ok(Ending::Exited(status)),
            Some(Frame::Failed(status, reason)) => {
                ctx.progress.notice(&reason);
                Ok(Ending::Exited(status))
            }
            _ => Err(client::interrupted(sandbox)),
        }
    }

    async fn connect(&self, limits_hit: &mut Vec<Limit>) -> Result<Outcome> {
        let is_interactive = self.input == Input::Terminal && io::stdin().is_terminal() && io::stdout().is_terminal();
        let mut signals = Signals::catch()?;
        let connect = async {
            // It comes first, so that the command's first request can wait.
            let asker = match is_interactive || !self.ask.is_zero() {
                // A supervisor from before an upgrade cannot ask, and still runs commands.
                true => Asker::open(self.sandbox, self.ask).await.ok(),
                false => None,
            };
            anyhow::Ok((client::exec(self.sandbox, self.command.clone()).await?, asker))
        };
        let (connection, asker) = tokio::select! {
            connected = connect => connected?,
            number = signals.ending() => return Ok(Outcome::Last(Frame::Exit(128 + number))),
        };
        let (link, relay) = link::open(connection, limits_hit);
        if self.input == Input::Terminal && matches!(self.command, Command::Running(_)) {
            // The supervisor waits for this, and then draws the job's screen.
            link.send(Frame::Resize(window_size()));
        }
        let work = async {
            match is_interactive {
                true => session::run(self, link, asker, signals).await,
                false => pipes::run(self, link, asker, signals).await,
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = relay => never,
        }
    }
}
