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
use view::{Act, News, View};

const FRAME: Duration = Duration::from_millis(100);

/// Its last line goes to the foot of the screen.
fn run_aside(words: Vec<String>, news: Sender<News>) {
    std::thread::spawn(move || {
        // A guest that hangs must not keep its user from removing it.
        let _turn = (0..50).find_map(|_| gather::GUEST_TURN.try_read().inspect_err(|_| std::thread::sleep(FRAME)).ok());
        let ran = std::env::current_exe().and_then(|sbx| Command::new(sbx).args(&words).stdin(Stdio::null()).output());
        let said = match ran {
            Ok(output) if output.status.success() && words[0] == "policy" => {
                String::from_utf8_lossy(&output.stdout).into()
            }
            Ok(output) if output.status.success() => format!("sbx {}: done", words.join(" ")),
            Ok(output) => String::from_utf8_lossy(&output.stderr).into(),
            Err(error) => error.to_string(),
        };
        let _ = news.send(News::Said(Vec::from_iter(said.split_whitespace()).join(" ")));
    });
}

/// Gives the terminal to a command until that ends.
fn run_in_front(screen: &mut DefaultTerminal, words: &[String]) -> Result<String> {
    terminal::disable_raw_mode()?;
    execute!(stdout(), terminal::LeaveAlternateScreen, cursor::Show)?;
    let status = Command::new(std::env::current_exe()?).args(words).status();
    terminal::enable_raw_mode()?;
    execute!(stdout(), terminal::EnterAlternateScreen, terminal::Clear(terminal::ClearType::All))?;
    *screen = ratatui::Terminal::new(ratatui::backend::CrosstermBackend::new(stdout()))?;
    Ok(format!("sbx {}: {}", words.join(" "), status?))
}

/// So that the terminal is put right, whatever ends us. An interrupt is meant for a command that has the terminal.
fn watch_signals(news: Sender<News>) {
    std::thread::spawn(move || {
        sbx_base::runtime::block_on(async {
            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            loop {
                tokio::select! {
                    _ = terminate.recv() => return Ok(news.send(News::End).is_ok()),
                    _ = interrupt.recv() => {}
                }
            }
        })
    });
}

fn show(screen: &mut DefaultTerminal) -> Result<()> {
    let ((news, inbox), (choices, chosen), mut view) = (mpsc::channel(), mpsc::channel(), View::default());
    gather::start(news.clone(), chosen)?;
    watch_signals(news.clone());
    let (mut is_stale, mut told) = (true, None);
    loop {
        for item in inbox.try_iter() {
            if let News::End = item {
                return Ok(());
            }
            view.take(item, Instant::now());
            is_stale = true;
        }
        if told != view.chosen {
            told = view.chosen.clone();
            told.iter().for_each(|name| drop(choices.send(name.clone())));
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
                Some(Act::Quit) => return Ok(()),
                Some(Act::Aside(words)) => run_aside(words, news.clone()),
                Some(Act::InFront(words)) => view.take(News::Said(run_in_front(screen, &words)?), Instant::now()),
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
