//! Decides what the banner says, and when the terminal rings.

use crate::terminal::menu::Question;
use sbx_terminal::keys::EscapeKey;
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// A key press takes a message down, but not before it could be read.
const SHORTEST: Duration = Duration::from_secs(2);
const OUTCOME_TIME: Duration = Duration::from_secs(4);
const REFUSAL_TIME: Duration = Duration::from_secs(15);
/// While the user types and ignores the refusals, it rings no more often than this.
const RING_GAP: Duration = Duration::from_secs(60);

struct Message {
    lines: Vec<String>,
    since: Instant,
    /// Without one, it stays until a key is pressed.
    lasts: Option<Duration>,
}

pub struct News {
    escape_key: EscapeKey,
    /// Until the program covers them.
    notices: Vec<String>,
    waiting: Option<String>,
    message: Option<Message>,
    known: HashSet<String>,
    last_ring: Option<Instant>,
    has_key_since_ring: bool,
}

impl News {
    pub fn new(escape_key: EscapeKey, notices: Vec<String>) -> Self {
        Self {
            escape_key,
            notices,
            waiting: None,
            message: None,
            known: HashSet::new(),
            last_ring: None,
            has_key_since_ring: false,
        }
    }

    pub fn banner(&mut self, is_full_screen: bool, now: Instant) -> Vec<String> {
        if is_full_screen && !self.notices.is_empty() {
            let mut lines = std::mem::take(&mut self.notices);
            lines.extend(self.message.take().into_iter().flat_map(|message| message.lines));
            lines.push(format!("{} opens the menu, and any key hides this", self.escape_key));
            self.message = Some(Message { lines, since: now, lasts: None });
        }
        self.message.take_if(|message| message.lasts.is_some_and(|lasts| now - message.since >= lasts));
        match (&self.waiting, &self.message) {
            (Some(waiting), _) => vec![waiting.clone()],
            (None, Some(message)) => message.lines.clone(),
            (None, None) => Vec::new(),
        }
    }

    /// Whether time alone may change the banner.
    pub fn is_changing(&self) -> bool {
        self.waiting.is_some() || self.message.as_ref().is_some_and(|message| message.lasts.is_some())
    }

    pub fn tell(&mut self, outcome: String, now: Instant) {
        self.message = Some(Message { lines: vec![outcome], since: now, lasts: Some(OUTCOME_TIME) });
    }

    pub fn key_pressed(&mut self) {
        self.has_key_since_ring = true;
        if let Some(message) = &mut self.message {
            message.lasts = Some(SHORTEST);
        }
    }

    /// The user has seen all that there is.
    pub fn menu_opened(&mut self) {
        self.notices.clear();
        self.message = None;
        self.last_ring = None;
    }

    /// Takes the open questions, and returns the text of a notification if one is due. With `is_news` false, that is only for one that waits.
    pub fn update(&mut self, questions: &[Question], is_news: bool, now: Instant) -> Option<String> {
        let key = self.escape_key;
        let named = |question: &Question| match questions.len() - 1 {
            0 => question.wanted.clone(),
            others => format!("{} (and {others} more)", question.wanted),
        };
        let waiting = questions.iter().find(|question| question.is_waiting);
        self.waiting = waiting.map(|question| format!("{key} to answer: {} is waiting", named(question)));
        let new = questions.iter().find(|question| !self.known.contains(&question.id));
        self.known = HashSet::from_iter(questions.iter().map(|question| question.id.clone()));
        if questions.is_empty() {
            self.last_ring = None;
        }
        let new = new?;
        let refusal = format!("{key} to allow: {} was blocked", named(new));
        if !new.is_waiting {
            self.message = Some(Message { lines: vec![refusal.clone()], since: now, lasts: Some(REFUSAL_TIME) });
        }
        let has_just_rung = self.last_ring.is_some_and(|last| !self.has_key_since_ring || now - last < RING_GAP);
        if has_just_rung || !(is_news || new.is_waiting) {
            return None;
        }
        self.last_ring = Some(now);
        self.has_key_since_ring = false;
        Some(self.waiting.clone().unwrap_or(refusal))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_sandbox::Scope;

    fn questions(count: usize, is_waiting: bool) -> Vec<Question> {
        Vec::from_iter((0..count).map(|number| Question {
            id: number.to_string(),
            wanted: format!("h{number}.test"),
            request: None,
            is_waiting,
            scopes: Vec::new(),
            needed: Scope::Everything,
            group: None,
            has_project: false,
        }))
    }

    #[test]
    fn a_flood_rings_once_until_the_user_has_looked() {
        let (mut news, start) = (News::new(EscapeKey::default(), Vec::new()), Instant::now());
        let rings =
            (1..100).filter_map(|count| news.update(&questions(count, false), true, start + RING_GAP * count as u32));
        assert_eq!(Vec::from_iter(rings), ["Ctrl-] to allow: h0.test was blocked"]);
        news.menu_opened();
        assert!(news.update(&questions(100, false), true, start + RING_GAP * 100).is_some());
    }

    #[test]
    fn a_waiting_request_stays_on_show_while_the_user_types() {
        let (mut news, start) = (News::new(EscapeKey::default(), Vec::new()), Instant::now());
        news.update(&questions(1, true), false, start);
        news.key_pressed();
        assert_eq!(news.banner(true, start + RING_GAP), ["Ctrl-] to answer: h0.test is waiting"]);
        news.update(&[], true, start);
        assert_eq!(news.banner(true, start), [""; 0]);
    }

    #[test]
    fn what_was_refused_while_the_user_was_away_is_shown_without_a_ring() {
        let (mut news, start) = (News::new(EscapeKey::default(), Vec::new()), Instant::now());
        assert_eq!(news.update(&questions(2, false), false, start), None);
        assert_eq!(news.banner(true, start), ["Ctrl-] to allow: h0.test (and 1 more) was blocked"]);
    }

    #[test]
    fn notices_are_shown_once_they_are_covered_and_until_a_key() {
        let (mut news, start) = (News::new(EscapeKey::default(), vec!["type /login".into()]), Instant::now());
        assert_eq!(news.banner(false, start), [""; 0]);
        news.banner(true, start);
        assert_eq!(news.banner(true, start + RING_GAP)[0], "type /login");
        news.key_pressed();
        assert_eq!(news.banner(true, start + RING_GAP), [""; 0]);
    }
}
