//! Plain FUSE messages on a socket. Each starts with its length.

use crate::fuse::{InHeader, MAX_MESSAGE};
use crate::server::{Buffers, Server};
use anyhow::{Result, ensure};
use sbx_base::sync::lock;
use std::io::{BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

pub fn serve(server: &Mutex<Server>, mut socket: &UnixStream) -> Result<()> {
    let mut requests = BufReader::with_capacity(16 << 10, socket);
    let mut request = vec![0; MAX_MESSAGE];
    let mut reply = vec![0; MAX_MESSAGE];
    let mut serve_one = || -> Result<()> {
        let mut length = [0; 4];
        requests.read_exact(&mut length)?;
        request[..4].copy_from_slice(&length);
        let length = u32::from_le_bytes(length) as usize;
        ensure!((size_of::<InHeader>()..=MAX_MESSAGE).contains(&length), "the guest sent a request of {length} bytes");
        requests.read_exact(&mut request[4..length])?;
        let [given, room] = [&mut request[..length], &mut reply[..]].map(|bytes| Buffers::from_iter([bytes.into()]));
        let length = lock(server).handle_request(given, room);
        Ok(socket.write_all(&reply[..length])?)
    };
    loop {
        let Err(error) = serve_one() else { continue };
        return match error.downcast_ref().map(std::io::Error::kind) {
            Some(ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(()),
            _ => Err(error),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuse::{AttrOut, OutHeader, ROOT, opcode};
    use crate::server::test_client::TestClient;
    use zerocopy::IntoBytes;

    /// What the server does with these bytes, and all that it replies.
    fn exchange(sent: &[u8]) -> (Result<()>, Vec<u8>) {
        let root = tempfile::tempdir().unwrap();
        let server = Mutex::new(TestClient::start(root.path(), "changes", &[]).server);
        let (near, mut far) = UnixStream::pair().unwrap();
        far.write_all(sent).and_then(|()| far.shutdown(std::net::Shutdown::Write)).unwrap();
        let outcome = serve(&server, &near);
        drop(near);
        let mut replies = Vec::new();
        far.read_to_end(&mut replies).unwrap();
        (outcome, replies)
    }

    fn header(length: usize, opcode: u32) -> InHeader {
        InHeader { length: length as u32, opcode, node: ROOT, ..InHeader::default() }
    }

    #[test]
    fn each_request_but_a_forget_gets_one_reply() {
        let forget = [header(48, opcode::FORGET).as_bytes(), 1u64.as_bytes()].concat();
        let (outcome, replies) = exchange(&[&forget, header(40, opcode::GETATTR).as_bytes()].concat());
        outcome.unwrap();
        assert_eq!(replies.len(), size_of::<OutHeader>() + size_of::<AttrOut>());
    }

    #[test]
    fn a_length_out_of_range_ends_the_server() {
        for length in [0, 39, MAX_MESSAGE + 1, u32::MAX as usize] {
            let (outcome, replies) = exchange(header(length, opcode::GETATTR).as_bytes());
            assert_eq!(
                (outcome.unwrap_err().to_string(), replies),
                (format!("the guest sent a request of {length} bytes"), vec![])
            );
        }
    }
}
