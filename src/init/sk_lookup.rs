//! Steers connections for any foreign address and any port to one listener.
//!
//! A BPF `sk_lookup` program does this with no NAT, no connection tracking and no modules, and
//! leaves the firewall to the guest's own use. The dialled address stays the socket's own.
#![allow(unsafe_code)]

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, listen, socket_with};
use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV6, TcpListener};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// Steering lasts as long as this does.
pub struct Steering {
    _link: OwnedFd,
    spared: OwnedFd,
}

impl Steering {
    /// Has connections to `address` left alone, or steered again.
    pub fn spare(&self, own: Ipv4Addr, is_spared: bool) -> io::Result<()> {
        let (map, key) = (self.spared.as_raw_fd() as u64, own.octets());
        match is_spared {
            true => bpf(MAP_UPDATE_ELEM, &[map, address(&key), address(&key), 0]).map(drop),
            false => bpf(MAP_DELETE_ELEM, &[map, address(&key)]).map(drop),
        }
    }
}

const MOST_SPARED: u32 = 256;

// From linux/bpf.h.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const MAP_DELETE_ELEM: i32 = 3;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_HASH: u32 = 1;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

pub fn catch_all() -> io::Result<(TcpListener, Steering)> {
    let listener = listener()?;
    let map = bpf_fd(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, 4), pair(8, 1)])?;
    let (key, value) = (0u32, listener.as_raw_fd() as u64);
    bpf(MAP_UPDATE_ELEM, &[map.as_raw_fd() as u64, address(&key), address(&value), 0])?;

    let spared = bpf_fd(MAP_CREATE, &[pair(MAP_TYPE_HASH, 4), pair(4, MOST_SPARED)])?;

    let code = program(map.as_raw_fd(), spared.as_raw_fd());
    let mut load = [0; 9];
    load[..3].copy_from_slice(&[
        pair(PROG_TYPE_SK_LOOKUP, code.len() as u32),
        address(&code[..]),
        address(c"Apache-2.0"),
    ]);
    load[8] = pair(0, ATTACH_SK_LOOKUP);
    let program = bpf_fd(PROG_LOAD, &load)?;
    let namespace = File::open("/proc/self/ns/net")?;
    let link = [pair(program.as_raw_fd() as u32, namespace.as_raw_fd() as u32), pair(ATTACH_SK_LOOKUP, 0)];
    Ok((listener.into(), Steering { _link: bpf_fd(LINK_CREATE, &link)?, spared }))
}

fn listener() -> io::Result<OwnedFd> {
    let socket =
        socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    let on: libc::c_int = 1;
    // Lets it answer from addresses that are not its own.
    // SAFETY: the pointer and length describe `on`, which outlives the call.
    if unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, libc::IP_TRANSPARENT, (&raw const on).cast(), 4) }
        < 0
    {
        return Err(io::Error::last_os_error());
    }
    // Any port would do. This one is least likely to be wanted by a program in the guest.
    bind(&socket, &SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, 1, 0, 0))?;
    listen(&socket, 4096)?;
    Ok(socket)
}

/// ```text
/// if protocol != TCP or the destination is 127.0.0.0/8, ::1 or in `spared`: pass
/// assign map[0]
/// ```
fn program(map: i32, spared: i32) -> Vec<u64> {
    // Opcodes, and offsets into `struct bpf_sk_lookup`.
    let (load, copy, set, add, and, store, store_register) = (0x61, 0xbf, 0xb7, 0x07, 0x57, 0x62, 0x63);
    let (if_equal, if_not, if_null, if_found, load_wide, call, exit) = (0x16, 0x56, 0x15, 0x55, 0x18, 0x85, 0x95);
    let (protocol, ipv4, ipv6) = (12, 40, 44);
    let (map_lookup_elem, sk_release, sk_assign) = (1, 86, 124);
    const PASS: i16 = i16::MAX;
    let code: [(u8, u8, u8, i16, i32); _] = [
        (copy, 6, 1, 0, 0),
        (load, 2, 6, protocol, 0),
        (if_not, 2, 0, PASS, libc::IPPROTO_TCP),
        (load, 2, 6, ipv4, 0),
        (store_register, 10, 2, -4, 0),
        (and, 2, 0, 0, 0xff),
        (if_equal, 2, 0, PASS, 127),
        (if_not, 2, 0, 2, 0), // IPv4: skip the IPv6 test
        (load, 2, 6, ipv6, 0),
        (if_equal, 2, 0, PASS, 0), // no routable IPv6 address starts with 32 zero bits
        (copy, 2, 10, 0, 0),
        (add, 2, 0, 0, -4),
        (load_wide, 1, 1, 0, spared),
        (0, 0, 0, 0, 0),
        (call, 0, 0, 0, map_lookup_elem),
        (if_found, 0, 0, PASS, 0),
        (store, 10, 0, -4, 0),
        (copy, 2, 10, 0, 0),
        (add, 2, 0, 0, -4),
        (load_wide, 1, 1, 0, map),
        (0, 0, 0, 0, 0),
        (call, 0, 0, 0, map_lookup_elem),
        (if_null, 0, 0, PASS, 0),
        (copy, 7, 0, 0, 0),
        (copy, 1, 6, 0, 0),
        (copy, 2, 7, 0, 0),
        (set, 3, 0, 0, 0),
        (call, 0, 0, 0, sk_assign),
        (copy, 1, 7, 0, 0),
        (call, 0, 0, 0, sk_release),
        (set, 0, 0, 0, 1), // PASS
        (exit, 0, 0, 0, 0),
    ];
    let encode = |(at, &(op, to, from, offset, value)): (usize, &(u8, u8, u8, i16, i32))| {
        let offset = if offset == PASS { (code.len() - 3 - at) as i16 } else { offset };
        pair(u32::from(op) | u32::from(to | from << 4) << 8 | u32::from(offset as u16) << 16, value as u32)
    };
    code.iter().enumerate().map(encode).collect()
}

/// Two neighbouring 32-bit fields of a little-endian kernel structure.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn address<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

fn bpf(command: i32, attributes: &[u64]) -> io::Result<i32> {
    // SAFETY: for these commands the kernel only reads `attributes` and the values that they
    // point to, all of which the caller keeps alive.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

fn bpf_fd(command: i32, attributes: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor, which nothing else owns.
    bpf(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}
