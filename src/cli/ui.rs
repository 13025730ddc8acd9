//! Everything that sbx itself prints. Results go to stdout, the rest to stderr, and no escape gets through.

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use sbx_base::error::Report;
use sbx_base::progress::{Progress, Step};
use sbx_base::sync::lock;
use sbx_base::text::printable;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::Duration;

const KEPT_NOTICES: usize = 20;

/// Whoever was reading our output has stopped, as `head` does.
#[derive(Debug)]
pub struct OutputClosed;

impl Display for OutputClosed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for OutputClosed {}

pub struct Ui {
    bars: MultiProgress,
    is_interactive: bool,
    has_colour: bool,
    notices: Mutex<Vec<String>>,
}

impl Ui {
    pub fn new() -> Self {
        let is_interactive = io::stderr().is_terminal() && crate::env().var("TERM").is_some_and(|term| term != "dumb");
        let has_colour = is_interactive && crate::env().non_empty("NO_COLOR").is_none();
        Self { bars: MultiProgress::new(), is_interactive, has_colour, notices: Mutex::default() }
    }

    /// Those that have been printed so far.
    pub fn notices(&self) -> Vec<String> {
        lock(&self.notices).clone()
    }

    pub fn line(&self, text: impl Display) -> Result<()> {
        match writeln!(io::stdout(), "{}", printable(&text.to_string())) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
            other => other.context("cannot write the output"),
        }
    }

    pub fn json(&self, value: &impl serde::Serialize) -> Result<()> {
        self.line(sbx_base::text::harmless_json(serde_json::to_string_pretty(value)?))
    }

    pub fn table<const N: usize>(&self, heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
        let one_line = |row: [String; N]| row.map(|cell| cell.replace(['\n', '\t'], " "));
        let rows: Vec<[String; N]> =
            [heading.map(Into::into)].into_iter().chain(rows.into_iter().map(one_line)).collect();
        let widths: [usize; N] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        for row in &rows {
            let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
            self.line(line.trim_end())?;
        }
        Ok(())
    }

    fn print_to_stderr(&self, label: &str, colour: u8, text: &str) {
        let label = if self.has_colour { format!("\x1b[1;{colour}m{label}\x1b[0m") } else { label.into() };
        // There is nowhere else to report that stderr cannot be written.
        let _ = self.bars.suspend(|| writeln!(io::stderr(), "{label} {}", printable(text)));
    }

    pub fn error(&self, error: &anyhow::Error) {
        let Report { message, hint } = Report::from(error);
        self.print_to_stderr("error:", 31, &message);
        if let Some(hint) = hint {
            self.print_to_stderr("  try:", 36, &hint);
        }
    }

    fn bar(&self, label: &str, bytes: Option<u64>) -> ProgressBar {
        let template = if bytes.is_some() {
            "{spinner} {msg} {bar:30} {bytes} of {total_bytes}"
        } else {
            "{spinner} {msg} ({elapsed})"
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner());
        let bar = ProgressBar::new(bytes.unwrap_or(0)).with_style(style).with_message(printable(label));
        let bar = self.bars.add(bar.with_finish(ProgressFinish::AndClear));
        bar.enable_steady_tick(Duration::from_millis(120));
        bar
    }
}

struct Bar(ProgressBar);

impl Step for Bar {
    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }
}

impl Progress for Ui {
    fn step(&self, label: &str, bytes: Option<u64>) -> Box<dyn Step> {
        tracing::debug!("{label}");
        if !self.is_interactive {
            self.notice(&format!("{label}..."));
            return Box::new(Bar(ProgressBar::hidden()));
        }
        Box::new(Bar(self.bar(label, bytes)))
    }

    fn wait(&self, label: &str) -> Box<dyn Step> {
        tracing::debug!("{label}");
        Box::new(Bar(if self.is_interactive { self.bar(label, None) } else { ProgressBar::hidden() }))
    }

    fn confirm(&self, question: &str) -> Option<bool> {
        if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
            return None;
        }
        let mut answer = String::new();
        let asked =
            write!(io::stderr(), "{} [y/N] ", printable(question)).and_then(|()| io::stdin().read_line(&mut answer));
        // A prompt that fails counts as declined.
        Some(asked.is_ok() && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
    }

    fn notice(&self, message: &str) {
        self.print_to_stderr("sbx:", 33, message);
        let mut notices = lock(&self.notices);
        if notices.len() < KEPT_NOTICES {
            notices.push(message.into());
        }
    }
}
