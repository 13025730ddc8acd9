//! Reports a sandbox's shared folders that were moved or replaced.

use crate::Ui;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::model::folder_ids;
use sbx_sandbox::{Role, Sandbox};

/// Names each of the sandbox's folders that has left its path.
pub fn warn(ui: &Ui, sandbox: &Sandbox) {
    // Damaged files must not keep anyone from stopping it.
    for lost in sandbox.spec().and_then(|spec| folder_ids::displaced(sandbox, &spec)).unwrap_or_default() {
        if lost.role != Role::ReadOnly || lost.keeps_from_starting() {
            ui.notice(&format!("{lost}; try {}", lost.next_step()));
        }
    }
}

/// For the commands that act on a folder's history. They follow a folder that was moved, and fail if none can be found.
pub fn check_history(ui: &Ui, sandbox: &Sandbox) -> Result<()> {
    let spec = sandbox.spec()?;
    let writable = spec.direct_shares().iter().filter(|share| !share.read_only).count();
    let mut displaced = folder_ids::displaced(sandbox, &spec)?;
    displaced.retain(|lost| lost.role == Role::Writable);
    if let Some(lost) = displaced.first().filter(|_| spec.clone.is_none() && displaced.len() == writable)
        && displaced.iter().all(|lost| lost.moved_to.is_none())
    {
        let copy = format!("`sbx relink {} FOLDER --keep-history`", sandbox.name);
        return Err(hinted(lost, format!("run this in the old folder, wherever it is; or for a copy of it, {copy}")));
    }
    for lost in displaced {
        let effect =
            if lost.moved_to.is_some() { "this acts on the one that was moved" } else { "its changes are left out" };
        ui.notice(&format!("{lost}; {effect}"));
    }
    Ok(())
}
