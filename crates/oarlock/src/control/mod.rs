//! The control thread, which makes connections, watches peers and spreads news.
//!
//! It never runs the user's code, so a rank whose other threads are slow or stuck still answers.

mod dialer;
mod news;
mod overlay;

use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use mio::Waker;
use oarlock_link::{Credentials, Listener, Switchboard};

pub(crate) use news::{Board, Bulletin, Farewell, GroupNews, Loss, News};

use crate::job::Links;
use crate::lock;
use news::Ledger;
use overlay::Overlay;

/// The other threads' handle on the control thread. A job of one rank has none.
pub(crate) struct Control {
    ledger: Arc<Mutex<Ledger>>,
    unreached: Arc<Mutex<Unreached>>,
    thread: Mutex<Option<Thread>>,
}

/// The neighbours to which there is no control line yet, and what the last dial came to.
type Unreached = Vec<(usize, String)>;

struct Thread {
    orders: Sender<Order>,
    waker: Waker,
    handle: JoinHandle<()>,
}

enum Order {
    Announce(News),
    Connect(usize),
    /// All ranks have joined, so a refused dial now means that its rank has ended.
    Settle,
    Stop,
}

/// How to reach the other ranks, and be reached.
pub(crate) struct Network {
    pub(crate) credentials: Credentials,
    pub(crate) listeners: Vec<Listener>,
    /// Each rank's addresses, the most promising first.
    pub(crate) addresses: Vec<Vec<SocketAddr>>,
}

impl Control {
    pub(crate) fn alone() -> Control {
        Control {
            ledger: Arc::new(Mutex::new(Ledger::new(1))),
            unreached: Arc::default(),
            thread: Mutex::new(None),
        }
    }

    pub(crate) fn start(rank: usize, network: Network, links: &Arc<Links>) -> io::Result<Control> {
        let Network { credentials, listeners, addresses } = network;
        let mut switchboard = Switchboard::new(credentials)?;
        listeners.into_iter().try_for_each(|listener| switchboard.serve(listener))?;
        let waker = switchboard.waker()?;
        let ledger = Arc::new(Mutex::new(Ledger::new(addresses.len())));
        let overlay =
            Overlay::new(rank, switchboard, addresses, Arc::clone(&ledger), Arc::clone(links));
        let unreached = overlay.unreached();
        let (orders, inbox) = mpsc::channel();
        let handle = thread::Builder::new()
            .name("oarlock-control".into())
            .spawn(move || overlay.serve(&inbox))?;
        Ok(Control {
            ledger,
            unreached,
            thread: Mutex::new(Some(Thread { orders, waker, handle })),
        })
    }

    pub(crate) fn unreached(&self) -> Unreached {
        lock(&self.unreached).clone()
    }

    pub(crate) fn open_board(&self, id: u64, members: &Arc<[usize]>) -> Arc<Board> {
        lock(&self.ledger).open_board(id, members)
    }

    pub(crate) fn close_board(&self, id: u64) {
        lock(&self.ledger).close_board(id);
    }

    /// Tells all other ranks.
    pub(crate) fn announce(&self, news: News) {
        self.order(Order::Announce(news));
    }

    /// Gets the link to `peer` its wire, or a fault.
    pub(crate) fn connect(&self, peer: usize) {
        self.order(Order::Connect(peer));
    }

    pub(crate) fn settle(&self) {
        self.order(Order::Settle);
    }

    /// Delivers what was announced, and closes all lines.
    pub(crate) fn stop(&self) {
        self.order(Order::Stop);
        let thread = lock(&self.thread).take();
        thread.map(|thread| thread.handle.join());
    }

    fn order(&self, order: Order) {
        if let Some(thread) = &*lock(&self.thread)
            && thread.orders.send(order).is_ok()
        {
            let _ = thread.waker.wake();
        }
    }
}
