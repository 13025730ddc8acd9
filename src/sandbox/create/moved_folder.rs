//! Finds the sandbox of a project that has been moved.

use super::recreate::is_in_use;
use crate::context::Context;
use crate::model::folder_ids::{self, Displaced};
use crate::model::spec::Spec;
use crate::shares;
use crate::shares::relink::History;
use anyhow::Result;
use sbx_base::error::hinted;
use std::path::Path;

/// Relinks the first sandbox that `is_meant`, given where its project is now. Returns whether there was one.
pub(super) fn follow_moved_folder(ctx: &Context<'_>, is_meant: impl Fn(&Spec, &Path) -> bool) -> Result<bool> {
    for sandbox in ctx.store.list()? {
        // One that is damaged is reported by the commands that are about it.
        let Ok(spec) = sandbox.spec() else { continue };
        let displaced = folder_ids::displaced(&sandbox, &spec).unwrap_or_default();
        let leads_here = |lost: &&Displaced| {
            let inside = Path::new(&spec.subject()).strip_prefix(&lost.path).map(Path::to_owned);
            lost.moved_to.as_ref().zip(inside.ok()).is_some_and(|(new, inside)| is_meant(&spec, &new.join(inside)))
        };
        let Some(lost) = displaced.iter().find(leads_here) else { continue };
        if is_in_use(&sandbox)? {
            return Err(hinted(format!("{lost}, and it is still at work"), lost.next_step()));
        }
        ctx.progress.notice(&format!("{lost}; following it"));
        shares::relink(ctx, &sandbox, lost.moved_to.as_deref().unwrap_or(&lost.path), History::Fresh)?;
        return Ok(true);
    }
    Ok(false)
}
