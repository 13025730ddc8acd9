//! Parses the text of refs, of `packed-refs` and of reflogs.

use super::layout::common_folder;
use gix::ObjectId;
use gix::bstr::ByteSlice;
use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

pub const MAX_REF: u64 = 4096;

/// Each value by its ref's full name.
pub type Packed = BTreeMap<PathBuf, String>;

pub fn id_of(hex: &str) -> Option<ObjectId> {
    ObjectId::from_hex(hex.as_bytes()).ok()
}

/// An object's id, or `ref: NAME`.
pub fn parse_ref(bytes: &[u8]) -> Option<String> {
    let value = std::str::from_utf8(bytes).ok()?.trim_ascii_end();
    (branch_of(value).is_some() || id_of(value).is_some()).then(|| value.into())
}

/// It cannot lead out of `refs/`.
fn ref_name(bytes: &[u8]) -> Option<&Path> {
    let name = Path::new(OsStr::from_bytes(bytes));
    let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
    (is_plain && bytes.starts_with(b"refs/") && !bytes.iter().any(u8::is_ascii_whitespace)).then_some(name)
}

/// The ref that a symbolic one names.
pub fn branch_of(value: &str) -> Option<&Path> {
    ref_name(value.strip_prefix("ref: ")?.as_bytes())
}

pub fn packed_line(line: &[u8]) -> Option<(&Path, String)> {
    let (id, name) = line.trim_end().split_once_str(" ")?;
    Some((ref_name(name)?, ObjectId::from_hex(id).ok()?.to_string()))
}

pub fn parse_packed(bytes: &[u8]) -> Packed {
    bytes.lines().filter_map(packed_line).map(|(name, id)| (name.into(), id)).collect()
}

/// Each line of a `packed-refs`, with the one after it if that peels it.
pub fn packed_records(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let mut lines = rest.lines_with_terminator();
        let length = lines.next()?.len() + lines.next().filter(|line| line.starts_with(b"^")).map_or(0, <[u8]>::len);
        rest.split_off(..length)
    })
}

pub fn without_refs(bytes: &[u8], names: &HashSet<&Path>) -> Vec<u8> {
    let is_kept = |record: &&[u8]| record.lines().filter_map(packed_line).all(|(name, _)| !names.contains(name));
    Vec::from_iter(packed_records(bytes).filter(is_kept)).concat()
}

/// The ids that a reflog, or a file such as `ORIG_HEAD`, starts its lines with.
pub fn ids_in(text: &[u8]) -> impl Iterator<Item = ObjectId> {
    let words = text.lines().flat_map(|line| line.fields().take(2));
    words.filter_map(|word| ObjectId::from_hex(word).ok()).filter(|id| !id.is_null())
}

/// One move of a ref.
#[derive(PartialEq, Eq, Hash)]
pub struct LogEntry {
    /// Its old value and its new one.
    pub ids: [ObjectId; 2],
    /// Who moved it, when and why, or only why.
    pub text: Vec<u8>,
}

impl LogEntry {
    /// From a whole line of a reflog.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.strip_suffix(b"\n")?.splitn_str(3, " ");
        let mut id = || ObjectId::from_hex(fields.next()?).ok();
        Some(Self { ids: [id()?, id()?], text: fields.next()?.into() })
    }

    /// What it says that a checkout has left.
    pub fn left(&self) -> impl Iterator<Item = &[u8]> {
        let rests = self.text.split_str("checkout: moving from ").skip(1);
        rests.map(|rest| rest.split_once_str(" to ").map_or(rest, |(name, _)| name))
    }
}

/// The commit that the worktree of `git` is on, if each ref has the value that `value_of` gives for its path.
pub fn head_commit(git: &Path, value_of: impl Fn(&Path) -> Option<String>) -> Option<String> {
    let head = value_of(&git.join("HEAD"))?;
    match branch_of(&head) {
        Some(branch) => value_of(&common_folder(git).join(branch)),
        None => Some(head),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_ref_goes_with_its_peeled_line() {
        let id = "a".repeat(40);
        let text = format!("# pack-refs\n{id} refs/../../x\n{id} refs/tags/a\n^{id}\n{id} refs/tags/b\n^{id}\n");
        assert_eq!(
            Vec::from_iter(parse_packed(text.as_bytes()).into_keys()),
            ["refs/tags/a", "refs/tags/b"].map(PathBuf::from)
        );
        let rest = without_refs(text.as_bytes(), &HashSet::from([Path::new("refs/tags/a")]));
        assert_eq!(rest, text.replace(&format!("{id} refs/tags/a\n^{id}\n"), "").as_bytes());
    }

    #[test]
    fn no_symbolic_ref_leads_out_of_refs() {
        assert_eq!(
            [&b"ref: refs/heads/a\n"[..], b"ref: refs/../a\n", b"a\n"].map(|text| parse_ref(text).is_some()),
            [true, false, false]
        );
    }
}
