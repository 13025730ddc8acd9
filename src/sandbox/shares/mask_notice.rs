//! Tells the user which of their files the guest does not see.

use crate::context::Context;
use crate::model::spec::Spec;
use sbx_base::text::some_of;
use sbx_workspace::PathKey;
use sbx_workspace::changes::{OverlayKind, Recorder};
use sbx_workspace::mask::Visibility;

/// Of the hidden files, so many are named at the start. `sbx inspect` has them all.
const MAX_NAMED: usize = 8;

pub(super) fn report_hidden_files(ctx: &Context<'_>, spec: &Spec, recorder: &Recorder) {
    let scan = &recorder.rules.scan;
    let names = |paths: Vec<&PathKey>, most: usize| {
        some_of(paths.iter().map(|path| spec.shorten(path).display().to_string()), most)
    };
    let is_covered = |path: &&PathKey| {
        recorder.event_log.overlay_entries.get(*path).is_some_and(|shadow| shadow.kind != OverlayKind::View)
    };
    let concealed = scan.masked.iter().filter(|path| !is_covered(path)).map(|path| (path, recorder.visibility(path)));
    let concealed =
        concealed.filter(|(path, visibility)| *visibility != Visibility::Shown && path.symlink_metadata().is_ok());
    let (hidden, replaced): (Vec<_>, Vec<_>) = concealed.partition(|(_, visibility)| *visibility == Visibility::Hidden);
    let [hidden, replaced] =
        [hidden, replaced].map(|all| names(all.into_iter().map(|(path, _)| path).collect(), MAX_NAMED));
    let guest_only = scan
        .guest_only
        .iter()
        .filter(|path| path.exists() && recorder.rules.is_guest_only(&recorder.folders, path, true));
    let parts = [
        hidden.map(|names| format!("hidden from the guest: {names} (see --unmask)")),
        replaced.map(|names| format!("shown without their secrets: {names}")),
        names(guest_only.collect(), 3).map(|names| format!("the guest has its own: {names} (see --share)")),
    ];
    let line = Vec::from_iter(parts.into_iter().flatten()).join("; ");
    if !line.is_empty() {
        ctx.progress.notice(&line);
    }
    if let Some(names) = names(scan.packed.iter().collect(), MAX_NAMED) {
        ctx.progress.notice(&format!(
            "git has packed a copy of {names}, which the guest can read; --clone leaves that out, or drop the stash \
                 or commit that has it and run `git reflog expire --expire-unreachable=now --all; git gc --prune=now`"
        ));
    }
}
