//! The times that follow from the peer timeout.

use std::time::Duration;

use oarlock_sys::socket::Probing;

/// How long a call or a shrink waits before it logs which ranks it is waiting for.
pub const WARNING_DELAY: Duration = Duration::from_secs(30);

/// The silence after which a warning names a host.
pub const SILENCE_WARNING_DELAY: Duration = Duration::from_secs(4);

/// After its kernel has closed a connection, how long a peer that can't be dialed has to come back.
pub const RETURN_LIMIT: Duration = Duration::from_millis(400);

/// Kernels probe in whole seconds, so a shorter timeout would catch healthy hosts.
const TIMEOUT_MIN: Duration = Duration::from_secs(2);
const TIMEOUT_MAX: Duration = Duration::from_secs(1 << 30);

/// How often the kernel asks for a sign of life on a quiet connection. It does not grow with the
/// timeout: warnings and redials begin after the same silence, however long a host is waited for.
const PROBE_PERIOD: Duration = Duration::from_secs(1);

/// The timeouts for detecting a silent host.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    timeout: Duration,
}

impl Timeouts {
    /// From the user's setting.
    pub fn new(peer_timeout: Duration) -> Timeouts {
        Timeouts { timeout: peer_timeout.clamp(TIMEOUT_MIN, TIMEOUT_MAX) }
    }

    /// The silence after which a host is lost.
    pub fn timeout(self) -> Duration {
        self.timeout
    }

    /// The keep-alive settings for sockets.
    pub fn probing(self) -> Probing {
        Probing { period: PROBE_PERIOD, timeout: self.timeout }
    }

    /// The silence after which a host is suspected: it is dialed again, and the other ranks are
    /// asked whether they hear it.
    pub fn suspicion(self) -> Duration {
        PROBE_PERIOD + (self.timeout / 8).min(PROBE_PERIOD / 2)
    }

    /// The least time for which a rank must have run, and suspected a host, to call it lost.
    pub fn confirmation(self) -> Duration {
        (self.timeout / 4).min(2 * PROBE_PERIOD)
    }

    /// How long a link is tried. The rest of the timeout is for agreeing on the cause.
    pub fn link_limit(self) -> Duration {
        self.timeout - (self.timeout / 4).min(PROBE_PERIOD)
    }
}
