//! What the live view has to show, and what each key does.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use sbx_audit::Decision;
use sbx_sandbox::Name;
use sbx_sandbox::diagnostics::stats;

/// For each sandbox.
const MAX_LINES: usize = 200;
/// A guest decides when a question appears, so a key that comes sooner after that was meant for something else.
const READING_TIME: Duration = Duration::from_millis(600);

const MESSAGE_TIME: Duration = Duration::from_secs(10);

pub struct Tile {
    pub usage: stats::Row,
    pub questions: Vec<PendingApproval>,
    pub has_job: bool,
    pub activity: String,
    pub needs_user: bool,
    pub branch: String,
    pub task: String,
}

#[cfg(test)]
impl Tile {
    pub fn idle(name: &str) -> Self {
        Self {
            usage: stats::Row::idle(name.parse().unwrap()),
            questions: Vec::new(),
            has_job: false,
            activity: "idle".into(),
            needs_user: false,
            branch: String::new(),
            task: String::new(),
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct PendingApproval {
    pub id: String,
    pub words: String,
}

pub struct Line {
    pub time: String,
    pub sandbox: String,
    pub decision: Decision,
    pub what: String,
    pub reason: String,
    pub is_command: bool,
}

impl Line {
    /// Whether it is neither a refusal nor an alert.
    pub fn is_routine(&self) -> bool {
        self.is_command || self.decision == Decision::Allow
    }
}

pub enum Update {
    Tiles(Vec<Tile>),
    Lines(Vec<Line>),
    Files(Name, Vec<String>),
    Message(String),
    End,
}

/// What a key asks for. A command comes with its arguments for sbx.
#[derive(Debug, PartialEq)]
pub enum Action {
    Quit,
    RunInBackground(Vec<String>),
    RunInForeground(Vec<String>),
}

#[derive(Default)]
pub struct View {
    /// Absent until they have been counted.
    pub tiles: Option<Vec<Tile>>,
    pub chosen: Option<Name>,
    pub lines: BTreeMap<String, VecDeque<Line>>,
    pub files: BTreeMap<Name, Vec<String>>,
    /// The one that `y` and `n` answer, and since when. It stays for as long as it waits.
    pub question: Option<(PendingApproval, Instant)>,
    pub only_blocked: bool,
    pub message: String,
    /// When a command's outcome gives way to the list of keys again.
    message_ends: Option<Instant>,
    removing: Option<Name>,
}

impl View {
    pub fn position(&self) -> Option<usize> {
        self.tiles.iter().flatten().position(|tile| Some(&tile.usage.name) == self.chosen.as_ref())
    }

    pub fn tile(&self) -> Option<&Tile> {
        self.tiles.as_ref()?.get(self.position()?)
    }

    /// Moves on by so many `steps` among the chosen sandbox's questions.
    fn choose_question(&mut self, steps: usize, now: Instant) {
        let all = self.tile().map_or(&[][..], |tile| &tile.questions);
        let at = self.question.as_ref().and_then(|(shown, _)| all.iter().position(|question| question == shown));
        if at.is_none() || steps > 0 {
            self.question =
                all.iter().cycle().nth(at.map_or(0, |at| at + steps)).map(|question| (question.clone(), now));
        }
    }

    fn choose(&mut self, at: usize, now: Instant) {
        let tiles = self.tiles.as_deref().unwrap_or_default();
        self.chosen = tiles.get(at).or(tiles.last()).map(|tile| tile.usage.name.clone());
        self.choose_question(0, now);
    }

    pub fn take(&mut self, update: Update, now: Instant) {
        match update {
            Update::Tiles(tiles) => {
                let before =
                    self.position().or(tiles.iter().position(|tile| tile.usage.status == sbx_sandbox::State::Running));
                self.tiles = Some(tiles);
                if self.message_ends.take_if(|end| *end < now).is_some() {
                    self.message.clear();
                }
                self.choose(self.position().or(before).unwrap_or(0), now);
            }
            Update::Lines(lines) => {
                for line in lines {
                    let kept = self.lines.entry(line.sandbox.clone()).or_default();
                    // What is allowed gives way first, so that a busy install does not push out a refusal.
                    let oldest = kept.iter().take(MAX_LINES / 2).position(Line::is_routine);
                    if kept.len() >= MAX_LINES {
                        kept.remove(oldest.unwrap_or(0));
                    }
                    kept.push_back(line);
                }
            }
            Update::Files(name, files) => {
                self.files.insert(name, files);
            }
            Update::Message(message) => {
                self.message = message;
                self.message_ends = Some(now + MESSAGE_TIME);
                self.removing = None;
            }
            Update::End => {}
        }
    }

    fn run_in_background(&mut self, words: &[&str]) -> Option<Action> {
        self.message = format!("sbx {} ...", words.join(" "));
        Some(Action::RunInBackground(words.iter().map(ToString::to_string).collect()))
    }

    pub fn press(&mut self, key: KeyEvent, now: Instant) -> Option<Action> {
        self.message.clear();
        self.message_ends = None;
        match (key.code, self.removing.take()) {
            (KeyCode::Char('c'), _) if key.modifiers.contains(KeyModifiers::CONTROL) => return Some(Action::Quit),
            _ if key.modifiers.intersects(KeyModifiers::CONTROL | KeyModifiers::ALT) => return None,
            (KeyCode::Char('d'), Some(name)) => return self.run_in_background(&["rm", name.as_str()]),
            (_, Some(_)) => return None,
            (KeyCode::Char('q') | KeyCode::Esc, _) => return Some(Action::Quit),
            _ => {}
        }
        let (at, tile) = self.position().zip(self.tile())?;
        let name = tile.usage.name.clone();
        let status = tile.usage.status;
        let has_job = tile.has_job;
        match key.code {
            KeyCode::Up | KeyCode::Char('k') => self.choose(at.saturating_sub(1), now),
            KeyCode::Down | KeyCode::Char('j') => self.choose(at + 1, now),
            KeyCode::Tab => self.choose_question(1, now),
            KeyCode::Char('b') => self.only_blocked ^= true,
            KeyCode::Char(letter @ ('y' | 'n')) => match self.question.clone() {
                None => self.message = format!("nothing waits in {name}"),
                Some((_, since)) if now - since < READING_TIME => {
                    self.message = "the question has just changed: read it, and press again".into()
                }
                Some((question, _)) => {
                    return self.run_in_background(&[
                        "policy",
                        "approval",
                        "respond",
                        &question.id,
                        if letter == 'y' { "allow" } else { "deny" },
                        "--as-needed",
                    ]);
                }
            },
            KeyCode::Char('a') | KeyCode::Enter => {
                let words = if has_job { vec!["attach", name.as_str()] } else { vec!["shell", name.as_str()] };
                return Some(Action::RunInForeground(words.into_iter().map(Into::into).collect()));
            }
            KeyCode::Char('p') => {
                return self.run_in_background(&[
                    if status == sbx_sandbox::State::Running { "pause" } else { "resume" },
                    name.as_str(),
                ]);
            }
            KeyCode::Char('d') => {
                self.message = format!("press d again to remove {name}, with what was installed in it");
                self.removing = Some(name);
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tiles(all: &[(&str, &[&str])]) -> Update {
        let tile = |(name, ids): &(&str, &[&str])| Tile {
            questions: ids.iter().map(|id| PendingApproval { id: id.to_string(), words: String::new() }).collect(),
            ..Tile::idle(name)
        };
        Update::Tiles(all.iter().map(tile).collect())
    }

    fn press(view: &mut View, letter: char, now: Instant) -> String {
        if let Some(Action::RunInBackground(words)) = view.press(KeyCode::Char(letter).into(), now) {
            words.join(" ")
        } else {
            String::new()
        }
    }

    #[test]
    fn a_guest_cannot_slip_another_question_under_the_key() {
        let mut view = View::default();
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        view.take(tiles(&[("a", &["read"])]), at(0));
        view.take(tiles(&[("a", &["slipped", "read"])]), at(1));
        assert_eq!(press(&mut view, 'y', at(1)), "policy approval respond read allow --as-needed");
        view.take(tiles(&[("a", &["slipped"])]), at(2));
        assert_eq!(
            [2, 3].map(|time| press(&mut view, 'n', at(time))),
            ["", "policy approval respond slipped deny --as-needed"]
        );
    }

    #[test]
    fn removing_takes_the_key_twice_and_stays_with_the_sandbox_that_was_named() {
        let mut view = View::default();
        let now = Instant::now();
        view.take(tiles(&[("a", &[]), ("b", &[])]), now);
        assert_eq!(String::from_iter("djjd".chars().map(|letter| press(&mut view, letter, now))), "");
        view.take(tiles(&[("a", &[]), ("c", &[])]), now);
        assert_eq!(press(&mut view, 'd', now), "rm b");
    }
}
