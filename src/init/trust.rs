//! Adds the sandbox's CA, and the host's extra roots, to what the guest trusts.

use crate::{files, keystore};
use anyhow::Result;
use sbx_protocol::{ADDED_ROOTS, ALL_ROOTS, Content, FileEdit};
use std::collections::HashSet;
use std::os::unix::fs::FileExt;

const END: &str = "-----END CERTIFICATE-----\n";

/// The bundle is written in place, so a crash can leave its end as zeros, or cut short. TLS libraries refuse either.
fn without_our_roots(bundle: &str) -> String {
    let [begin, _] = files::markers(ALL_ROOTS);
    let mut rest = files::without_section(&bundle.replace('\0', ""), ALL_ROOTS);
    if let Some(unfinished) = rest.find(begin) {
        rest.truncate(unfinished);
    }
    rest
}

pub fn install(roots: &[String]) -> Result<()> {
    if roots.is_empty() {
        return keystore::refresh();
    }
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let bundle = without_our_roots(&read(ALL_ROOTS));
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
    })?;
    keystore::refresh()
}

/// Appends to what [`install`] wrote. That section is last in the bundle, so that the rest need not be written again.
pub fn add(roots: &[String]) -> Result<()> {
    let [_, end] = files::markers(ALL_ROOTS);
    let text = roots.concat();
    for (path, ending) in [(ADDED_ROOTS, String::new()), (ALL_ROOTS, format!("{end}\n"))] {
        let file = std::fs::File::options().write(true).open(path)?;
        file.write_all_at(
            format!("{text}{ending}").as_bytes(),
            file.metadata()?.len().saturating_sub(ending.len() as u64),
        )?;
    }
    keystore::add(roots)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEGIN: &str = "# begin sbx: rewritten at each start\n";

    #[test]
    fn roots_that_the_user_appended_stay() {
        assert_eq!(without_our_roots(&format!("stock\n{BEGIN}ours\n# end sbx\nmine\n")), "stock\nmine\n");
    }

    #[test]
    fn what_a_crash_left_of_our_roots_goes() {
        for torn in ["ours\n# end sbx\n\0\0\0", "ours\n-----BEGIN CERT", "ours\n\0\0\0CATE-----\n# end sbx\n"] {
            assert_eq!(without_our_roots(&format!("stock\n{BEGIN}{torn}")), "stock\n", "{torn:?}");
        }
    }
}
