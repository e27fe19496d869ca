//! Telling whether a connection reaches the other rank's own kernel.
//!
//! A proxy answers probes in a rank's place, and closes connections as a rank's death does. So the
//! two ends compare what they see. Most proxies change an address or a port. One that keeps both
//! still makes a connection of its own, which lacks the mark that the dialer set.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::connections::{ConnectionId, Connections};

/// A connection, as one of its ends sees it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ends {
    own: SocketAddr,
    other: SocketAddr,
    is_marked: Option<bool>,
}

/// What lies between a connection's ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Nothing. An orderly close means that the other process has ended.
    Direct,
    /// NAT. The other rank's kernel answers the probes, but a close proves nothing.
    Translated,
    /// A proxy, or something unknown. Only the other rank's messages show that it lives.
    Proxied,
}

impl Ends {
    /// `None` unless the connection is established.
    pub fn of<M>(id: ConnectionId, sockets: &impl Connections<M>) -> Option<Ends> {
        let (own, other) = sockets.endpoints(id)?;
        Some(Ends { own, other, is_marked: sockets.is_marked(id) })
    }

    /// Whether the other end seems to be on this host.
    pub fn is_local(self) -> bool {
        self.other.ip().is_loopback() || self.own.ip() == self.other.ip()
    }
}

impl Path {
    /// As [`between`](Self::between), for a connection that was dialed with the mark. If neither
    /// end sees it, something has replaced it.
    pub fn of_marked(ours: Option<Ends>, theirs: Option<Ends>) -> Path {
        let marks = [ours, theirs].map(|ends| ends?.is_marked);
        if marks == [Some(false); 2] { Path::Proxied } else { Path::between(ours, theirs) }
    }

    /// Compares what the two ends see.
    pub fn between(ours: Option<Ends>, theirs: Option<Ends>) -> Path {
        let Some((ours, theirs)) = ours.zip(theirs) else { return Path::Proxied };
        let is_mirrored = (ours.own, ours.other) == (theirs.other, theirs.own);
        match ours.is_marked.zip(theirs.is_marked) {
            Some((true, false) | (false, true)) => Path::Proxied,
            _ if is_mirrored => Path::Direct,
            Some((true, true)) => Path::Translated,
            _ => Path::Proxied,
        }
    }
}
