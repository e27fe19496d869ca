//! A server's ends of its clients' heartbeat connections, and what they show.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use oarlock_control::{CloseReason, ConnectionId, Connections, Ends, Event, Path};

use super::opening::StreamMessage;

const CHECK_PERIOD: Duration = Duration::from_millis(250);

/// Where keep-alives can't be observed, how long beats may be missing before the server probes.
const PROBE_DELAY: Duration = Duration::from_secs(1);

/// A server that has not run for this long was stopped, and can't blame its clients for the silence.
const OVERSLEPT: Duration = Duration::from_secs(1);

/// What a heartbeat connection shows of its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// It runs.
    Beat,
    /// Its own kernel has closed the connection, as when its process ends.
    Closed,
    /// The connection has ended in a way that proves nothing.
    Broken,
    /// Its kernel has stopped answering. Behind a proxy, its beats have stopped coming.
    Silent,
}

/// Watches the heartbeat connections of one reactor.
pub struct Monitor {
    watched: HashMap<ConnectionId, Watched>,
    silence_max: Duration,
    checked_at: Instant,
}

struct Watched {
    client: u64,
    path: Path,
    beat_at: Instant,
}

impl Monitor {
    /// A client is [`Sign::Silent`] after `silence_max`.
    pub fn new(silence_max: Duration) -> Monitor {
        Monitor { watched: HashMap::new(), silence_max, checked_at: Instant::now() }
    }

    /// Takes any event but the opening of a stream. Returns a client, and what the event shows.
    pub fn handle(
        &mut self,
        event: Event<StreamMessage>,
        sockets: &mut impl Connections<StreamMessage>,
    ) -> Option<(u64, Sign)> {
        match event {
            Event::Message(id, message) => {
                if let StreamMessage::Heartbeat { client, ends } = message {
                    let path = Path::of_marked(Ends::of(id, sockets), ends);
                    self.watched.insert(id, Watched { client, path, beat_at: Instant::now() });
                    sockets.admit(id);
                }
                let watched = self.watched.get_mut(&id)?;
                watched.beat_at = Instant::now();
                // On any other path the client must have nothing to read, so that its end is clean.
                if watched.path == Path::Proxied {
                    sockets.send([id], &StreamMessage::Beat);
                }
                Some((watched.client, Sign::Beat))
            }
            Event::Closed(id, reason) => {
                let Watched { client, path, .. } = self.watched.remove(&id)?;
                let is_proof = matches!((reason, path), (CloseReason::Closed, Path::Direct));
                Some((client, if is_proof { Sign::Closed } else { Sign::Broken }))
            }
            Event::Opened(_) | Event::Ready(_) => None,
        }
    }

    /// Ends the connections that have fallen silent, and returns their clients. Call it often.
    pub fn take_silent(&mut self, sockets: &mut impl Connections<StreamMessage>) -> Vec<u64> {
        let now = Instant::now();
        if now - self.checked_at < CHECK_PERIOD {
            return Vec::new();
        } else if now - std::mem::replace(&mut self.checked_at, now) >= OVERSLEPT {
            self.watched.values_mut().for_each(|it| it.beat_at = now);
        }
        if !sockets.sees_keepalives() {
            let quiet = self.watched.iter().filter(|(_, it)| now - it.beat_at >= PROBE_DELAY);
            sockets.send(quiet.map(|(id, _)| *id), &StreamMessage::Probe);
        }
        let silence_max = self.silence_max;
        let is_silent = |id: &ConnectionId, it: &mut Watched| {
            now - it.beat_at >= silence_max
                && (it.path == Path::Proxied
                    || sockets.liveness(*id).is_some_and(|it| it.silence >= silence_max))
        };
        let silent = Vec::from_iter(self.watched.extract_if(is_silent));
        silent.iter().for_each(|(id, _)| sockets.reset(*id));
        silent.into_iter().map(|(_, it)| it.client).collect()
    }
}
