//! Adds the sandbox's CA, and the host's extra roots, to what the guest trusts.

use super::files;
use crate::protocol::{ADDED_ROOTS, ALL_ROOTS, Content, FileEdit};
use anyhow::Result;
use std::collections::HashSet;

const END: &str = "-----END CERTIFICATE-----\n";

pub fn install(roots: &[String]) -> Result<()> {
    if roots.is_empty() {
        return Ok(());
    }
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let (bundle, previous) = (files::without_section(&read(ALL_ROOTS), ALL_ROOTS), read(ADDED_ROOTS));
    // `update-ca-certificates` copies our roots into the bundle proper; they are still ours.
    let ours: HashSet<&str> = previous.split_inclusive(END).collect();
    let stock: HashSet<&str> = bundle.split_inclusive(END).filter(|root| !ours.contains(root)).collect();
    let added: String = roots.iter().map(String::as_str).filter(|root| !stock.contains(root)).collect();
    files::apply(&FileEdit { path: ADDED_ROOTS.into(), content: Content::Text(added.clone()) })?;
    files::apply(&FileEdit { path: ALL_ROOTS.into(), content: Content::Section(added) })
}
