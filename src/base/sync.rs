//! Locks between threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// It ignores poison, so that one thread's panic does not spread to all that share its lock.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
