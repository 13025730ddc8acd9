//! The parts of a container image's name.

use crate::Version;

const MAX_REFERENCE: usize = 512;

/// Whether `text` has the form of an image in a registry, and could not be taken for a file or a URL.
pub fn is_reference(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:@".contains(c))
    };
    let is_archive = !text.contains(':') && (text.contains(".tar") || text.ends_with(".tgz"));
    text.len() <= MAX_REFERENCE && text.split('/').all(is_part) && !is_archive
}

pub struct ImageName<'a> {
    /// The last part of its path: `postgres` in `example.com/library/postgres:16`.
    pub name: &'a str,
    /// Empty if it has none.
    pub tag: &'a str,
}

impl<'a> ImageName<'a> {
    pub fn split(reference: &'a str) -> Self {
        let reference = reference.split('@').next().unwrap_or_default().trim();
        let last = reference.rsplit('/').next().unwrap_or_default();
        let (name, tag) = last.split_once(':').unwrap_or((last, ""));
        Self { name, tag }
    }

    /// The words of the tag that are versions: `1` and `3.12` in `1-3.12-bookworm`.
    pub fn versions(&self) -> impl Iterator<Item = Version> {
        self.tag.split('-').filter_map(|word| word.parse().ok())
    }
}
