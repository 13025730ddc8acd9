//! An agent for tests with no VM: it changes a project through the real file server, and runs real git.
//!
//! Git runs in a copy of what the guest sees. What it changed there is then sent in the order, and the manner, that git
//! uses.

#![allow(clippy::disallowed_methods, reason = "tests read their own environment")]

use super::test_client::{OpenFile, TestClient};
use crate::fuse::{Dirent, EntryOut, SetAttr, Transfer, file_type, opcode, open_flag, set};
use gix::bstr::ByteSlice;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use zerocopy::{FromBytes, IntoBytes};

/// Each path from the top with its permissions and, unless it is a folder, its content.
pub type Tree = BTreeMap<String, (u32, Option<Vec<u8>>)>;

pub fn read_tree(top: &Path, is_wanted: impl Fn(&str) -> bool) -> Tree {
    let name = |entry: &walkdir::DirEntry| entry.path().strip_prefix(top).unwrap().to_str().unwrap().to_owned();
    let entries = walkdir::WalkDir::new(top).min_depth(1).into_iter().filter_entry(|entry| is_wanted(&name(entry)));
    let describe = |entry: walkdir::DirEntry| {
        let mode = entry.path().symlink_metadata().unwrap().permissions().mode() & 0o777;
        (name(&entry), (mode, entry.file_type().is_file().then(|| fs::read(entry.path()).unwrap())))
    };
    entries.map(Result::unwrap).map(describe).collect()
}

pub fn write_tree(top: &Path, tree: &Tree) {
    fs::create_dir(top).unwrap();
    for (name, (mode, content)) in tree {
        match content {
            Some(bytes) => fs::write(top.join(name), bytes).unwrap(),
            None => fs::create_dir(top.join(name)).unwrap(),
        }
        fs::set_permissions(top.join(name), fs::Permissions::from_mode(*mode)).unwrap();
    }
}

/// With a full path, a command starts without a copy of this process.
static GIT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders)
        .map(|folder| folder.join("git"))
        .find(|git| git.is_file())
        .expect("git is installed")
});

/// Runs git with none of the host's settings. The error is all that it printed.
pub fn git(folder: &Path, line: &str) -> Result<String, String> {
    let settings = ["user.name=T", "user.email=t@t.invalid", "gc.auto=0", "maintenance.auto=false", "core.fsync=none"];
    let output = std::process::Command::new(&*GIT)
        .args(settings.iter().flat_map(|setting| ["-c", setting]))
        .args(line.split(' '))
        .current_dir(folder)
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_EDITOR", "true")])
        .env("GIT_CEILING_DIRECTORIES", folder.parent().unwrap())
        .output()
        .unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(out) } else { Err(out + &error) }
}

/// Paths are from the top of the project, which is its one share.
pub struct TestAgent {
    pub guest: TestClient,
    project: PathBuf,
}

fn shared(path: &str) -> String {
    format!("0/{path}")
}

/// Git leaves alone what it ignores, and that may be large.
fn is_for_git(path: &str) -> bool {
    !path.ends_with(".log")
}

impl TestAgent {
    pub fn start(project: &Path, changes: &Path) -> Self {
        let guest = TestClient::start(Path::new("/"), changes.to_str().unwrap(), &[project.to_str().unwrap()]);
        Self { guest, project: project.into() }
    }

    /// `None` if it sees no file there.
    pub fn read(&mut self, path: &str) -> Option<Vec<u8>> {
        let size = Some(self.guest.look_up(&shared(path))).filter(|entry| entry.node != 0)?.attr.size;
        let file = self.guest.open(&shared(path), open_flag::RDONLY).unwrap();
        let mut content = Vec::new();
        while (content.len() as u64) < size {
            let request = Transfer { offset: content.len() as u64, size: 16 << 10, ..Transfer::default() };
            content.extend(self.guest.ask(opcode::READ, file.node, &[request.as_bytes()]).unwrap());
        }
        self.guest.release(file);
        Some(content)
    }

    /// The name and mode of each thing that it sees in a folder.
    fn list(&mut self, folder: &str) -> BTreeMap<String, u32> {
        let node = self.guest.look_up(shared(folder).trim_end_matches('/')).node;
        let mut request = Transfer { size: 16 << 10, ..Transfer::default() };
        let mut all = BTreeMap::new();
        loop {
            let page = self.guest.ask(opcode::READDIRPLUS, node, &[request.as_bytes()]).unwrap();
            if page.is_empty() {
                return all;
            }
            let mut rest = &page[..];
            while let Ok((entry, after)) = EntryOut::read_from_prefix(rest) {
                let (Dirent { next_offset, name_length, .. }, name) = Dirent::read_from_prefix(after).unwrap();
                rest = &name[(name_length as usize).next_multiple_of(8)..];
                request.offset = next_offset;
                if entry.node != 0 {
                    let name = name[..name_length as usize].to_str().unwrap();
                    assert!(all.insert(name.into(), entry.attr.mode).is_none(), "{folder} has {name} twice");
                }
            }
        }
    }

    /// All that it sees, but for logs.
    pub fn tree(&mut self) -> Tree {
        let mut tree = Tree::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for (name, mode) in self.list(&folder).into_iter().filter(|(name, _)| is_for_git(name)) {
                let path = format!("{folder}{name}");
                let content = (mode & file_type::MASK == file_type::REGULAR).then(|| self.read(&path).unwrap());
                if mode & file_type::MASK == file_type::DIRECTORY {
                    folders.push(format!("{path}/"));
                }
                tree.insert(path, (mode & 0o777, content));
            }
        }
        tree
    }

    pub fn open(&mut self, path: &str) -> OpenFile {
        self.guest.open(&shared(path), open_flag::WRONLY).unwrap()
    }

    pub fn append_to(&mut self, file: OpenFile, content: &[u8]) {
        let open_flags = open_flag::WRONLY | open_flag::APPEND;
        let request = Transfer { size: content.len() as u32, open_flags, ..Transfer::default() };
        self.guest.ask(opcode::WRITE, file.node, &[request.as_bytes(), content]).unwrap();
    }

    pub fn append(&mut self, path: &str, content: &[u8]) {
        let file = self.open(path);
        self.append_to(file, content);
        self.guest.release(file);
    }

    pub fn write(&mut self, path: &str, content: &[u8]) {
        self.guest.write(&shared(path), content).unwrap();
    }

    /// Writes another file, and renames that.
    pub fn replace(&mut self, path: &str, content: &[u8], mode: u32) {
        let lock = format!("{path}.lock");
        self.write(&lock, content);
        self.set_mode(&lock, mode);
        self.rename(&lock, path);
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        self.guest.rename(&shared(from), &shared(to)).unwrap();
    }

    pub fn set_mode(&mut self, path: &str, mode: u32) {
        let node = self.guest.look_up(&shared(path)).node;
        self.guest
            .ask(opcode::SETATTR, node, &[SetAttr { valid: set::MODE, mode, ..SetAttr::default() }.as_bytes()])
            .unwrap();
    }

    pub fn link(&mut self, path: &str, target: &str) {
        let (folder, name) = self.guest.place(&shared(path));
        self.guest.ask(opcode::SYMLINK, folder, &[&name, target.as_bytes(), b"\0"]).unwrap();
    }

    pub fn make_folder(&mut self, path: &str) {
        self.guest.make_folder(&shared(path)).unwrap();
    }

    /// As `rm -r` does, with all that it sees there.
    pub fn remove(&mut self, path: &str) {
        if self.guest.look_up(&shared(path)).attr.mode & file_type::MASK != file_type::DIRECTORY {
            return self.guest.unlink(&shared(path)).unwrap_or_else(|error| panic!("rm {path}: {error}"));
        }
        for name in self.list(path).into_keys() {
            self.remove(&format!("{path}/{name}"));
        }
        let (folder, name) = self.guest.place(&shared(path));
        // Git goes on if a folder of its own turns out not to be empty.
        let removed = self.guest.ask(opcode::RMDIR, folder, &[&name]);
        assert!(
            removed.is_ok() || (path.starts_with(".git/") && removed == Err(rustix::io::Errno::NOTEMPTY)),
            "{path}"
        );
    }

    pub fn git(&mut self, line: &str) -> Result<String, String> {
        // Git reads its index before any work file.
        self.guest.look_up(&shared(".git/index"));
        let copy = self.project.with_added_extension("copy");
        let before = self.tree();
        write_tree(&copy, &before);
        let outcome = git(&copy, line);
        let after = read_tree(&copy, is_for_git);
        fs::remove_dir_all(&copy).unwrap();

        let is_file = |tree: &Tree, path: &str| tree.get(path).map(|(_, content)| content.is_some());
        let gone = Vec::from_iter(before.keys().rev().filter(|path| is_file(&before, path) != is_file(&after, path)));
        let (gone_from_git, gone): (Vec<_>, Vec<_>) = gone.into_iter().partition(|path| path.starts_with(".git/"));
        let mut changed = Vec::from_iter(after.iter().filter(|(path, new)| before.get(*path) != Some(new)));
        let order = [
            ".git/objects/",
            ".git/index",
            ".git/logs/",
            ".git/packed-refs",
            ".git/refs/",
            ".git/reftable/",
            ".git/HEAD",
        ];
        changed.sort_by_key(|(path, (_, content))| {
            (content.is_some(), content.as_ref().and(order.iter().position(|start| path.starts_with(start))))
        });
        // A stash is stored before its changes are taken out of the folder.
        let is_early = |path: &str| {
            line.starts_with("stash push")
                && path.starts_with(".git/")
                && !path.ends_with("index")
                && !path.ends_with("HEAD")
        };
        changed.sort_by_key(|(path, _)| !is_early(path));
        let mut gone = gone.into_iter();
        // A commit moves the branch while it has the index locked.
        let mut is_index_locked = false;
        for (path, (mode, content)) in changed {
            if !is_early(path) {
                for path in gone.by_ref() {
                    self.remove(path);
                }
            }
            let Some(content) = content else {
                self.make_folder(path);
                continue;
            };
            let content = content.replace(copy.to_str().unwrap(), self.project.to_str().unwrap());
            let old = before.get(path).and_then(|(_, old)| old.as_deref());
            match old.and_then(|old| content.strip_prefix(old)) {
                Some(added) if path.starts_with(".git/logs/") => self.append(path, added),
                _ if path == ".git/index" && line.starts_with("commit") => {
                    self.write(".git/index.lock", &content);
                    is_index_locked = true;
                }
                _ if path.starts_with(".git/") => self.replace(path, &content, *mode),
                _ => {
                    if old.is_some() {
                        self.remove(path);
                    }
                    self.write(path, &content);
                    self.set_mode(path, *mode);
                }
            }
        }
        for path in gone {
            self.remove(path);
        }
        if is_index_locked {
            self.rename(".git/index.lock", ".git/index");
        }
        for path in gone_from_git {
            self.remove(path);
        }
        outcome
    }
}
