//! The sandbox that a command means when it is given no name.

use crate::Ui;
use anyhow::Result;
use sbx_base::error::{Report, hinted};
use sbx_sandbox::create::here::sandboxes_here;
use sbx_sandbox::{Context, Name, Sandbox};
use std::path::Path;

/// The name that was given, or else that of the current folder's only sandbox.
pub fn or_here(ui: &Ui, given: Option<Name>) -> Result<Name> {
    if let Some(name) = given {
        return Ok(name);
    }
    match &sandboxes_here(&Context::load(crate::env(), ui)?)?[..] {
        [sandbox] => Ok(sandbox.name.clone()),
        [] => Err(hinted("this folder has no sandbox", "a name from `sbx ls`, or `sbx run AGENT` to make one")),
        several => {
            let names = Vec::from_iter(several.iter().map(|sandbox| sandbox.name.as_str())).join(", ");
            Err(hinted("this folder has several sandboxes", format!("one of {names}")))
        }
    }
}

/// The same for a command that takes several.
pub fn all_or_here(ui: &Ui, given: Vec<Name>) -> Result<Vec<Name>> {
    if given.is_empty() { Ok(vec![or_here(ui, None)?]) } else { Ok(given) }
}

/// The sandbox of that name, or else the current folder's.
pub fn sandbox(ui: &Ui, given: Option<Name>) -> Result<Sandbox> {
    crate::store()?.get(&or_here(ui, given)?)
}

/// A first word is a name. If no sandbox has it, the user may have meant it as `what` follows, and gets `instead`.
pub fn find_first_word(
    word: &str,
    find: impl Fn(&Name) -> Result<Sandbox>,
    what: &str,
    instead: &str,
) -> Result<Sandbox> {
    let name = word.parse::<Name>();
    let could_be_name = name.is_ok() && Path::new(word).symlink_metadata().is_err();
    name.and_then(|name| find(&name)).map_err(|error| match Report::from(&error) {
        Report { message, hint: Some(hint) } if could_be_name => {
            hinted(message, format!("{hint}; or if that is {what}, {instead}"))
        }
        Report { message, .. } => hinted(message, instead),
    })
}
