//! Writes one file's change as `git diff` would.

use super::{FilePatch, LineDiff, binary};
use crate::changes::Shown;
use crate::clone::Repository;
use crate::git::hash_kind;
use crate::rooted_dirs::RootedDirs;
use rustix::fs::FileType;
use sbx_base::text::printable;
use std::fmt;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const LINK: u32 = 0o120000;
const SHORT_ID: usize = 12;

/// How a patch is written for one folder.
pub struct PatchFormat {
    /// Its paths start here. In a repository that is the top, or `git apply` would skip them.
    top: PathBuf,
    hash: gix::hash::Kind,
    /// Whether binary files come with their content, which is of no use to a reader.
    has_binary: bool,
}

/// Why a change cannot be part of a patch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Omission {
    Held,
    Outside,
    Masked,
    NoContent,
    /// A folder, a pipe, or a permission other than to execute.
    UnknownToGit,
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Held => "it is held",
            Self::Outside => "it is not among the project's files",
            Self::Masked => "it is masked",
            Self::NoContent => "it may hold a secret, is over 64 MiB, or was changed before there was a copy",
            Self::UnknownToGit => "git does not record such a change",
        })
    }
}

/// A side that git can record, with git's mode for it.
type Side<'a> = Option<(u32, &'a [u8])>;

fn side(shown: &Option<Shown>) -> Side<'_> {
    let shown = shown.as_ref()?;
    let mode = match shown.kind() {
        FileType::Symlink => LINK,
        FileType::RegularFile if shown.mode & 0o100 != 0 => 0o100755,
        FileType::RegularFile => 0o100644,
        _ => return None,
    };
    Some((mode, shown.bytes.as_deref().unwrap_or_default()))
}

/// In git's quotes, unless it is plain text.
fn quote(prefix: &str, path: &Path) -> String {
    let is_plain =
        |name: &&str| !name.contains(['"', '\\', '\n', '\t']) && !name.ends_with(' ') && printable(name) == *name;
    if let Some(name) = path.to_str().filter(is_plain) {
        return format!("{prefix}{name}");
    }
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", String::from_iter(path.as_os_str().as_bytes().iter().map(escape)))
}

impl PatchFormat {
    pub fn new(folder: &Path, has_binary: bool) -> Self {
        // Without a repository that can be read, git applies a patch from the current folder.
        let repository = Repository::around(folder).ok().flatten();
        let hash = repository.as_ref().and_then(|repository| {
            let [_, common] = repository.git_folders().ok()?;
            Some(hash_kind(&RootedDirs::at(&common).ok()?, &common))
        });
        let top = repository.map_or(folder.into(), |repository| repository.top);
        Self { top, hash: hash.unwrap_or(gix::hash::Kind::Sha1), has_binary }
    }

    fn name<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.strip_prefix(&self.top).ok().filter(|name| !name.iter().any(|part| part.eq_ignore_ascii_case(".git")))
    }

    /// Writes the change, or else returns why it cannot.
    pub fn write(&self, out: &mut dyn Write, patch: &FilePatch) -> io::Result<Option<Omission>> {
        let [old, new] = patch.sides.each_ref().map(side);
        let names = self.name(&patch.old_path).zip(self.name(&patch.path));
        let (old_name, name) = match names {
            _ if patch.is_held => return Ok(Some(Omission::Held)),
            None => return Ok(Some(Omission::Outside)),
            Some(_) if patch.is_masked && !patch.has_same_content => return Ok(Some(Omission::Masked)),
            Some(_) if !patch.has_content() => return Ok(Some(Omission::NoContent)),
            Some((old_name, name)) if old_name == name && old == new => return Ok(Some(Omission::UnknownToGit)),
            Some(names) => names,
        };
        if old.zip(new).is_some_and(|((old_mode, _), (mode, _))| (old_mode == LINK) != (mode == LINK)) {
            self.write_file(out, [old_name; 2], [old, None], patch.context)?;
            self.write_file(out, [name; 2], [None, new], patch.context)?;
        } else {
            self.write_file(out, [old_name, name], [old, new], patch.context)?;
        }
        Ok(None)
    }

    fn object_id(&self, side: Side<'_>, is_whole: bool) -> io::Result<String> {
        let id = match side {
            Some((_, bytes)) => gix::objs::compute_hash(self.hash, gix::objs::Kind::Blob, bytes)
                .map_err(|error| io::Error::other(error.to_string()))?,
            None => self.hash.null(),
        };
        Ok(if is_whole { id.to_string() } else { id.to_hex_with_len(SHORT_ID).to_string() })
    }

    fn write_file(
        &self,
        out: &mut dyn Write,
        names: [&Path; 2],
        sides: [Side<'_>; 2],
        context: usize,
    ) -> io::Result<()> {
        let [old_label, new_label] = [quote("a/", names[0]), quote("b/", names[1])];
        writeln!(out, "diff --git {old_label} {new_label}")?;
        let mut same_mode = String::new();
        match sides.map(|side| side.map(|(mode, _)| mode)) {
            [None, Some(mode)] => writeln!(out, "new file mode {mode:o}")?,
            [Some(mode), None] => writeln!(out, "deleted file mode {mode:o}")?,
            [Some(old), Some(new)] if old != new => writeln!(out, "old mode {old:o}\nnew mode {new:o}")?,
            [mode, _] => same_mode = format!(" {:o}", mode.unwrap_or_default()),
        }
        if names[0] != names[1] {
            writeln!(out, "rename from {}\nrename to {}", quote("", names[0]), quote("", names[1]))?;
        }
        let [old, new] = sides.map(|side| side.map(|(_, bytes)| bytes));
        if old == new {
            return Ok(());
        }
        let [old_bytes, new_bytes] = [old, new].map(Option::unwrap_or_default);
        let is_binary = old_bytes.contains(&0) || new_bytes.contains(&0);
        let old_id = self.object_id(sides[0], is_binary && self.has_binary)?;
        let new_id = self.object_id(sides[1], is_binary && self.has_binary)?;
        writeln!(out, "index {old_id}..{new_id}{same_mode}")?;
        let old_label = old.map_or("/dev/null", |_| &old_label);
        let new_label = new.map_or("/dev/null", |_| &new_label);
        if is_binary && self.has_binary {
            return binary::write(out, old_bytes, new_bytes);
        } else if is_binary {
            return writeln!(out, "Binary files {old_label} and {new_label} differ");
        } else if old_bytes == new_bytes {
            return Ok(());
        }
        for (mark, label) in [("---", old_label), ("+++", new_label)] {
            // The tab tells where a name with spaces ends.
            writeln!(out, "{mark} {label}{}", if label.contains(' ') { "\t" } else { "" })?;
        }
        let diff = LineDiff::new(old_bytes, new_bytes, context);
        diff.hunks().iter().try_for_each(|hunk| diff.write_hunk(out, hunk))
    }
}
