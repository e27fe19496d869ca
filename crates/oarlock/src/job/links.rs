//! This rank's links, which open on first use and serve all groups.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use oarlock_link::{Host, Link, Topics, Wire};

use crate::lock;
use crate::wait::Look;

/// What all peers together may send before it is asked for, and the bounds on each one's part.
const WINDOWS_BYTES: usize = 8 << 20;
const WINDOW_BYTES_MIN: usize = 16 << 10;

pub(crate) struct Links {
    host: Arc<Host>,
    peers: Box<[Peer]>,
}

#[derive(Default)]
struct Peer {
    link: OnceLock<Box<Mutex<Link>>>,
    is_opening: AtomicBool,
}

impl Links {
    pub(crate) fn new(host: Host, size: usize) -> Links {
        Links { host: Arc::new(host), peers: (0..size).map(|_| Peer::default()).collect() }
    }

    pub(crate) fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub(crate) fn link(&self, peer: usize) -> MutexGuard<'_, Link> {
        let window = || (WINDOWS_BYTES / self.peers.len()).max(WINDOW_BYTES_MIN);
        lock(self.peers[peer].link.get_or_init(|| Box::new(Mutex::new(Link::new(peer, window())))))
    }

    pub(crate) fn existing(&self, peer: usize) -> Option<MutexGuard<'_, Link>> {
        self.peers[peer].link.get().map(|link| lock(link))
    }

    /// Whether it falls to the caller to open a link.
    pub(super) fn claim_opening(&self, peer: usize) -> bool {
        let is_opening = &self.peers[peer].is_opening;
        !is_opening.load(Relaxed) && !is_opening.swap(true, Relaxed)
    }

    pub(super) fn open_pipes(&self, peer: usize, seat: usize) {
        self.connect(peer, Wire::shared(&self.host, seat));
    }

    pub(crate) fn connect(&self, peer: usize, wire: io::Result<Wire>) {
        self.peers[peer].is_opening.store(true, Relaxed);
        self.link(peer).connect(wire);
        self.host.doorbell().ring(Topics::LINK);
    }

    /// Moves some bytes, and returns whether any moved.
    pub(crate) fn pump(&self, peer: usize, look: Look) -> bool {
        if look == Look::Thorough {
            self.host.doorbell().arm(Topics::LINK);
        }
        let mut link = self.link(peer);
        let has_moved = link.pump();
        if has_moved {
            // They may have been another thread's.
            self.host.doorbell().ring(Topics::LINK);
        } else if look == Look::Thorough {
            link.watch();
        }
        has_moved
    }

    /// Wakes the threads that sleep on a link. If its peer is leaving, reads all that has come.
    pub(crate) fn handle_ready(&self, peer: usize, is_leaving: bool) {
        if let Some(mut link) = self.existing(peer) {
            // It writes too, or a socket with room for a waiting frame would be reported for ever.
            while is_leaving && (link.drain() | link.pump()) {}
            link.unwatch();
            if is_leaving {
                link.watch();
            }
        }
        self.host.doorbell().ring(Topics::LINK);
    }

    pub(super) fn is_delivering(&self) -> bool {
        self.all().any(|link| link.is_delivering())
    }

    pub(super) fn disconnect(&self) {
        self.all().for_each(|mut link| link.disconnect());
    }

    fn all(&self) -> impl Iterator<Item = MutexGuard<'_, Link>> {
        (0..self.peers.len()).filter_map(|peer| self.existing(peer))
    }
}
