//! Waking a thread before its next tick.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use oarlock_base::lock;

#[derive(Default)]
pub(crate) struct Signal {
    is_raised: Mutex<bool>,
    raised: Condvar,
}

impl Signal {
    pub fn raise(&self) {
        if !std::mem::replace(&mut *lock(&self.is_raised), true) {
            self.raised.notify_all();
        }
    }

    /// Waits for at most `limit`, and lowers it.
    pub fn wait(&self, limit: Duration) {
        let waited = self.raised.wait_timeout_while(lock(&self.is_raised), limit, |it| !*it);
        *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}
