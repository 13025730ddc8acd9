//! Keeps a long-lived process small.
#![allow(unsafe_code)]

use std::ffi::c_void;

unsafe extern "C" {
    fn malloc_zone_pressure_relief(zone: *mut c_void, goal: usize) -> usize;
}

/// Gives back the heap that the start has freed. Pages of code do not count against a process here.
pub fn release_start_up_pages() {
    // SAFETY: no zone means every zone, and no goal means as much as possible.
    unsafe { malloc_zone_pressure_relief(std::ptr::null_mut(), 0) };
}
