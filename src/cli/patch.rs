//! Prints one change, safely whatever the file holds.

use crate::Ui;
use crate::change_report::Row;
use anyhow::Result;
use rustix::fs::FileType;
use sbx_sandbox::Spec;
use sbx_workspace::changes::{Change, Changes, Shown};
use std::time::Duration;

/// After this, the diff is still correct, but may not be minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

fn describe(mode: u16) -> String {
    match FileType::from_raw_mode(mode.into()) {
        FileType::Symlink => "link".into(),
        FileType::Directory => format!("folder {:o}", mode & 0o7777),
        FileType::RegularFile => format!("file {:o}", mode & 0o7777),
        _ => "pipe or socket".into(),
    }
}

/// A carriage return could hide what is before it, so it is made visible.
fn text(side: &Option<Shown>) -> Option<String> {
    let Some(content) = side else { return Some(String::new()) };
    let text = String::from_utf8(content.bytes.clone()?).ok().filter(|text| !text.contains('\0'))?;
    Some(text.replace('\r', "^M"))
}

/// Held commits are shown by their subjects, and by the files that they are held for.
pub fn show(
    ui: &Ui,
    spec: &Spec,
    changes: &Changes,
    change: &Change,
    row: &Row,
    edits: &[[Option<Shown>; 2]],
) -> Result<()> {
    ui.line(format_args!("=== {}", row.title()))?;
    if let Some(held) = changes.commits(change) {
        for (id, subject) in &held.commits {
            ui.line(format_args!("commit {id} {subject:?}"))?;
        }
        for (path, sides) in &held.files {
            ui.line(format_args!("--- held for {:?}", spec.shorten(path)))?;
            show_edit(ui, sides)?;
        }
        return Ok(());
    }
    for (at, sides) in edits.iter().enumerate() {
        if at > 0 {
            ui.line("(and after an edit of yours)")?;
        }
        show_edit(ui, sides)?;
    }
    Ok(())
}

pub fn show_edit(ui: &Ui, sides: &[Option<Shown>; 2]) -> Result<()> {
    let kinds = sides.each_ref().map(|side| side.as_ref().map(|content| describe(content.mode)));
    if kinds[0] != kinds[1] {
        ui.line(format_args!("({})", kinds.into_iter().flatten().collect::<Vec<_>>().join(", now ")))?;
    }
    let is_file = |content: &Shown| {
        matches!(FileType::from_raw_mode(content.mode.into()), FileType::RegularFile | FileType::Symlink)
    };
    match (text(&sides[0]), text(&sides[1])) {
        _ if !sides.iter().flatten().any(is_file) => Ok(()),
        (old, Some(new)) => {
            if old.is_none() {
                ui.line("(the old content is masked, binary, over 1 MiB or not kept)")?;
            }
            let old = old.unwrap_or_default();
            let difference = similar::TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
            difference.unified_diff().to_string().lines().try_for_each(|line| ui.line(line))
        }
        _ => ui.line("(binary, over 1 MiB, or changed before there was a copy: not shown)"),
    }
}
