//! Draws the live view, on a screen of any size. Colour only ever repeats what a word says.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap};

use super::view::{self, Tile, View};
use sbx_audit::Decision;
use sbx_base::size::Size;

const KEYS: &str = "j/k move  y/n answer  a attach  p pause/resume  d remove  b blocked only  q quit";
/// From this width on, the files are beside the requests.
const WIDE: u16 = 120;
const HEADING: [&str; 10] =
    ["SANDBOX", "STATUS", "ACTIVITY", "CPU", "MEMORY", "SENT", "RECEIVED", "ASKS", "BRANCH", "TASK"];
const USAGE_COLUMNS: std::ops::Range<usize> = 3..7;
const MAX_COLUMN: usize = 28;

fn plain(text: &str) -> String {
    sbx_base::text::printable(text).replace(['\n', '\t'], " ")
}

fn panel(title: String) -> Block<'static> {
    Block::new().borders(Borders::TOP).title(format!("─ {title} ").bold())
}

fn sandboxes(frame: &mut Frame<'_>, area: Rect, view: &View) {
    let Some(tiles) = view.tiles.as_ref().filter(|tiles| !tiles.is_empty()) else {
        return frame.render_widget(
            if view.tiles.is_some() { "No sandboxes yet: start one with `sbx run claude`." } else { "" },
            area,
        );
    };
    // On a narrow screen, what it is doing matters more than what it uses.
    let is_wide = area.width >= WIDE;
    let columns = |all: [String; 10]| {
        let shown = all.into_iter().enumerate().filter(move |(column, _)| is_wide || !USAGE_COLUMNS.contains(column));
        Vec::from_iter(shown.map(|(_, text)| text))
    };
    let cells = |tile: &Tile| {
        let Tile { usage, questions, .. } = tile;
        let while_running =
            |text: String| if usage.status == sbx_sandbox::State::Running { text } else { String::new() };
        let [memory, sent, received] =
            [usage.memory_bytes, usage.sent_bytes, usage.received_bytes].map(|bytes| Size(bytes).rounded());
        let blocked = if questions.is_empty() { String::new() } else { questions.len().to_string() };
        columns([
            usage.name.to_string(),
            usage.status.to_string(),
            tile.activity.clone(),
            while_running(format!("{}%", usage.cpu_percent)),
            while_running(memory),
            sent,
            received,
            blocked,
            plain(&tile.branch),
            plain(&tile.task),
        ])
    };
    let heading = columns(HEADING.map(Into::into));
    let rows = Vec::from_iter(tiles.iter().map(cells));
    let width = |column: usize| rows.iter().chain([&heading]).map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = (0..heading.len() - 1).map(|column| Length(width(column).min(MAX_COLUMN) as u16)).chain([Fill(1)]);
    let row = |(tile, cells): (&Tile, &Vec<String>)| {
        Row::new(cells.clone()).fg(if tile.needs_user { Color::Yellow } else { Color::Reset })
    };
    let table = Table::new(tiles.iter().zip(&rows).map(row), widths)
        .header(Row::new(heading.clone()).bold())
        .highlight_symbol("> ")
        .row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(view.position()));
}

fn requests(frame: &mut Frame<'_>, area: Rect, view: &View, name: &str) {
    let line = |line: &view::Line| {
        let (word, colour) = match line.decision {
            _ if line.is_command => ("run  ", Color::Cyan),
            Decision::Allow => ("allow", Color::Green),
            Decision::Deny => ("BLOCK", Color::Red),
            Decision::Hold => ("WAIT ", Color::Yellow),
            Decision::Note => ("ALERT", Color::Magenta),
        };
        Line::from_iter([
            Span::from(plain(&line.time)).dim(),
            format!(" {word} ").fg(colour),
            plain(&line.what).into(),
            plain(&format!("  {}", line.reason)).dim(),
        ])
    };
    let chosen = view.lines.get(name).into_iter().flatten().filter(|line| !view.only_blocked || !line.is_routine());
    let mut lines = Vec::from_iter(chosen.rev().take(usize::from(area.height).saturating_sub(1)).map(line));
    lines.reverse();
    let title =
        format!("{} of {name} (UTC)", if view.only_blocked { "Blocked requests" } else { "Commands and requests" });
    frame.render_widget(Paragraph::new(lines).block(panel(title)), area);
}

fn files(frame: &mut Frame<'_>, area: Rect, all: &[String]) {
    let line =
        |text: &String| Line::from(plain(text)).fg(if text.ends_with(']') { Color::Yellow } else { Color::Reset });
    let room = usize::from(area.height).saturating_sub(1);
    let title =
        if all.len() > room { format!("Changed files ({room} of {})", all.len()) } else { "Changed files".into() };
    frame.render_widget(Paragraph::new(Vec::from_iter(all.iter().take(room).map(line))).block(panel(title)), area);
}

pub fn all(frame: &mut Frame<'_>, view: &View) {
    let area = frame.area();
    let count = view.tiles.as_ref().map_or(0, Vec::len).min(100) as u16;
    let rows_for = |text: &str| (text.chars().count() as u16).div_ceil(area.width.max(1));
    // A name is shown whole, since its end says whose it is.
    let question = view.question.as_ref().map(|(question, _)| plain(&question.words)).unwrap_or_default();
    let status_line = plain(if view.message.is_empty() { KEYS } else { &view.message });
    let asking = if question.is_empty() { 0 } else { 1 + rows_for(&question) };
    let heights =
        [Length((count + 1).min(area.height / 3)), Fill(1), Length(asking), Length(rows_for(&status_line).min(3))];
    let [top, middle, asked, bottom] = Layout::vertical(heights).areas(area);
    sandboxes(frame, top, view);
    if let Some(tile) = view.tile() {
        let changed = view.files.get(&tile.usage.name).map_or(&[][..], Vec::as_slice);
        let [first, second] = if area.width >= WIDE {
            Layout::horizontal([Fill(2), Fill(1)]).spacing(2).areas(middle)
        } else {
            Layout::vertical([Fill(1), Length((changed.len().clamp(1, 100) as u16 + 1).min(middle.height / 3))])
                .areas(middle)
        };
        requests(frame, first, view, tile.usage.name.as_str());
        files(frame, second, changed);
        let more = if tile.questions.len() > 1 {
            format!(", Tab for the next of {}", tile.questions.len())
        } else {
            String::new()
        };
        let letters = Vec::from_iter(question.chars());
        let lines =
            Vec::from_iter(letters.chunks(area.width.max(1).into()).map(|row| Line::from(String::from_iter(row))));
        frame.render_widget(
            Paragraph::new(lines).yellow().block(panel(format!("Waiting: y allows, n denies{more}"))),
            asked,
        );
    }
    frame.render_widget(Paragraph::new(status_line).wrap(Wrap { trim: true }).reversed(), bottom);
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::tui::view::{PendingApproval, Update};

    #[test]
    fn it_fits_any_screen_and_shows_a_guests_text_as_text() {
        let mut view = View::default();
        let name = "box".parse::<sbx_sandbox::Name>().unwrap();
        let question =
            PendingApproval { id: "1".into(), words: format!("github.com.{}.evil.test:443", "a".repeat(90)) };
        let what = "GET a.test/\x1b]0;x\x07\n".into();
        for update in [
            Update::Tiles(vec![Tile { questions: vec![question], task: "fix\x1b[2J".into(), ..Tile::idle("box") }]),
            Update::Lines(vec![view::Line {
                time: "10:00:00".into(),
                sandbox: "box".into(),
                decision: Decision::Deny,
                what,
                reason: "no".into(),
                is_command: false,
            }]),
            Update::Files(name, vec!["added    \x1b[2Ja".into()]),
        ] {
            view.take(update, Instant::now());
        }
        for (width, height) in [(0, 0), (1, 1), (20, 5), (80, 24), (200, 60)] {
            let mut screen = ratatui::Terminal::new(ratatui::backend::TestBackend::new(width, height)).unwrap();
            let text = String::from_iter(
                screen.draw(|frame| all(frame, &view)).unwrap().buffer.content.iter().map(|cell| cell.symbol()),
            );
            assert!(!text.contains(char::is_control));
            assert!(
                width < 80
                    || ["BLOCK GET a.test", ".evil.test:443", "added", "idle", "fix", "q quit"]
                        .iter()
                        .all(|part| text.contains(part)),
                "{text}"
            );
        }
    }
}
