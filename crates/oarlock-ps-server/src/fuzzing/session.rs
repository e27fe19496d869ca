//! Real sessions of one store, whose clients have proved the secret and then send anything.

use std::io::Write;
use std::net::Shutdown;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, io, mem, thread};

use oarlock_base::settings::Settings;
use oarlock_ps_proto::frame::Sizes;
use oarlock_ps_proto::rules::Coordinator;
use oarlock_ps_proto::{Record, Request};
use oarlock_transport::Sign;
use serde::Deserialize;

use super::input::{Corruption, Frame, digest, identity, restart};
use super::log::file_of;
use super::requests::{NewConnection, TOKEN, ValidRequests, fit_to_state};
use crate::background::{compaction, liveness, saves};
use crate::data_dir::DataDir;
use crate::options::{Options, SyncPolicy};
use crate::session;
use crate::store::Store;

/// The server is then stopped, since a corrupted hello may have any timeout.
const SCRIPT_LIMIT: Duration = Duration::from_secs(2);

/// What a client does.
#[derive(Deserialize)]
pub struct ClientAction {
    /// Connects anew, if the number is 0.
    connection: Option<(u8, NewConnection)>,
    valid: Option<ValidRequests>,
    request: Frame<Request>,
    is_fitted: bool,
    /// To all that the connection has sent.
    corruption: Corruption,
    event: Option<Event>,
}

/// What happens while a connection is served.
#[derive(Deserialize)]
enum Event {
    /// A client, and what its heartbeat shows.
    Sign(u64, usize),
    Compaction,
}

/// Plays the script to a server in an empty folder. A restart must then give just what it has.
pub fn serve(script: impl Iterator<Item = ClientAction>, root: &Path) {
    let options = Options {
        dir: Some(root.into()),
        sync: SyncPolicy::Never,
        memory_limit: Some(2 << 20),
        threads: Some(1),
        ..Options::new(([127, 0, 0, 1], 0).into())
    };
    let settings = Settings::without_job(Default::default()).unwrap();
    let (dir, timeout) = (DataDir::take(root).unwrap(), settings.probing().timeout);
    // With random ids, a script could not name them, nor be repeated.
    fs::write(dir.segment(0), file_of(&[], &[identity(), Record::Installed])).unwrap();
    let store = &Store::open(options, settings, Some(dir)).unwrap();
    store.writer().rules = Coordinator::new(timeout, TOKEN, true, Instant::now());
    thread::scope(|scope| {
        let (_playing, ended) = mpsc::channel::<()>();
        let is_late = move || ended.recv_timeout(SCRIPT_LIMIT) == Err(RecvTimeoutError::Timeout);
        scope.spawn(move || is_late().then(|| store.stop()));
        play(script, store);
    });
    store.drain().expect("the server has not failed");
    let (state, shards) = restart(store.dir.as_ref().unwrap()).unwrap();
    assert_eq!(digest(&state, &shards), digest(&store.writer().journal.state, &store.shards));
}

fn play(script: impl Iterator<Item = ClientAction>, store: &Store) {
    let (mut current, mut bytes) = (NewConnection::default(), Vec::new());
    let (mut others, mut events) = (Vec::new(), Vec::new());
    for (count, action) in (1..).zip(script) {
        let ClientAction { connection, valid, mut request, is_fitted, corruption, event } = action;
        if let Some((0, connection)) = connection {
            others.push(mem::take(&mut bytes));
            current = connection;
            if !current.overlaps {
                serve_all(store, &mut others, &mut events);
            }
        }
        if bytes.is_empty() {
            bytes = current.opening();
        }
        events.extend(event);
        let (sent, resumed) = valid.map(|it| it.bytes(&current, 2 * count)).unwrap_or_default();
        bytes.extend(sent);
        if !resumed.is_empty() {
            others.push(mem::replace(&mut bytes, [current.opening(), resumed].concat()));
            serve_all(store, &mut others, &mut events);
        }
        if is_fitted {
            fit_to_state(&mut request.head, 2 * count + 1);
        }
        let (head, payload) = request.encode();
        let sizes = Sizes::of(&head, &payload);
        bytes.extend([bytemuck::bytes_of(&sizes), &head, &payload.parts().concat()].concat());
        corruption.apply(&mut bytes);
    }
    others.push(bytes);
    serve_all(store, &mut others, &mut events);
}

/// Serves the connections side by side, each until it has taken these bytes, and ends their saves.
fn serve_all(store: &Store, connections: &mut Vec<Vec<u8>>, events: &mut Vec<Event>) {
    let (sender, decided) = mpsc::channel();
    store.writer().journal.save_sender = Some(sender);
    thread::scope(|scope| {
        scope.spawn(|| saves::write_all(store, decided));
        let open = |bytes: Vec<u8>| {
            let (stream, mut far) =
                oarlock_transport::fuzzing::stream(store.settings.probing()).unwrap();
            let mut replies = far.try_clone().unwrap();
            scope.spawn(move || far.write_all(&bytes).and_then(|()| far.shutdown(Shutdown::Write)));
            scope.spawn(move || io::copy(&mut replies, &mut io::sink()));
            scope.spawn(|| session::serve(store, stream, &|| !store.is_stopping()))
        };
        let sessions = Vec::from_iter(connections.drain(..).filter(|it| !it.is_empty()).map(open));
        events.drain(..).filter(|_| !store.is_stopping()).for_each(|event| event.happen(store));
        sessions.into_iter().for_each(|session| _ = session.join().unwrap());
        store.writer().journal.save_sender = None;
    })
}

impl Event {
    fn happen(self, store: &Store) {
        const SIGNS: [Sign; 4] = [Sign::Beat, Sign::Closed, Sign::Broken, Sign::Silent];
        let Event::Sign(client, sign) = self else {
            let outcome = compaction::compact(store, store.dir.as_ref().unwrap());
            return assert!(outcome.is_ok() || store.is_stopping(), "{outcome:?}");
        };
        // A sign means most while its client is connected, so it waits a little for that.
        let deadline = Instant::now() + Duration::from_millis(1);
        while !store.writer().sessions.contains_key(&client) && Instant::now() < deadline {
            thread::yield_now();
        }
        let (sender, reports) = mpsc::channel();
        sender.send((client, SIGNS[sign % SIGNS.len()], Instant::now())).unwrap();
        drop(sender);
        liveness::apply_reports(store, &reports);
    }
}
