//! Signed requests to a bucket, which are retried, and given up when the server stops.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rusty_s3::{Bucket, Credentials, Method, S3Action};
use ureq::http::{self, Response};
use ureq::tls::TlsConfig;
use ureq::{Agent, SendBody};

use super::config::Profile;
use super::failure::Failure;

const ATTEMPTS_MAX: u32 = 6;
/// It doubles after each attempt.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// For a request that is made only once.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(2);
const SIGNATURE_LIFE: Duration = Duration::from_secs(3600);
/// Beyond the bytes of an object that were asked for.
const ANSWER_BYTES_MAX: u64 = 16 << 20;
/// How often a wait checks whether the server is stopping.
const TICK: Duration = Duration::from_millis(50);

pub(super) type Answer = Result<Response<Vec<u8>>, Failure>;

pub(super) struct Client {
    bucket: Bucket,
    agent: Agent,
    is_stopping: AtomicBool,
}

pub(super) struct Request {
    method: Method,
    url: String,
    content: Content,
}

pub(super) enum Content {
    None,
    Text(String),
    Upload(FileRange),
    Download(Range<u64>),
}

pub(super) struct FileRange(pub(super) Arc<File>, pub(super) Range<u64>);

impl Request {
    pub fn new<'a, A: S3Action<'a>>(action: &A, content: Content) -> Request {
        Request { method: A::METHOD, url: action.sign(SIGNATURE_LIFE).into(), content }
    }
}

impl Client {
    pub fn new(bucket: &str) -> Result<Client, String> {
        let profile = Profile::read()?;
        let bucket = profile.bucket(bucket)?;
        #[allow(deprecated, reason = "it lacks post-quantum keys, but ring is built anyway")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
        if bucket.base_url().scheme() == "https" {
            tls = tls.root_certs(profile.root_certificates()?);
        }
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // A signature holds for one host only.
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_MAX))
            .timeout_per_write(Some(SILENCE_MAX))
            .user_agent(concat!("oarlock/", env!("CARGO_PKG_VERSION")));
        Ok(Client { bucket, agent: config.build().into(), is_stopping: AtomicBool::new(false) })
    }

    /// Repeats the request while its failure may pass.
    pub fn send(&self, request: impl Fn(&Bucket, &Credentials) -> Request) -> Answer {
        let check_stop = || match self.is_stopping.load(Relaxed) {
            true => Err(Failure::lasting("the server is stopping")),
            false => Ok(()),
        };
        for attempt in 0..ATTEMPTS_MAX - 1 {
            match self.attempt(&request, &check_stop) {
                Err(failure) if failure.is_transient => {}
                answer => return answer,
            }
            let deadline = Instant::now() + FIRST_PAUSE * (1 << attempt);
            while Instant::now() < deadline {
                check_stop()?;
                thread::sleep(TICK);
            }
        }
        self.attempt(&request, &check_stop)
    }

    /// Makes one short attempt, also if the server is stopping.
    pub fn send_once(&self, request: impl Fn(&Bucket, &Credentials) -> Request) -> Answer {
        let deadline = Instant::now() + BRIEF_TIMEOUT;
        self.attempt(&request, &|| match Instant::now() < deadline {
            true => Ok(()),
            false => Err(Failure::unreachable(&self.bucket, io::Error::other("no answer").into())),
        })
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    /// A blocked request can't be interrupted. So it has a thread, which is left to end by itself
    /// if `check_wait` fails.
    fn attempt(
        &self,
        request: &dyn Fn(&Bucket, &Credentials) -> Request,
        check_wait: &dyn Fn() -> Result<(), Failure>,
    ) -> Answer {
        check_wait()?;
        // Read each time, since temporary keys are renewed in their file.
        let credentials = Profile::read().and_then(|it| it.credentials());
        let credentials = credentials.map_err(Failure::lasting)?;
        let (request, agent) = (request(&self.bucket, &credentials), self.agent.clone());
        let (method, (sender, receiver)) = (request.method, mpsc::channel());
        thread::Builder::new()
            .name("oarlock-s3".into())
            .spawn(move || _ = sender.send(exchange(&agent, request)))
            .map_err(|cause| Failure::transient(format!("could not start a thread: {cause}")))?;
        let failure = loop {
            match receiver.recv_timeout(TICK) {
                Ok(Ok(response)) if is_success(method, &response) => return Ok(response),
                Ok(Ok(response)) => break Failure::refused(&self.bucket, &response),
                Ok(Err(cause)) => break Failure::unreachable(&self.bucket, cause),
                Err(RecvTimeoutError::Timeout) => check_wait()?,
                Err(RecvTimeoutError::Disconnected) => break Failure::lasting("a thread panicked"),
            }
        };
        Err(failure.without_secrets(&credentials))
    }
}

fn exchange(agent: &Agent, request: Request) -> Result<Response<Vec<u8>>, ureq::Error> {
    let head = http::Request::builder().method(request.method.to_str()).uri(request.url);
    let mut wanted_bytes = 0;
    let response = match request.content {
        Content::None => agent.run(head.body(())?),
        Content::Text(text) => {
            agent.run(head.header("content-type", "application/xml").body(text)?)
        }
        Content::Upload(source) => {
            let head = head.header("content-length", source.1.end - source.1.start);
            agent.run(head.body(SendBody::from_owned_reader(source))?)
        }
        Content::Download(Range { start, end }) => {
            wanted_bytes = end - start;
            agent.run(head.header("range", format!("bytes={start}-{}", end - 1)).body(())?)
        }
    };
    let ((head, body), mut bytes) = (response?.into_parts(), Vec::new());
    bytes.try_reserve_exact(wanted_bytes as usize).map_err(io::Error::from)?;
    body.into_with_config()
        .limit(wanted_bytes + ANSWER_BYTES_MAX)
        .reader()
        .read_to_end(&mut bytes)?;
    Ok(Response::from_parts(head, bytes))
}

/// S3 sends the status of a slow POST before it knows the outcome.
fn is_success(method: Method, response: &Response<Vec<u8>>) -> bool {
    let is_error = || String::from_utf8_lossy(response.body()).contains("<Error");
    response.status().is_success() && !(method == Method::Post && is_error())
}

impl Read for FileRange {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let FileRange(file, range) = self;
        let len = (range.end - range.start).min(into.len() as u64) as usize;
        file.read_exact_at(&mut into[..len], range.start)?;
        range.start += len as u64;
        Ok(len)
    }
}
