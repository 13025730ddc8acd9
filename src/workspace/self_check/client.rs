//! Sends a file server the requests that a guest's kernel would, and some that only a hostile one would.

use crate::fuse::{CreateIn, EntryOut, InHeader, MAX_MESSAGE, OutHeader, Transfer, errors, opcode};
use rustix::io::{Errno, Result};
use std::io::{self, Read, Write};
use zerocopy::{FromBytes, IntoBytes};

pub struct Client<S>(pub S);

pub fn name(text: &str) -> Vec<u8> {
    [text.as_bytes(), b"\0"].concat()
}

pub fn parse<T: FromBytes>(reply: Vec<u8>) -> Result<T> {
    Ok(T::read_from_prefix(&reply).map_err(|_| Errno::PROTO)?.0)
}

impl<S: Read + Write> Client<S> {
    fn exchange(&mut self, request: &[u8]) -> io::Result<(OutHeader, Vec<u8>)> {
        self.0.write_all(request)?;
        let mut header = OutHeader::default();
        self.0.read_exact(header.as_mut_bytes())?;
        let mut body = vec![0; MAX_MESSAGE.min(header.length as usize).saturating_sub(size_of::<OutHeader>())];
        self.0.read_exact(&mut body)?;
        Ok((header, body))
    }

    /// `NOTCONN` if the server has gone, or does not reply.
    pub fn ask(&mut self, opcode: u32, node: u64, body: &[&[u8]]) -> Result<Vec<u8>> {
        let body = body.concat();
        let length = (size_of::<InHeader>() + body.len()) as u32;
        let header = InHeader { length, opcode, node, ..InHeader::default() };
        match self.exchange(&[header.as_bytes(), &body].concat()).map_err(|_| Errno::NOTCONN)? {
            (OutHeader { error: 0, .. }, body) => Ok(body),
            (OutHeader { error, .. }, _) => Err(errors::from_wire(-error)),
        }
    }

    pub fn look_up(&mut self, folder: u64, entry: &str) -> Result<EntryOut> {
        let found: EntryOut = parse(self.ask(opcode::LOOKUP, folder, &[&name(entry)])?)?;
        if found.node == 0 { Err(Errno::NOENT) } else { Ok(found) }
    }

    /// Returns its node.
    pub fn create(&mut self, folder: u64, entry: &str, flags: u32) -> Result<u64> {
        let request = CreateIn { flags, mode: 0o640, unused: [0; 2] };
        Ok(parse::<EntryOut>(self.ask(opcode::CREATE, folder, &[request.as_bytes(), &name(entry)])?)?.node)
    }

    pub fn read(&mut self, node: u64, offset: u64) -> Result<Vec<u8>> {
        self.ask(opcode::READ, node, &[Transfer { offset, size: 4096, ..Transfer::default() }.as_bytes()])
    }

    pub fn write(&mut self, node: u64, offset: u64, open_flags: u32, content: &[u8]) -> Result<()> {
        let request = Transfer { offset, size: content.len() as u32, open_flags, ..Transfer::default() };
        self.ask(opcode::WRITE, node, &[request.as_bytes(), content]).map(drop)
    }

    pub fn rename(&mut self, folder: u64, [from, to]: [&str; 2], flags: u32) -> Result<()> {
        self.ask(opcode::RENAME2, folder, &[folder.as_bytes(), [flags, 0].as_bytes(), &name(from), &name(to)]).map(drop)
    }
}
