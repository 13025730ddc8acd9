//! Sends the file server the requests that a guest's kernel would, for tests with no VM.

use super::Server;
use crate::changes::Recorder;
use crate::fuse::{CreateIn, EntryOut, InHeader, OutHeader, ROOT, SetAttr, Transfer, errors, opcode, open_flag, set};
use crate::guard::{ScanContext, Settings};
use crate::share::Share;
use crate::watch::Watcher;
use rustix::io::{Errno, Result};
use sbx_protocol::shares::Call;
use std::path::Path;
use zerocopy::{FromBytes, IntoBytes};

/// A path starts with its share's number.
pub struct TestClient {
    pub server: Server,
}

#[derive(Clone, Copy)]
pub struct OpenFile {
    pub node: u64,
}

impl TestClient {
    /// `changes` is the sandbox's private folder. Each share is written as on the command line, from `root`.
    pub fn start(root: &Path, changes: &str, shares: &[&str]) -> Self {
        let parse = |share: &&str| Share::parse(root.join(share).to_str().unwrap()).unwrap();
        let shares = Vec::from_iter(shares.iter().map(parse));
        let changes = root.join(changes);
        std::fs::create_dir_all(&changes).unwrap();
        Watcher::new(&changes, &shares, Settings::default(), ScanContext::default()).unwrap().find_hidden().unwrap();
        let roots = shares.iter().map(|share| (share.clone(), share.open().unwrap())).collect();
        Self { server: Server::new(roots, Recorder::files(&changes).unwrap()).unwrap() }
    }

    /// `INPROGRESS` if there is no reply.
    pub fn send(&mut self, header: InHeader, body: &[&[u8]]) -> Result<Vec<u8>> {
        let room = if matches!(header.opcode, opcode::READ | opcode::READDIRPLUS) { 20 << 10 } else { 4096 };
        let mut request = [header.as_bytes(), &body.concat()].concat();
        let mut reply = vec![0; room];
        let [given, room] = [&mut request, &mut reply].map(|bytes| FromIterator::from_iter([(&mut bytes[..]).into()]));
        let length = self.server.handle_request(given, room);
        match OutHeader::read_from_prefix(&reply[..length]) {
            Ok((header, body)) if header.error == 0 => Ok(body.into()),
            Ok((header, _)) => Err(errors::from_wire(-header.error)),
            Err(_) => Err(Errno::INPROGRESS),
        }
    }

    pub fn ask(&mut self, opcode: u32, node: u64, body: &[&[u8]]) -> Result<Vec<u8>> {
        self.send(InHeader { opcode, node, ..InHeader::default() }, body)
    }

    pub fn look_up(&mut self, path: &str) -> EntryOut {
        path.split('/').fold(EntryOut { node: ROOT, ..EntryOut::default() }, |parent, name| {
            let reply = self.ask(opcode::LOOKUP, parent.node, &[name.as_bytes(), b"\0"]).unwrap();
            EntryOut::read_from_bytes(&reply).unwrap()
        })
    }

    pub fn place(&mut self, path: &str) -> (u64, Vec<u8>) {
        let (folder, name) = path.rsplit_once('/').unwrap();
        (self.look_up(folder).node, [name.as_bytes(), b"\0"].concat())
    }

    /// Creates it if need be. `flags` are the wire's.
    pub fn open(&mut self, path: &str, flags: u32) -> Result<OpenFile> {
        let mut node = self.look_up(path).node;
        if node == 0 {
            let (folder, name) = self.place(path);
            let request = CreateIn { flags, mode: 0o644, unused: [0; 2] };
            let reply = self.ask(opcode::CREATE, folder, &[request.as_bytes(), &name])?;
            node = EntryOut::read_from_prefix(&reply).unwrap().0.node;
        } else if flags & open_flag::TRUNC != 0 {
            self.ask(opcode::SETATTR, node, &[SetAttr { valid: set::SIZE, ..SetAttr::default() }.as_bytes()])?;
        }
        Ok(OpenFile { node })
    }

    pub fn write_to(&mut self, file: OpenFile, content: &[u8]) -> Result<()> {
        let request = Transfer { size: content.len() as u32, ..Transfer::default() };
        self.ask(opcode::WRITE, file.node, &[request.as_bytes(), content]).map(drop)
    }

    /// As when a command closes it, and ends.
    pub fn release(&mut self, file: OpenFile) {
        for call in [Call::Closed(vec![file.node]), Call::Settle] {
            self.server.answer(call).unwrap();
        }
    }

    pub fn write(&mut self, path: &str, content: &[u8]) -> Result<()> {
        let file = self.open(path, open_flag::WRONLY | open_flag::TRUNC)?;
        let outcome = self.write_to(file, content);
        self.release(file);
        outcome
    }

    pub fn make_folder(&mut self, path: &str) -> Result<()> {
        let (folder, name) = self.place(path);
        self.ask(opcode::MKDIR, folder, &[[0o755u32, 0].as_bytes(), &name]).map(drop)
    }

    pub fn unlink(&mut self, path: &str) -> Result<()> {
        let (folder, name) = self.place(path);
        self.ask(opcode::UNLINK, folder, &[&name]).map(drop)
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let (old_folder, old) = self.place(from);
        let (new_folder, new) = self.place(to);
        self.ask(opcode::RENAME, old_folder, &[new_folder.as_bytes(), &old, &new]).map(drop)
    }

    pub fn link(&mut self, from: &str, to: &str) -> Result<()> {
        let source = self.look_up(from).node;
        let (folder, name) = self.place(to);
        self.ask(opcode::LINK, folder, &[source.as_bytes(), &name]).map(drop)
    }
}
