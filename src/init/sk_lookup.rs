//! Steers connections for any foreign address and any port to one listener.
//!
//! An eBPF `sk_lookup` program does this with no NAT, no connection tracking and no modules, and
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
    exempt: OwnedFd,
}

impl Steering {
    /// Leaves connections to one of the guest's own addresses alone.
    pub fn exempt(&self, own: Ipv4Addr) -> io::Result<()> {
        let key = own.octets();
        bpf(MAP_UPDATE_ELEM, &[self.exempt.as_raw_fd() as u64, address(&key), address(&key), 0]).map(drop)
    }

    /// Undoes [`Self::exempt`].
    pub fn intercept(&self, former: Ipv4Addr) -> io::Result<()> {
        let key = former.octets();
        bpf(MAP_DELETE_ELEM, &[self.exempt.as_raw_fd() as u64, address(&key)]).map(drop)
    }
}

const MAX_EXEMPT: u32 = 256;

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

// Opcodes.
const LOAD: u8 = 0x61;
const LOAD_WIDE: u8 = 0x18;
const STORE: u8 = 0x62;
const STORE_REGISTER: u8 = 0x63;
const COPY: u8 = 0xbf;
const SET: u8 = 0xb7;
const ADD: u8 = 0x07;
const AND: u8 = 0x57;
const IF_EQUAL: u8 = 0x16;
const IF_NOT: u8 = 0x56;
const IF_NULL: u8 = 0x15;
const IF_FOUND: u8 = 0x55;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
// Offsets into `struct bpf_sk_lookup`.
const PROTOCOL: i16 = 12;
const IPV4: i16 = 40;
const IPV6: i16 = 44;
const PORT: i16 = 60;
// The kernel's helper functions.
const MAP_LOOKUP_ELEM: i32 = 1;
const SK_RELEASE: i32 = 86;
const SK_ASSIGN: i32 = 124;
/// In place of a jump's offset: to the last two instructions, which leave the connection alone.
const PASS: i16 = i16::MAX;

/// An opcode, a destination register, a source register, an offset and a value.
type Instruction = (u8, u8, u8, i16, i32);

/// Catches every connection but those to 127.0.0.0/8, ::1 and exempt addresses.
pub fn catch_all() -> io::Result<(TcpListener, Steering)> {
    // Any port would do. This one is least likely to be wanted by a program in the guest.
    let listener = listener(1)?;
    let exempt = bpf_fd(MAP_CREATE, &[pair(MAP_TYPE_HASH, 4), pair(4, MAX_EXEMPT)])?;
    let is_foreign = [
        (LOAD, 2, 6, IPV4, 0),
        (STORE_REGISTER, 10, 2, -4, 0),
        (AND, 2, 0, 0, 0xff),
        (IF_EQUAL, 2, 0, PASS, 127),
        (IF_NOT, 2, 0, 2, 0), // IPv4: skip the IPv6 test
        (LOAD, 2, 6, IPV6, 0),
        (IF_EQUAL, 2, 0, PASS, 0), // no routable IPv6 address starts with 32 zero bits
        (COPY, 2, 10, 0, 0),
        (ADD, 2, 0, 0, -4),
        (LOAD_WIDE, 1, 1, 0, exempt.as_raw_fd()),
        (0, 0, 0, 0, 0),
        (CALL, 0, 0, 0, MAP_LOOKUP_ELEM),
        (IF_FOUND, 0, 0, PASS, 0),
    ];
    let link = steer(&listener, &is_foreign)?;
    Ok((listener.into(), Steering { _link: link, exempt }))
}

/// Catches the connections to one port that [`catch_all`] leaves alone, until the descriptor is closed.
pub fn catch_port(port: u16) -> io::Result<(TcpListener, OwnedFd)> {
    let listener = listener(0)?;
    let link = steer(&listener, &[(LOAD, 2, 6, PORT, 0), (IF_NOT, 2, 0, PASS, port.into())])?;
    Ok((listener.into(), link))
}

/// Returns the link of a program that gives `listener` the TCP connections for which `condition` does not pass.
fn steer(listener: &OwnedFd, condition: &[Instruction]) -> io::Result<OwnedFd> {
    let map = bpf_fd(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, 4), pair(8, 1)])?;
    let key = 0u32;
    let value = listener.as_raw_fd() as u64;
    bpf(MAP_UPDATE_ELEM, &[map.as_raw_fd() as u64, address(&key), address(&value), 0])?;

    let code = program(condition, map.as_raw_fd());
    let mut load = [0; 9];
    load[..3].copy_from_slice(&[
        pair(PROG_TYPE_SK_LOOKUP, code.len() as u32),
        address(&code[..]),
        address(c"Apache-2.0"),
    ]);
    load[8] = pair(0, ATTACH_SK_LOOKUP);
    let program = loop {
        match bpf_fd(PROG_LOAD, &load) {
            // The verifier gives up at any signal, such as that of a child which ends.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            loaded => break loaded?,
        }
    };
    let namespace = File::open("/proc/self/ns/net")?;
    bpf_fd(LINK_CREATE, &[pair(program.as_raw_fd() as u32, namespace.as_raw_fd() as u32), pair(ATTACH_SK_LOOKUP, 0)])
}

fn listener(port: u16) -> io::Result<OwnedFd> {
    let socket =
        socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    let on: libc::c_int = 1;
    // Lets it respond from addresses that are not its own.
    // SAFETY: the pointer and length describe `on`, which outlives the call.
    if unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, libc::IP_TRANSPARENT, (&raw const on).cast(), 4) }
        < 0
    {
        return Err(io::Error::last_os_error());
    }
    // What it accepts has the dialled port, which a server must still be able to bind.
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    bind(&socket, &SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, port, 0, 0))?;
    listen(&socket, 4096)?;
    Ok(socket)
}

/// Register 6 has the connection. One that an earlier program has assigned stays with that.
fn program(condition: &[Instruction], map: i32) -> Vec<u64> {
    let is_tcp = [(COPY, 6, 1, 0, 0), (LOAD, 2, 6, PROTOCOL, 0), (IF_NOT, 2, 0, PASS, libc::IPPROTO_TCP)];
    let assign = [
        (STORE, 10, 0, -4, 0),
        (COPY, 2, 10, 0, 0),
        (ADD, 2, 0, 0, -4),
        (LOAD_WIDE, 1, 1, 0, map),
        (0, 0, 0, 0, 0),
        (CALL, 0, 0, 0, MAP_LOOKUP_ELEM),
        (IF_NULL, 0, 0, PASS, 0),
        (COPY, 7, 0, 0, 0),
        (COPY, 1, 6, 0, 0),
        (COPY, 2, 7, 0, 0),
        (SET, 3, 0, 0, 0),
        (CALL, 0, 0, 0, SK_ASSIGN),
        (COPY, 1, 7, 0, 0),
        (CALL, 0, 0, 0, SK_RELEASE),
        (SET, 0, 0, 0, 1), // PASS
        (EXIT, 0, 0, 0, 0),
    ];
    let code = [&is_tcp[..], condition, &assign].concat();
    let encode = |(at, &(op, to, from, offset, value)): (usize, &Instruction)| {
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
