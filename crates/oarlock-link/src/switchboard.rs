//! Making, taking and serving lines, on one thread and without blocking.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use oarlock_sys::fork::Uninherited;
use oarlock_sys::socket;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Type};

use crate::line::{self, Heard, Line};
use crate::{Credentials, Hangup, Wire};

/// Callers that have yet to prove themselves. Beyond this many, the oldest makes room once it has
/// had its grace. If it was a real rank, it dials again.
const STRANGERS_MAX: usize = 64;
const STRANGER_GRACE: Duration = Duration::from_millis(250);

/// How soon to look again at a listener whose callers could not be taken.
const ACCEPT_RETRY: Duration = Duration::from_millis(5);

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);
const FIRST_LINE: usize = 2;
const FIRST_WIRE: usize = usize::MAX / 2;

/// Names a line. No name is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LineId(usize);

/// What a [`Switchboard`] reports.
#[derive(Debug)]
pub enum Event<M> {
    /// A handshake has succeeded, and the line can carry messages.
    Opened(LineId),
    /// A message has come.
    Message(LineId, M),
    /// A line has ended, perhaps before it opened.
    Closed(LineId, Hangup),
    /// The wire to this peer, which was being watched, can move bytes.
    Ready(usize),
}

/// Lines that carry messages of type `M`, and the listeners on which they arrive.
pub struct Switchboard<M> {
    poll: Poll,
    registry: Arc<Registry>,
    readiness: Events,
    credentials: Credentials,
    listeners: Vec<Listener>,
    has_backlog: bool,
    accept_fault: Option<io::Error>,
    lines: HashMap<LineId, Line>,
    strangers: BTreeMap<LineId, Instant>,
    lines_made: usize,
    /// Lines and wires that may have something to report.
    due: VecDeque<Token>,
    message: PhantomData<fn(M) -> M>,
}

/// A listening socket that a forked child does not hold open.
pub type Listener = Uninherited<TcpListener>;

/// Opens a listener. The unspecified IPv6 address takes IPv4 callers too.
pub fn listen(address: SocketAddr) -> io::Result<Listener> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(Uninherited::new(TcpListener::from_std(socket.into())))
}

impl<M: Serialize + DeserializeOwned> Switchboard<M> {
    /// A switchboard with no lines, whose handshakes use `credentials`.
    pub fn new(credentials: Credentials) -> io::Result<Switchboard<M>> {
        let poll = Poll::new()?;
        Ok(Switchboard {
            registry: Arc::new(poll.registry().try_clone()?),
            poll,
            readiness: Events::with_capacity(256),
            credentials,
            listeners: Vec::new(),
            has_backlog: false,
            accept_fault: None,
            lines: HashMap::new(),
            strangers: BTreeMap::new(),
            lines_made: 0,
            due: VecDeque::new(),
            message: PhantomData,
        })
    }

    /// Closes the listeners, and the lines that have yet to open.
    pub fn stop_listening(&mut self) {
        self.listeners.clear();
        while let Some((id, _)) = self.strangers.pop_first() {
            self.remove(id);
        }
    }

    /// Changes the credentials for lines that are yet to be made.
    pub fn set_credentials(&mut self, credentials: Credentials) {
        self.credentials = credentials;
    }

    /// Makes the one handle with which other threads can end a [`next`](Self::next) early.
    pub fn waker(&self) -> io::Result<Waker> {
        Waker::new(&self.registry, WAKER)
    }

    /// Takes the calls that come to a listener.
    pub fn serve(&mut self, mut listener: Listener) -> io::Result<()> {
        self.registry.register(&mut *listener, LISTENER, Interest::READABLE)?;
        self.listeners.push(listener);
        Ok(())
    }

    /// Why callers are being kept waiting, if they are.
    pub fn accept_fault(&self) -> Option<&io::Error> {
        self.accept_fault.as_ref()
    }

    /// Begins a call. An `Opened` or a `Closed` follows, unless the other end never answers.
    pub fn dial(&mut self, address: SocketAddr) -> io::Result<LineId> {
        self.add(TcpStream::connect(address)?, true)
    }

    /// The addresses of this end of a line and of the other.
    pub fn ends(&self, id: LineId) -> Option<(SocketAddr, SocketAddr)> {
        let socket = &self.lines.get(&id)?.socket;
        let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
        Some((plain(socket.local_addr().ok()?), plain(socket.peer_addr().ok()?)))
    }

    /// Makes a line end once the kernel at its other end has been silent for about `limit`.
    pub fn end_after_silence(&self, id: LineId, limit: Duration) {
        if let Some(line) = self.lines.get(&id) {
            // This fails only on a line that has already ended.
            let _ = socket::fail_after_silence(&*line.socket, limit);
        }
    }

    /// Sends a message on each of the lines, which must be open. One that has ended is skipped.
    pub fn send(&mut self, ids: impl IntoIterator<Item = LineId>, message: &M) {
        let bytes = line::enclose(&postcard::to_stdvec(message).expect("messages are plain data"));
        for id in ids {
            if let Some(line) = self.lines.get_mut(&id) {
                line.queue(Arc::clone(&bytes));
                // The reading side reports a broken line, after all that came on it.
                let _ = line.flush();
            }
        }
    }

    /// Whether the peers' kernels have all that was sent to them.
    pub fn is_flushed(&self) -> bool {
        let is_flushed =
            |line: &Line| line.is_flushed() && !socket::has_unacknowledged(&*line.socket);
        self.lines.values().filter(|line| line.is_open()).all(is_flushed)
    }

    /// Ends a line, with no event.
    pub fn close(&mut self, id: LineId) {
        self.remove(id);
    }

    /// Turns a line, on which no more messages travel, into the wire to `peer`.
    pub fn make_wire(&mut self, id: LineId, peer: usize) -> io::Result<Wire> {
        let line = self.remove(id).filter(Line::is_flushed).ok_or(ErrorKind::ConnectionReset)?;
        Ok(Wire::tcp(line.socket, Arc::clone(&self.registry), Token(FIRST_WIRE + peer)))
    }

    /// Returns the next event. `None` after `limit`, or sooner if the thread was woken.
    pub fn next(&mut self, limit: Option<Duration>) -> Option<Event<M>> {
        let deadline = limit.map(|limit| Instant::now() + limit);
        loop {
            while let Some(token) = self.due.pop_front() {
                match token {
                    WAKER => return None,
                    LISTENER => self.accept(),
                    Token(wire @ FIRST_WIRE..) => return Some(Event::Ready(wire - FIRST_WIRE)),
                    Token(line) => {
                        if let Some(event) = self.attend(LineId(line)) {
                            return Some(event);
                        }
                    }
                }
            }
            let mut limit = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            if self.has_backlog {
                limit = Some(limit.map_or(ACCEPT_RETRY, |limit| limit.min(ACCEPT_RETRY)));
                self.due.push_back(LISTENER);
            }
            let is_interrupted = self.poll.poll(&mut self.readiness, limit).is_err();
            self.due.extend(self.readiness.iter().map(|ready| ready.token()));
            if is_interrupted || deadline.is_some_and(|end| Instant::now() >= end) {
                self.due.push_back(WAKER);
            }
        }
    }

    fn accept(&mut self) {
        (self.has_backlog, self.accept_fault) = (false, None);
        for index in 0..self.listeners.len() {
            while !self.has_backlog {
                let is_full = self.strangers.len() >= STRANGERS_MAX;
                let oldest = self.strangers.first_key_value().map(|(id, since)| (*id, *since));
                let evicted = oldest.filter(|_| is_full);
                if evicted.is_some_and(|(_, since)| since.elapsed() < STRANGER_GRACE) {
                    self.has_backlog = true;
                    break;
                }
                match self.listeners[index].accept() {
                    Ok((socket, _)) => {
                        evicted.map(|(id, _)| self.remove(id));
                        if let Ok(id) = self.add(socket, false) {
                            self.strangers.insert(id, Instant::now());
                        }
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => (self.has_backlog, self.accept_fault) = (true, Some(error)),
                }
            }
        }
    }

    fn add(&mut self, socket: TcpStream, is_dialer: bool) -> io::Result<LineId> {
        let mut line = Line::new(Uninherited::new(socket), self.credentials.clone(), is_dialer)?;
        let id = LineId(FIRST_LINE + self.lines_made);
        self.lines_made += 1;
        line.socket.set_nodelay(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.registry.register(&mut *line.socket, Token(id.0), interest)?;
        self.lines.insert(id, line);
        Ok(id)
    }

    fn remove(&mut self, id: LineId) -> Option<Line> {
        self.strangers.remove(&id);
        let mut line = self.lines.remove(&id)?;
        let _ = self.registry.deregister(&mut *line.socket);
        Some(line)
    }

    fn attend(&mut self, id: LineId) -> Option<Event<M>> {
        let line = self.lines.get_mut(&id)?;
        let flushed = line.flush();
        let event = match (line.hear(), flushed) {
            (Ok(Some(Heard::Opened)), _) => Event::Opened(id),
            (Ok(Some(Heard::Message(bytes))), _) => match postcard::from_bytes(&bytes) {
                Ok(message) => Event::Message(id, message),
                Err(error) => {
                    Event::Closed(id, io::Error::new(ErrorKind::InvalidData, error).into())
                }
            },
            (Err(Hangup::Refused(refusal)), _) => Event::Closed(id, refusal.into()),
            // A socket reports its error once, and the write may have been the one to get it.
            (_, Err(error)) => Event::Closed(id, error.into()),
            (Err(hangup), Ok(())) => Event::Closed(id, hangup),
            (Ok(None), Ok(())) => return None,
        };
        if let Event::Closed(..) = event {
            self.remove(id);
        } else {
            self.strangers.remove(&id);
            self.due.push_back(Token(id.0));
        }
        Some(event)
    }
}
