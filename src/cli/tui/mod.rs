//! The live view. One thread gathers what there is to see, and each key runs the command that a user would have typed.

mod draw;
mod gather;
mod view;

use std::io::{IsTerminal, stdin, stdout};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEventKind};
use ratatui::crossterm::{cursor, execute, terminal};
use tokio::signal::unix::{SignalKind, signal};

use crate::Ui;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use view::{Action, Update, View};

const FRAME: Duration = Duration::from_millis(100);

/// An sbx command that a key has started.
struct BackgroundCommand {
    line: String,
    thread: JoinHandle<String>,
}

impl BackgroundCommand {
    /// Waits for its end, and returns what to tell the user.
    fn outcome(self) -> String {
        self.thread.join().unwrap_or_else(|_| format!("{}: failed", self.line))
    }
}

fn run_in_background(words: Vec<String>) -> BackgroundCommand {
    let line = format!("sbx {}", words.join(" "));
    let done = format!("{line}: done");
    let thread = std::thread::spawn(move || {
        // A guest that hangs must not keep its user from removing it.
        let _guard =
            (0..50).find_map(|_| gather::CLONE_QUERY_LOCK.try_read().inspect_err(|_| std::thread::sleep(FRAME)).ok());
        let ran = crate::env()
            .executable()
            .and_then(|sbx| Ok(Command::new(sbx).args(&words).stdin(Stdio::null()).output()?));
        let outcome = match ran {
            Ok(output) if output.status.success() && words[0] == "policy" => {
                String::from_utf8_lossy(&output.stdout).into()
            }
            Ok(output) if output.status.success() => done,
            Ok(output) => String::from_utf8_lossy(&output.stderr).into(),
            Err(error) => error.to_string(),
        };
        Vec::from_iter(outcome.split_whitespace()).join(" ")
    });
    BackgroundCommand { line, thread }
}

/// Gives the terminal to a command until that ends.
fn run_in_foreground(screen: &mut DefaultTerminal, words: &[String]) -> Result<String> {
    terminal::disable_raw_mode()?;
    execute!(stdout(), terminal::LeaveAlternateScreen, cursor::Show)?;
    let status = Command::new(crate::env().executable()?).args(words).status();
    terminal::enable_raw_mode()?;
    execute!(stdout(), terminal::EnterAlternateScreen, terminal::Clear(terminal::ClearType::All))?;
    *screen = ratatui::Terminal::new(ratatui::backend::CrosstermBackend::new(stdout()))?;
    Ok(format!("sbx {}: {}", words.join(" "), status?))
}

/// Catches SIGTERM, so that the terminal is restored. An interrupt is meant for a command that has the terminal.
fn watch_signals(updates: Sender<Update>) {
    std::thread::spawn(move || {
        sbx_base::runtime::block_on(async {
            let mut terminate = signal(SignalKind::terminate())?;
            let mut interrupt = signal(SignalKind::interrupt())?;
            loop {
                tokio::select! {
                    _ = terminate.recv() => return Ok(updates.send(Update::End).is_ok()),
                    _ = interrupt.recv() => {}
                }
            }
        })
    });
}

/// Leaves in `commands` those whose outcome it has not shown.
fn show(screen: &mut DefaultTerminal, commands: &mut Vec<BackgroundCommand>) -> Result<()> {
    let (updates, inbox) = mpsc::channel();
    let (choices, chosen) = mpsc::channel();
    let mut view = View::default();
    gather::start(updates.clone(), chosen)?;
    watch_signals(updates);
    let mut is_stale = true;
    let mut followed = None;
    loop {
        let ended = commands.extract_if(.., |command| command.thread.is_finished());
        for item in inbox.try_iter().chain(ended.map(|command| Update::Message(command.outcome()))) {
            if let Update::End = item {
                return Ok(());
            }
            view.take(item, Instant::now());
            is_stale = true;
        }
        if followed != view.chosen {
            followed = view.chosen.clone();
            if let Some(name) = &followed {
                // If the thread that lists files has ended, the rest of the view still works.
                let _ = choices.send(name.clone());
            }
        }
        if std::mem::take(&mut is_stale) {
            screen.draw(|frame| draw::all(frame, &view))?;
        }
        is_stale = event::poll(FRAME)?;
        if is_stale
            && let Event::Key(key) = event::read()?
            && key.kind == KeyEventKind::Press
        {
            match view.press(key, Instant::now()) {
                Some(Action::Quit) => return Ok(()),
                Some(Action::RunInBackground(words)) => commands.push(run_in_background(words)),
                Some(Action::RunInForeground(words)) => {
                    view.take(Update::Message(run_in_foreground(screen, &words)?), Instant::now())
                }
                None => {}
            }
        }
    }
}

pub fn run(ui: &Ui) -> Result<()> {
    if !stdin().is_terminal() || !stdout().is_terminal() {
        return Err(hinted("the live view needs a terminal", "`sbx stats` and `sbx audit --follow`"));
    }
    let mut commands = Vec::new();
    let shown = ratatui::try_init().map_err(Into::into).and_then(|mut screen| show(&mut screen, &mut commands));
    ratatui::restore();
    // If this process ended first, a closed pipe or the terminal's hang-up could stop a command halfway.
    for command in commands {
        let waiting = ui.wait(&command.line);
        let outcome = command.outcome();
        drop(waiting);
        ui.notice(&outcome);
    }
    shown
}
