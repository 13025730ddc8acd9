//! Finds the TCP ports on which programs in a guest listen.

use super::exec_capture::{MAX_TEXT, capture_command};
use crate::model::sandbox::Sandbox;
use crate::rpc::Command;
use anyhow::Result;
use sbx_protocol::Exec;
use std::collections::BTreeSet;

const LISTENING: &str = "0A";
/// Where init catches the guest's connections.
const INIT_PORT: u16 = 1;

fn parse(tables: &str) -> BTreeSet<u16> {
    let port = |line: &str| match Vec::from_iter(line.split_whitespace().take(4))[..] {
        [_, local, _, LISTENING] => u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok(),
        _ => None,
    };
    tables.lines().filter_map(port).filter(|port| *port > INIT_PORT).collect()
}

/// It is the guest's word.
pub fn listening_ports(sandbox: &Sandbox) -> Result<BTreeSet<u16>> {
    let command = ["cat", "/proc/net/tcp", "/proc/net/tcp6"].map(Into::into).into();
    let exec = Exec { command, folder: Some("/".into()), ..Exec::default() };
    Ok(parse(&std::io::read_to_string(capture_command(sandbox, Command::Own(exec), std::io::empty(), MAX_TEXT)?)?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_listeners_of_the_guests_programs_count() {
        let tables = "  sl  local_address rem_address   st\n 0: 0100007F:0BB8 00000000:0000 0A 0\n\
            1: 010012C6:AF9C 020012C6:01BB 01\n 0: 0000:0001 0000:0000 0A\n 1: 0000:0BB8 0000:0000 0A\n 2: x:fffff y 0A";
        assert_eq!(Vec::from_iter(super::parse(tables)), [3000]);
    }
}
