//! The sandbox that a command means when it is given no name.

use crate::Ui;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_sandbox::create::here::sandboxes_here;
use sbx_sandbox::{Context, Name};

/// The name that was given, or else that of the current folder's only sandbox.
pub fn or_here(ui: &Ui, given: Option<Name>) -> Result<Name> {
    if let Some(name) = given {
        return Ok(name);
    }
    match &sandboxes_here(&Context::load(crate::env(), ui)?)?[..] {
        [sandbox] => Ok(sandbox.name.clone()),
        [] => Err(hinted("this folder has no sandbox", "a name from `sbx ls`")),
        several => {
            let names = Vec::from_iter(several.iter().map(|sandbox| sandbox.name.as_str())).join(", ");
            Err(hinted("this folder has several sandboxes", format!("one of {names}")))
        }
    }
}
