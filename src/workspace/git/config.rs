//! Reads a git config. Includes are never followed.

use super::layout::common_folder;
use crate::rooted_dirs::RootedDirs;
use gix::bstr::BString;
use std::collections::BTreeSet;
use std::path::Path;

const MAX_CONFIG: u64 = 1 << 20;

/// A value from a repository's own config.
pub fn setting(folders: &RootedDirs, git: &Path, key: &str) -> Option<BString> {
    let text = folders.read(&common_folder(git).join("config"), MAX_CONFIG).ok()?;
    let metadata = gix::config::file::Metadata::api();
    gix::config::File::from_bytes_no_includes(&text, metadata, Default::default()).ok()?.string(key)
}

pub fn hash_kind(folders: &RootedDirs, git: &Path) -> gix::hash::Kind {
    match setting(folders, git, "extensions.objectformat") {
        Some(name) if name == "sha256" => gix::hash::Kind::Sha256,
        _ => gix::hash::Kind::Sha1,
    }
}

/// A config's keys, in lower case but for the subsection, and values.
pub fn entries(text: &[u8]) -> Option<Vec<(String, String)>> {
    let file =
        gix::config::File::from_bytes_no_includes(text, gix::config::file::Metadata::api(), Default::default()).ok()?;
    let mut entries = Vec::new();
    for section in file.sections() {
        let sub = section.header().subsection_name().map(|sub| format!(".{sub}")).unwrap_or_default();
        let prefix = format!("{}{sub}", section.header().name().to_string().to_ascii_lowercase());
        for name in BTreeSet::from_iter(section.value_names().map(|name| name.to_string().to_ascii_lowercase())) {
            entries.extend(section.values(&name).iter().map(|value| (format!("{prefix}.{name}"), value.to_string())));
        }
    }
    Some(entries)
}

/// `core`, or `branch.main`, if the line is a plain section heading and nothing else.
pub fn heading(line: &str) -> Option<String> {
    let inside = line.trim_matches([' ', '\t', '\r']).strip_prefix('[')?.strip_suffix(']')?;
    let (section, sub) = match inside.split_once(" \"") {
        Some((section, rest)) => {
            (section, format!(".{}", rest.strip_suffix('"').filter(|sub| !sub.contains(['"', '\\']))?))
        }
        None => (inside, String::new()),
    };
    is_word(section).then(|| format!("{}{sub}", section.to_ascii_lowercase()))
}

pub fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}
