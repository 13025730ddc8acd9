//! Shows changes to a reader, safely whatever the files hold.

use crate::Ui;
use crate::change_report::Row;
use anyhow::Result;
use rustix::fs::FileType;
use sbx_base::text::printable;
use sbx_sandbox::Spec;
use sbx_workspace::changes::{CONTEXT, Change, Changes, LineDiff, Shown};
use std::io::{self, BufRead, Write};

fn describe(side: &Shown) -> String {
    match side.kind() {
        FileType::Symlink => "link".into(),
        FileType::Directory => format!("folder {:o}", side.mode & 0o7777),
        FileType::RegularFile => format!("file {:o}", side.mode & 0o7777),
        _ => "pipe or socket".into(),
    }
}

fn text(side: &Option<Shown>) -> Option<&[u8]> {
    let Some(content) = side.as_ref().filter(|side| side.has_content()) else { return Some(&[]) };
    content.bytes.as_deref().filter(|bytes| !bytes.contains(&0))
}

/// Writes a change in a form that `git apply` skips: with no file header, and with `#` before each hunk's.
/// Held commits are shown by their subjects, and by the files that they are held for.
pub fn write_inert(
    out: &mut dyn Write,
    spec: &Spec,
    changes: &Changes,
    change: &Change,
    row: &Row,
    edits: &[[Option<Shown>; 2]],
) -> io::Result<()> {
    writeln!(out, "# {}", row.title())?;
    if let Some(held) = changes.commits(change) {
        for (id, subject) in &held.commits {
            writeln!(out, "# commit {id} {subject:?}")?;
        }
        for (path, sides) in &held.files {
            writeln!(out, "# held for {:?}", spec.shorten(path))?;
            write_edit(out, sides)?;
        }
        return Ok(());
    }
    for (at, sides) in edits.iter().enumerate() {
        if at > 0 {
            writeln!(out, "# (and after an edit of yours)")?;
        }
        write_edit(out, sides)?;
    }
    Ok(())
}

pub fn write_edit(out: &mut dyn Write, sides: &[Option<Shown>; 2]) -> io::Result<()> {
    let kinds = sides.each_ref().map(|side| side.as_ref().map(describe));
    if kinds[0] != kinds[1] {
        writeln!(out, "# ({})", kinds.into_iter().flatten().collect::<Vec<_>>().join(", now "))?;
    }
    let Some(new) = text(&sides[1]) else {
        return writeln!(out, "# (masked, binary, over 1 MiB, or changed before there was a copy: not shown)");
    };
    let old = text(&sides[0]);
    if old.is_none() {
        writeln!(out, "# (the old content is masked, binary, over 1 MiB or not kept)")?;
    }
    let diff = LineDiff::new(old.unwrap_or_default(), new, CONTEXT);
    for hunk in diff.hunks() {
        write!(out, "# ")?;
        diff.write_hunk(out, &hunk)?;
    }
    Ok(())
}

/// A control character could hide what is before it, so it is spelled out, as in `^M`.
fn visible(line: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(line).chars() {
        if character.is_ascii_control() && character != '\t' {
            text.extend(['^', char::from(character as u8 ^ 0x40)]);
        } else {
            text.push(character);
        }
    }
    printable(&text)
}

/// Copies a patch with git's colours, and with no escape but those.
pub fn render(patch: impl BufRead, out: &mut dyn Write, has_colour: bool) -> io::Result<()> {
    let mut is_in_header = false;
    for line in patch.split(b'\n') {
        let line = visible(&line?);
        is_in_header = line.starts_with("diff --git ") || (is_in_header && !line.starts_with(['@', '#']));
        let style = match line.chars().next() {
            _ if !has_colour => None,
            _ if is_in_header => Some("1"),
            _ if line.starts_with("@@") || line.starts_with("# @@") => Some("36"),
            Some('#') => Some("1;33"),
            Some('+') => Some("32"),
            Some('-') => Some("31"),
            _ => None,
        };
        match style {
            Some(style) => writeln!(out, "\x1b[{style}m{line}\x1b[m")?,
            None => writeln!(out, "{line}")?,
        }
    }
    Ok(())
}

/// Prints a part of a patch that the user is about to be asked about.
pub fn show(ui: &Ui, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut patch = Vec::new();
    write(&mut patch)?;
    let mut rendered = Vec::new();
    render(&patch[..], &mut rendered, ui.has_colour_output())?;
    ui.bytes(&rendered[..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(patch: &[u8], has_colour: bool) -> String {
        let mut out = Vec::new();
        render(patch, &mut out, has_colour).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(rendered(b"+a\r\x1b[2J\x7f\t\xc2\x9b\xff\n", false), "+a^M^[[2J^?\t\u{fffd}\u{fffd}\n");
    }

    #[test]
    fn a_removed_line_is_not_taken_for_a_header() {
        let shown = rendered(b"diff --git a/x b/x\n--- a/x\n@@ -1 +0,0 @@\n--- a/x\n", true);
        assert_eq!(Vec::from_iter(shown.lines().map(|line| &line[2..4])), ["1m", "1m", "36", "31"]);
    }
}
