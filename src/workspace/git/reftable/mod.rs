//! Reads a reftable stack, as git's `Documentation/technical/reftable` describes it.

mod edit;
mod table;

pub use table::Table;

use super::MAX_FILE;
use super::refs::{LogEntry, Packed};
use crate::rooted_dirs::RootedDirs;
use gix::bstr::ByteSlice;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_LIST: u64 = 1 << 20;

/// For a line of the stack's list.
pub fn table_path(git: &Path, name: &[u8]) -> Option<PathBuf> {
    (!name.contains(&b'/') && name.ends_with(b".ref")).then(|| git.join("reftable").join(OsStr::from_bytes(name)))
}

fn read_table(folders: &RootedDirs, git: &Path, name: &[u8], is_whole: bool) -> Option<Table> {
    Table::read(&folders.read(&table_path(git, name)?, MAX_FILE).ok()?, is_whole)
}

/// The refs of the stack in `git` that `list` names. `None` if one of its tables cannot be read.
pub fn read_stack(folders: &RootedDirs, git: &Path, list: &[u8]) -> Option<Packed> {
    let mut refs = Packed::new();
    for table in list.lines() {
        for table::Ref { name, value, .. } in read_table(folders, git, table, false)?.refs {
            let name = PathBuf::from(OsStr::from_bytes(&name));
            match value {
                Some(value) => refs.insert(name, value),
                None => refs.remove(&name),
            };
        }
    }
    Some(refs)
}

/// All the reflog entries in these tables, each with its ref's name. `None` if any part of one is not as it should be.
pub fn read_logs<'a>(
    folders: &RootedDirs,
    git: &Path,
    tables: impl Iterator<Item = &'a [u8]>,
) -> Option<Vec<(Vec<u8>, LogEntry)>> {
    let tables: Option<Vec<_>> = tables.map(|name| read_table(folders, git, name, true)).collect();
    Some(tables?.into_iter().flat_map(|table| table.logged.into_iter().zip(table.logs)).collect())
}

/// Those of the whole stack in `git`, or none.
pub fn logs(folders: &RootedDirs, git: &Path) -> Vec<(Vec<u8>, LogEntry)> {
    let list = folders.read(&git.join("reftable/tables.list"), MAX_LIST).unwrap_or_default();
    read_logs(folders, git, list.lines()).unwrap_or_default()
}

/// `None` if `git` has no such stack. A guest that adds one to a repository of files does not make git read it.
pub fn read(folders: &RootedDirs, git: &Path) -> Option<Packed> {
    let list = folders.read(&git.join("reftable/tables.list"), MAX_LIST).ok()?;
    let storage = super::config::setting(folders, git, "extensions.refstorage")?;
    (storage == "reftable").then(|| read_stack(folders, git, &list).unwrap_or_default())
}
