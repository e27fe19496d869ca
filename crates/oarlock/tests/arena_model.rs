//! The arena's flags under a model checker, which tries the orders that a weak processor allows.
//!
//! The file that the product uses is compiled here with loom's atomics, and once more with each
//! ordering weakened, to show that the model needs it.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicU64, Ordering};
use loom::thread;

/// Compiles the flags with the given orderings, and the models on top of them.
macro_rules! flags_with {
    ($name:ident, $acquire:ident, $release:ident) => {
        #[allow(dead_code, non_upper_case_globals, clippy::duplicate_mod)]
        #[path = "../src/arena"]
        mod $name {
            use super::*;

            mod atomic {
                pub use loom::sync::atomic::AtomicU64;

                pub fn fence(order: super::Ordering) {
                    if order != super::Ordering::Relaxed {
                        loom::sync::atomic::fence(order);
                    }
                }

                #[allow(non_snake_case)]
                pub mod Ordering {
                    use loom::sync::atomic::Ordering;

                    pub const Acquire: Ordering = Ordering::$acquire;
                    pub const Release: Ordering = Ordering::$release;
                    pub const Relaxed: Ordering = Ordering::Relaxed;
                }
            }

            mod flags;

            /// Each rank fills its slot, publishes, waits for all, and reads theirs. loom fails
            /// the model if a read and a write of a payload are not ordered.
            pub fn rounds(size: usize, rounds: u64) {
                let mut model = loom::model::Builder::new();
                model.preemption_bound = Some(if size == 2 { 4 } else { 1 });
                model.check(move || {
                    let slots: Arc<Vec<Slot>> =
                        Arc::new((0..2 * size).map(|_| Slot::default()).collect());
                    let spawn = |rank| {
                        let slots = Arc::clone(&slots);
                        thread::spawn(move || {
                            (1..=rounds).for_each(|round| take_part(&slots, rank, round))
                        })
                    };
                    let others: Vec<_> = (1..size).map(spawn).collect();
                    (1..=rounds).for_each(|round| take_part(&slots, 0, round));
                    others.into_iter().for_each(|rank| rank.join().unwrap());
                });
            }

            fn take_part(slots: &[Slot], rank: usize, round: u64) {
                let size = slots.len() / 2;
                let head = |rank| flags::Head(&slots[flags::slot(rank, round)].head);
                let payloads = |rank| {
                    [
                        &slots[flags::slot(rank, round)].beside_head,
                        &slots[flags::body(rank, round, size)].body,
                    ]
                };
                let value = |rank| 100 * round + rank as u64;
                payloads(rank).into_iter().for_each(|payload| payload.set(value(rank)));
                head(rank).publish(round, [value(rank); 3]);
                let others = || (0..size).filter(|&other| other != rank);
                for other in others() {
                    while !head(other).holds(round) {
                        thread::yield_now();
                    }
                }
                for other in others() {
                    assert_eq!(payloads(other).map(Payload::get), [value(other); 2]);
                    assert_eq!(head(other).word(2), value(other));
                }
            }

            /// A rank gives up and reuses its buffer while another reads it.
            pub fn abandonment() {
                loom::model(|| {
                    let words = Arc::new([AtomicU64::new(0), AtomicU64::new(1)]);
                    let owner_words = Arc::clone(&words);
                    let owner = thread::spawn(move || {
                        let [flag, buffer] = &*owner_words;
                        flags::Abandoned(flag).set();
                        buffer.store(2, Ordering::Relaxed);
                    });
                    let [flag, buffer] = &*words;
                    let read = buffer.load(Ordering::Relaxed);
                    assert!(flags::Abandoned(flag).is_set() || read == 1, "took a reused buffer");
                    owner.join().unwrap();
                });
            }
        }
    };
}

flags_with!(as_written, Acquire, Release);
flags_with!(without_acquire, Relaxed, Release);
flags_with!(without_release, Acquire, Relaxed);

#[derive(Default)]
struct Slot {
    head: [AtomicU64; 4],
    beside_head: Payload,
    body: Payload,
}

#[derive(Default)]
struct Payload(UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and checks each access against the others.
unsafe impl Sync for Payload {}

impl Payload {
    fn set(&self, value: u64) {
        // SAFETY: as above.
        self.0.with_mut(|cell| unsafe { *cell = value });
    }

    fn get(&self) -> u64 {
        // SAFETY: as above.
        self.0.with(|cell| unsafe { *cell })
    }
}

#[test]
fn two_ranks_reuse_and_swap_their_slots_safely() {
    as_written::rounds(2, 4);
}

#[test]
fn three_ranks_reuse_their_slots_safely() {
    as_written::rounds(3, 3);
}

#[test]
fn a_reader_knows_when_a_buffer_may_have_been_reused() {
    as_written::abandonment();
}

#[test]
#[should_panic = "Causality violation"]
fn rounds_need_their_acquire() {
    without_acquire::rounds(2, 1);
}

#[test]
#[should_panic = "Causality violation"]
fn rounds_need_their_release() {
    without_release::rounds(2, 1);
}

#[test]
#[should_panic = "took a reused buffer"]
fn abandonment_needs_its_acquire() {
    without_acquire::abandonment();
}

#[test]
#[should_panic = "took a reused buffer"]
fn abandonment_needs_its_release() {
    without_release::abandonment();
}
