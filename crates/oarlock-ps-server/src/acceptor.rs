//! Accepting connections. A client gets a thread only once it has proved the secret.

use std::net::SocketAddr;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use oarlock_base::settings::Settings;
use oarlock_base::{Result, errors, log};
use oarlock_ps_proto::SERVICE_NAME;
use oarlock_sys::machine;
use oarlock_transport::{
    Credentials, Event, Fabric, Monitor, Reactor, Sign, Stream, StreamMessage, UpgradeOptions,
};

use crate::background::liveness::Report;
use crate::session;
use crate::store::Store;

const SESSIONS_MAX: usize = 8192;
const DESCRIPTORS_PER_SESSION: usize = 9;

/// The RDMA memory budget is divided by this many clients. Each further one takes the same share.
const RDMA_CLIENTS: usize = 32;

/// How long a client may take to choose its transport and say hello.
const SETUP_LIMIT: Duration = Duration::from_secs(60);

const TICK: Duration = Duration::from_millis(20);
const WARNING_PERIOD: Duration = Duration::from_secs(30);

pub(crate) struct Acceptor {
    pub(crate) address: SocketAddr,
    reactor: Reactor<StreamMessage>,
}

impl Acceptor {
    pub fn open(address: SocketAddr, settings: &Settings) -> Result<Acceptor> {
        machine::allow_descriptors(SESSIONS_MAX * DESCRIPTORS_PER_SESSION);
        let open = || {
            let secret = settings.secret.as_deref().unwrap_or_default();
            let credentials =
                Credentials::new(SERVICE_NAME, secret.as_bytes()).with_encryption(settings.encrypt);
            let mut reactor = Reactor::new(credentials, settings.probing())?;
            let listener = oarlock_transport::listen(address)?;
            let address = listener.local_addr()?;
            reactor.serve(listener).map(|()| Acceptor { address, reactor })
        };
        open().map_err(|cause: std::io::Error| {
            errors::system(format!(
                "could not listen on {address}: {cause}. Give an address of this host, with a port \
                 that is free"
            ))
        })
    }

    /// Returns when the store has stopped and all sessions have ended.
    pub fn serve(mut self, store: &Store, reports: &Sender<Report>) {
        let devices = OnceLock::new();
        let open = || Fabric::open_for_service(&store.settings, RDMA_CLIENTS);
        let fabric = || devices.get_or_init(open).clone();
        let run_session = |mut stream: Stream| {
            stream.silence_max = store.silence_max();
            let deadline = Instant::now() + SETUP_LIMIT;
            let is_wanted = &|| !store.is_stopping() && Instant::now() < deadline;
            let shares_memory = store.settings.transport.shares_memory();
            let options =
                UpgradeOptions { is_client: false, shares_memory, fabric: &fabric, is_wanted };
            let serve = |(stream, _)| session::serve(store, stream, is_wanted);
            if let Err(cause) = stream.upgrade(&options).and_then(serve) {
                log::debug(format_args!("a client's connection ended: {cause}"));
            }
        };
        let (sessions, mut warned_at) = (Arc::new(()), None::<Instant>);
        let mut monitor = Monitor::new(store.silence_max());
        let report = |(client, sign)| _ = reports.send((client, sign, Instant::now()));
        thread::scope(|scope| {
            while !store.is_stopping() {
                let mut failure = self.reactor.accept_fault().map(ToString::to_string);
                let silent = monitor.take_silent(&mut self.reactor);
                silent.into_iter().for_each(|client| report((client, Sign::Silent)));
                let event = self.reactor.next(Some(TICK));
                if let Some(Event::Message(id, StreamMessage::Stream)) = event {
                    let counted = Arc::clone(&sessions);
                    let begin = |stream| {
                        if Arc::strong_count(&counted) > SESSIONS_MAX + 1 {
                            return Err(std::io::Error::other(format!("it has {SESSIONS_MAX}")));
                        }
                        let work = move || (store.guard(|| run_session(stream)), drop(counted));
                        thread::Builder::new()
                            .name("oarlock-session".into())
                            .spawn_scoped(scope, work)
                    };
                    let begun = Stream::new(&mut self.reactor, id).and_then(begin);
                    failure = begun.err().map(|cause| cause.to_string());
                } else if let Some(sign) =
                    event.and_then(|it| monitor.handle(it, &mut self.reactor))
                {
                    report(sign);
                }
                if let Some(why) =
                    failure.filter(|_| warned_at.is_none_or(|at| at.elapsed() > WARNING_PERIOD))
                {
                    warned_at = Some(Instant::now());
                    log::warn(format_args!(
                        "the server can't take a client: {why}. Check `ulimit -a`"
                    ));
                }
            }
            drop(self);
        });
    }
}
