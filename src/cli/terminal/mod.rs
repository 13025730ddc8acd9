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

/// Runs the command, and returns its status.
pub fn attach(ctx: &Context<'_>, sandbox: &Sandbox, command: Command, input: Input) -> Result<u8> {
    driver::restart_for(ctx, sandbox, || attach_once(ctx, sandbox, command.clone(), input))
}

fn attach_once(ctx: &Context<'_>, sandbox: &Sandbox, command: Command, input: Input) -> Result<u8> {
    let has_terminal = input == Input::Terminal;
    let is_reattaching = matches!(command, Command::Running(_));
    let mut limits_hit = Vec::new();
    let last = block_on(async {
        let mut signals = Signals::catch()?;
        let mut connection = tokio::select! {
            connection = client::exec(sandbox, command) => connection?,
            number = signals.ending() => return Ok(Some(Frame::Exit(128 + number))),
        };
        // Dropped in the opposite order: stop reading, undo the guest's modes, restore and flush.
        let raw_mode = if has_terminal && io::stdin().is_terminal() { Some(raw::TermiosGuard::raw()?) } else { None };
        let mut output = Output::new(ctx.config.clipboard);
        let forwards_input =
            matches!(input, Input::Terminal | Input::Always) || (input == Input::IfPiped && !io::stdin().is_terminal());
        let keyboard = if forwards_input { Some(Keyboard::listen()?) } else { None };
        let screenshots = (ctx.config.screenshots && raw_mode.is_some()).then(|| Screenshots(sandbox.clone()));

        let (from_guest, to_guest) = connection.split();
        let credit = Semaphore::new(INPUT_WINDOW);
        let (frames, queue) = mpsc::unbounded_channel();
        if has_terminal && is_reattaching {
            // A change of size is what makes a program draw its screen again.
            let size = window_size();
            for size in [WindowSize { columns: size.columns.saturating_add(1), ..size }, size] {
                frames.send(Frame::Resize(size))?;
            }
        }
        tokio::select! {
            last = forward_output(from_guest, &mut output, &credit, &mut limits_hit) => last,
            number = forward_signals(&mut signals, &frames, has_terminal) => Ok(Some(Frame::Exit(128 + number))),
            _ = async { tokio::join!(forward_input(keyboard, screenshots, &credit, &frames), write_frames(queue, to_guest)) } => Ok(None),
        }
    })?;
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
async fn forward_output(
    guest: impl AsyncRead + Unpin,
    output: &mut Output,
    credit: &Semaphore,
    limits_hit: &mut Vec<Limit>,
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
            Frame::Exhausted(resource) if !limits_hit.contains(&resource.into()) => {
                limits_hit.push(resource.into());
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

/// Forwards signals to the guest, and returns one that ends sbx itself.
async fn forward_signals(signals: &mut Signals, frames: &mpsc::UnboundedSender<Frame>, has_terminal: bool) -> u8 {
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
        // The receiver lives as long as this future does.
        let _ = frames.send(frame);
    }
}

/// The semaphore is never closed and the receiver outlives this future, so nothing here can fail.
async fn forward_input(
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

async fn write_frames(mut queue: mpsc::UnboundedReceiver<Frame>, mut guest: impl AsyncWrite + Unpin) {
    while let Some(frame) = queue.recv().await {
        // If the guest has gone, its last output is still to be read.
        let _ = frame.write(&mut guest).await;
    }
}
