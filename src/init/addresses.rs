//! Follows the guest's own IPv4 addresses, such as those of Docker's bridges. A connection to one is not for the host.

use crate::fd::Fd;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use std::io;
use std::net::Ipv4Addr;
use tokio::io::AsyncReadExt;

/// A netlink header, and `struct ifaddrmsg`.
const HEADERS: usize = 16 + 8;

pub struct Addresses(Fd);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Added(Ipv4Addr),
    Removed(Ipv4Addr),
}

impl Addresses {
    pub fn watch() -> io::Result<Self> {
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_IPV4_IFADDR as u32))?;
        Fd::new(socket).map(Self)
    }

    /// Waits for the kernel's next message. `None` if it is lost, or names no local address.
    pub async fn next_change(&mut self) -> Option<Change> {
        let mut message = [0; 512];
        let length = self.0.read(&mut message).await.ok()?;
        change(&message[..length])
    }
}

fn change(message: &[u8]) -> Option<Change> {
    let number = |at: usize| Some(u16::from_ne_bytes(*message.get(at..)?.first_chunk()?));
    let next = |at: &usize| Some(at + usize::from(number(*at)?).max(4).next_multiple_of(4));
    let local = std::iter::successors(Some(HEADERS), next).find(|at| number(at + 2) == Some(libc::IFA_LOCAL))?;
    let octets: [u8; 4] = *message.get(local + 4..)?.first_chunk()?;
    Some(if number(4)? == libc::RTM_NEWADDR { Change::Added(octets.into()) } else { Change::Removed(octets.into()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_local_address_is_taken_from_a_whole_message_only() {
        let attribute = |kind: u16, value| [&8u16.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
        let address = Ipv4Addr::new(10, 0, 0, 1);
        for (kind, expected) in
            [(libc::RTM_NEWADDR, Change::Added(address)), (libc::RTM_DELADDR, Change::Removed(address))]
        {
            let peer = attribute(libc::IFA_ADDRESS, &[10, 0, 0, 2]);
            let own = attribute(libc::IFA_LOCAL, &[10, 0, 0, 1]);
            let message = [&[0; 4][..], &kind.to_ne_bytes(), &[0; HEADERS - 6], &peer, &own].concat();
            assert_eq!(change(&message), Some(expected));
            assert!((0..message.len()).all(|length| change(&message[..length]).is_none()));
        }
    }
}
