//! The root of the shares, through which init calls the file server and reaches files by their nodes.
#![allow(unsafe_code)]

use sbx_protocol::shares::{Answer, CALL_IOCTL, CALL_SIZE, Call, NodeId};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

static ROOT: OnceLock<(File, u64)> = OnceLock::new();

/// The kernel's `struct file_handle`, as FUSE fills it.
#[repr(C)]
struct FileHandle {
    length: u32,
    kind: i32,
    node_high: u32,
    node_low: u32,
    generation: u32,
}

impl FileHandle {
    fn of(node: NodeId) -> Self {
        const INO64_GEN: i32 = 0x81;
        Self { length: 12, kind: INO64_GEN, node_high: (node >> 32) as u32, node_low: node as u32, generation: 0 }
    }
}

pub(super) fn open(path: &str) -> io::Result<()> {
    let root = File::open(path)?;
    let device = rustix::fs::fstat(&root)?.st_dev;
    ROOT.get_or_init(|| (root, device));
    Ok(())
}

/// `None` until the shares are mounted.
pub fn device_number() -> Option<u64> {
    ROOT.get().map(|(_, device)| *device)
}

pub(super) fn root() -> io::Result<&'static File> {
    ROOT.get().map(|(root, _)| root).ok_or_else(|| io::ErrorKind::NotConnected.into())
}

pub(super) fn checked(result: impl Into<i64>) -> io::Result<i32> {
    match result.into() {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

pub fn call(call: &Call) -> io::Result<Answer> {
    let mut buffer = [b' '; CALL_SIZE];
    serde_json::to_writer(&mut buffer[..], call)?;
    // SAFETY: the command's number says that the call reads and writes this many bytes.
    let length = checked(unsafe { libc::ioctl(root()?.as_raw_fd(), CALL_IOCTL as _, buffer.as_mut_ptr()) })?;
    Ok(serde_json::from_slice(buffer.get(..length as usize).unwrap_or_default())?)
}

/// Of a file on a share.
pub fn node_of(file: impl AsFd) -> io::Result<NodeId> {
    let mut handle = FileHandle::of(0);
    let mut mount = 0;
    let file = file.as_fd().as_raw_fd();
    // SAFETY: the handle says how much room it has, and the call writes to nothing else but `mount`.
    checked(unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            file,
            c"".as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    })?;
    Ok(u64::from(handle.node_high) << 32 | u64::from(handle.node_low))
}

/// Fails if the kernel has no such node. If it has, it takes the node's name to have expired, and forgets a node that
/// is not in use as soon as this is closed.
pub(super) fn open_node(node: NodeId, flags: i32) -> io::Result<OwnedFd> {
    let handle = FileHandle::of(node);
    let root = root()?.as_raw_fd();
    // SAFETY: the call only reads the handle, and returns a new descriptor.
    unsafe {
        let opened =
            checked(libc::syscall(libc::SYS_open_by_handle_at, root, &raw const handle, flags | libc::O_CLOEXEC))?;
        Ok(OwnedFd::from_raw_fd(opened))
    }
}
