//! A session while its menu is open.

use super::{HUNG_UP, Session, announcement, next_tokens};
use crate::change_report::held_names;
use crate::terminal::menu::{Action, Menu, draw, sandbox};
use crate::terminal::{Outcome, window_size};
use anyhow::Result;
use sbx_base::error::with_hint;
use sbx_base::text::count;
use sbx_terminal::keys::{Meaning, Token};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// An interrupt that has ended another command may reach this process only after the news of that.
const SIGNAL_DELAY: Duration = Duration::from_secs(3);

enum Event {
    Input(Option<Vec<Token>>),
    Ports(Result<Vec<crate::terminal::menu::Port>>),
    Tick,
}

impl Session<'_> {
    /// `opened_with` is the key as the terminal sent it. `tokens` came after it, and what is left of them is the command's.
    pub(super) async fn show_menu(
        &mut self,
        opened_with: Vec<u8>,
        tokens: &mut VecDeque<Token>,
    ) -> Result<Option<Outcome>> {
        self.asker.iter().for_each(|asker| asker.hold(true));
        self.display.lend_to_menu();
        let action = self.choose(tokens).await;
        self.asker.iter().for_each(|asker| asker.hold(false));
        match action {
            None => return Ok(Some(HUNG_UP)),
            Some(Action::Detach) if !self.inbox.has_ended() => {
                self.release_terminal().await;
                return Ok(Some(Outcome::Detached));
            }
            Some(Action::Suspend) => return self.suspend().await,
            Some(Action::SendEscapeKey) => self.forward(opened_with),
            Some(Action::SendCtrlZ) => self.forward(vec![0x1a]),
            Some(Action::ReviewHeld) => self.review_held().await?,
            Some(_) => {}
        }
        self.retake_terminal().map(|()| None)
    }

    /// Returns the action that closes the menu, or `None` if the terminal has gone.
    async fn choose(&mut self, tokens: &mut VecDeque<Token>) -> Option<Action> {
        let attachment = self.attachment;
        let name = attachment.sandbox.name.to_string();
        let mut menu =
            Menu::new(name, attachment.ctx.config.escape_key, self.job.is_some(), attachment.notices.clone());
        menu.held = self.ask_sandbox(held_names).await.unwrap_or_default();
        self.refresh(&mut menu).await;
        // Only the guest knows these, and the menu does not wait for it.
        let of = attachment.sandbox.clone();
        let mut ports = Some(tokio::task::spawn_blocking(move || sandbox::ports(&of)));
        let mut shown = String::new();
        loop {
            let drawing = draw::menu(&menu, &self.display.screen().lines(), window_size());
            if drawing.output != shown {
                self.display.queue(&drawing.output);
                self.display.flush().await.ok()?;
                shown = drawing.output;
            }
            if let Some(Token { meaning, .. }) = tokens.pop_front() {
                if let Meaning::Press(key) = meaning
                    && let Some(action) = menu.press(key, drawing.is_legible, Instant::now())
                    && let Some(last) = self.carry_out(action, &mut menu).await
                {
                    return Some(last);
                }
                continue;
            }
            let event = async {
                tokio::select! {
                    tokens = next_tokens(&mut self.keys, true) => Event::Input(tokens),
                    Some(Ok(found)) = async { Some(ports.as_mut()?.await) } => Event::Ports(found),
                    _ = self.resizes.recv() => Event::Input(Some(Vec::new())),
                    () = announcement(&self.asker) => Event::Tick,
                    _ = self.ticks.tick() => Event::Tick,
                }
            };
            match self.inbox.during(event).await {
                Event::Input(more) => {
                    tokens.extend(more?.into_iter().filter(|it| matches!(it.meaning, Meaning::Press(_))))
                }
                Event::Ports(found) => {
                    ports = None;
                    menu.set_ports(found.unwrap_or_default(), Instant::now());
                }
                Event::Tick => self.refresh(&mut menu).await,
            }
        }
    }

    /// Returns whether any request is still waiting.
    async fn update_questions(&mut self, menu: &mut Menu) -> Result<bool> {
        let questions = self.questions().await?;
        self.news.update(&questions, true, Instant::now());
        self.news.menu_opened();
        let is_waiting = questions.iter().any(|question| question.is_waiting);
        menu.set_questions(questions, Instant::now());
        Ok(is_waiting)
    }

    async fn refresh(&mut self, menu: &mut Menu) {
        if let Err(error) = self.update_questions(menu).await {
            menu.message = with_hint(&error);
        }
    }

    /// Returns the action that closes the menu, if it is to close.
    async fn carry_out(&mut self, action: Action, menu: &mut Menu) -> Option<Action> {
        let outcome = match action {
            Action::Answer { id, choice, scope } => {
                self.ask_sandbox(move |of| sandbox::answer(of, &id, choice, scope)).await
            }
            Action::Publish(port) => self.ask_sandbox(move |of| sandbox::publish(of, port)).await,
            last => return Some(last),
        };
        match (outcome, self.update_questions(menu).await) {
            (Ok(done), Ok(false)) => {
                self.news.tell(done, Instant::now());
                return Some(Action::Close);
            }
            (Ok(done), Ok(true)) => menu.message = done,
            (Err(error), _) | (_, Err(error)) => menu.message = with_hint(&error),
        }
        None
    }

    /// `sbx apply` has the terminal meanwhile. It is a process of its own, so that Ctrl-C ends only the review.
    async fn review_held(&mut self) -> Result<()> {
        self.release_terminal().await;
        let name = self.attachment.sandbox.name.as_str();
        let mut apply = tokio::process::Command::new(crate::env().executable()?);
        self.lent_until.set(None);
        let status = self.inbox.during(apply.args(["apply", name]).status()).await;
        self.lent_until.set(Some(Instant::now() + SIGNAL_DELAY));
        let left = self.ask_sandbox(held_names).await.unwrap_or_default().len();
        let outcome = match status {
            Ok(status) if status.code() == Some(1) => format!("not all could be applied; `sbx apply {name}` says why"),
            Err(error) => format!("cannot run `sbx apply`: {error}"),
            Ok(_) if left == 0 => "nothing is held any more".into(),
            Ok(_) => format!("still held: {}", count(left, "change")),
        };
        self.news.tell(outcome, Instant::now());
        Ok(())
    }
}
