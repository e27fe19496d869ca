//! Valid requests, which take a script to states that random ones seldom reach.

use std::sync::Arc;
use std::time::Duration;

use oarlock_ps_proto::{
    Apply, Decision, Edit, EditId, EditRequest, Followers, Hello, Membership, Part, Piece,
    Proposal, Request, Rest, Source, Transferred, frame,
};
use oarlock_table::{Mode, Payload};
use serde::Deserialize;

use super::input::first_table;

/// The server's incarnation, and so its first token.
pub(super) const TOKEN: u64 = 1;

#[derive(Default, Deserialize)]
pub(super) struct NewConnection {
    client: u64,
    worker: Option<usize>,
    server_index: usize,
    other_server_ids: Option<Vec<u64>>,
    first_open_and_last_decided: Option<(u64, u64)>,
    /// Whether the earlier connections are still open.
    pub(super) overlaps: bool,
}

#[derive(Deserialize)]
pub(super) enum ValidRequests {
    /// Perhaps it is cut after some bytes, and goes on over the client's next connection.
    Push(Role, Vec<u64>, Option<usize>),
    Sync(Role),
    Stale(Role),
    Save(Role),
    /// The steps of a load, but for the last few.
    Load(usize),
}

/// What the server is taken for.
#[derive(Deserialize)]
pub(super) enum Role {
    Only,
    Leader,
    /// It gets a decision with this sequence number.
    Follower(u64),
}

impl NewConnection {
    pub fn opening(&self) -> Vec<u8> {
        let NewConnection { client, worker, server_index, .. } = *self;
        let (first_open, last_decided) = self.first_open_and_last_decided.unwrap_or((1, 0));
        let hello = Hello {
            client,
            worker,
            process: String::new(),
            server_index,
            server_ids: Vec::new(),
            timeout: Duration::from_millis(2),
            first_open,
            last_decided,
        };
        let requests = [
            Request::Join { server_ids: self.server_ids(), assign: Some(0) },
            apply(1, Edit::Define(first_table().into()), Vec::new()),
            Request::Declare { table: "a".into(), definition: first_table().definition },
        ];
        [frame::header(&hello, Payload::EMPTY), frames(&requests)].concat()
    }

    fn server_ids(&self) -> Vec<u64> {
        self.other_server_ids.clone().unwrap_or(vec![1])
    }
}

impl ValidRequests {
    /// What this connection sends, and what the next must.
    pub fn bytes(self, connection: &NewConnection, number: u64) -> (Vec<u8>, Vec<u8>) {
        let (role, change, words, cut) = match self {
            ValidRequests::Push(role, words, cut) => (role, Edit::Push, words, cut),
            ValidRequests::Sync(role) => (role, Edit::SetMode(Mode::sync(2)), vec![], None),
            ValidRequests::Stale(role) => (role, Edit::SetMode(Mode::stale(2, 1)), vec![], None),
            ValidRequests::Save(role) => (role, Edit::Save { id: 1, meta_bytes: 0 }, vec![], None),
            ValidRequests::Load(omitted) => {
                let membership = Membership { server_ids: connection.server_ids(), generation: 0 };
                let tables = [("a".into(), first_table())].into();
                let mut all = vec![Request::BeginLoad { membership, tables, drops_others: false }];
                all.resize(4, Request::ReadChunk { part: first_part() });
                all.extend([Request::Freeze, Request::Install { seq: 0 }]);
                return (frames(&all[..all.len() - omitted % all.len()]), Vec::new());
            }
        };
        let (layout, keys) = (first_table().definition.layout, words.len());
        let payload = Payload { floats: vec![0.5; keys * layout.dim()], words };
        let pieces = vec![Piece { table: "a".into(), layout, edit: change.clone(), keys }];
        let edit = Some(Arc::new(EditRequest { number, generation: 0, pieces, is_decided: false }));
        let proposal = Proposal { number: Some(number), ..Proposal::default() };
        let (first, second) = match role {
            Role::Only => (Request::Edit { edit, proposal }, Request::Sync),
            Role::Leader => {
                let (orphans, waited) = Default::default();
                let followers =
                    Followers { leader: TOKEN, behind: 0, ahead: 0, synced: 0, orphans, waited };
                (Request::Stage { edit, leader: 0 }, Request::Decide { proposal, followers })
            }
            Role::Follower(seq) => {
                let id = EditId { client: connection.client, number };
                let sources = vec![Source { id, first: 0, then: Rest::Done }];
                (Request::Stage { edit, leader: 0 }, apply(seq, change, sources))
            }
        };
        let (header, payload) = (frame::header(&first, &payload), payload.parts().concat());
        let Some(cut) = cut else { return ([header, payload, frames(&[second])].concat(), vec![]) };
        let (sent, rest) = payload.split_at(cut % (payload.len() + 1));
        let part = |bytes, payload: &[u8]| {
            let transferred = Transferred { id: number, bytes };
            [&frames(&[Request::Resumable { transferred, rows: 0 }]), &header, payload].concat()
        };
        (part(0, sent), [part(sent.len(), rest), frames(&[second])].concat())
    }
}

/// Fits a request to the first table, part and generation, and gives an edit a number that is new.
pub(super) fn fit_to_state(request: &mut Request, number: u64) {
    let first = first_table().definition.layout;
    match request {
        Request::Pull(pieces) => pieces.iter_mut().for_each(|it| it.layout = first.clone()),
        Request::Contains { layout, .. } | Request::Scan { layout, .. } => *layout = first,
        Request::Stage { edit: Some(edit), .. } | Request::Edit { edit: Some(edit), .. } => {
            let edit = Arc::make_mut(edit);
            (edit.number, edit.generation) = (number, 0);
            edit.pieces.iter_mut().for_each(|it| it.layout = first.clone());
            if let Request::Edit { proposal, .. } = request {
                proposal.number = Some(number);
            }
        }
        // For the edit of the action before.
        Request::Decide { proposal, followers } => {
            (proposal.number, followers.leader) = (Some(number - 2), TOKEN)
        }
        Request::Apply(apply) => apply.token = TOKEN,
        Request::Describe { part } | Request::ReadChunk { part } => *part = first_part(),
        _ => {}
    }
}

fn apply(seq: u64, edit: Edit, sources: Vec<Source>) -> Request {
    let decision =
        Decision { seq, changes: vec![("a".into(), edit)], sources, ..Decision::default() };
    let decisions = vec![Arc::new(decision)];
    Request::Apply(Apply { token: TOKEN, decisions, discard: None, waited: Duration::ZERO })
}

fn first_part() -> Part {
    Part { id: 1, checkpoint: "a".into(), count: 1, index: 0 }
}

fn frames(requests: &[Request]) -> Vec<u8> {
    requests.iter().flat_map(|request| frame::header(request, Payload::EMPTY)).collect()
}
