//! The file server against a guest that sends whatever some bytes say, for tests and the fuzzer.

use super::fuse::{CreateIn, EntryOut, InHeader, OutHeader, ROOT, SetAttr, opcode, set};
use super::server::Server;
use super::{Share, root, tree::Tree};
use rustix::io::Errno;
use std::fs;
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
        symlink("../outside", path("work/up")).unwrap();
        symlink(path("outside/file"), path("work/link")).unwrap();
        let shares =
            ["work", "work/locked:ro", "docs:ro"].map(|name| Share::parse(path(name).to_str().unwrap()).unwrap());
        let roots = shares.iter().map(|share| root(share, share.open().unwrap())).collect();
        Self { server: Server::new(Tree::new(roots).unwrap()), folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn ask(&mut self, opcode: u32, node: u64, body: &[&[u8]]) -> Result<Vec<u8>, Errno> {
        let (header, mut reply) = (InHeader { opcode, node, ..InHeader::default() }, Vec::new());
        self.server.answer(&[header.as_bytes(), &body.concat()].concat(), &mut reply);
        match OutHeader::read_from_prefix(&reply) {
            Ok((header, _)) if header.error != 0 => Err(Errno::from_raw_os_error(-header.error)),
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
    let valid = set::MODE | if flags & 1 == 0 { set::SIZE | set::HANDLE } else { set::MTIME | set::MTIME_NOW };
    match kind {
        opcode::LOOKUP | opcode::UNLINK | opcode::RMDIR | opcode::SYMLINK => [first, second].concat(),
        opcode::RENAME | opcode::LINK => [other.as_bytes(), &first, &second].concat(),
        opcode::RENAME2 => [other.as_bytes(), [flags & 7, 0].as_bytes(), &first, &second].concat(),
        opcode::MKDIR => [[0o755u32, 0].as_bytes(), &first].concat(),
        opcode::CREATE | opcode::MKNOD => [CreateIn { flags, mode: 0o644, unused: [0; 2] }.as_bytes(), &first].concat(),
        opcode::OPEN => [flags, 0].as_bytes().into(),
        opcode::SETATTR => SetAttr { valid, handle: other, mode: 0o777, ..SetAttr::default() }.as_bytes().into(),
        _ => [[other, 0, 512, 0, 0].as_bytes(), &[b'x'; 512]].concat(),
    }
}

const NAMES: [&str; 11] = ["file", "up", "link", "sub", "locked", "new", "..", ".", "up/file", "../outside", "/"];
const FLAGS: [u32; 7] = [0, 1, 2, 0o1001, 0o1000, 0o2002, u32::MAX];

/// No request may reach outside the shares, or change what is read-only.
pub fn drive(mut script: &[u8]) {
    if script.windows(CANARY.len()).any(|window| window == CANARY) {
        return;
    }
    let mut host = Host::new();
    let before = host.protected();
    for path in ["0/up", "0/link", "0/file", "0/sub/file", "0/locked/file", "1/file", "2/file"] {
        host.node(path);
    }
    while let Some((step, rest)) = script.split_first_chunk::<7>() {
        let [kind, node, other, first, second, flags, raw] = step.map(usize::from);
        let (kind, names) = (kind as u32 % 48, [first, second].map(|index| NAMES[index % NAMES.len()]));
        let (noise, rest) = rest.split_at(if raw < 230 { 0 } else { rest.len().min(4 * (raw - 229)) });
        let body = if noise.is_empty() {
            request(kind, other as u64 % 14, names, FLAGS[flags % FLAGS.len()])
        } else {
            noise.into()
        };
        script = rest;
        // After the first two the guest would know no node. The third, with any length, would fill the disk.
        if !matches!(kind, opcode::INIT | opcode::DESTROY) && (kind != opcode::FALLOCATE || noise.is_empty()) {
            let reply = host.ask(kind, node as u64 % 14, &[&body]).unwrap_or_default();
            assert!(!reply.windows(CANARY.len()).any(|window| window == CANARY));
        }
    }
    assert_eq!(host.protected(), before);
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
        let write = [libc::O_WRONLY, 0];
        for (path, expected) in [("0/file", Ok(())), ("0/locked/file", Err(Errno::ROFS)), ("2/file", Err(Errno::ROFS))]
        {
            let node = host.node(path);
            assert_eq!(host.ask(opcode::OPEN, node, &[write.as_bytes()]).map(drop), expected, "{path}");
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
        #![proptest_config(crate::testing::seeded(200))]
        #[test]
        fn no_requests_reach_outside_or_change_what_is_read_only(script in prop::collection::vec(any::<u8>(), 0..4000)) {
            drive(&script);
        }
    }
}
