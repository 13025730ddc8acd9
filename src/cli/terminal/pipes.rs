//! Relays a command's streams and signals when the user is not at a terminal, or has redirected some of it.

use super::input::Keyboard;
use super::link::{Link, Sender};
use super::output::Output;
use super::raw::TermiosGuard;
use super::signals::{self, Signals};
use super::{Attachment, BROKEN_PIPE, Input, Outcome, window_size};
use anyhow::Result;
use sbx_protocol::frame::Frame;
use sbx_sandbox::client::{self, asking::Asker};
use std::collections::HashSet;
use std::io::{self, IsTerminal};
use tokio::sync::mpsc;

/// A command that ignores this many signals loses its client, and is then killed.
const MAX_SIGNALS: usize = 2;
/// How many waiting requests are announced in one run.
const MAX_ANNOUNCED: usize = 20;

pub async fn run(
    attachment: &Attachment<'_>,
    link: Link,
    asker: Option<Asker>,
    mut signals: Signals,
) -> Result<Outcome> {
    let Link { received, sender } = link;
    let has_terminal = attachment.input == Input::Terminal;
    // Dropped in the opposite order: stop reading, undo the guest's modes, restore and flush.
    let _raw_mode = if has_terminal && io::stdin().is_terminal() { Some(TermiosGuard::raw()?) } else { None };
    let mut output = Output::new(attachment.ctx.config.clipboard);
    let forwards_input = match attachment.input {
        Input::Terminal | Input::Always => true,
        Input::IfPiped => !io::stdin().is_terminal(),
        Input::None => false,
    };
    let keyboard = if forwards_input { Some(Keyboard::listen()?) } else { None };
    let background = async {
        tokio::join!(forward_input(keyboard, &sender), announce_waiting_requests(attachment, asker));
        std::future::pending().await
    };
    tokio::select! {
        outcome = forward_output(received, &mut output) => outcome,
        number = forward_signals(&mut signals, &sender, has_terminal) => Ok(Outcome::Last(Frame::Exit(128 + number))),
        never = background => never,
    }
}

async fn forward_output(mut received: mpsc::Receiver<Frame>, output: &mut Output) -> Result<Outcome> {
    while let Some(frame) = received.recv().await {
        let written = match frame {
            Frame::Output(data) => output.standard.write(data).await,
            Frame::ErrorOutput(data) => output.errors.write(data).await,
            last @ (Frame::Exit(_) | Frame::Failed(..)) => return Ok(Outcome::Last(last)),
            _ => continue,
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(Outcome::Last(Frame::Exit(BROKEN_PIPE)));
            }
            other => other.map_err(|error| anyhow::anyhow!("cannot write the command's output: {error}"))?,
        }
    }
    Ok(Outcome::Lost)
}

/// Forwards signals to the guest, and returns one that ends sbx itself.
async fn forward_signals(signals: &mut Signals, sender: &Sender, has_terminal: bool) -> u8 {
    let mut sent = 0;
    loop {
        match signals.next().await {
            signals::RESIZED => sender.send(Frame::Resize(window_size())),
            number if has_terminal || sent == MAX_SIGNALS => return number,
            number => {
                sent += 1;
                sender.send(Frame::Signal(number));
            }
        }
    }
}

async fn forward_input(mut keyboard: Option<Keyboard>, sender: &Sender) {
    while let Some(keyboard) = &mut keyboard
        && let Some(data) = keyboard.next().await
    {
        sender.send_input(&data).await;
    }
    sender.send(Frame::InputEnd);
}

/// With no menu, the answer must come from another command.
async fn announce_waiting_requests(Attachment { ctx, sandbox, .. }: &Attachment<'_>, asker: Option<Asker>) {
    let mut announced = HashSet::new();
    while let Some(asker) = &asker
        && asker.next().await.is_some()
    {
        for approval in client::approvals(ctx, sandbox).unwrap_or_default() {
            if approval.is_waiting() && announced.len() < MAX_ANNOUNCED && announced.insert(approval.id.clone()) {
                let command = format!("sbx policy approval respond {} sandbox", approval.id);
                ctx.progress.notice(&format!("{} waits for an answer (`{command}`)", approval.waiting.wanted));
            }
        }
    }
}
