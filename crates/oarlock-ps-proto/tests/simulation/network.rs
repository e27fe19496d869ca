//! The clock, the events that are due, and connections that delay but keep their order.

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oarlock_ps_proto::{Hello, Reply, Request, Welcome};
use oarlock_table::Payload;

/// How often servers and clients look at the clock.
pub const TICK: Duration = Duration::from_millis(500);

/// The longest that a message takes.
pub const DELAY_MAX: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    Server(usize),
    Trainer(usize),
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "most are messages, and all wait in boxes")]
pub enum Event {
    Start,
    Tick,
    /// A server's sync has ended.
    Synced,
    /// A trainer has computed its next step, or has waited after an error.
    Wake,
    /// A trainer dials this server, unless it is connected.
    Dial(usize),
    /// It has come on this connection.
    Message(usize, Message),
}

#[derive(Debug)]
pub enum Message {
    Hello(Hello),
    Request(Request, Arc<Payload>),
    Beat,
    Welcome(Welcome),
    /// With whether each key was found.
    Reply(Reply, Vec<bool>),
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The peer's kernel has closed it.
    Close,
    Break,
    Silence,
}

struct Connection {
    /// The trainer and the server.
    ends: [Node; 2],
    /// When the last message reaches each.
    arrivals: [Instant; 2],
    is_cut: bool,
}

pub struct Network {
    pub now: Instant,
    pub rng: fastrand::Rng,
    pub delay_max_us: u64,
    /// Until when each node stands still.
    pub stalls: BTreeMap<Node, Instant>,
    /// Until when no dial gets from a trainer to a server.
    pub outages: BTreeMap<[Node; 2], Instant>,
    start: Instant,
    is_traced: bool,
    events: BTreeMap<(Instant, u64), (Node, Box<Event>)>,
    last_event: u64,
    connections: Vec<Connection>,
}

impl Network {
    pub fn new(mut rng: fastrand::Rng, is_traced: bool) -> Network {
        let (now, delay_max_us) = (Instant::now(), [200, 5_000, 40_000][rng.usize(..3)]);
        let (stalls, outages, events, last_event, connections) = Default::default();
        Network {
            now,
            rng,
            delay_max_us,
            stalls,
            outages,
            start: now,
            is_traced,
            events,
            last_event,
            connections,
        }
    }

    pub fn trace(&self, what: Arguments) {
        if self.is_traced {
            println!("{:9.4} {what}", (self.now - self.start).as_secs_f64());
        }
    }

    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.rng.u64(range.start * 1000..range.end * 1000))
    }

    pub fn schedule(&mut self, node: Node, delay: Duration, event: Event) {
        self.last_event += 1;
        self.events.insert((self.now + delay, self.last_event), (node, event.into()));
    }

    /// Forgets the timers of a process that has ended.
    pub fn cancel_timers(&mut self, node: Node) {
        self.events.retain(|_, it| it.0 != node || matches!(*it.1, Event::Message(..)));
        self.stalls.remove(&node);
    }

    /// Moves the clock to the next event.
    pub fn next(&mut self) -> (Node, Event) {
        loop {
            let ((at, order), (node, event)) = self.events.pop_first().expect("ticks go on");
            if let Some(&until) = self.stalls.get(&node).filter(|until| at < **until) {
                self.events.insert((until, order), (node, event));
                continue;
            }
            self.now = at;
            if !matches!(*event, Event::Tick) {
                self.trace(format_args!("{node:?} {event:?}"));
            }
            return (node, *event);
        }
    }

    /// `None` during an outage.
    pub fn dial(&mut self, ends: [Node; 2]) -> Option<usize> {
        if self.outages.get(&ends).is_some_and(|until| self.now < *until) {
            return None;
        }
        self.connections.push(Connection { ends, arrivals: [self.now; 2], is_cut: false });
        Some(self.connections.len() - 1)
    }

    pub fn send(&mut self, connection: usize, message: Message, from: Node) {
        let is_slow = self.rng.u8(..) < 4;
        let delay =
            self.rng.u64(1..if is_slow { DELAY_MAX.as_micros() as u64 } else { self.delay_max_us });
        let it = &mut self.connections[connection];
        if !it.is_cut {
            let to = usize::from(it.ends[0] == from);
            it.is_cut = matches!(message, Message::End(_));
            it.arrivals[to] = it.arrivals[to].max(self.now + Duration::from_micros(delay));
            let (node, delay) = (it.ends[to], it.arrivals[to] - self.now);
            self.schedule(node, delay, Event::Message(connection, message));
        }
    }

    /// Cuts the connections with these ends. What is under way may or may not arrive. The trainer and the
    /// server notice after their own delays.
    pub fn cut(&mut self, is_hit: impl Fn(&[Node; 2]) -> bool, noticed: [(Duration, Ending); 2]) {
        for connection in 0..self.connections.len() {
            let it = &mut self.connections[connection];
            if is_hit(&it.ends) && !std::mem::replace(&mut it.is_cut, true) {
                let (ends, arrivals) = (it.ends, it.arrivals);
                if self.rng.bool() {
                    self.events.retain(
                        |_, it| !matches!(*it.1, Event::Message(on, _) if on == connection),
                    );
                }
                for (at, (delay, ending)) in noticed.into_iter().enumerate() {
                    // The end overtakes no message.
                    let (node, delay) = (ends[at], delay.max(arrivals[at] - self.now));
                    self.schedule(node, delay, Event::Message(connection, Message::End(ending)));
                }
            }
        }
    }
}
