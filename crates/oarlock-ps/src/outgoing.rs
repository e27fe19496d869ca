//! Writing a request, without the part that the server has from an earlier connection.

use std::io;

use oarlock_ps_proto::frame::{self, Sizes};
use oarlock_ps_proto::{Request, Transferred, Welcome};
use oarlock_table::Payload;
use oarlock_transport::Stream;

use crate::queue::QueuedRequest;

/// A shorter payload is sent again whole. An encrypted record is lost whole too, and is this long.
const RESUMABLE_BYTES_MIN: usize = 64 << 10;

/// The writing side of one connection.
#[derive(Default)]
pub(crate) struct Outgoing {
    /// How many of the queued requests have been written.
    pub(crate) requests_sent: usize,
    /// Whether the network can't break this connection, so that nothing need be resumable.
    is_local: bool,
    last_applied: u64,
    /// The edit that the server had staged, until any has been written.
    staged: Option<u64>,
    kept: Option<Transferred>,
    /// Takes the place of the header of the request that is being written.
    header: Option<Vec<u8>>,
    /// Of that request's payload.
    bytes_skipped: usize,
    bytes_sent: usize,
}

impl Outgoing {
    pub fn new(stream: &Stream, &Welcome { last_applied, staged, kept, .. }: &Welcome) -> Outgoing {
        Outgoing {
            is_local: stream.shows_life(),
            last_applied,
            staged,
            kept,
            ..Outgoing::default()
        }
    }

    /// Writes more of the first request that has not been sent, and returns whether bytes have moved.
    /// If it is a pull, its first `rows` have arrived.
    pub fn write(
        &mut self,
        stream: &mut Stream,
        queued: &QueuedRequest,
        rows: usize,
    ) -> io::Result<bool> {
        if self.bytes_sent == 0 && self.header.is_none() {
            self.header = self.begin(queued, rows);
        }
        let request = &queued.request;
        let header = self.header.as_ref().unwrap_or(&request.header);
        let payload = skip(request.payload.parts(), self.bytes_skipped);
        let unsent = skip([header, payload[0], payload[1]], self.bytes_sent);
        let mut parts = unsent.iter().copied().filter(|part| !part.is_empty());
        let len = stream.write([(); 2].map(|()| parts.next().unwrap_or_default()))?;
        self.bytes_sent += len;
        if len == unsent.iter().map(|part| part.len()).sum::<usize>() {
            (self.header, self.bytes_skipped, self.bytes_sent) = (None, 0, 0);
            self.requests_sent += 1;
        }
        Ok(len > 0)
    }

    /// Decides what to skip, and returns the header unless it is the usual one.
    fn begin(&mut self, queued: &QueuedRequest, rows: usize) -> Option<Vec<u8>> {
        let (request, id) = (&queued.request, queued.id);
        let len = request.payload.bytes();
        // The announcement of a later request makes the server free what it has kept.
        let kept = self.kept.take_if(|it| it.id <= id);
        let is_applied = request
            .number
            .is_some_and(|it| it <= self.last_applied || self.staged.take() == Some(it));
        if !is_applied
            && kept.is_none()
            && rows == 0
            && (self.is_local || len < RESUMABLE_BYTES_MIN)
        {
            return None;
        }
        let kept = kept.filter(|it| it.id == id && it.bytes <= len && !is_applied);
        let transferred = kept.unwrap_or(Transferred { id, bytes: 0 });
        let announcement = frame::header(&Request::Resumable { transferred, rows }, Payload::EMPTY);
        // Of an edit that was staged or applied only the answer was lost, and the server finds that by number.
        let head = &request.header[size_of::<Sizes>()..];
        let sizes = Sizes::of(head, if is_applied { Payload::EMPTY } else { &request.payload });
        self.bytes_skipped = if is_applied { len } else { transferred.bytes };
        Some([&announcement, bytemuck::bytes_of(&sizes), head].concat())
    }
}

/// The parts without their first `len` bytes.
fn skip<const N: usize>(parts: [&[u8]; N], mut len: usize) -> [&[u8]; N] {
    parts.map(|part| {
        let (skipped, rest) = part.split_at(len.min(part.len()));
        len -= skipped.len();
        rest
    })
}
