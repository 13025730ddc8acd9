//! The live view. One thread gathers what there is to see, and each key runs the command that a user would have typed.

mod draw;
mod gather;
mod view;

use std::io::{IsTerminal, stdin, stdout};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEventKind};
use ratatui::crossterm::{cursor, execute, terminal};
use tokio::signal::unix::{SignalKind, signal};

use sbx_base::error::hinted;
use view::{Action, Update, View};

const FRAME: Duration = Duration::from_millis(100);

/// Runs an sbx command, and shows its outcome in the status line.
fn run_in_background(words: Vec<String>, updates: Sender<Update>) {
    std::thread::spawn(move || {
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
            Ok(output) if output.status.success() => format!("sbx {}: done", words.join(" ")),
            Ok(output) => String::from_utf8_lossy(&output.stderr).into(),
            Err(error) => error.to_string(),
        };
        // The view may have closed meanwhile.
        let _ = updates.send(Update::Message(Vec::from_iter(outcome.split_whitespace()).join(" ")));
    });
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

fn show(screen: &mut DefaultTerminal) -> Result<()> {
    let (updates, inbox) = mpsc::channel();
    let (choices, chosen) = mpsc::channel();
    let mut view = View::default();
    gather::start(updates.clone(), chosen)?;
    watch_signals(updates.clone());
    let mut is_stale = true;
    let mut followed = None;
    loop {
        for item in inbox.try_iter() {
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
                Some(Action::RunInBackground(words)) => run_in_background(words, updates.clone()),
                Some(Action::RunInForeground(words)) => {
                    view.take(Update::Message(run_in_foreground(screen, &words)?), Instant::now())
                }
                None => {}
            }
        }
    }
}

pub fn run() -> Result<()> {
    if !stdin().is_terminal() || !stdout().is_terminal() {
        return Err(hinted("the live view needs a terminal", "`sbx stats` and `sbx audit --follow`"));
    }
    let shown = ratatui::try_init().map_err(Into::into).and_then(|mut screen| show(&mut screen));
    ratatui::restore();
    shown
}
