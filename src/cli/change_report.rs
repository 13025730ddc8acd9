//! Lists an agent's changes, and warns of those that need attention.

use crate::Ui;
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_sandbox::{Name, Sandbox, Spec, git};
use sbx_secret_scan::detectors;
use sbx_workspace::changes::{Change, ChangeKind, Changes, Shortage};
use sbx_workspace::guard::Rules;
use std::collections::HashSet;

#[derive(serde::Serialize)]
pub struct Row {
    pub path: String,
    pub change: ChangeKind,
    pub held: bool,
    pub flagged: bool,
    /// A line that the agent wrote holds something shaped like a key. It is then flagged too.
    pub secret: bool,
}

/// Whether a line that `new` adds holds a secret. All private keys begin with the same line, so that line counts as
/// added too when looking for a whole key.
fn adds_secret(old: &[u8], new: &[u8]) -> bool {
    if !detectors::is_in(new) {
        return false;
    }
    let known = HashSet::<&[u8]>::from_iter(old.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii));
    let added = |with_starts: bool| {
        let is_new =
            |line: &&[u8]| !known.contains(line.trim_ascii()) || (with_starts && line.starts_with(b"-----BEGIN"));
        Vec::from_iter(new.split(|byte| *byte == b'\n').filter(is_new)).join(&b'\n')
    };
    detectors::is_in(&added(false)) || detectors::has_token(&added(true))
}

/// For each file in git's `patch`, in order, whether it adds a secret.
fn secrets_in(patch: &[u8]) -> Vec<bool> {
    let mut files = Vec::<[Vec<u8>; 2]>::new();
    let mut last = &b""[..];
    for line in patch.split_inclusive(|byte| *byte == b'\n') {
        match (line, files.last_mut()) {
            // A file that has become a link has two parts with one heading.
            _ if line.starts_with(b"diff --git ") => {
                if line != last {
                    files.push(Default::default());
                }
                last = line;
            }
            ([b'-', rest @ ..], Some([old, _])) => old.extend(rest),
            ([b'+', rest @ ..], Some([_, new])) => new.extend(rest),
            _ => {}
        }
    }
    files.iter().map(|[old, new]| adds_secret(old, new)).collect()
}

impl Row {
    pub fn of(spec: &Spec, changes: &Changes, change: &Change) -> Self {
        let edits = if change.kind == ChangeKind::Deleted { Vec::new() } else { changes.contents(change) };
        let secret = edits.into_iter().any(|sides| {
            let [old, new] = sides.map(|side| side.and_then(|content| content.bytes).unwrap_or_default());
            adds_secret(&old, &new)
        });
        Self {
            path: spec.shorten(&change.path).to_string_lossy().into(),
            change: change.kind,
            held: change.held,
            flagged: change.flagged || secret,
            secret,
        }
    }

    /// On one line, whatever the name holds.
    pub fn name(&self) -> String {
        if self.path.contains(char::is_control) { format!("{:?}", self.path) } else { self.path.clone() }
    }

    pub fn title(&self) -> String {
        let kind = match self.change {
            ChangeKind::Added => "added",
            ChangeKind::Modified => "modified",
            ChangeKind::Deleted => "deleted",
        };
        let mark = if self.held {
            "  [held]"
        } else if self.flagged {
            "  [flagged]"
        } else {
            ""
        };
        format!("{kind:9}{}{mark}{}", self.name(), if self.secret { "  [secret]" } else { "" })
    }
}

/// What differs in the guest's clone from the commit that it began with. This is the guest's own report.
pub fn clone_rows(sandbox: &Sandbox, spec: &Spec) -> Result<Vec<Row>> {
    let listing = git::clone_changes(sandbox, spec, &["--name-status", "-z"])?;
    let fields = Vec::from_iter(listing.split(|byte| *byte == 0).map(String::from_utf8_lossy));
    let rules = Rules::of(spec.guard.clone());
    let secrets = if listing.is_empty() {
        Vec::new()
    } else {
        // The patch may be too large to fetch, and the list is of use without it.
        let patch = git::clone_changes(sandbox, spec, &["-U0"]);
        secrets_in(
            &patch
                .inspect_err(|_| tracing::warn!("cannot scan the clone of {} for secrets", sandbox.name))
                .unwrap_or_default(),
        )
    };
    let row = |(at, [status, path]): (usize, &[std::borrow::Cow<'_, str>; 2])| {
        let secret = secrets.get(at) == Some(&true);
        let change = match status.as_ref() {
            "A" => ChangeKind::Added,
            "D" => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        };
        Row {
            path: path.to_string(),
            change,
            held: false,
            flagged: secret || (change != ChangeKind::Deleted && rules.flags_name(path)),
            secret,
        }
    };
    Ok(fields.as_chunks().0.iter().enumerate().map(row).collect())
}

pub fn warn_if_repository_deleted(ui: &Ui, changes: &[Change]) {
    for change in
        changes.iter().filter(|change| change.kind == ChangeKind::Deleted && change.path.ends_with(".git/HEAD"))
    {
        ui.notice(&format!(
            "the git repository {} was deleted; `sbx undo` puts it back",
            change.path.with_file_name("").display()
        ));
    }
}

pub fn held_names(sandbox: &Sandbox) -> Result<Vec<String>> {
    let (spec, changes) = (sandbox.spec()?, sbx_sandbox::model::changes::open(sandbox)?);
    Ok(Vec::from_iter(changes.held_in_order().iter().map(|change| Row::of(&spec, &changes, change).name())))
}

pub fn warn_of_secrets(ui: &Ui, rows: &[Row]) {
    if let Some(names) = sbx_base::text::some_of(rows.iter().filter(|row| row.secret).map(Row::name), 5) {
        ui.notice(&format!("something shaped like a key was written to {names}"));
    }
}

pub fn warn_if_full(ui: &Ui, changes: &Changes, name: &Name) {
    let limit = changes.recorder.rules.scan.settings.undo_limit;
    match changes.recorder.event_log.shortage {
        Some(Shortage::UndoLimit) => ui.notice(&format!(
            "changes were refused (\"Disk quota exceeded\"), because undo keeps at most {limit} of a run; to raise that: sbx create {name} --undo-limit SIZE"
        )),
        Some(Shortage::DiskSpace) => ui.notice(&format!(
            "changes were refused (\"No space left on device\"), because the host has no room for undo's copies; {}",
            sbx_base::disk_reserve::ADVICE
        )),
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token_lines() -> [String; 2] {
        ["a", "b"].map(|letter| format!("token = ghp_{}\n", letter.repeat(36)))
    }

    #[test]
    fn only_a_secret_that_the_agent_added_is_flagged() {
        let [first, second] = token_lines();
        let key =
            |letter: &str| format!("-----BEGIN {0}-----\n{1}\n-----END {0}-----\n", "PRIVATE KEY", letter.repeat(64));
        let adds = |old: &str, new: &str| adds_secret(old.as_bytes(), new.as_bytes());
        assert!(adds("", &first) && adds(&first, &second) && adds("", &key("a")) && adds(&key("a"), &key("b")));
        assert!(
            !adds(&first, &format!("more\n{}", first.replace('\n', "\r\n")))
                && !adds(&first, "")
                && !adds(&key("a"), &(key("a") + "more"))
        );
        assert!(adds(&first, &format!("{first}postgres://user:word@db/x")));
    }

    #[test]
    fn each_file_of_a_patch_is_judged_once() {
        let [first, second] = token_lines();
        let patch =
            format!("diff --git a/x b/x\n-{first}diff --git a/x b/x\n+link\ndiff --git a/y b/y\n+++ b/y\n+{second}");
        assert_eq!(secrets_in(patch.as_bytes()), [false, true]);
    }
}
