//! Why a request failed, in words that name the cure and show no secret.

use std::fmt;

use rusty_s3::{Bucket, Credentials};
use ureq::http::Response;

#[derive(Debug)]
pub(super) struct Failure {
    why: String,
    /// Whether the same request may yet succeed.
    pub(super) is_transient: bool,
    /// Whether the object doesn't exist.
    pub(super) is_absence: bool,
}

impl Failure {
    pub fn lasting(why: impl ToString) -> Failure {
        Failure { why: why.to_string(), is_transient: false, is_absence: false }
    }

    pub fn transient(why: impl ToString) -> Failure {
        Failure { why: why.to_string(), is_transient: true, is_absence: false }
    }

    pub fn unreachable(bucket: &Bucket, cause: ureq::Error) -> Failure {
        let (host, cause) = (host_of(bucket), cause.to_string());
        let cause = cause.trim_start_matches("io: ");
        if cause.contains("certificate") {
            return Failure::lasting(format!(
                "{host} is not trusted: {cause}. If it has its own authority, set AWS_CA_BUNDLE"
            ));
        }
        Failure::transient(format!(
            "{host} can't be reached: {cause}. Check the network, AWS_ENDPOINT_URL and AWS_REGION"
        ))
    }

    /// From an answer that is an error.
    pub fn refused(bucket: &Bucket, response: &Response<Vec<u8>>) -> Failure {
        let (status, body) = (response.status(), String::from_utf8_lossy(response.body()));
        let code = element(&body, "Code").or(status.canonical_reason()).unwrap_or_default();
        let region = response.headers().get("x-amz-bucket-region").and_then(|it| it.to_str().ok());
        let region = region.or(element(&body, "Region")).filter(|it| *it != bucket.region());
        let is_transient = status.is_server_error() && status != 501
            || matches!(status.as_u16(), 200 | 408 | 429)
            || code == "RequestTimeout";
        let advice = match (code, region) {
            ("NoSuchBucket", _) => {
                format!("There is no bucket {:?}: create it, or correct the name", bucket.name())
            }
            ("InvalidAccessKeyId" | "SignatureDoesNotMatch", _) => {
                "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into()
            }
            ("ExpiredToken" | "InvalidToken", _) => {
                "Renew the credentials. The server reads ~/.aws/credentials for each request".into()
            }
            ("RequestTimeTooSkewed", _) => "Set this host's clock".into(),
            ("NoSuchKey" | "NoSuchUpload", _) => "It has been deleted meanwhile".into(),
            _ if is_transient => "Try again later".into(),
            (_, Some(region)) => format!("Set AWS_REGION={region:.40}"),
            _ if status == 403 => {
                "Check the keys, and that they may list, get, put and delete objects there".into()
            }
            _ => "Check AWS_ENDPOINT_URL and AWS_REGION".into(),
        };
        let message = element(&body, "Message").map(|it| format!(" ({it})")).unwrap_or_default();
        let (host, status) = (host_of(bucket), status.as_u16());
        let why = format!("{host} answered {status} {code}{message}. {advice}");
        Failure { why, is_transient, is_absence: code == "NoSuchKey" }
    }

    /// A cause may quote the request's address, whose query is as good as a key.
    pub fn without_secrets(mut self, credentials: &Credentials) -> Failure {
        let is_secret = |word: &str| {
            word.contains("X-Amz-") && word.contains(['=', '%'])
                || word.contains(credentials.secret())
                || credentials.token().is_some_and(|token| word.contains(token))
        };
        let words = self.why.split(' ').map(|word| if is_secret(word) { "[hidden]" } else { word });
        self.why = Vec::from_iter(words).join(" ");
        self
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1000}", self.why)
    }
}

fn host_of(bucket: &Bucket) -> String {
    bucket.base_url().origin().ascii_serialization()
}

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}
