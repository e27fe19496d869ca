//! Staying awake through a short wait.
//!
//! Waking a thread takes tens of microseconds, and milliseconds if its virtual core has gone idle on
//! a busy host. A thread that only yields is there at once.

use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

/// How many more of this process's threads may stay awake. More than its cores would only take time
/// from those that have work.
static PLACES: LazyLock<AtomicUsize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from).into());

/// One wait. It begins with the first call.
#[derive(Default)]
pub struct Wakefulness {
    began_at: Option<Instant>,
    place: Option<Place>,
}

struct Place;

impl Wakefulness {
    /// Yields, unless the wait has lasted for `limit`. Returns false if the thread should sleep.
    pub fn yield_within(&mut self, limit: Duration) -> bool {
        let began_at = *self.began_at.get_or_insert_with(|| {
            let taken = PLACES.fetch_update(Relaxed, Relaxed, |places| places.checked_sub(1));
            self.place = taken.ok().map(|_| Place);
            Instant::now()
        });
        self.place.take_if(|_| began_at.elapsed() >= limit);
        self.place.as_ref().inspect(|_| thread::yield_now()).is_some()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        PLACES.fetch_add(1, Relaxed);
    }
}
