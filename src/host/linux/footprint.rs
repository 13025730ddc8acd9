//! Keeps a long-lived process small. The executable is all of sbx, whose start maps far more than is needed afterwards.
#![allow(unsafe_code)]

use libc::{c_int, c_void, dl_phdr_info};

/// To be called before any thread starts. They allocate too little to need a heap each.
pub fn share_one_heap() {
    // SAFETY: it only sets a tunable.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// Unmaps the code and constants of every loaded file. What is still used comes back from the page cache.
pub fn release_start_up_pages() {
    unsafe extern "C" fn each(object: *mut dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, with that many headers.
        let (base, headers) = unsafe {
            ((*object).dlpi_addr, std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into()))
        };
        // SAFETY: it only reads a number that the loader has kept.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0)
        {
            let start = (base + header.p_vaddr) as usize;
            let first = start.next_multiple_of(page);
            let end = (start + header.p_filesz as usize) / page * page;
            // SAFETY: these whole pages were never writable, so they are the file's own, and read the same afterwards.
            unsafe { libc::madvise(first as *mut c_void, end.saturating_sub(first), libc::MADV_DONTNEED) };
        }
        0
    }
    // SAFETY: `each` has the signature that is asked for, and uses no data.
    unsafe { libc::dl_iterate_phdr(Some(each), std::ptr::null_mut()) };
}
