//! The threads over which a large pull or change is spread.

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::{Result, error};

/// Less than this takes a thread less time than waking it does.
const BYTES_PER_THREAD_MIN: usize = 256 << 10;

/// The default has no thread but the caller's.
#[derive(Default)]
pub(crate) struct Crew(Option<ThreadPool>);

impl Crew {
    /// The caller counts as one of the `threads`.
    pub(crate) fn new(threads: usize) -> Result<Crew> {
        let name = |index| format!("oarlock-crew-{index}");
        let start = || ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(name).build();
        (threads > 1).then(start).transpose().map(Crew).map_err(error::to("start threads"))
    }

    /// How many threads should share work on this much memory.
    pub(super) fn threads_for(&self, bytes: usize) -> usize {
        let threads = 1 + self.0.as_ref().map_or(0, ThreadPool::current_num_threads);
        (bytes / BYTES_PER_THREAD_MIN).clamp(1, threads)
    }

    /// Returns when `work` has been done on all shares.
    pub(super) fn each<T: Send>(&self, mut shares: Vec<T>, work: impl Fn(T) + Sync) {
        let Some(pool) = self.0.as_ref().filter(|_| shares.len() > 1) else {
            return shares.into_iter().for_each(work);
        };
        let (own, work) = (shares.pop(), &work);
        pool.in_place_scope(|scope| {
            shares.into_iter().for_each(|share| scope.spawn(move |_| work(share)));
            own.into_iter().for_each(work);
        });
    }

    /// Runs `own` on the caller's thread, and meanwhile `help` on as many others as are worth it
    /// for this much memory. `help` must never wait, since a change may need its thread.
    pub(crate) fn beside<T>(
        &self,
        bytes: usize,
        help: impl Fn() + Sync,
        own: impl FnOnce() -> T,
    ) -> T {
        let (Some(pool), threads @ 2..) = (&self.0, self.threads_for(bytes)) else { return own() };
        pool.in_place_scope(|scope| {
            (1..threads).for_each(|_| scope.spawn(|_| help()));
            own()
        })
    }
}
