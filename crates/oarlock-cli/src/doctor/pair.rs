//! Measuring one link. The lower rank sends and times, and the higher one echoes.
//!
//! The best time counts: a busy machine makes a link look slower, and never faster.

use std::time::{Duration, Instant};

use oarlock::{Communicator, ErrorKind, raw};
use serde::{Deserialize, Serialize};

use super::report::{Link, first_line};
use super::rounds::Pair;

/// How long a pair may stall. Longer than a link takes to fail, as that gives the better reason.
const SILENCE_LIMIT: Duration = Duration::from_secs(8);

/// A message doubles from the first size to the second, while its echo is back within `QUICK`.
const BYTES_MIN: usize = 4 << 10;
const BYTES_MAX: usize = 4 << 20;
const QUICK: Duration = Duration::from_millis(10);

/// A figure is the best of at least this many tries, unless the link takes `OVERTIME` over them.
const TRIES_MIN: usize = 3;
const OVERTIME: Duration = Duration::from_secs(2);

/// Each message starts at another of this many offsets in the pattern, so stale bytes show.
const OFFSETS: usize = 251;

/// In place of a message's length: the measurement is over.
const END: u32 = u32::MAX;
const TAG: u64 = 0;

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Measured(Link),
    Failed(Pair, Fault),
}

/// Ranks in its words are numbered within the pair.
#[derive(Serialize, Deserialize)]
pub enum Fault {
    Unreachable(String),
    Corrupt,
    /// Not the link's fault, such as a death.
    Other(String),
}

/// The memory that a rank measures with.
pub struct Gauge {
    pattern: Vec<u8>,
    echo: Vec<u8>,
}

impl Gauge {
    pub fn new() -> Gauge {
        let scramble = |index: usize| ((index as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8;
        Gauge {
            pattern: (0..BYTES_MAX + OFFSETS).map(scramble).collect(),
            echo: vec![1; BYTES_MAX],
        }
    }

    /// Both ranks call this, and the lower gets the outcome. It takes about `time` on a good link.
    pub fn measure(
        &mut self,
        world: &Communicator,
        ranks: Pair,
        time: Duration,
    ) -> Option<Outcome> {
        // A group of their own, whose failure leaves the world whole. It inherits the timeout.
        world.set_timeout(SILENCE_LIMIT);
        let pair = raw::subgroup(world, &ranks, "doctor");
        if world.rank() == ranks[1] {
            // An error spreads to the lower rank, which reports it.
            let _ = pair.and_then(|pair| self.answer(&pair));
            return None;
        }
        let link = pair.map_err(Fault::from).and_then(|pair| {
            let latency_us = latency_us(&pair, time / 4)?;
            let bytes_per_second = self.bandwidth(&pair, time - time / 4)?;
            pair.send(&[END], 1, TAG)?;
            Ok(Link { ranks, path: raw::transport(&pair), latency_us, bytes_per_second })
        });
        Some(link.map_or_else(|fault| Outcome::Failed(ranks, fault), Outcome::Measured))
    }

    fn answer(&mut self, pair: &Communicator) -> oarlock::Result<()> {
        loop {
            let mut len = [0_u32];
            pair.recv(&mut len, 0, TAG)?;
            let Some(message) = self.echo.get_mut(..len[0] as usize) else { return Ok(()) };
            pair.send(&len, 0, TAG)?;
            if !message.is_empty() {
                pair.recv(message, 0, TAG)?;
                pair.send(message, 0, TAG)?;
            }
        }
    }

    /// Only the last size counts, since a shaped link lets the first few bytes through at once.
    fn bandwidth(&mut self, pair: &Communicator, time: Duration) -> Result<f64, Fault> {
        let (mut bytes, mut tries) = (BYTES_MIN, Tries::new(time));
        for offset in (0..OFFSETS).cycle() {
            let (message, echo) = (&self.pattern[offset..][..bytes], &mut self.echo[..bytes]);
            announce(pair, bytes)?;
            tries.time(|| pair.send(message, 1, TAG).and_then(|()| pair.recv(echo, 1, TAG)))?;
            if message != echo {
                return Err(Fault::Corrupt);
            }
            if tries.best < QUICK && bytes < BYTES_MAX {
                (bytes, tries) = (2 * bytes, Tries::new(time));
            } else if tries.are_enough() {
                break;
            }
        }
        Ok((2.0 * bytes as f64 / tries.best.as_secs_f64()).round())
    }
}

fn latency_us(pair: &Communicator, time: Duration) -> Result<f64, Fault> {
    let mut tries = Tries::new(time);
    while !tries.are_enough() {
        tries.time(|| announce(pair, 0))?;
    }
    Ok(tries.best.as_nanos() as f64 / 2e3)
}

/// Tells the length of the next message, and waits for the word to come back.
fn announce(pair: &Communicator, bytes: usize) -> oarlock::Result<usize> {
    pair.send(&[bytes as u32], 1, TAG)?;
    pair.recv(&mut [0_u32], 1, TAG)
}

struct Tries {
    began_at: Instant,
    time: Duration,
    count: usize,
    best: Duration,
}

impl Tries {
    fn new(time: Duration) -> Tries {
        Tries { began_at: Instant::now(), time, count: 0, best: Duration::MAX }
    }

    fn time(&mut self, trip: impl FnOnce() -> oarlock::Result<usize>) -> oarlock::Result<()> {
        let start = Instant::now();
        trip()?;
        (self.count, self.best) = (self.count + 1, self.best.min(start.elapsed()));
        Ok(())
    }

    fn are_enough(&self) -> bool {
        let time = if self.count < TRIES_MIN { OVERTIME } else { self.time };
        self.count > 0 && self.began_at.elapsed() >= time
    }
}

impl From<oarlock::Error> for Fault {
    fn from(error: oarlock::Error) -> Fault {
        // The words before this name the doctor's own call.
        let why = first_line(&error).rsplit(" failed: ").next().unwrap_or_default().into();
        match error.kind() {
            ErrorKind::LinkFailed => Fault::Unreachable(why),
            ErrorKind::Timeout => {
                Fault::Unreachable(format!("nothing got through for {} s", SILENCE_LIMIT.as_secs()))
            }
            _ => Fault::Other(why),
        }
    }
}
