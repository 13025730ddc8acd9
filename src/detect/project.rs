//! The folders that are looked at, and contained, bounded reading of their files.

use anyhow::{Result, anyhow, bail, ensure};
use rustix::fs::{Dir, FileType};
use rustix::io::Errno;
use sbx_base::text::decode_lossy;
use sbx_host::fs::{Symlinks, open_beneath};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub const MAX_FILE: u64 = 1 << 20;
/// Of all files together.
const MAX_TOTAL: u64 = 4 << 20;
/// How much of a lock file is read.
const HEAD: u64 = 1 << 10;
/// In a larger folder, files are looked up by name.
const MAX_ENTRIES: usize = 512;
const MAX_SUBFOLDERS: usize = 256;
const MAX_DEPTH: usize = 2;
/// Subfolders that say nothing about what the project itself needs.
const SKIPPED: &[&str] = &[
    "bench",
    "benches",
    "benchmark",
    "benchmarks",
    "bower_components",
    "build",
    "contrib",
    "coverage",
    "demo",
    "demos",
    "deps",
    "dist",
    "doc",
    "docs",
    "documentation",
    "e2e",
    "env",
    "example",
    "examples",
    "external",
    "fixture",
    "fixtures",
    "fuzz",
    "node_modules",
    "out",
    "playground",
    "pods",
    "sample",
    "samples",
    "site-packages",
    "spec",
    "target",
    "template",
    "templates",
    "test",
    "test-data",
    "test_data",
    "testdata",
    "testing",
    "tests",
    "third-party",
    "third_party",
    "thirdparty",
    "tmp",
    "vendor",
    "vendored",
    "venv",
];

pub struct Project {
    /// The top of the git repository, or else the project's folder. Nothing outside it is read.
    root: File,
    /// The project's folder, relative to `root`.
    start: PathBuf,
    bytes_left: Cell<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// The project's folder, or this many levels above it.
    Top(usize),
    Member,
}

pub struct Folder<'a> {
    project: &'a Project,
    pub place: Place,
    /// Relative to the root.
    path: PathBuf,
    /// Relative to the project's folder: empty, or with a slash at the end.
    prefix: String,
    entries: BTreeMap<String, FileType>,
    has_more_entries: bool,
}

impl Project {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let folder = folder.canonicalize()?;
        let is_top = |path: &&Path| path.join(".git").symlink_metadata().is_ok();
        Self::beneath(folder.ancestors().find(is_top).unwrap_or(&folder), &folder)
    }

    /// For a `folder` that is `root` or lies in it.
    pub fn beneath(root: &Path, folder: &Path) -> io::Result<Self> {
        let start = folder.strip_prefix(root).map_err(io::Error::other)?.into();
        Ok(Self { root: File::open(root.join("."))?, start, bytes_left: Cell::new(MAX_TOTAL) })
    }

    pub fn top(&self) -> Folder<'_> {
        self.folder(Place::Top(0), self.start.clone(), String::new())
    }

    /// The project's folder, its ancestors from the nearest, and its subfolders from the shallowest.
    pub fn folders(&self) -> Vec<Folder<'_>> {
        let mut members = Vec::new();
        let top = self.top();
        let mut level: Vec<_> = top.members().take(MAX_SUBFOLDERS).collect();
        for _ in 1..MAX_DEPTH {
            let room = MAX_SUBFOLDERS - members.len() - level.len();
            let next = level.iter().flat_map(Folder::members).take(room).collect();
            members.append(&mut level);
            level = next;
        }
        let ancestors = self.start.ancestors().enumerate().skip(1);
        let ancestors = ancestors.map(|(up, path)| self.folder(Place::Top(up), path.into(), "../".repeat(up)));
        [top].into_iter().chain(ancestors).chain(members).chain(level).collect()
    }

    fn folder(&self, place: Place, path: PathBuf, prefix: String) -> Folder<'_> {
        let mut entries = BTreeMap::new();
        // A folder that cannot be listed, such as a database's that root owns, has nothing to find.
        let listing = self.open_path(&path).ok().and_then(|folder| Dir::new(folder).ok());
        let mut listing = listing.into_iter().flatten().map_while(Result::ok);
        for entry in listing.by_ref().take(MAX_ENTRIES) {
            if let Ok(name) = entry.file_name().to_str() {
                entries.insert(name.into(), entry.file_type());
            }
        }
        Folder { project: self, place, path, prefix, entries, has_more_entries: listing.next().is_some() }
    }

    fn open_path(&self, path: &Path) -> io::Result<File> {
        open_beneath(&self.root, Path::new(".").join(path), Symlinks::FollowWithin)
    }
}

impl<'a> Folder<'a> {
    /// The path of `name`, relative to the project's folder.
    pub fn label(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Whether there is anything at the relative path `name`.
    pub fn has(&self, name: &str) -> bool {
        let first = name.split('/').next().unwrap_or(name);
        let is_listed = self.entries.contains_key(first);
        if is_listed && first == name {
            return true;
        }
        (is_listed || self.has_more_entries) && self.project.open_path(&self.path.join(name)).is_ok()
    }

    /// The names of its folders, without links, that can be printed as they are.
    pub fn subfolder_names(&self) -> impl Iterator<Item = &String> {
        // Some file systems list no types. What is not a folder then turns out to have no entries.
        let folders = self.entries.iter().filter(|(_, kind)| matches!(kind, FileType::Directory | FileType::Unknown));
        folders
            .map(|(name, _)| name)
            .filter(|name| !matches!(name.as_str(), "." | "..") && crate::one_line(name) == **name)
    }

    pub fn subfolder(&self, name: &str) -> Folder<'a> {
        self.project.folder(Place::Member, self.path.join(name), format!("{}{name}/", self.prefix))
    }

    /// Subfolders that may be part of a monorepo. Another repository is not.
    fn members(&self) -> impl Iterator<Item = Folder<'a>> {
        let is_skipped = |name: &str| name.starts_with(['.', '_']) || SKIPPED.contains(&&*name.to_ascii_lowercase());
        let names = self.subfolder_names().filter(move |name| !is_skipped(name));
        let is_foreign =
            |folder: &Folder<'_>| folder.entries.get(".git") == Some(&FileType::Directory) || folder.has("pyvenv.cfg");
        names.map(|name| self.subfolder(name)).filter(move |folder| !is_foreign(folder))
    }

    /// The file's text, with LF line ends and no byte-order mark.
    pub fn read(&self, name: &str) -> Result<String> {
        let bytes = self.read_bytes(name, MAX_FILE + 1)?;
        ensure!(bytes.len() as u64 <= MAX_FILE, "it is larger than {} MiB", MAX_FILE >> 20);
        Ok(to_text(&bytes))
    }

    /// The same for the start of a file of any size.
    pub fn read_head(&self, name: &str) -> Result<String> {
        Ok(to_text(&self.read_bytes(name, HEAD)?))
    }

    fn read_bytes(&self, name: &str, limit: u64) -> Result<Vec<u8>> {
        let bytes_left = &self.project.bytes_left;
        ensure!(bytes_left.get() > 0, "sbx reads at most {} MiB of a project's settings", MAX_TOTAL >> 20);
        let file =
            self.project.open_path(&self.path.join(name)).map_err(|error| match Errno::from_io_error(&error) {
                Some(Errno::XDEV) => anyhow!("it is a link that is absolute or leaves the project"),
                _ => error.into(),
            })?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            bail!("it is not a regular file");
        }
        let mut bytes = Vec::with_capacity(metadata.len().min(limit) as usize);
        file.take(limit).read_to_end(&mut bytes)?;
        bytes_left.set(bytes_left.get().saturating_sub(bytes.len() as u64));
        Ok(bytes)
    }
}

pub fn to_text(bytes: &[u8]) -> String {
    decode_lossy(bytes).replace("\r\n", "\n").replace('\r', "\n")
}
