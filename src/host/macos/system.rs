//! What the kernel tells of the host.
#![allow(unsafe_code)]

use crate::system::Cpu;
use std::ffi::CStr;
use std::io;
use std::ptr::null_mut;

fn sysctl(name: &CStr) -> io::Result<Vec<u8>> {
    let mut value = vec![0; 256];
    let mut length = value.len();
    // SAFETY: it writes at most `length` bytes, and sets nothing.
    if unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &raw mut length, null_mut(), 0) } != 0 {
        return Err(io::Error::last_os_error());
    }
    value.truncate(length);
    Ok(value)
}

fn text(name: &CStr) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&sysctl(name)?).trim_end_matches('\0').into())
}

fn number(name: &CStr) -> Option<u32> {
    Some(u32::from_ne_bytes(*sysctl(name).ok()?.first_chunk()?))
}

pub fn boot_id() -> io::Result<String> {
    text(c"kern.bootsessionuuid")
}

/// Whether Apple's Hypervisor.framework can run guests here. In a virtual machine it mostly cannot.
pub fn has_hypervisor() -> bool {
    number(c"kern.hv_support") == Some(1)
}

/// The most descriptors that a process can have, where that is less than its hard limit says.
pub fn descriptor_ceiling() -> Option<u64> {
    const OPEN_MAX: u32 = 10240;
    Some(number(c"kern.maxfilesperproc").unwrap_or(OPEN_MAX).into())
}

/// The build of macOS is part of it, since that decides which of the chip's features a guest sees.
pub fn cpu() -> io::Result<Cpu> {
    let identity = format!("{} {}", text(c"machdep.cpu.brand_string")?, text(c"kern.osversion")?);
    Ok(Cpu { identity, flags: Vec::new() })
}
