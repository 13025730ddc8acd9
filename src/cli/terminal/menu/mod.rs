//! sbx's menu in an attached terminal: what it offers, and what each key does.

pub mod draw;
pub mod sandbox;

use sbx_net::PortMapping;
use sbx_sandbox::{Choice, Scope};
use sbx_terminal::keys::{EscapeKey, Key};
use std::time::{Duration, Instant};

/// A guest decides when a question appears, so a key that comes sooner after that was meant for something else.
const READING_TIME: Duration = Duration::from_millis(400);

/// A request that no rule allows.
#[derive(Clone, PartialEq)]
pub struct Question {
    pub id: String,
    pub wanted: String,
    /// Its method and path.
    pub request: Option<String>,
    pub is_waiting: bool,
    /// What a yes may cover, with the default first.
    pub scopes: Vec<Scope>,
    /// The narrowest of those that lets this request through.
    pub needed: Scope,
    pub group: Option<String>,
    pub has_project: bool,
}

/// One that the guest listens on.
#[derive(Clone, PartialEq)]
pub struct Port {
    pub guest: u16,
    pub published: Option<PortMapping>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Close,
    /// Gives the agent the key that opened the menu.
    SendEscapeKey,
    SendCtrlZ,
    Detach,
    Suspend,
    Answer {
        id: String,
        choice: Choice,
        scope: Scope,
    },
    ReviewHeld,
    Publish(u16),
}

struct Selected {
    id: String,
    scope: Scope,
    since: Instant,
}

pub struct Menu {
    name: String,
    escape_key: EscapeKey,
    can_detach: bool,
    notices: Vec<String>,
    questions: Vec<Question>,
    /// It stays for as long as it is open, whatever else comes.
    selected: Option<Selected>,
    pub held: Vec<String>,
    ports: Vec<Port>,
    ports_since: Instant,
    /// The outcome of the last key.
    pub message: String,
}

impl Menu {
    pub fn new(name: String, escape_key: EscapeKey, can_detach: bool, notices: Vec<String>) -> Self {
        Self {
            name,
            escape_key,
            can_detach,
            notices,
            questions: Vec::new(),
            selected: None,
            held: Vec::new(),
            ports: Vec::new(),
            ports_since: Instant::now(),
            message: String::new(),
        }
    }

    fn position(&self) -> Option<usize> {
        self.questions.iter().position(|question| self.selected.as_ref().is_some_and(|it| it.id == question.id))
    }

    fn select(&mut self, at: usize, now: Instant) {
        self.selected = self.questions.get(at).map(|question| Selected {
            id: question.id.clone(),
            scope: question.scopes.first().copied().unwrap_or(question.needed),
            since: now,
        });
    }

    pub fn set_questions(&mut self, questions: Vec<Question>, now: Instant) {
        self.questions = questions;
        if self.position().is_none() {
            self.select(0, now);
        }
    }

    pub fn set_ports(&mut self, ports: Vec<Port>, now: Instant) {
        self.ports = ports;
        self.ports_since = now;
    }

    /// `is_legible` says whether all of the question fits on the screen.
    pub fn press(&mut self, key: Key, is_legible: bool, now: Instant) -> Option<Action> {
        self.message.clear();
        match key {
            _ if key == self.escape_key.key() => Some(Action::SendEscapeKey),
            Key::Escape | Key::Char('q') | Key::Ctrl('c') => Some(Action::Close),
            Key::Ctrl('z') => Some(Action::SendCtrlZ),
            Key::Char('z') => Some(Action::Suspend),
            Key::Char('d') if self.can_detach => Some(Action::Detach),
            Key::Char('d') => self.refuse("this command ends with its terminal, so it cannot be detached"),
            Key::Char('h') if !self.held.is_empty() => Some(Action::ReviewHeld),
            Key::Char(digit @ '1'..='9') if now - self.ports_since >= READING_TIME => {
                let port = self.ports.get(usize::from(digit as u8 - b'1'))?;
                port.published.is_none().then_some(Action::Publish(port.guest))
            }
            Key::Tab => {
                self.select((self.position()? + 1) % self.questions.len(), now);
                None
            }
            Key::Char(letter) => self.answer(letter, is_legible, now),
            _ => None,
        }
    }

    fn refuse(&mut self, reason: &str) -> Option<Action> {
        self.message = reason.into();
        None
    }

    fn answer(&mut self, letter: char, is_legible: bool, now: Instant) -> Option<Action> {
        let question = &self.questions[self.position()?];
        let selected = self.selected.as_mut()?;
        let choice = match letter {
            'r' | 'w' | 'g' => {
                let scope = match letter {
                    'r' => Scope::Reading,
                    'w' => Scope::Everything,
                    _ => Scope::Group,
                };
                selected.scope = Some(scope).filter(|scope| question.scopes.contains(scope))?;
                return None;
            }
            'o' => Choice::Once,
            's' | 'y' => Choice::Sandbox,
            'p' if question.has_project => Choice::Project,
            'a' => Choice::Always,
            'n' => Choice::Deny,
            'x' => Choice::Dismiss,
            _ => return None,
        };
        let is_yes = !matches!(choice, Choice::Deny | Choice::Dismiss);
        // A page may redirect, so one read needs the others. A write gets nothing but itself.
        let scope = match (choice, question.needed) {
            (Choice::Once, Scope::Reading) => Scope::Reading,
            (Choice::Once, _) => Scope::Request,
            _ => selected.scope,
        };
        if now - selected.since < READING_TIME {
            self.refuse("that has only just appeared: read it, and press again")
        } else if is_yes && !is_legible {
            self.refuse("not all of it fits: enlarge the window, or see `sbx policy approval ls`")
        } else if is_yes && scope == Scope::Reading && question.needed != scope {
            self.refuse("this request writes: press w to allow writing too, or o to let it through once")
        } else {
            Some(Action::Answer { id: question.id.clone(), choice, scope })
        }
    }
}

#[cfg(test)]
mod tests;
