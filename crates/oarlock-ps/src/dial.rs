//! Connecting to a server: the handshake, the choice of transport, and the hello.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use oarlock_base::settings::Settings;
use oarlock_base::settings::secret::{self, SecretFile};
use oarlock_base::{Error, ErrorKind, Failure, Transport, errors, log};
use oarlock_ps_proto::{Greeting, Hello, SERVICE_NAME, VERSION, Welcome, frame};
use oarlock_table::Payload;
use oarlock_transport::{CloseReason, Credentials, Fabric, Refusal, Stream, UpgradeOptions};

use crate::shared::Shared;

/// How often a server that has let this client in must refuse it, to be believed. A handshake that was
/// damaged on the way looks like a refusal too.
const REFUSALS_MAX: usize = 4;

/// Why a connection could not be made, or has ended.
pub(crate) enum ConnectError {
    /// Trying again may help.
    Transient(io::Error),
    Fatal(Error),
}

impl From<io::Error> for ConnectError {
    fn from(cause: io::Error) -> ConnectError {
        match cause.kind() {
            io::ErrorKind::InvalidData => {
                ConnectError::Fatal(errors::new(ErrorKind::LinkFailed, cause.to_string()))
            }
            _ => ConnectError::Transient(cause),
        }
    }
}

/// `known_secret` keeps the secret that first worked with this server. No other is tried after that.
pub(crate) fn connect(
    shared: &Shared,
    server_index: usize,
    known_secret: &mut Option<String>,
    silence_max: Duration,
    is_wanted: &dyn Fn() -> bool,
) -> Result<(Stream, Welcome), ConnectError> {
    let (settings, address) = (&shared.settings, &shared.addresses[server_index]);
    let sockets = Vec::from_iter(address.to_socket_addrs().map_err(ConnectError::Transient)?);
    let credentials = |secret: &str| {
        Credentials::new(SERVICE_NAME, secret.as_bytes()).with_encryption(settings.encrypt)
    };
    let dial = |secret: &str| {
        Stream::connect(&sockets[..], credentials(secret), settings.probing(), is_wanted)
    };
    let mut stream = match known_secret {
        Some(secret) => redial(|| dial(secret))?,
        None => find_secret(settings, &sockets, |secret| {
            dial(secret).inspect(|_| *known_secret = Some(secret.into()))
        })?,
    };
    stream.silence_max = stream.silence_max.min(silence_max);
    let open = || Fabric::open_for_service(settings, shared.addresses.len());
    let (fabric, shares_memory) =
        (&|| shared.fabric.get_or_init(open).clone(), settings.transport.shares_memory());
    let options = UpgradeOptions { is_client: true, shares_memory, fabric, is_wanted };
    let (mut stream, why_not_rdma) = stream.upgrade(&options)?;

    let greeting: Greeting = frame::receive(|into| stream.read_all(into, is_wanted))?;
    if greeting.version != VERSION {
        return Err(ConnectError::Fatal(errors::mismatch(format!(
            "it speaks version {} of the protocol, not {VERSION}: install one release on all hosts",
            greeting.version
        ))));
    }
    let path = stream.transport();
    let is_unmet = |forced: &Transport| *forced != Transport::Auto && *forced != path;
    if let Some(forced) = [settings.transport, greeting.transport].into_iter().find(is_unmet) {
        let why = why_not_rdma.filter(|_| forced == Transport::Rdma);
        let why =
            why.unwrap_or_else(|| "the two are on different hosts, or have other settings".into());
        let words = format!(
            "the transport is {forced}, but it is not available: {why}. Or use the transport auto"
        );
        return Err(ConnectError::Fatal(errors::new(ErrorKind::LinkFailed, words)));
    }
    let why = why_not_rdma.map(|why| format!(", not RDMA: {why}")).unwrap_or_default();
    log::debug(format_args!("the link to the server {address} uses {path}{why}"));

    let (first_open, last_decided) = shared.committer().open_numbers();
    let hello = Hello {
        server_index,
        first_open,
        last_decided,
        server_ids: shared.server_ids.get().cloned().unwrap_or_default(),
        ..shared.hello.clone()
    };
    let secret = known_secret.as_deref().unwrap_or_default();
    let sent = (stream.start_heartbeat(hello.client, credentials(secret)))
        .and_then(|()| stream.write_all([&frame::header(&hello, Payload::EMPTY), &[]], is_wanted));
    let welcome: io::Result<Result<Welcome, Failure>> =
        sent.and_then(|()| frame::receive(|into| stream.read_all(into, is_wanted)));
    match welcome {
        Ok(Ok(welcome)) => Ok((stream, welcome)),
        Ok(Err(failure)) => Err(ConnectError::Fatal(Error::of(failure))),
        Err(cause) => {
            stream.reset();
            Err(cause.into())
        }
    }
}

fn redial(dial: impl Fn() -> Result<Stream, CloseReason>) -> Result<Stream, ConnectError> {
    for _ in 1..REFUSALS_MAX {
        match dial() {
            Err(CloseReason::Refused(_)) => {}
            outcome => return outcome.map_err(explain),
        }
    }
    dial().map_err(explain)
}

/// Dials with each secret that the server may have. A launcher's is for its job, so a server need
/// not know it. Only a server on this host may do with none, since any impostor could.
fn find_secret(
    settings: &Settings,
    sockets: &[SocketAddr],
    mut dial: impl FnMut(&str) -> Result<Stream, CloseReason>,
) -> Result<Stream, ConnectError> {
    let is_here = sockets.iter().all(|it| secret::is_own_host(it.ip()));
    // `None` if the secret is refused.
    let mut dial = |secret: &str| match dial(secret) {
        Err(CloseReason::Refused(Refusal::WrongSecret)) => None,
        outcome => Some(outcome.map_err(explain)),
    };
    let refused = |more: &str| {
        Err(ConnectError::Fatal(errors::mismatch(format!(
            "it has a different secret: give the servers and their clients the same \
             OARLOCK_SECRET{more}"
        ))))
    };
    let given = settings.secret.as_deref();
    if let Some(outcome) = given.and_then(&mut dial) {
        return outcome;
    }
    if given.is_some_and(|it| !it.starts_with(secret::LAUNCHER_PREFIX)) {
        return refused("");
    }
    if is_here {
        // A server of this host that uses the file has made it.
        let from_file = || SecretFile::of_user().and_then(|it| it.read()).ok().flatten();
        return dial("").or_else(|| dial(&from_file()?)).unwrap_or_else(|| refused(""));
    }
    let file = SecretFile::of_user().map_err(ConnectError::Fatal)?;
    dial(&file.read_or_create().map_err(ConnectError::Fatal)?).unwrap_or_else(|| {
        refused(&format!(
            ", which is `none` for a server with --no-secret. Or leave it unset on all, and copy \
             the server's file to {} here. On the server's host, run `{}`",
            file.path.display(),
            secret::COPY_COMMAND
        ))
    })
}

fn explain(reason: CloseReason) -> ConnectError {
    let fatal = |why: &str| ConnectError::Fatal(errors::mismatch(why));
    match reason {
        CloseReason::Broken(cause) => ConnectError::Transient(cause),
        CloseReason::Refused(Refusal::OtherJob(_)) => fatal(
            "that is the rendezvous of a job, not a parameter server: give the address of `oarlock serve`",
        ),
        CloseReason::Refused(Refusal::WrongSecret) => fatal(
            "it has come back with a different secret: start it with its earlier one, or connect again",
        ),
        CloseReason::Refused(refusal @ Refusal::Version { .. }) => fatal(&refusal.to_string()),
        // A socket that dials a free local port can reach itself, which looks like a foreign service.
        other => ConnectError::Transient(io::Error::other(other.to_string())),
    }
}
