//! Draws the menu at the bottom of a faint copy of the agent's screen. Nothing of the guest's there has any other style.

use super::{Menu, Port, Question};
use crate::terminal::banner::{bar, wrap};
use sbx_base::text::{count, some_of};
use sbx_protocol::WindowSize;
use sbx_sandbox::Scope;

const MAX_NOTICE_ROWS: usize = 6;

pub struct Drawing {
    pub output: String,
    /// Whether all of the question is on the screen.
    pub is_legible: bool,
}

fn first_row(text: &str, columns: u16) -> String {
    match &wrap(text, columns)[..] {
        [whole] => whole.clone(),
        _ => wrap(&text.replace(' ', "\u{a0}"), columns.saturating_sub(1)).swap_remove(0) + "…",
    }
}

/// Keys with their meanings, on as many rows as they need.
fn keys(all: impl IntoIterator<Item = (String, String)>, columns: u16) -> Vec<String> {
    let mut rows: Vec<(String, usize)> = Vec::new();
    for (key, meaning) in all {
        let meaning = first_row(&meaning, columns.saturating_sub(key.len() as u16 + 3));
        let (text, width) = (format!("  \x1b[1m{key}\x1b[m {meaning}"), key.len() + meaning.chars().count() + 3);
        match rows.last_mut().filter(|(_, used)| used + width < columns.into()) {
            Some((row, used)) => {
                *row += &format!(" {text}");
                *used += width + 1;
            }
            None => rows.push((text, width)),
        }
    }
    Vec::from_iter(rows.into_iter().map(|(row, _)| row))
}

fn key(key: impl ToString, meaning: impl ToString) -> (String, String) {
    (key.to_string(), meaning.to_string())
}

fn question_rows(menu: &Menu, question: &Question, chosen: Scope, columns: u16) -> Vec<String> {
    let state = if question.is_waiting { "Waiting" } else { "Blocked" };
    let wanted = wrap(&format!("{state}: {}", question.wanted), columns.saturating_sub(2));
    let mut rows = Vec::from_iter(wanted.iter().map(|row| format!("  \x1b[1m{row}\x1b[m")));
    let request = question.request.iter().flat_map(|request| wrap(request, columns.saturating_sub(2)));
    rows.extend(request.map(|row| format!("  {row}")));
    let project = question.has_project.then(|| key("p", "this project"));
    let answers = [key("o", "allow once"), key("s", "this sandbox")].into_iter().chain(project);
    rows.extend(keys(answers.chain([key("a", "always"), key("n", "deny"), key("x", "dismiss")]), columns));
    let scope = |scope: &Scope| {
        let mark = if *scope == chosen { "(*)" } else { "( )" };
        match scope {
            Scope::Reading => key("r", format!("{mark} reading only")),
            Scope::Everything => key("w", format!("{mark} reading and writing")),
            Scope::Request => key("o", "only this request"),
            Scope::Group => key("g", format!("{mark} all of {}", question.group.as_deref().unwrap_or_default())),
        }
    };
    let scopes = question.scopes.iter().filter(|_| question.scopes.len() > 1).map(scope);
    let others = menu.questions.len() - 1;
    rows.extend(keys(scopes.chain((others > 0).then(|| key("Tab", format!("{others} more")))), columns));
    rows
}

fn other_rows(menu: &Menu, columns: u16) -> Vec<String> {
    let held = some_of(menu.held.iter().cloned(), 3)
        .map(|names| key("h", format!("review and apply {}: {names}", count(menu.held.len(), "held change"))));
    let port = |(number, port): (u8, &Port)| match port.published {
        Some(bound) => key(number, format!("port {} is at {}", port.guest, bound.host)),
        None => key(number, format!("publish port {}", port.guest)),
    };
    let detach = menu.can_detach.then(|| key("d", "detach"));
    let always = [key("z", "suspend"), key(menu.escape_key, "send that key"), key("Esc", "back")];
    [
        keys(held, columns),
        keys((1..=9).zip(&menu.ports).map(port), columns),
        keys(detach.into_iter().chain(always), columns),
    ]
    .concat()
}

pub fn menu(menu: &Menu, behind: &[String], size: WindowSize) -> Drawing {
    let WindowSize { rows: height, columns } = size;
    let selected = menu.position().zip(menu.selected.as_ref());
    let question = selected.map(|(at, selected)| question_rows(menu, &menu.questions[at], selected.scope, columns));
    let indented = |text: &String| wrap(text, columns.saturating_sub(2)).into_iter().map(|row| format!("  {row}"));

    let mut panel = vec![bar(&first_row(&format!(" sbx: {}", menu.name), columns), columns)];
    panel.extend(question.clone().unwrap_or_else(|| vec!["  No request is waiting.".into()]));
    let is_legible = panel.len() <= height.into() && columns >= 20;
    panel.extend(indented(&menu.message).map(|row| format!("\x1b[1m{row}\x1b[m")));
    panel.extend(other_rows(menu, columns));
    if question.is_none() && !menu.notices.is_empty() {
        panel.push(String::new());
        panel.extend(menu.notices.iter().flat_map(indented).take(MAX_NOTICE_ROWS));
    }
    panel.truncate(height.into());

    let above = usize::from(height) - panel.len();
    let faint = (0..above)
        .map(|row| format!("\x1b[2m{}\x1b[m", behind.get(row).map_or(String::new(), |line| first_row(line, columns))));
    let output = (1..).zip(faint.chain(panel)).map(|(row, text)| format!("\x1b[{row}H\x1b[K{text}")).collect();
    Drawing { output, is_legible }
}
