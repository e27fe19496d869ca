//! `oarlock serve`: one parameter server, from reading its log to a clean stop.

mod address;
mod event;
pub mod folders;
mod metrics;
mod paddle;

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{io, thread};

use oarlock_base::settings::secret::{self, SecretFile};
use oarlock_base::settings::value;
use oarlock_ps_server::{self as server, CheckpointPlace, Server, SyncPolicy};
use oarlock_sys::process::Signal;

use self::address::Listen;
use self::event::Event;
use self::paddle::PaddleServer;
use crate::failure::{Failure, Result};
use crate::{say, signals, size};

/// How often the server is checked for a fatal error.
const TICK: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen; port 0 takes a free one [default: 127.0.0.1:29500, or the address that
    /// Paddle's launcher deals]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<Listen>,

    /// The folder for the log; without one, tables are in memory only
    #[arg(long, value_parser = crate::folder_parser())]
    dir: Option<PathBuf>,

    /// Where checkpoints go, which servers may share: a folder, or s3://BUCKET/PREFIX [default:
    /// OARLOCK_CHECKPOINTS, or DIR/checkpoints]
    #[arg(long, value_name = "WHERE")]
    checkpoints: Option<PathBuf>,

    /// When the log is forced to disk, against power loss: always, never, or every so many seconds
    /// [default: 1]
    #[arg(long, value_name = "WHEN", value_parser = parse_sync)]
    sync: Option<SyncPolicy>,

    /// What tables and requests may take, such as 8G. Without it, what the system allows
    #[arg(long, value_name = "SIZE", value_parser = size::parse_bytes)]
    memory_limit: Option<usize>,

    /// How many threads share a large pull or change [default: one for each core]
    #[arg(long, value_parser = value::count)]
    threads: Option<usize>,

    /// Let the folder take this much, or 4 times the tables if that is more [default: 64M]
    #[arg(long, value_name = "SIZE", value_parser = size::parse_bytes)]
    compact_after: Option<usize>,

    /// Offer Prometheus metrics over HTTP here, to anyone who asks
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<Listen>,

    /// If OARLOCK_SECRET is not set, let anyone in, and do not use ~/.oarlock/secret
    #[arg(long)]
    no_secret: bool,
}

pub fn main(options: Options) -> Result<()> {
    fill_closed_streams();
    let (sender, events) = mpsc::channel();
    watch_signals(sender.clone()).map_err(Failure::to("handle signals"))?;

    let paddle = if options.listen.is_none() { PaddleServer::find()? } else { None };
    let settings = settings(&options, paddle.as_ref())?;
    let storage = match &settings.dir {
        Some(dir) => format!("in {}", dir.display()),
        None => "in memory only: give --dir to keep them when it stops".into(),
    };
    if let Some(place) = &settings.checkpoints {
        say(&format!("checkpoints are in {place}"));
    }
    if let Some(address) = &options.metrics {
        let address = metrics::start(address.resolve()?, sender.clone())?;
        say(&format!("metrics are at http://{address}/metrics"));
    }
    if let Some(paddle) = paddle {
        paddle.watch_trainers(sender.clone()).map_err(Failure::to("start a thread"))?;
    }
    // On its own thread, so that a signal need not wait for a long log to be read. Exiting during
    // that is as safe as a kill.
    let start = move || drop(sender.send(Event::Started(Box::new(Server::start(settings)))));
    let starter = thread::Builder::new().spawn(start).map_err(Failure::to("start a thread"))?;
    let server = loop {
        let has_ended = starter.is_finished();
        match events.recv_timeout(TICK) {
            Ok(Event::Started(server)) => break (*server)?,
            Ok(Event::Stop(reason)) => {
                say(&format!("stopped while starting: {reason}"));
                return Ok(());
            }
            Err(_) if has_ended => return Err(Failure::new("the server crashed while starting")),
            Ok(Event::Scrape(_)) | Err(_) => {}
        }
    };
    say(&format!("listening on {}, with {} {storage}", server.address(), server.summary()));
    serve(server, &events)
}

fn serve(server: Server, events: &Receiver<Event>) -> Result<()> {
    loop {
        if let Some(fault) = server.fault() {
            let _ = server.stop();
            return Err(Failure::new(format!("the server can't go on: {fault}")));
        }
        match events.recv_timeout(TICK) {
            Ok(Event::Scrape(answer)) => drop(answer.send(server.metrics())),
            Ok(Event::Stop(reason)) => {
                let summary = server.summary();
                server.stop()?;
                say(&format!("stopped with {summary}: {reason}"));
                return Ok(());
            }
            Ok(Event::Started(_)) | Err(_) => {}
        }
    }
}

fn settings(options: &Options, paddle: Option<&PaddleServer>) -> Result<server::Options> {
    let listen = match options.listen.as_ref().or(paddle.map(|paddle| &paddle.address)) {
        Some(address) => address.resolve()?,
        None => address::DEFAULT,
    };
    let mut settings = server::Options::new(listen);
    settings.dir = options.dir.clone().or_else(|| paddle?.folder());
    if settings.dir.is_none() && (options.sync.is_some() || options.compact_after.is_some()) {
        return Err(Failure::usage("--sync and --compact-after are about the log: give --dir too"));
    }
    settings.checkpoints = checkpoint_place(options)?;
    settings.sync = options.sync.unwrap_or(settings.sync);
    settings.memory_limit = options.memory_limit.map(|bytes| bytes as u64);
    settings.threads = options.threads;
    if let Some(bytes) = options.compact_after {
        settings.compact_after_bytes = bytes as u64;
    }
    settings.secret = Some(choose_secret(listen, options.no_secret)?);
    Ok(settings)
}

/// It is not left to clap, whose error would repeat any keys in the address.
fn checkpoint_place(options: &Options) -> Result<Option<CheckpointPlace>> {
    const VARIABLE: &str = "OARLOCK_CHECKPOINTS";
    let (source, typed) = match &options.checkpoints {
        Some(typed) => ("--checkpoints", Some(typed.clone())),
        None => (VARIABLE, oarlock_base::settings::folder_variable(VARIABLE)),
    };
    let place = typed.as_deref().map(CheckpointPlace::parse).transpose();
    place.map_err(|why| Failure::usage(format!("{source} can't be used: {why}")))
}

/// Beyond loopback, the user's file stands in for a secret that was not given.
fn choose_secret(listen: SocketAddr, is_waived: bool) -> Result<String> {
    let given = secret::given(None);
    if listen.ip().to_canonical().is_loopback() {
        return Ok(given.unwrap_or_default());
    }
    let Some(secret) = given.or(is_waived.then(String::new)) else {
        let file = SecretFile::of_user()?;
        let secret = file.read_or_create()?;
        say(&format!("the secret is in {}: clients need the same file", file.path.display()));
        return Ok(secret);
    };
    if secret.is_empty() {
        say(&format!(
            "there is no secret, so whoever reaches {listen} can read and change the tables. \
             Clients on other hosts need OARLOCK_SECRET=none"
        ));
    }
    Ok(secret)
}

fn watch_signals(events: Sender<Event>) -> io::Result<()> {
    // Once the last two are caught, the writes that raise them just fail.
    let wanted = [Signal::INT, Signal::TERM, Signal::HUP, Signal::PIPE, Signal::XFSZ];
    let stop = move |signal| {
        let reason = match signal {
            Signal::INT => "it got SIGINT",
            Signal::TERM => "it got SIGTERM",
            Signal::HUP => "it got SIGHUP",
            _ => return,
        };
        _ = events.send(Event::Stop(reason));
    };
    signals::catch(wanted, stop).map(drop)
}

/// Python leaves a closed stderr closed. The log would get its descriptor, and messages with it.
fn fill_closed_streams() {
    let open = || File::options().read(true).write(true).open("/dev/null").ok();
    while let Some(filler) = open().filter(|file| file.as_raw_fd() <= 2) {
        let _ = filler.into_raw_fd();
    }
}

fn parse_sync(text: &str) -> std::result::Result<SyncPolicy, &'static str> {
    match (text.trim().to_ascii_lowercase().as_str(), crate::parse_seconds(text)) {
        ("always", _) | (_, Ok(Duration::ZERO)) => Ok(SyncPolicy::Always),
        ("never", _) => Ok(SyncPolicy::Never),
        (_, Ok(interval)) => Ok(SyncPolicy::Every(interval)),
        _ => Err("use always, never, or a number of seconds, or a time such as 500ms"),
    }
}
