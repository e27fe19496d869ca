//! Reading an object by ranges, with no copy on disk.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::client::{Client, Content, Request};
use super::failure::Failure;

/// A reader takes turns between a table's four tensors, so each has a window.
const WINDOWS_MAX: usize = 4;
const AHEAD_BYTES_MIN: usize = 256 << 10;
const AHEAD_BYTES_MAX: usize = 8 << 20;

pub(crate) struct Download {
    pub(crate) len: u64,
    client: Arc<Client>,
    key: String,
    /// Offsets, and the bytes there. The last one was used last.
    windows: VecDeque<(u64, Vec<u8>)>,
}

impl Download {
    pub(super) fn open(client: Arc<Client>, key: String) -> Result<Download, Failure> {
        Ok(Download { len: len(&client, &key)?, client, key, windows: VecDeque::new() })
    }

    pub fn read_exact_at(&mut self, into: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.saturating_add(into.len() as u64);
        if into.is_empty() {
            return Ok(());
        } else if end > self.len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let covers = |(at, bytes): &(u64, Vec<u8>)| *at <= offset && end <= at + bytes.len() as u64;
        let found = self.windows.iter().position(covers).and_then(|at| self.windows.remove(at));
        let (start, bytes) = match found {
            Some(window) => window,
            None => {
                if self.windows.len() == WINDOWS_MAX {
                    self.windows.pop_front();
                }
                let ahead = (3 * into.len()).clamp(AHEAD_BYTES_MIN, AHEAD_BYTES_MAX) as u64;
                let fetched = self.fetch(offset, self.len.min(end + ahead));
                (offset, fetched.map_err(|failure| io::Error::other(failure.to_string()))?)
            }
        };
        into.copy_from_slice(&bytes[(offset - start) as usize..][..into.len()]);
        self.windows.push_back((start, bytes));
        Ok(())
    }

    fn fetch(&self, start: u64, end: u64) -> Result<Vec<u8>, Failure> {
        let response = self.client.send(|bucket, keys| {
            Request::new(&bucket.get_object(Some(keys), &self.key), Content::Download(start..end))
        })?;
        match response.into_body() {
            bytes if bytes.len() as u64 == end - start => Ok(bytes),
            _ => Err(Failure::lasting("the store did not send the range that was asked for")),
        }
    }
}

/// An object's size. This asks for its first byte, since the refusal of a HEAD gives no cause.
pub(super) fn len(client: &Client, key: &str) -> Result<u64, Failure> {
    let response = client.send(|bucket, keys| {
        Request::new(&bucket.get_object(Some(keys), key), Content::Download(0..1))
    })?;
    let range = response.headers().get("content-range").and_then(|it| it.to_str().ok());
    let total = range.and_then(|it| it.rsplit_once('/')?.1.parse().ok());
    Ok(total.unwrap_or(response.body().len() as u64))
}
