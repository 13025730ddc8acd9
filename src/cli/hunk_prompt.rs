//! Asks, file by file and hunk by hunk, what `undo -p` is to take back.

use crate::change_report::Row;
use crate::{Ui, patch};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::Spec;
use sbx_workspace::changes::{
    Change, ChangeKind, Changes, FileChange, FilePatch, Hunk, LineDiff, PatchFormat, Selection, pair_renames,
};
use std::collections::VecDeque;
use std::io::{IsTerminal, stdin};
use std::path::Path;

const HELP: &str = "y - undo this
n - keep it
a - undo this and the rest of the file
d - keep this and the rest of the file
s - split a hunk into smaller ones, where that is offered
q - undo what you have chosen so far, and quit. Ctrl-C undoes nothing of this run";

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Undo,
    Keep,
    Split,
}

pub struct HunkPrompt<'a> {
    ui: &'a Ui,
    spec: &'a Spec,
    format: PatchFormat,
    /// The answer that stands for the rest of the file.
    standing: Option<Answer>,
    has_answered: bool,
    pub has_quit: bool,
}

impl<'a> HunkPrompt<'a> {
    pub fn new(ui: &'a Ui, spec: &'a Spec) -> Self {
        let format = PatchFormat::new(Path::new(&spec.subject()), false);
        Self { ui, spec, format, standing: None, has_answered: false, has_quit: false }
    }

    pub fn has_asked(&self) -> bool {
        self.has_answered || self.has_quit
    }

    pub fn select(&mut self, changes: &Changes, listed: &[Change]) -> Result<Selection> {
        let mut selection = Selection::default();
        for file in pair_renames(listed) {
            if self.has_quit {
                break;
            }
            self.standing = None;
            let file_patch = changes.file_patch(file);
            let row = Row::of(self.spec, changes, file.change);
            match file_patch.line_diff() {
                Some(diff) => {
                    patch::show(self.ui, |out| writeln!(out, "# {}", row.title()))?;
                    let with_mode = self.ask_about_mode(&file_patch)?;
                    let hunks = self.ask_about_hunks(&diff)?;
                    if with_mode || !hunks.is_empty() {
                        selection.add_hunks(file.change, &file_patch, &diff, &hunks, with_mode);
                    }
                }
                None if self.ask_about_file(changes, file, &file_patch, &row)? => selection.add_file(file),
                None => {}
            }
        }
        Ok(selection)
    }

    fn ask_about_file(
        &mut self,
        changes: &Changes,
        file: FileChange<'_>,
        whole: &FilePatch,
        row: &Row,
    ) -> Result<bool> {
        patch::show(self.ui, |out| match self.format.write(out, whole)? {
            None => Ok(()),
            Some(_) => patch::write_inert(out, self.spec, changes, file.change, row, &changes.contents(file.change)),
        })?;
        let what = match row.change {
            _ if file.source.is_some() => "the rename to",
            ChangeKind::Added => "the addition of",
            ChangeKind::Deleted => "the deletion of",
            ChangeKind::Modified => "the change to",
        };
        Ok(self.ask(&format!("Undo {what} {}", row.name()), false)? == Answer::Undo)
    }

    fn ask_about_mode(&mut self, file_patch: &FilePatch) -> Result<bool> {
        match &file_patch.sides {
            [Some(old), Some(new)] if old.mode != new.mode => {
                let question =
                    format!("Undo the change of mode from {:o} to {:o}", old.mode & 0o7777, new.mode & 0o7777);
                Ok(self.ask(&question, false)? == Answer::Undo)
            }
            _ => Ok(false),
        }
    }

    fn ask_about_hunks(&mut self, diff: &LineDiff<'_>) -> Result<Vec<Hunk>> {
        let mut waiting = VecDeque::from(diff.hunks());
        let mut chosen = Vec::new();
        let mut answered = 0;
        while let Some(hunk) = waiting.pop_front() {
            if self.standing.is_none() {
                patch::show(self.ui, |out| diff.write_hunk(out, &hunk))?;
            }
            let pieces = hunk.split();
            let question = format!("({}/{}) Undo this hunk", answered + 1, answered + 1 + waiting.len());
            match self.ask(&question, pieces.len() > 1)? {
                Answer::Split => {
                    waiting = pieces.into_iter().chain(waiting).collect();
                    continue;
                }
                Answer::Undo => chosen.push(hunk),
                Answer::Keep => {}
            }
            answered += 1;
        }
        Ok(chosen)
    }

    /// The end of the input is taken for `q`.
    fn ask(&mut self, question: &str, can_split: bool) -> Result<Answer> {
        loop {
            if let Some(answer) = self.standing {
                return Ok(answer);
            }
            let reply = self.ui.ask(&format!("{question} [y,n,a,d,{}q,?]? ", if can_split { "s," } else { "" }));
            if reply.is_none() && !self.has_answered && !stdin().is_terminal() {
                return Err(hinted("`undo -p` has no terminal to ask on", "sbx undo -- PATH..., for whole files"));
            }
            self.has_answered |= reply.is_some();
            match reply.as_deref().unwrap_or("q") {
                "y" | "yes" => return Ok(Answer::Undo),
                "n" | "no" => return Ok(Answer::Keep),
                "s" if can_split => return Ok(Answer::Split),
                "a" => self.standing = Some(Answer::Undo),
                "d" => self.standing = Some(Answer::Keep),
                "q" => {
                    self.standing = Some(Answer::Keep);
                    self.has_quit = true;
                }
                _ => self.ui.notice(&format!("answer with one of these:\n{HELP}")),
            }
        }
    }
}
