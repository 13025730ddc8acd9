//! Applies one operation to each of several named sandboxes.

use crate::{Ui, store};
use anyhow::Result;
use sbx_sandbox::{Name, Sandbox};

/// Does `work` to each, and prints the names for which it succeeded. One failure does not stop the rest.
pub fn for_each(ui: &Ui, names: &[Name], work: impl Fn(&Sandbox) -> Result<()>) -> Result<u8> {
    let store = store()?;
    Ok(for_each_name(ui, names, |name| work(&store.get(name)?)))
}

/// Like [`for_each`], for names that need not be of live sandboxes.
pub fn for_each_name(ui: &Ui, names: &[Name], work: impl Fn(&Name) -> Result<()>) -> u8 {
    let mut status = 0;
    for name in names {
        match work(name) {
            Ok(()) => {
                // Closed output must not leave the remaining sandboxes untouched, nor report this one as failed.
                let _ = ui.line(name);
            }
            Err(error) => {
                ui.error(&error);
                status = 1;
            }
        }
    }
    status
}
