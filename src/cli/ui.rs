//! Everything that sbx itself prints. Results go to stdout, the rest to stderr, and no escape gets through.

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use sbx_base::error::Report;
use sbx_base::progress::{Progress, Step};
use sbx_base::text::printable;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

/// Whoever was reading our output has stopped, as `head` does.
#[derive(Debug)]
pub struct ReaderLeft;

impl Display for ReaderLeft {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for ReaderLeft {}

pub struct Ui {
    bars: MultiProgress,
    is_lively: bool,
    has_colour: bool,
}

impl Ui {
    pub fn new() -> Self {
        let is_lively = io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        let has_colour = is_lively && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { bars: MultiProgress::new(), is_lively, has_colour }
    }

    pub fn line(&self, text: impl Display) -> Result<()> {
        match writeln!(io::stdout(), "{}", printable(&text.to_string())) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
            other => other.context("cannot write the output"),
        }
    }

    pub fn json(&self, value: &impl serde::Serialize) -> Result<()> {
        self.line(sbx_base::text::harmless_json(serde_json::to_string_pretty(value)?))
    }

    /// The first row is the heading.
    pub fn table<const N: usize>(&self, heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
        let one_line = |row: [String; N]| row.map(|cell| cell.replace(['\n', '\t'], " "));
        let rows: Vec<[String; N]> =
            [heading.map(Into::into)].into_iter().chain(rows.into_iter().map(one_line)).collect();
        let widths: [usize; N] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        rows.iter().try_for_each(|row| {
            self.line(
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end(),
            )
        })
    }

    fn aside(&self, label: &str, colour: u8, text: &str) {
        let label = if self.has_colour { format!("\x1b[1;{colour}m{label}\x1b[0m") } else { label.into() };
        let _ = self.bars.suspend(|| writeln!(io::stderr(), "{label} {}", printable(text)));
    }

    pub fn error(&self, error: &anyhow::Error) {
        let Report { message, hint } = Report::from(error);
        self.aside("error:", 31, &message);
        hint.inspect(|hint| self.aside("  try:", 36, hint));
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
        if !self.is_lively {
            self.notice(&format!("{label}..."));
            return Box::new(Bar(ProgressBar::hidden()));
        }
        Box::new(Bar(self.bar(label, bytes)))
    }

    fn wait(&self, label: &str) -> Box<dyn Step> {
        tracing::debug!("{label}");
        Box::new(Bar(if self.is_lively { self.bar(label, None) } else { ProgressBar::hidden() }))
    }

    fn confirm(&self, question: &str) -> Option<bool> {
        (io::stdin().is_terminal() && io::stderr().is_terminal()).then(|| {
            let mut answer = String::new();
            let _ = (write!(io::stderr(), "{} [y/N] ", printable(question)), io::stdin().read_line(&mut answer));
            matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
        })
    }

    fn notice(&self, message: &str) {
        self.aside("sbx:", 33, message);
    }
}
