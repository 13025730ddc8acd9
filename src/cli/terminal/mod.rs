//! Joins this process's standard streams, terminal and signals to a command in a guest.

pub mod filter;
mod input;
mod modes;
mod output;
mod paste;
mod raw;
mod signals;

pub use output::{Output, Sink};
pub use raw::read_hidden;

use anyhow::Result;
use input::Keyboard;
use paste::Screenshots;
use sbx_base::runtime::block_on;
use sbx_protocol::frame::{Frame, INPUT_WINDOW, MAX_PAYLOAD};
use sbx_protocol::{Exec, WindowSize};
use sbx_sandbox::client::exec_stream::return_credit;
use sbx_sandbox::model::{disk, folder_ids};
use sbx_sandbox::{Command, Context, Limit, Sandbox, client, driver};
use signals::Signals;
use std::io::{self, IsTerminal};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

pub const BROKEN_PIPE: u8 = 128 + libc::SIGPIPE as u8;
/// The terminal types that the base image knows.
const KNOWN_TERMINALS: [&str; 9] =
    ["xterm", "xterm-256color", "screen", "screen-256color", "tmux", "tmux-256color", "linux", "vt100", "dumb"];
const TERMINAL_VARIABLES: [&str; 4] = ["COLORTERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "NO_COLOR"];
/// A command that ignores this many signals loses its client, and is then killed.
const MAX_SIGNALS: usize = 2;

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

/// Asks for a terminal like this one.
pub fn with_terminal(mut exec: Exec, is_wanted: bool) -> Exec {
    if is_wanted {
        let kind = std::env::var("TERM").ok().filter(|kind| KNOWN_TERMINALS.contains(&kind.as_str()));
        let others = TERMINAL_VARIABLES.iter().filter_map(|&name| Some((name, std::env::var(name).ok()?)));
        for (name, value) in others.chain([("TERM", kind.unwrap_or("xterm-256color".into()))]) {
            exec.env.entry(name.into()).or_insert(value);
        }
        exec.terminal = Some(window_size());
    }
    exec
}

/// Runs the command, and returns its status.
pub fn attach(ctx: &Context<'_>, sandbox: &Sandbox, command: Command, input: Input) -> Result<u8> {
    driver::restart_for(ctx, sandbox, || attach_once(ctx, sandbox, command.clone(), input))
}

fn attach_once(ctx: &Context<'_>, sandbox: &Sandbox, command: Command, input: Input) -> Result<u8> {
    let (has_terminal, is_rejoining, mut lacked) =
        (input == Input::Terminal, matches!(command, Command::Running(_)), Vec::new());
    let last = block_on(async {
        let mut signals = Signals::catch()?;
        let mut connection = tokio::select! {
            connection = client::exec(sandbox, command) => connection?,
            number = signals.ending() => return Ok(Some(Frame::Exit(128 + number))),
        };
        // Dropped in the opposite order: stop reading, undo the guest's modes, restore and flush.
        let raw_mode = (has_terminal && io::stdin().is_terminal()).then(raw::Changed::raw).transpose()?;
        let mut output = Output::new(ctx.config.clipboard);
        let is_heard =
            matches!(input, Input::Terminal | Input::Always) || (input == Input::IfPiped && !io::stdin().is_terminal());
        let keyboard = is_heard.then(Keyboard::listen).transpose()?;
        let screenshots = (ctx.config.screenshots && raw_mode.is_some()).then(|| Screenshots(sandbox.clone()));

        let ((from_guest, to_guest), credit) = (connection.split(), Semaphore::new(INPUT_WINDOW));
        let (frames, queue) = mpsc::unbounded_channel();
        if has_terminal && is_rejoining {
            // A change of size is what makes a program draw its screen again.
            let size = window_size();
            [WindowSize { columns: size.columns.saturating_add(1), ..size }, size]
                .into_iter()
                .try_for_each(|size| frames.send(Frame::Resize(size)))?;
        }
        tokio::select! {
            last = show(from_guest, &mut output, &credit, &mut lacked) => last,
            number = steer(&mut signals, &frames, has_terminal) => Ok(Some(Frame::Exit(128 + number))),
            _ = async { tokio::join!(feed(keyboard, screenshots, &credit, &frames), deliver(queue, to_guest)) } => Ok(None),
        }
    })?;
    if let Err(error) = disk::check_free_space(sandbox) {
        ctx.progress.notice(&sbx_base::error::causes(&error));
    }
    // Otherwise the error says it.
    if last.is_some()
        && let Ok(spec) = sandbox.spec()
        && let Err(error) = folder_ids::check_shares(sandbox, &spec)
    {
        ctx.progress.notice(&sbx_base::error::with_hint(&error));
    }
    let reached = crate::summary::report_limits(ctx.progress, sandbox, lacked);
    match last {
        _ if reached.contains(&Limit::Time) => Ok(sbx_sandbox::model::jobs::TIMED_OUT),
        Some(Frame::Exit(status)) => Ok(status),
        Some(Frame::Failed(status, reason)) => {
            ctx.progress.notice(&reason);
            Ok(status)
        }
        _ => Err(client::interrupted(sandbox)),
    }
}

/// Returns the last frame, or `None` if the connection was lost.
async fn show(
    guest: impl AsyncRead + Unpin,
    output: &mut Output,
    credit: &Semaphore,
    lacked: &mut Vec<Limit>,
) -> Result<Option<Frame>> {
    let mut guest = BufReader::new(guest);
    while let Ok(frame) = Frame::read(&mut guest).await {
        let written = match frame {
            Frame::Output(data) => output.standard.write(data).await,
            Frame::ErrorOutput(data) => output.errors.write(data).await,
            Frame::Taken(count) => {
                return_credit(credit, count);
                continue;
            }
            Frame::Lacked(resource) if !lacked.contains(&resource.into()) => {
                lacked.push(resource.into());
                continue;
            }
            last @ (Frame::Exit(_) | Frame::Failed(..)) => return Ok(Some(last)),
            _ => continue,
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(Some(Frame::Exit(BROKEN_PIPE))),
            other => other.map_err(|error| anyhow::anyhow!("cannot write the command's output: {error}"))?,
        }
    }
    Ok(None)
}

/// Passes signals on, and returns one that ends sbx itself.
async fn steer(signals: &mut Signals, frames: &mpsc::UnboundedSender<Frame>, has_terminal: bool) -> u8 {
    let mut sent = 0;
    loop {
        let frame = match signals.next().await {
            signals::RESIZED => Frame::Resize(window_size()),
            number if has_terminal || sent == MAX_SIGNALS => return number,
            number => {
                sent += 1;
                Frame::Signal(number)
            }
        };
        let _ = frames.send(frame);
    }
}

async fn feed(
    mut keyboard: Option<Keyboard>,
    screenshots: Option<Screenshots>,
    credit: &Semaphore,
    frames: &mpsc::UnboundedSender<Frame>,
) {
    while let Some(keyboard) = &mut keyboard
        && let Some(mut data) = keyboard.next().await
    {
        if let Some(screenshots) = &screenshots {
            data = screenshots.pass(data, keyboard).await;
        }
        for part in data.chunks(MAX_PAYLOAD) {
            let _ = credit.acquire_many(part.len() as u32).await.map(SemaphorePermit::forget);
            let _ = frames.send(Frame::Input(part.into()));
        }
    }
    let _ = frames.send(Frame::InputEnd);
}

async fn deliver(mut queue: mpsc::UnboundedReceiver<Frame>, mut guest: impl AsyncWrite + Unpin) {
    while let Some(frame) = queue.recv().await {
        // If the guest has gone, its last words are still to be read.
        let _ = frame.write(&mut guest).await;
    }
}
