//! Sleeping on a word that may be shared with other processes.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps while `word` holds `expected`, for at most `limit`. It may return early for no reason.
pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let limit = Timespec::try_from(limit).ok();
    // A changed word, a signal and the limit all mean "look again".
    let _ = futex::wait(word, Flags::empty(), expected, limit.as_ref());
}

/// Wakes every thread that sleeps on `word`.
pub fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}
