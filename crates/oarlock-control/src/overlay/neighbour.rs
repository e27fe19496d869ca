//! Keeping a neighbour's two connections up, and judging from them whether it is alive.
//!
//! The evidence comes from its kernel, so a rank that is slow or stopped is not suspected. Where
//! a proxy hides that kernel, only the rank's own messages count.

use std::time::{Duration, Instant};

use oarlock_base::{RETURN_LIMIT, Timeouts};

use super::connector::Connector;
use super::positions::positions;
use crate::connections::{CloseReason, ConnectionId, Connections};
use crate::members::{MemberState, MemberTable, Suspicion};
use crate::message::{Body, Message, Purpose};
use crate::path::Path;

/// How long a rank leaves a first dial to its neighbour. Each dials one of their two connections,
/// and so learns whether a proxy takes its dials.
const TURN_DELAY: Duration = Duration::from_millis(100);

/// A message that comes this long after an orderly close shows that the close was not the
/// neighbour's. Until then, a dead one's kernel may be retransmitting.
const LAST_WORDS_LIMIT: Duration = Duration::from_secs(4);

/// How long a neighbour whose firewall refuses connections has to dial this rank itself.
const DIAL_BACK_WAIT: Duration = Duration::from_millis(500);

/// How long a gossip connection that has been silent is still replaced, although it answers again.
/// What it has yet to send waits for the kernel's next retransmission, which may be a minute away.
const REPLACE_LIMIT: Duration = Duration::from_secs(5);

/// The messages that a rank reads this soon after it was stopped may be old, and their sender dead.
const CATCH_UP: Duration = Duration::from_millis(100);

/// The precision of the times that the kernel reports.
const KERNEL_TICK: Duration = Duration::from_millis(10);

const PURPOSES: [Purpose; 2] = [Purpose::Gossip, Purpose::Liveness];

/// The parts of the overlay that a neighbour uses during a tick.
pub(super) struct Context<'a, L> {
    pub(super) sockets: &'a mut L,
    pub(super) connector: &'a mut Connector,
    pub(super) members: &'a mut MemberTable,
    pub(super) timeouts: Timeouts,
    pub(super) awake_since: Instant,
    pub(super) now: Instant,
}

pub(super) struct Neighbour {
    member: usize,
    /// One for each purpose.
    ids: [Option<ConnectionId>; 2],
    paths: [Path; 2],
    dial_from: Instant,
    /// The connection that the neighbour should dial first.
    left_to_it: Option<Purpose>,
    message_at: Instant,
    heard_at: Option<Instant>,
    ping_at: Instant,
    /// When the gossip connection was last found silent.
    stale_at: Option<Instant>,
    /// If so, the neighbour is using these connections, and would announce on them that it is
    /// leaving.
    has_gossiped: bool,
    /// When a direct connection got an orderly close, if none has been made since.
    closed_at: Option<Instant>,
}

impl Neighbour {
    pub(super) fn new(member: usize, dial_from: Instant) -> Neighbour {
        Neighbour {
            member,
            ids: [None; 2],
            paths: [Path::Direct; 2],
            dial_from,
            left_to_it: None,
            message_at: dial_from,
            heard_at: None,
            ping_at: dial_from,
            stale_at: None,
            has_gossiped: false,
            closed_at: None,
        }
    }

    /// A neighbour that begins to dial at the same time as the member `own`.
    pub(super) fn mutual(member: usize, own: usize, now: Instant) -> Neighbour {
        let theirs = if member < own { Purpose::Gossip } else { Purpose::Liveness };
        Neighbour { left_to_it: Some(theirs), ..Neighbour::new(member, now) }
    }

    pub(super) fn gossip_connection(&self) -> Option<ConnectionId> {
        self.ids[0]
    }

    pub(super) fn has_connection(&self, id: ConnectionId) -> bool {
        self.ids.contains(&Some(id))
    }

    pub(super) fn is_connected(&self) -> bool {
        self.ids.iter().all(Option::is_some)
    }

    pub(super) fn is_disconnected(&self) -> bool {
        self.ids.iter().all(Option::is_none)
    }

    /// Takes a connection into use, and returns the one that it replaces.
    pub(super) fn connect(
        &mut self,
        purpose: Purpose,
        id: ConnectionId,
        path: Path,
        now: Instant,
    ) -> Option<ConnectionId> {
        (self.heard_at, self.closed_at) = (Some(now), None);
        if purpose == Purpose::Gossip {
            (self.stale_at, self.message_at, self.has_gossiped) = (None, now, false);
        }
        let index = usize::from(purpose == Purpose::Liveness);
        self.paths[index] = path;
        self.ids[index].replace(id)
    }

    pub(super) fn handle_gossip(&mut self, now: Instant) {
        (self.has_gossiped, self.message_at) = (true, now);
        self.closed_at.take_if(|at| now >= *at + LAST_WORDS_LIMIT);
        if self.paths[0] == Path::Proxied {
            self.heard_at = Some(now);
        }
    }

    pub(super) fn handle_closed(&mut self, id: ConnectionId, reason: &CloseReason, now: Instant) {
        let Some(index) = self.ids.iter().position(|&other| other == Some(id)) else { return };
        self.ids[index] = None;
        if let (CloseReason::Closed, Path::Direct) = (reason, self.paths[index]) {
            self.closed_at.get_or_insert(now);
        }
    }

    /// Dials in place of each connection that is missing or gets no answer, and notes any sign of
    /// life.
    pub(super) fn reconnect(&mut self, it: &mut Context<impl Connections<Message>>) {
        self.ping(it);
        let (suspicion, has_ended) = (it.timeouts.suspicion(), it.members.has_ended(self.member));
        for ((purpose, id), path) in PURPOSES.into_iter().zip(self.ids).zip(self.paths) {
            let (target, is_gossip) = ((self.member, purpose), purpose == Purpose::Gossip);
            let liveness = id.and_then(|id| it.sockets.liveness(id));
            let is_telling = path != Path::Proxied && (is_gossip || it.sockets.sees_keepalives());
            // If no dial of this rank's has ever got through, a proxy may be what accepts them. That
            // is likely if the host fails to answer otherwise, or if they lead nowhere for long.
            let began_at = it.connector.attempts.get(&target).map(|dials| dials.began_at);
            if liveness.is_some_and(|it| it.is_overdue)
                || self.closed_at.is_some() && !has_ended
                || began_at.is_some_and(|at| it.now >= at + 3 * it.timeouts.timeout())
            {
                it.connector.doubt_dials(self.member);
            }
            let pending = it.connector.pending(target).filter_map(|id| it.sockets.liveness(id));
            let silence = pending.chain(liveness.filter(|_| is_telling)).map(|it| it.silence).min();
            self.heard_at = self.heard_at.max(silence.and_then(|ago| it.now.checked_sub(ago)));
            let mut is_healthy =
                liveness.is_some_and(|it| !it.is_overdue || it.silence < suspicion);
            if is_gossip {
                let is_quiet = || it.now >= self.message_at.max(it.awake_since) + suspicion;
                if !is_healthy || path == Path::Proxied && is_quiet() {
                    self.stale_at = Some(it.now);
                }
                is_healthy = self.stale_at.is_none_or(|at| it.now >= at + REPLACE_LIMIT);
            }
            if has_ended || is_healthy && began_at.is_some() {
                it.connector.give_up(target, it.sockets);
            } else if !is_healthy && began_at.is_none() {
                let delay = TURN_DELAY * u32::from(self.left_to_it == Some(purpose));
                it.connector.want(target, it.now.max(self.dial_from + delay));
            }
        }
    }

    /// Where keep-alives can't be observed, gives the neighbour's kernel something to acknowledge.
    /// Through a proxy, the same messages show the neighbour that this rank lives.
    /// The liveness connection must stay empty, so there it shows nothing until it ends.
    fn ping(&mut self, it: &mut Context<impl Connections<Message>>) {
        let is_blind = !it.sockets.sees_keepalives() && !it.connector.is_same_host(self.member);
        if (is_blind || self.paths[0] == Path::Proxied) && it.now >= self.ping_at {
            let nothing = Body::Gossip { items: Vec::new(), states: Vec::new() };
            it.sockets.send(self.gossip_connection(), &Message(nothing));
            self.ping_at = it.now + it.timeouts.probing().ping_period();
        }
    }

    pub(super) fn assess(&self, it: &mut Context<impl Connections<Message>>) {
        let (member, now) = (self.member, it.now);
        let awake_since = it.awake_since;
        let has_passed = |wait, since: Instant| now >= since.max(awake_since) + wait;
        let targets = PURPOSES.map(|purpose| (member, purpose));
        let mut pending = targets.into_iter().flat_map(|target| it.connector.pending(target));
        let is_out_of_touch =
            self.is_disconnected() && !pending.any(|id| it.sockets.liveness(id).is_some());
        let mut attempts = targets.iter().filter_map(|target| it.connector.attempts.get(target));
        let is_refused = is_out_of_touch && attempts.any(|attempt| attempt.dialer.was_refused());
        let refuted_at = it.members.refuted_at(member);
        let last_sign = self.heard_at.max(refuted_at).unwrap_or(self.dial_from).max(self.dial_from);
        let suspected_since = it.members.suspected_since(member);
        let is_fresh =
            |at: &Instant| self.paths[0] != Path::Proxied || *at > awake_since + CATCH_UP;

        if let Some(closed_at) = self.closed_at.filter(|_| is_out_of_touch) {
            if is_refused || has_passed(RETURN_LIMIT, closed_at) {
                let end = if self.has_gossiped { MemberState::Dead } else { MemberState::Ended };
                it.members.raise(member, end, now);
            }
        } else if suspected_since.is_some_and(|since| {
            self.heard_at.filter(is_fresh).is_some_and(|at| at + KERNEL_TICK > since)
        }) {
            it.members.refute(member, now);
        } else if is_refused
            && it.connector.is_same_host(member)
            && it.connector.is_port_free(member, it.sockets)
        {
            it.members.raise(member, MemberState::Ended, now);
        } else if is_refused && !self.has_gossiped && refuted_at < Some(self.dial_from) {
            if has_passed(DIAL_BACK_WAIT, self.dial_from) {
                it.members.suspect(member, Suspicion::Absent, now);
            }
        } else if now >= last_sign + it.timeouts.timeout()
            && suspected_since.is_some_and(|since| has_passed(it.timeouts.confirmation(), since))
        {
            // If it has left along with those that watched it, its notice may have reached nobody.
            let mut watchers =
                positions(member, it.connector.size()).filter_map(|mut it| it.next());
            let may_have_left =
                !self.has_gossiped && watchers.any(|other| it.members.may_have_left(other));
            let suspicion = if may_have_left { Suspicion::Absent } else { Suspicion::Silent };
            it.members.suspect(member, suspicion, now);
        } else if now >= last_sign + it.timeouts.suspicion() {
            it.members.suspect(member, Suspicion::Suspect, now);
        }
    }

    pub(super) fn abandon(self, it: &mut Context<impl Connections<Message>>) {
        self.ids.into_iter().flatten().for_each(|id| it.sockets.reset(id));
        PURPOSES
            .into_iter()
            .for_each(|purpose| it.connector.give_up((self.member, purpose), it.sockets));
    }
}
