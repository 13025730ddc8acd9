//! Hears of each `exec` from the kernel's process connector, before the new program has run.
//!
//! Each CPU has a real-time thread that is pinned to it, and gets only its events. So that thread preempts the process
//! as it leaves the kernel, and finds it in `/proc` even if it would end at once. No process ever waits for a reply.
#![allow(unsafe_code)]

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, bind, send, socket_with};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

// From linux/connector.h and linux/cn_proc.h.
const CN_IDX_PROC: u32 = 1;
const CN_VAL_PROC: u32 = 1;
const PROC_CN_MCAST_LISTEN: u32 = 1;
const PROC_EVENT_EXEC: u32 = 2;
/// After a netlink header and `struct cn_msg` come the event's kind, its CPU, its time and its process.
const CPU_OFFSET: u32 = 16 + 20 + 4;
const PID_OFFSET: usize = 16 + 20 + 16;

/// Calls `handle` with the id of each process that starts a program. That holds up its CPU, so it must be quick.
pub fn watch(handle: impl Fn(u32) + Send + Sync + 'static) -> io::Result<()> {
    let handle = Arc::new(handle);
    let online = sched_getaffinity(None)?;
    for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| online.is_set(*cpu)) {
        let events = subscribe(cpu as u32)?;
        let handle = handle.clone();
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = run_first_on(cpu) {
                tracing::warn!("short commands may be missed: {error}");
            }
            let mut event = [0; 128];
            loop {
                // The only errors say that events were dropped, or that a signal came.
                let Ok(length) = rustix::io::read(&events, &mut event) else { continue };
                if let Some(pid) = event[..length].get(PID_OFFSET..).and_then(<[u8]>::first_chunk) {
                    handle(u32::from_ne_bytes(*pid));
                }
            }
        })?;
    }
    Ok(())
}

fn run_first_on(cpu: usize) -> io::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    let priority: libc::c_int = 1;
    // SAFETY: the kernel's `sched_param` is that one number, which it only reads.
    match unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_FIFO, &raw const priority) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn subscribe(cpu: u32) -> io::Result<OwnedFd> {
    let socket =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::CONNECTOR))?;
    keep_only_execs_on(&socket, cpu)?;
    bind(&socket, &SocketAddrNetlink::new(0, CN_IDX_PROC))?;
    let input = [PROC_CN_MCAST_LISTEN, PROC_EVENT_EXEC].map(u32::to_ne_bytes).concat();
    let ids = [CN_IDX_PROC, CN_VAL_PROC, 0, 0].map(u32::to_ne_bytes).concat();
    let body = [&ids[..], &(input.len() as u16).to_ne_bytes(), &[0; 2], &input].concat();
    let length = (16 + body.len() as u32).to_ne_bytes();
    let message = [&length[..], &(libc::NLMSG_DONE as u16).to_ne_bytes(), &[0; 10], &body].concat();
    send(&socket, &message, SendFlags::empty())?;
    Ok(socket)
}

/// The subscription has chosen the kind of event already. An acknowledgement of one has no CPU.
fn keep_only_execs_on(socket: &OwnedFd, cpu: u32) -> io::Result<()> {
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, k, jt: 0, jf };
    // A filter loads words as big-endian.
    let mut program = [
        step(BPF_LD | BPF_W | BPF_ABS, CPU_OFFSET, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, cpu.to_be(), 1),
        step(BPF_RET | BPF_K, u32::MAX, 0),
        step(BPF_RET | BPF_K, 0, 0),
    ];
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let (option, size) = ((&raw const filter).cast(), size_of_val(&filter) as libc::socklen_t);
    // SAFETY: the pointer and the size describe `filter`, which points to `program`. Both outlive the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, option, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
