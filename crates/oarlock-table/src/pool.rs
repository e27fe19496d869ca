//! The thread pool that shares a large pull or change.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::{iter, mem, panic};

use oarlock_base::wait::SpinBudget;
use oarlock_base::{Result, errors, lock};
use rayon_core::ThreadPoolBuilder;

/// Waking a thread takes longer than working through less than this.
const BYTES_PER_THREAD_MIN: usize = 256 << 10;

/// The default has no thread but the caller's.
#[derive(Default)]
pub struct ThreadPool(Option<rayon_core::ThreadPool>);

impl ThreadPool {
    /// The caller counts as one of the `threads`.
    pub fn new(threads: usize) -> Result<ThreadPool> {
        let name = |index| format!("oarlock-pool-{index}");
        let start = || ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(name).build();
        (threads > 1)
            .then(start)
            .transpose()
            .map(ThreadPool)
            .map_err(errors::could_not("start threads"))
    }

    /// How many threads should share work on this much memory.
    pub fn threads_for(&self, bytes: usize) -> usize {
        let threads = 1 + self.0.as_ref().map_or(0, rayon_core::ThreadPool::current_num_threads);
        (bytes / BYTES_PER_THREAD_MIN).clamp(1, threads)
    }

    /// Runs `work` on all shares, on the caller's thread and up to `threads - 1` free ones.
    pub fn for_each<T>(
        &self,
        threads: usize,
        shares: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        let shares = Mutex::new(shares);
        let take_shares = || iter::from_fn(|| lock(&shares).next()).for_each(&work);
        self.run_with_helpers(threads, &take_shares, take_shares)
    }

    /// Runs `own` on the caller's thread, and meanwhile `help` on up to `threads - 1` free ones.
    pub fn run_with_helpers<T>(
        &self,
        threads: usize,
        help: &(dyn Fn() + Sync),
        own: impl FnOnce() -> T,
    ) -> T {
        let Some(pool) = self.0.as_ref().filter(|_| threads > 1) else { return own() };
        // SAFETY: dropping the guard cancels the task, before `help`'s lifetime ends.
        let help = unsafe { mem::transmute::<&(dyn Fn() + Sync), Help>(help) };
        let guard =
            TaskGuard(Arc::new(Task { help: RwLock::new(Some(help)), has_panicked: false.into() }));
        for task in iter::repeat_n(Arc::clone(&guard.0), threads - 1) {
            pool.spawn(move || task.run());
        }
        let (result, task) = (own(), Arc::clone(&guard.0));
        drop(guard);
        assert!(!task.has_panicked.load(Relaxed), "a thread of the pool panicked");
        result
    }
}

type Help = &'static (dyn Fn() + Sync);

/// Cancels a task when dropped, and waits only for the threads that have begun it. A scope would
/// wait for every thread to wake, which on a busy or virtual machine can take longer than the work.
struct TaskGuard(Arc<Task>);

struct Task {
    /// A thread holds the lock while it helps.
    help: RwLock<Option<Help>>,
    has_panicked: AtomicBool,
}

impl Task {
    fn run(&self) {
        let Ok(help_slot) = self.help.read() else { return };
        if help_slot.is_some_and(|help| panic::catch_unwind(AssertUnwindSafe(help)).is_err()) {
            self.has_panicked.store(true, Relaxed);
        }
    }
}

impl Drop for TaskGuard {
    /// The threads that have begun are nearly done, so it yields before it sleeps.
    fn drop(&mut self) {
        SpinBudget::yield_until(|| self.0.help.try_write().is_ok());
        *self.0.help.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn work_is_done_once_and_waits_for_no_thread_that_is_busy() {
        let (pool, both, sum) = (ThreadPool::new(2).unwrap(), Barrier::new(2), AtomicUsize::new(0));
        let hold_the_thread = || _ = (both.wait(), both.wait());
        pool.run_with_helpers(2, &hold_the_thread, || {
            both.wait();
            pool.for_each(3, [1, 2, 4].into_iter(), |share| _ = sum.fetch_add(share, Relaxed));
            both.wait();
        });
        assert_eq!(sum.into_inner(), 7);
    }
}
