//! Pulls and pushes, of one table or of several in one request for each server.

use std::sync::{Arc, Mutex};

use oarlock_base::errors::require;
use oarlock_base::progress::size;
use oarlock_base::{Error, Result, errors, lock};
use oarlock_ps_proto::frame::PAYLOAD_BYTES_MAX;
use oarlock_ps_proto::{Edit, Piece, PullPiece, Request};
use oarlock_table::{Layout, Payload, hash};

use crate::call::{Call, ServerRequest, Span};
use crate::core::{Core, Work};
use crate::membership::check_consistency;

/// The most keys in one call.
const KEYS_MAX: usize = PAYLOAD_BYTES_MAX / 8;

/// A pull's keys of one table.
pub(crate) struct TablePull<'a> {
    pub(crate) table: &'a str,
    pub(crate) layout: &'a Layout,
    pub(crate) keys: &'a [u64],
    pub(crate) creates_rows: bool,
}

/// An edit of one table.
pub(crate) struct TableEdit<'a> {
    pub(crate) table: &'a str,
    pub(crate) layout: &'a Layout,
    pub(crate) edit: Edit,
    /// By server.
    pub(crate) shares: Vec<Payload>,
}

/// The result has the tables' rows one after another, cut to `len` values.
pub(crate) fn start_pull(
    core: &Arc<Core>,
    pulls: &[TablePull],
    len: usize,
) -> Result<Work<Vec<f32>>> {
    let count = pulls.iter().map(|it| it.keys.len()).sum();
    check_count(count)?;
    check_consistency(core)?;
    let (servers, mut total) = (core.servers(), 0);
    let mut shares = Vec::from_iter((0..servers).map(|_| (Vec::new(), Vec::new())));
    let mut spread = Spread::new(count, servers);
    for &TablePull { table, layout, keys, creates_rows } in pulls {
        spread.add(keys);
        for ((pieces, spans), (keys, _)) in shares.iter_mut().zip(&spread.0) {
            let (start, end) = (spans.last().map_or(0, |it: &Span| it.end), keys.len());
            if end > start || servers == 1 {
                spans.push(Span { start, end, dim: layout.dim(), offset: total });
                pieces.push(PullPiece {
                    table: table.into(),
                    layout: layout.clone(),
                    creates_rows,
                    keys: end - start,
                });
            }
        }
        total += keys.len() * layout.dim();
    }
    let request = |(server, ((pieces, spans), (keys, positions)))| ServerRequest {
        spans,
        positions: Some(positions).filter(|_| servers > 1),
        ..ServerRequest::new(server, &Request::Pull(pieces), Payload::of_keys(keys))
    };
    let requests = shares.into_iter().zip(spread.0).enumerate().map(request);
    let subject = subject("the pull from", pulls.iter().map(|it| it.table));
    let mut call =
        core.shared.new_call(subject, requests.filter(|it| !it.spans.is_empty()).collect());
    let mut rows = Vec::new();
    rows.try_reserve_exact(total).map_err(|_| {
        let bytes = size(4 * total as u64);
        errors::system(format!(
            "there is no memory for {count} rows, which take {bytes}: pull fewer at once"
        ))
    })?;
    (call.rows, call.len) = (Mutex::new(rows), total);
    let finish = move |call: &Call| {
        let mut rows = std::mem::take(&mut *lock(&call.rows));
        rows.truncate(len);
        rows
    };
    Ok(Work { core: Arc::clone(core), call: core.submit(call)?, finish: Box::new(finish) })
}

/// `action` is "the push to", for example.
pub(crate) fn start_edit(
    core: &Arc<Core>,
    action: &str,
    edits: Vec<TableEdit>,
) -> Result<Work<()>> {
    let subject = subject(action, edits.iter().map(|it| it.table));
    let mut shares = Vec::from_iter((0..core.servers()).map(|_| (Vec::new(), Payload::default())));
    // A single table's arrays are moved, and not copied.
    for (server, (_, all)) in shares.iter_mut().enumerate().filter(|_| edits.len() > 1) {
        all.words.reserve_exact(edits.iter().map(|it| it.shares[server].words.len()).sum());
        all.floats.reserve_exact(edits.iter().map(|it| it.shares[server].floats.len()).sum());
    }
    for TableEdit { table, layout, edit, shares: payloads } in edits {
        for ((pieces, all), payload) in shares.iter_mut().zip(payloads) {
            let (layout, edit) = (layout.clone(), edit.clone());
            pieces.push(Piece { table: table.into(), layout, edit, keys: payload.words.len() });
            all.append(payload);
        }
    }
    let bytes = shares.iter().map(|it| it.1.bytes()).max().unwrap_or(0);
    if bytes > PAYLOAD_BYTES_MAX {
        return Err(Error::argument(format!(
            "a call carries at most 1 GiB to one server, not {}: split it, or use more servers",
            size(bytes as u64)
        )));
    }
    let shares = shares.into_iter().map(|(pieces, payload)| (pieces, Arc::new(payload))).collect();
    let call = core.edit(subject, shares, check_consistency(core)?)?;
    Ok(Work { core: Arc::clone(core), call, finish: Box::new(|_| ()) })
}

pub(crate) fn check_count(keys: usize) -> Result<()> {
    require(keys <= KEYS_MAX, || {
        format!("a call takes at most {KEYS_MAX} keys, not {keys}: split it")
    })
}

/// By server: its keys, and with several servers where each was among those that it came with.
pub(crate) struct Spread(pub(crate) Vec<(Vec<u64>, Vec<u32>)>);

impl Spread {
    pub fn new(keys: usize, servers: usize) -> Spread {
        let (room, positions) =
            if servers == 1 { (keys, 0) } else { (keys / servers * 9 / 8, keys / servers * 9 / 8) };
        Spread(
            (0..servers)
                .map(|_| (Vec::with_capacity(room), Vec::with_capacity(positions)))
                .collect(),
        )
    }

    pub fn add(&mut self, keys: &[u64]) {
        let servers = self.0.len();
        if let [(all, _)] = &mut self.0[..] {
            return all.extend_from_slice(keys);
        }
        for (position, &key) in (0..).zip(keys) {
            let (keys, positions) = &mut self.0[hash::server_of(key, servers)];
            keys.push(key);
            positions.push(position);
        }
    }
}

fn subject<'a>(action: &str, mut tables: impl ExactSizeIterator<Item = &'a str>) -> String {
    match (tables.next().unwrap_or_default(), tables.len()) {
        (first, 0) => format!("{action} {first:?}"),
        (first, more) => format!("{action} {first:?} and {more} more"),
    }
}
