//! The control lines, on which news floods to every rank.
//!
//! A rank's *neighbours* are the ranks 1, 2, 4... places before and after it. A line that closes
//! with no word of leaving means that its process has ended. As ranks depart, each keeps a line to
//! the nearest one left on either side, so the rest stay connected.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oarlock_link::{Event, Hangup, LineId, Switchboard, Topics};

use super::dialer::{Dialer, Goal, Message, Purpose};
use super::news::{Ledger, News, Notice};
use super::{Order, Unreached};
use crate::job::Links;
use crate::lock;

/// How long a host's kernel may be silent before its ranks are lost.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// At the end of a job all ranks leave at about the same time, and need no new lines.
const REPAIR_DELAY: Duration = Duration::from_millis(50);

/// When a rank that can't get through asks its peer to dial, and when it gives up.
const CALL_ME_DELAY: Duration = Duration::from_millis(500);
const DIAL_LIMIT: Duration = Duration::from_secs(3);

/// How long stopping waits for the last news to be delivered.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

const DIED: &str = "died, or exited without closing the communicator";

pub(super) struct Overlay {
    rank: usize,
    size: usize,
    switchboard: Switchboard<Message>,
    dialer: Dialer,
    lines: HashMap<LineId, usize>,
    /// Lines on which news has come. A rank that leaves says so only on those that it has in use.
    in_use: HashSet<LineId>,
    ledger: Arc<Mutex<Ledger>>,
    links: Arc<Links>,
    unreached: Arc<Mutex<Unreached>>,
    notices_made: u64,
    is_settled: bool,
    is_leaving: bool,
}

impl Overlay {
    pub(super) fn new(
        rank: usize,
        switchboard: Switchboard<Message>,
        addresses: Vec<Vec<SocketAddr>>,
        ledger: Arc<Mutex<Ledger>>,
        links: Arc<Links>,
    ) -> Overlay {
        let (size, now) = (addresses.len(), Instant::now());
        let mut dialer = Dialer::new(rank, addresses);
        for distance in (0..).map(|power| 1 << power).take_while(|distance| 2 * distance <= size) {
            for neighbour in [(rank + distance) % size, (rank + size - distance) % size] {
                dialer.want((neighbour, Purpose::Control), now);
            }
        }
        let overlay = Overlay {
            rank,
            size,
            switchboard,
            dialer,
            lines: HashMap::new(),
            in_use: HashSet::new(),
            ledger,
            links,
            unreached: Arc::default(),
            notices_made: 0,
            is_settled: false,
            is_leaving: false,
        };
        overlay.publish_unreached();
        overlay
    }

    pub(super) fn unreached(&self) -> Arc<Mutex<Unreached>> {
        Arc::clone(&self.unreached)
    }

    pub(super) fn serve(mut self, orders: &Receiver<Order>) {
        loop {
            for order in orders.try_iter() {
                match order {
                    Order::Announce(news) => self.announce(news),
                    Order::Connect(peer) => self.dialer.want((peer, Purpose::Data), Instant::now()),
                    Order::Settle => self.is_settled = true,
                    Order::Stop => return self.flush(),
                }
            }
            let now = Instant::now();
            self.review_attempts(now);
            let next_dial = self.dialer.dial(now, &mut self.switchboard);
            let limit = next_dial.map_or(CALL_ME_DELAY, |due_at| due_at - now).min(CALL_ME_DELAY);
            let limit = (!self.dialer.attempts.is_empty()).then_some(limit);
            if let Some(event) = self.switchboard.next(limit) {
                self.handle(event);
            }
        }
    }

    fn flush(&mut self) {
        let deadline = Instant::now() + FLUSH_LIMIT;
        while !self.switchboard.is_flushed() && Instant::now() < deadline {
            self.switchboard.next(Some(Duration::from_millis(1)));
        }
    }

    fn handle(&mut self, event: Event<Message>) {
        match event {
            Event::Opened(line) => self.dialer.handle_opened(line, &mut self.switchboard),
            Event::Message(line, Message::Notices(notices)) if self.lines.contains_key(&line) => {
                self.in_use.insert(line);
                self.spread(notices, Some(line));
            }
            Event::Message(line, message) => {
                if let Some(goal) =
                    self.dialer.handle_message(line, &message, &mut self.switchboard)
                {
                    self.put_to_use(line, goal);
                }
            }
            Event::Closed(line, hangup) => match self.lines.remove(&line) {
                Some(member) => self.announce_loss(member, line, &hangup),
                None => self.dialer.handle_closed(line, hangup, Instant::now()),
            },
            Event::Ready(peer) => self.links.handle_ready(peer, self.has_departed(peer)),
        }
    }

    fn put_to_use(&mut self, line: LineId, (peer, purpose): Goal) {
        match purpose {
            Purpose::Control => {
                self.lines.insert(line, peer);
                self.switchboard.end_after_silence(line, SILENCE_LIMIT);
                self.switchboard.send([line], &Message::Notices(lock(&self.ledger).recent()));
            }
            Purpose::Data => {
                self.links.connect(peer, self.switchboard.make_wire(line, peer));
                self.links.handle_ready(peer, self.has_departed(peer));
            }
        }
    }

    fn announce_loss(&mut self, member: usize, line: LineId, hangup: &Hangup) {
        let cause =
            if hangup.is_by_peer() { DIED.into() } else { format!("is out of reach: {hangup}") };
        let was_in_use = self.in_use.remove(&line);
        let news = if was_in_use { News::Lost { member, cause } } else { News::Absent { member } };
        if !self.has_departed(member) && !self.is_leaving {
            self.announce(news);
        }
    }

    fn announce(&mut self, news: News) {
        self.is_leaving |= matches!(news, News::Gone);
        self.notices_made += 1;
        self.spread(vec![Notice { origin: self.rank, serial: self.notices_made - 1, news }], None);
    }

    /// Acts on the notices that are new, and passes them on.
    fn spread(&mut self, mut notices: Vec<Notice>, source: Option<LineId>) {
        let mut ledger = lock(&self.ledger);
        notices.retain(|notice| ledger.record(notice, source.is_none()));
        drop(ledger);
        if notices.is_empty() {
            return;
        }
        let others = self.lines.keys().copied().filter(|&line| Some(line) != source);
        self.switchboard.send(others, &Message::Notices(notices.clone()));
        self.links.host().doorbell().ring(Topics::LOCAL);
        for Notice { origin, news, .. } in notices {
            match news {
                News::Gone => self.handle_departure(origin),
                News::Lost { member, .. } | News::Absent { member } => {
                    self.handle_departure(member)
                }
                News::CallMe { member } if member == self.rank => {
                    self.dialer.want((origin, Purpose::Data), Instant::now());
                }
                _ => {}
            }
        }
    }

    fn handle_departure(&mut self, member: usize) {
        if member == self.rank {
            return;
        }
        // A data line may be on its way with a leaver's last message, so that attempt goes on.
        self.dialer.give_up((member, Purpose::Control), &mut self.switchboard);
        self.links.handle_ready(member, true);
        let (rank, size) = (self.rank, self.size);
        let remains = |other: &usize| !self.has_departed(*other);
        let after = (1..size).map(|distance| (rank + distance) % size).find(remains);
        let before = (1..size).map(|distance| (rank + size - distance) % size).find(remains);
        for nearest in [after, before].into_iter().flatten().filter(|_| !self.is_leaving) {
            self.dialer.want((nearest, Purpose::Control), Instant::now() + REPAIR_DELAY);
        }
    }

    /// Asks for a call back, or gives up, where dialing has gone on for long.
    fn review_attempts(&mut self, now: Instant) {
        if !self.is_settled {
            return self.publish_unreached();
        }
        let (mut news, mut hopeless) = (Vec::new(), Vec::new());
        for (&(member, purpose), attempt) in &mut self.dialer.attempts {
            let age = now.saturating_duration_since(attempt.began_at);
            match purpose {
                Purpose::Control if age >= CALL_ME_DELAY && attempt.was_refused() => {
                    news.push(News::Absent { member });
                }
                Purpose::Data if age >= CALL_ME_DELAY && !attempt.has_asked_for_call => {
                    attempt.has_asked_for_call = true;
                    news.push(News::CallMe { member });
                }
                Purpose::Data if age >= DIAL_LIMIT && attempt.is_failing() => {
                    hopeless.push((member, attempt.describe()));
                }
                _ => {}
            }
        }
        news.into_iter().for_each(|news| self.announce(news));
        for (peer, outcomes) in hopeless {
            self.dialer.give_up((peer, Purpose::Data), &mut self.switchboard);
            self.links
                .connect(peer, Err(io::Error::other(format!("could not connect to {outcomes}"))));
        }
    }

    fn publish_unreached(&self) {
        let attempts = self.dialer.attempts.iter().filter(|(goal, _)| goal.1 == Purpose::Control);
        *lock(&self.unreached) =
            attempts.map(|(goal, attempt)| (goal.0, attempt.describe())).collect();
    }

    fn has_departed(&self, member: usize) -> bool {
        lock(&self.ledger).has_departed(member)
    }
}
