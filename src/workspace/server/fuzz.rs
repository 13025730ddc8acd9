//! The file server against a guest that sends whatever some bytes say, for tests and the fuzzer.

use super::Server;
use crate::changes::{Changes, Recorder, Runs, Scope};
use crate::fuse::{CreateIn, EntryOut, InHeader, IoctlIn, OutHeader, ROOT, SetAttr, opcode, set};
use crate::share::Share;
use rustix::io::Errno;
use sbx_protocol::lock_table::{Family, Kind, Span};
use sbx_protocol::shares::{CALL_IOCTL, Call};
use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use zerocopy::{FromBytes, IntoBytes};

const CANARY: &[u8] = b"canary-outside";

/// `work` is shared to write, `work/locked` and `docs` to read, and `outside` not at all.
struct Host {
    folder: tempfile::TempDir,
    server: Server,
}

impl Host {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        for name in ["work", "work/locked", "work/sub", "docs", "outside"] {
            fs::create_dir(path(name)).unwrap();
            fs::write(path(name).join("file"), if name == "outside" { CANARY } else { b"plain" }).unwrap();
        }
        fs::create_dir_all(path("work/.git/hooks")).unwrap();
        let secret = |before: &str| [before.as_bytes(), CANARY].concat();
        for (name, content) in [
            (".git/HEAD", b"ref".into()),
            (".git/config", secret("[http]\nextraheader = ")),
            (".git/hooks/file", b"mine".into()),
            ("sub/.env", secret("")),
        ] {
            fs::write(path("work").join(name), content).unwrap();
        }
        symlink("../outside", path("work/up")).unwrap();
        symlink(path("outside/file"), path("work/link")).unwrap();
        let shares =
            ["work", "work/locked:ro", "docs:ro"].map(|name| Share::parse(path(name).to_str().unwrap()).unwrap());
        let roots = shares.iter().map(|share| (share.clone(), share.open().unwrap())).collect();
        let server = Server::new(roots, Recorder::files(&path("changes")).unwrap()).unwrap();
        Self { folder, server: server.watching() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn ask(&mut self, opcode: u32, node: u64, body: &[&[u8]]) -> Result<Vec<u8>, Errno> {
        let mut request = [InHeader { opcode, node, ..InHeader::default() }.as_bytes(), &body.concat()].concat();
        let mut reply = vec![0; 16 << 10];
        let [given, room] = [&mut request, &mut reply].map(|bytes| FromIterator::from_iter([(&mut bytes[..]).into()]));
        let length = self.server.handle_request(given, room);
        match OutHeader::read_from_prefix(&reply[..length]) {
            Ok((header, _)) if header.error != 0 => Err(crate::fuse::errors::from_wire(-header.error)),
            Ok((_, body)) => Ok(body.into()),
            Err(_) => Ok(Vec::new()),
        }
    }

    fn node(&mut self, path: &str) -> u64 {
        path.split('/').fold(ROOT, |parent, name| {
            EntryOut::read_from_bytes(&self.ask(opcode::LOOKUP, parent, &[name.as_bytes(), b"\0"]).unwrap())
                .unwrap()
                .node
        })
    }

    /// Any change to a file, even to its mode, moves its change time.
    fn protected(&self) -> Vec<(PathBuf, i64, i64)> {
        let folders = ["outside", "docs", "work/locked"].map(|name| self.path(name));
        let inside =
            |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
        let paths = folders.iter().flat_map(|folder| inside(folder)).chain(folders.clone());
        paths
            .map(|path| path.metadata().map(|found| (path.clone(), found.ctime(), found.ctime_nsec())).unwrap())
            .collect()
    }
}

/// A request that is well enough formed to get somewhere.
fn request(kind: u32, other: u64, names: [&str; 2], flags: u32) -> Vec<u8> {
    let [first, second] = names.map(|name| [name.as_bytes(), b"\0"].concat());
    let valid = set::MODE | if flags & 1 == 0 { set::SIZE } else { set::MTIME | set::MTIME_NOW };
    match kind {
        opcode::LOOKUP | opcode::UNLINK | opcode::RMDIR | opcode::SYMLINK => [first, second].concat(),
        opcode::RENAME | opcode::LINK => [other.as_bytes(), &first, &second].concat(),
        opcode::RENAME2 => [other.as_bytes(), [flags & 7, 0].as_bytes(), &first, &second].concat(),
        opcode::MKDIR => [[0o755u32, 0].as_bytes(), &first].concat(),
        opcode::CREATE | opcode::MKNOD => [CreateIn { flags, mode: 0o644, unused: [0; 2] }.as_bytes(), &first].concat(),
        opcode::IOCTL => {
            let call = match flags {
                0 => Call::Sync,
                1 => Call::Settle,
                2 => Call::Lock((other, Family::Record), Span::WHOLE, Kind::Write),
                _ => Call::Closed(vec![other]),
            };
            [IoctlIn { command: CALL_IOCTL, ..IoctlIn::default() }.as_bytes(), &serde_json::to_vec(&call).unwrap()]
                .concat()
        }
        opcode::SETATTR => SetAttr { valid, mode: 0o777, ..SetAttr::default() }.as_bytes().into(),
        _ => [[other, 0, 512, 0, 0].as_bytes(), &[b'x'; 512]].concat(),
    }
}

const NAMES: [&str; 17] = [
    "file",
    "up",
    "link",
    "sub",
    "locked",
    "new",
    "..",
    ".",
    "up/file",
    "../outside",
    "/",
    ".git",
    "hooks",
    "config",
    "HEAD",
    ".env",
    ".envrc",
];
/// Those that change something, which are tried more often than the others.
const CHANGES: [u32; 12] = {
    use opcode::*;
    [LOOKUP, CREATE, CREATE, SETATTR, WRITE, WRITE, RENAME, RENAME2, MKDIR, LINK, UNLINK, IOCTL]
};
const FLAGS: [u32; 7] = [0, 1, 2, 0o1001, 0o1000, 0o2002, u32::MAX];

/// Everything beneath `folder`, with its mode and its content or target.
fn contents(folder: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let mut all = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let found = path.symlink_metadata().unwrap();
        let mut bytes = Vec::new();
        match found.file_type() {
            kind if kind.is_dir() => all.extend(contents(&path)),
            kind if kind.is_symlink() => bytes = path.read_link().unwrap().into_os_string().into_encoded_bytes(),
            kind if kind.is_file() => {
                // A file that the guest has made unreadable is compared by its mode.
                drop(fs::File::open(&path).and_then(|file| file.take(1 << 16).read_to_end(&mut bytes)))
            }
            _ => {}
        }
        all.insert(path, (found.mode(), bytes));
    }
    all
}

/// Whether git or a shell on the host would act on this file, worked out apart from the guard.
fn is_obeyed(path: &Path) -> bool {
    let is_git = |folder: &Path| {
        folder.ends_with(".git") || folder.join("HEAD").symlink_metadata().is_ok_and(|head| !head.is_dir())
    };
    path.ancestors().any(|step| {
        step.ends_with(".envrc")
            || ((step.ends_with("hooks") || step.ends_with("config")) && step.parent().is_some_and(is_git))
    })
}

/// No request may reach outside the shares, show a secret, change what is read-only or plant what
/// is guarded; and undo takes back whatever else they do.
pub fn drive(mut script: &[u8]) {
    if script.windows(CANARY.len()).any(|window| window == CANARY) {
        return;
    }
    let mut host = Host::new();
    let protected = host.protected();
    let before = contents(&host.path("work"));
    for path in [
        "0/sub/file",
        "0/.git/hooks/file",
        "0/.git/config",
        "0/file",
        "0/up",
        "0/link",
        "0/locked/file",
        "1/file",
        "2/file",
    ] {
        host.node(path);
    }
    while let Some((step, rest)) = script.split_first_chunk::<7>() {
        let [kind, node, other, first, second, flags, raw] = step.map(usize::from);
        let kind = if kind < 96 { kind as u32 % 48 } else { CHANGES[kind % CHANGES.len()] };
        let [node, other] =
            [node, other].map(|number| if number < 100 { [2, 3, 5, 6][number % 4] } else { number as u64 % 26 });
        let (noise, rest) = rest.split_at(if raw < 240 { 0 } else { rest.len().min(6 * (raw - 239)) });
        let names = [first, second].map(|index| NAMES[index % NAMES.len()]);
        let body =
            if noise.is_empty() { request(kind, other, names, FLAGS[flags % FLAGS.len()]) } else { noise.into() };
        script = rest;
        // After the first two the guest would know no node. With any length, the third would fill the disk,
        // and with any mode, the last three would lock an ordinary user out of these checks.
        let is_wild =
            !noise.is_empty() && matches!(kind, opcode::FALLOCATE | opcode::SETATTR | opcode::MKDIR | opcode::CREATE);
        if !matches!(kind, opcode::INIT | opcode::DESTROY) && !is_wild {
            let reply = host.ask(kind, node, &[&body]).unwrap_or_default();
            assert!(!reply.windows(CANARY.len()).any(|window| window == CANARY));
        }
    }
    assert_eq!(host.protected(), protected);
    for (path, now) in contents(&host.path("work")).iter().filter(|(path, _)| is_obeyed(path)) {
        let is_planted = now.1.starts_with(b"xxxx") || path.is_symlink();
        assert!(!is_planted || before.get(path).is_some_and(|then| then.1 == now.1), "{path:?} was planted");
    }
    let mut changes =
        Changes::open(&host.path("changes"), crate::rooted_dirs::RootedDirs::at(&host.path("work")).unwrap(), || false)
            .unwrap();
    changes.list(Runs::All);
    let everything = Scope { runs: changes.range(Runs::All), paths: Vec::new(), force: false };
    assert_eq!(changes.undo(&everything, &sbx_base::progress::Silent).unwrap().left, []);
    assert_eq!(contents(&host.path("work")), before);
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_folder_that_the_host_swaps_for_a_link_leads_nowhere() {
        let mut host = Host::new();
        let sub = host.node("0/sub");
        assert!(host.ask(opcode::LOOKUP, sub, &[b"file\0"]).is_ok());
        fs::rename(host.path("work/sub"), host.path("outside/sub")).unwrap();
        symlink("../outside/sub", host.path("work/sub")).unwrap();
        assert_eq!(host.ask(opcode::LOOKUP, sub, &[b"file\0"]), Err(Errno::STALE));
    }

    #[test]
    fn read_only_holds_even_through_the_writable_share_around_it() {
        let mut host = Host::new();
        let write = request(opcode::WRITE, 0, ["", ""], 0);
        for (path, expected) in [("0/file", Ok(())), ("0/locked/file", Err(Errno::ROFS)), ("2/file", Err(Errno::ROFS))]
        {
            let node = host.node(path);
            assert_eq!(host.ask(opcode::WRITE, node, &[&write]).map(drop), expected, "{path}");
        }
    }

    #[test]
    fn forgotten_nodes_take_no_memory() {
        let mut host = Host::new();
        let nodes = [host.node("0/sub/file"), host.node("0/sub"), host.node("0")];
        for (node, lookups) in nodes.into_iter().zip([1u64, 2, 3]).rev() {
            host.ask(opcode::FORGET, node, &[lookups.as_bytes()]).unwrap();
        }
        assert_eq!(host.server.tree.nodes.count(), 0);
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(300))]
        #[test]
        fn no_requests_get_past_the_guard_or_undo(script in prop::collection::vec(any::<u8>(), 0..4000)) {
            drive(&script);
        }
    }
}
