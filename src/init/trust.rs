//! Adds the sandbox's CA, and the host's extra roots, to what the guest trusts.

use crate::files;
use anyhow::Result;
use sbx_protocol::{ADDED_ROOTS, ALL_ROOTS, Content, FileEdit};
use std::collections::HashSet;
use std::os::unix::fs::FileExt;

const END: &str = "-----END CERTIFICATE-----\n";

pub fn install(roots: &[String]) -> Result<()> {
    if roots.is_empty() {
        return Ok(());
    }
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let bundle = files::without_section(&read(ALL_ROOTS), ALL_ROOTS);
    let previous = read(ADDED_ROOTS);
    // `update-ca-certificates` copies our roots into the bundle proper; they are still ours.
    let ours: HashSet<&str> = previous.split_inclusive(END).collect();
    let stock: HashSet<&str> = bundle.split_inclusive(END).filter(|root| !ours.contains(root)).collect();
    let added: String = roots.iter().map(String::as_str).filter(|root| !stock.contains(root)).collect();
    files::apply(&FileEdit { path: ADDED_ROOTS.into(), content: Content::Text(added.clone()) })?;
    let [begin, end] = files::markers(ALL_ROOTS);
    files::apply(&FileEdit {
        path: ALL_ROOTS.into(),
        content: Content::Text(format!("{bundle}{begin}\n{added}{end}\n")),
    })
}

/// Appends to what [`install`] wrote. That section is last in the bundle, so that the rest need not be written again.
pub fn add(roots: &[String]) -> Result<()> {
    let [_, end] = files::markers(ALL_ROOTS);
    let roots = roots.concat();
    for (path, ending) in [(ADDED_ROOTS, String::new()), (ALL_ROOTS, format!("{end}\n"))] {
        let file = std::fs::File::options().write(true).open(path)?;
        file.write_all_at(
            format!("{roots}{ending}").as_bytes(),
            file.metadata()?.len().saturating_sub(ending.len() as u64),
        )?;
    }
    Ok(())
}
