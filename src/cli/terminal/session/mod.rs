//! A command on the user's terminal: it gets the keys and the screen, but for what sbx has to ask.

mod in_menu;
mod inbox;
mod keys;
mod news;

use super::display::Display;
use super::link::{Link, Sender};
use super::menu::{self, Question};
use super::paste::Screenshots;
use super::signals::Signals;
use super::{Attachment, Outcome, banner, suspend, window_size};
use anyhow::Result;
use inbox::Inbox;
use keys::Keys;
use news::News;
use sbx_protocol::frame::Frame;
use sbx_sandbox::client::asking::Asker;
use sbx_sandbox::model::jobs;
use sbx_sandbox::{Command, Sandbox};
use sbx_terminal::keys::{Key, Meaning, Token};
use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior};

const TICK: Duration = Duration::from_millis(500);
/// Reads of the keyboard that wait for a command which takes no input. Later ones are dropped.
const MAX_TYPED_AHEAD: usize = 1 << 14;
const HUNG_UP: Outcome = Outcome::Last(Frame::Exit(128 + libc::SIGHUP as u8));

struct Session<'a> {
    attachment: &'a Attachment<'a>,
    /// It undoes the guest's modes before `keys` drops what the terminal has sent.
    display: Display,
    /// Absent while the host has the terminal.
    keys: Option<Keys>,
    inbox: Inbox,
    sender: Sender,
    typed: mpsc::Sender<Vec<u8>>,
    asker: Option<Asker>,
    resizes: Signal,
    ticks: Interval,
    news: News,
    /// Absent if the command ends with its client.
    job: Option<u32>,
    has_job_control: bool,
    /// Until then, an interrupt is meant for another command that has the terminal. `None` is for as long as it takes.
    lent_until: &'a Cell<Option<Instant>>,
}

pub async fn run(
    attachment: &Attachment<'_>,
    link: Link,
    asker: Option<Asker>,
    mut signals: Signals,
) -> Result<Outcome> {
    let Attachment { ctx, sandbox, command, notices, .. } = attachment;
    let Link { received, sender } = link;
    sbx_host::scheduling::prefer_low_latency();
    let (typed, to_forward) = mpsc::channel(MAX_TYPED_AHEAD);
    let (job, words) = match command {
        Command::Tied(exec) | Command::Own(exec) | Command::Job(exec, _) => (None, exec.command.clone()),
        Command::Running(number) => {
            let job = jobs::list(sandbox)?.into_iter().find(|job| job.number == *number);
            (Some(*number), job.map(|job| job.command).unwrap_or_default())
        }
    };
    let lent_until = &Cell::new(Some(Instant::now()));
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut session = Session {
        attachment,
        keys: Some(Keys::take()?),
        display: Display::new(window_size(), ctx.config.clipboard),
        inbox: Inbox::new(received),
        sender: sender.clone(),
        typed,
        asker,
        resizes: signal(SignalKind::window_change())?,
        ticks,
        news: News::new(ctx.config.escape_key, notices.clone()),
        job,
        has_job_control: suspend::has_job_control(&words),
        lent_until,
    };
    let ending_signal = async {
        loop {
            let number = signals.ending().await;
            let is_lent = lent_until.get().is_none_or(|end| Instant::now() < end);
            if !(is_lent && [libc::SIGINT, libc::SIGQUIT].contains(&number.into())) {
                return number;
            }
        }
    };
    let screenshots = ctx.config.screenshots.then(|| Screenshots((*sandbox).clone()));
    tokio::select! {
        biased;
        number = ending_signal => Ok(Outcome::Last(Frame::Exit(128 + number))),
        outcome = session.run() => outcome,
        () = forward_input(to_forward, screenshots, &sender) => Ok(Outcome::Lost),
    }
}

async fn forward_input(mut typed: mpsc::Receiver<Vec<u8>>, screenshots: Option<Screenshots>, sender: &Sender) {
    while let Some(mut data) = typed.recv().await {
        if let Some(screenshots) = &screenshots {
            data = screenshots.pass(data, &mut typed).await;
        }
        sender.send_input(&data).await;
    }
}

/// Resolves when the supervisor has a new question. It never does once that has gone.
async fn announcement(asker: &Option<Asker>) {
    if let Some(asker) = asker
        && asker.next().await.is_some()
    {
        return;
    }
    std::future::pending().await
}

async fn next_tokens(keys: &mut Option<Keys>, is_strict: bool) -> Option<Vec<Token>> {
    keys.as_mut()?.next(is_strict).await
}

impl Session<'_> {
    async fn run(&mut self) -> Result<Outcome> {
        if self.job.is_some() {
            self.look_for_questions(false).await;
        }
        loop {
            let banner = self.news.banner(self.display.screen().is_full_screen(), Instant::now());
            self.display.set_banner(banner);
            if self.display.flush().await.is_err() {
                return Ok(HUNG_UP);
            }
            tokio::select! {
                frame = self.inbox.next() => match frame {
                    Some(Frame::Output(data) | Frame::ErrorOutput(data)) => self.display.show_output(&data),
                    Some(Frame::Job(number)) if matches!(self.attachment.command, Command::Job(..)) => {
                        self.job.get_or_insert(number);
                    }
                    Some(last @ (Frame::Exit(_) | Frame::Failed(..))) => return Ok(Outcome::Last(last)),
                    Some(_) => {}
                    None => return Ok(Outcome::Lost),
                },
                tokens = next_tokens(&mut self.keys, false) => {
                    let Some(tokens) = tokens else { return Ok(HUNG_UP) };
                    if let Some(outcome) = self.take_input(tokens).await? {
                        return Ok(outcome);
                    }
                }
                _ = self.resizes.recv() => self.resize(),
                () = announcement(&self.asker) => self.look_for_questions(true).await,
                _ = self.ticks.tick(), if self.news.is_changing() => {
                    self.look_for_questions(true).await;
                    self.display.draw_banner(true);
                }
            }
        }
    }

    fn resize(&mut self) {
        self.display.resize(window_size());
        self.sender.send(Frame::Resize(window_size()));
    }

    fn forward(&self, data: Vec<u8>) {
        if !data.is_empty() && self.typed.try_send(data).is_err() {
            tracing::debug!("dropped input that the command does not read");
        }
    }

    async fn take_input(&mut self, tokens: Vec<Token>) -> Result<Option<Outcome>> {
        let escape_key = self.attachment.ctx.config.escape_key.key();
        let mut tokens = VecDeque::from(tokens);
        let mut data = Vec::new();
        let mut has_key = false;
        while let Some(Token { meaning, bytes }) = tokens.pop_front() {
            let is_ours = |key| key == escape_key || (key == Key::Ctrl('z') && !self.has_job_control);
            if matches!(meaning, Meaning::Press(_)) && !std::mem::replace(&mut has_key, true) {
                self.news.key_pressed();
                self.asker.iter().for_each(Asker::key_pressed);
            }
            match meaning {
                Meaning::Press(key) if is_ours(key) => {
                    self.forward(std::mem::take(&mut data));
                    let outcome = match key == escape_key {
                        true => self.show_menu(bytes, &mut tokens).await?,
                        false => self.suspend().await?,
                    };
                    if outcome.is_some() {
                        return Ok(outcome);
                    }
                }
                Meaning::RepeatOrRelease(key) if is_ours(key) => {}
                _ => data.extend(bytes),
            }
        }
        self.forward(data);
        Ok(None)
    }

    /// Runs something that blocks.
    async fn ask_sandbox<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&Sandbox) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let sandbox = self.attachment.sandbox.clone();
        self.inbox.during(tokio::task::spawn_blocking(move || work(&sandbox))).await?
    }

    async fn questions(&mut self) -> Result<Vec<Question>> {
        self.ask_sandbox(menu::sandbox::questions).await
    }

    async fn look_for_questions(&mut self, is_news: bool) {
        // The menu reports settings that cannot be read.
        let questions = self.questions().await.unwrap_or_default();
        if let Some(text) = self.news.update(&questions, is_news, Instant::now()) {
            self.display.queue(&banner::alert(crate::env(), &format!("{}: {text}", self.attachment.sandbox.name)));
        }
    }

    /// Leaves the terminal as the user's shell needs it.
    async fn release_terminal(&mut self) {
        self.display.step_aside();
        // A terminal that has gone is noticed when it is taken again.
        let _ = self.display.flush().await;
        self.keys = None;
    }

    fn retake_terminal(&mut self) -> Result<()> {
        if self.keys.is_none() {
            self.keys = Some(Keys::take()?);
        }
        self.display.return_to_guest();
        if window_size() != self.display.screen().size() {
            self.resize();
        }
        Ok(())
    }

    /// A job is left meanwhile, so that it works on. Any other command is held up once its output has nowhere to go.
    async fn suspend(&mut self) -> Result<Option<Outcome>> {
        self.release_terminal().await;
        if let Some(job) = self.job {
            return Ok(Some(Outcome::Suspended(job)));
        }
        suspend::until_continued();
        self.retake_terminal().map(|()| None)
    }
}
