//! Routes TCP for every foreign address to this guest itself. Other protocols have no route,
//! so UDP and ICMP fail at once. In `ip`'s words:
//!
//! ```text
//! ip link set lo up
//! ip address add 198.18.0.1/32 dev lo
//! ip route add local default dev lo table 100     # and with -6
//! ip rule add priority 40000 ipproto tcp table 100    # and with -6
//! ```

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};
use sbx_protocol::GUEST_ADDRESS;
use std::io;
use std::os::fd::OwnedFd;

const LOOPBACK: [u8; 4] = 1u32.to_ne_bytes();
const TABLE: u8 = 100;
/// After the main table, so that a container network's own routes come first.
const PRIORITY: u32 = 40_000;
// From linux/fib_rules.h.
const FR_ACT_TO_TBL: u8 = 1;
const FRA_PRIORITY: u16 = 6;
const FRA_IP_PROTO: u16 = 22;

pub fn install() -> io::Result<()> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    let own = GUEST_ADDRESS.octets();
    request(&socket, libc::RTM_SETLINK, &[[0; 4], LOOPBACK, up, up], &[])?;
    let address = [[libc::AF_INET as u8, 32, 0, libc::RT_SCOPE_UNIVERSE], LOOPBACK];
    request(&socket, libc::RTM_NEWADDR, &address, &[(libc::IFA_LOCAL, &own)])?;
    for (family, source) in [(libc::AF_INET, &own[..]), (libc::AF_INET6, &std::net::Ipv6Addr::LOCALHOST.octets())] {
        let family = [family as u8, 0, 0, 0];
        let route = [family, [TABLE, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL], [0; 4]];
        request(&socket, libc::RTM_NEWROUTE, &route, &[(libc::RTA_OIF, &LOOPBACK), (libc::RTA_PREFSRC, source)])?;
        let rule = [family, [TABLE, 0, 0, FR_ACT_TO_TBL], [0; 4]];
        let only_tcp = [(FRA_PRIORITY, &PRIORITY.to_ne_bytes()[..]), (FRA_IP_PROTO, &[libc::IPPROTO_TCP as u8])];
        request(&socket, libc::RTM_NEWRULE, &rule, &only_tcp)?;
    }
    Ok(())
}

fn request(socket: &OwnedFd, kind: u16, header: &[[u8; 4]], attributes: &[(u16, &[u8])]) -> io::Result<()> {
    let mut body = header.concat();
    for (kind, value) in attributes {
        body.extend([&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), *value].concat());
        body.resize(body.len().next_multiple_of(4), 0);
    }
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let length = (16 + body.len() as u32).to_ne_bytes();
    send(
        socket,
        &[&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat(),
        SendFlags::empty(),
    )?;
    let mut reply = [0; 512];
    recv(socket, &mut reply, RecvFlags::empty())?;
    match i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
