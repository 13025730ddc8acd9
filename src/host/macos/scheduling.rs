//! Tells the scheduler what a thread is for.
#![allow(unsafe_code)]

/// For a thread that carries keys. When it wakes, it need not wait for a busy thread.
pub fn prefer_low_latency() {
    // SAFETY: it takes only numbers. If it is refused, the thread is scheduled as before.
    unsafe { libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_USER_INTERACTIVE, 0) };
}
