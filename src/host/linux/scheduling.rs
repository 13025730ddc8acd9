//! Tells the scheduler what a thread is for.
#![allow(unsafe_code)]

/// The shortest that Linux allows.
const SHORT_SLICE_NANOS: u64 = 100_000;

/// The first version of `struct sched_attr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    size: u32,
    policy: u32,
    flags: u64,
    nice: i32,
    priority: u32,
    runtime: u64,
    deadline: u64,
    period: u64,
}

/// For a thread that carries keys. When it wakes, it need not wait for a busy thread's time slice to end.
///
/// It gets no larger share of the CPU, and the threads and processes that it starts inherit nothing. Linux before 6.12 ignores it.
pub fn prefer_low_latency() {
    let size = size_of::<Attributes>() as u32;
    let mut attributes = Attributes::default();
    // SAFETY: the kernel writes at most `size` bytes, and any bytes are valid there.
    let is_known = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) } == 0;
    // A policy or a raised priority that the user chose must still be inherited.
    if is_known && attributes.policy == libc::SCHED_OTHER as u32 && attributes.nice >= 0 {
        let flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
        let attributes = Attributes { size, flags, runtime: SHORT_SLICE_NANOS, ..attributes };
        // SAFETY: the kernel only reads it. If it refuses, the thread is scheduled as before.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
}
