//! The checks against a server that is right, and against one with each fault that a port could have.

use super::*;
use crate::changes::Recorder;
use crate::fuse::{InHeader, MAX_MESSAGE, open_flag, whence};
use crate::server::{Buffers, Server};
use std::collections::VecDeque;
use zerocopy::FromBytes;

/// It is given each request's opcode and body.
type Fault = fn(u32, &mut [u8]);

struct Faulty {
    server: Server,
    fault: Fault,
    replies: VecDeque<u8>,
}

impl Write for Faulty {
    fn write(&mut self, request: &[u8]) -> std::io::Result<usize> {
        let (mut request, mut reply) = (request.to_vec(), vec![0; MAX_MESSAGE]);
        (self.fault)(InHeader::read_from_prefix(&request).unwrap().0.opcode, &mut request[size_of::<InHeader>()..]);
        let [given, room] = [&mut request[..], &mut reply[..]].map(|bytes| Buffers::from_iter([bytes.into()]));
        let length = self.server.handle_request(given, room);
        self.replies.extend(&reply[..length]);
        Ok(request.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Read for Faulty {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.replies.read(buffer)
    }
}

/// The first check of each kind that fails.
fn failures(change_shares: fn(&mut [Share; 2]), fault: Fault) -> [Option<String>; 2] {
    let folder = tempfile::tempdir().unwrap();
    let scratch = Scratch::create(folder.path()).unwrap();
    let mut shares = scratch.shares();
    change_shares(&mut shares);
    let roots = shares.iter().map(|share| (share.clone(), share.open().unwrap())).collect();
    let server = Server::new(roots, Recorder::files(&folder.path().join("changes")).unwrap()).unwrap();
    let server = &mut Faulty { server, fault, replies: VecDeque::new() };
    let outcomes = [scratch.check_operations(&mut *server), scratch.check_containment(server)];
    outcomes.map(|outcome| outcome.err().map(|error| format!("{error:#}")))
}

#[test]
fn the_real_server_passes() {
    assert_eq!(failures(|_| (), |_, _| ()), [None, None]);
}

#[test]
fn a_number_that_means_something_else_on_the_host_is_noticed() {
    let forgets_to_append: Fault = |code, body| {
        if code == opcode::WRITE {
            body[32..36].copy_from_slice(&open_flag::WRONLY.to_le_bytes());
        }
    };
    let swaps_holes_and_data: Fault = |code, body| {
        if code == opcode::LSEEK {
            body[16] ^= (whence::DATA ^ whence::HOLE) as u8;
        }
    };
    let ignores_rename_flags: Fault = |code, body| {
        if code == opcode::RENAME2 {
            body[8] = 0;
        }
    };
    for (fault, name) in
        [(forgets_to_append, "append:"), (swaps_holes_and_data, "holes:"), (ignores_rename_flags, "rename:")]
    {
        let [operations, containment] = failures(|_| (), fault);
        assert!(operations.unwrap().starts_with(name) && containment.is_none(), "{name}");
    }
}

#[test]
fn a_read_only_share_that_takes_writes_is_noticed() {
    let [operations, containment] = failures(|shares| shares[1].read_only = false, |_, _| ());
    assert!(operations.is_none() && containment.unwrap().starts_with("read-only share:"));
}
