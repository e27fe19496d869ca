//! Edits that are half applied, or that a power loss has taken. The simulator seldom gets this far, and
//! has neither loads nor hostile clients.

use std::sync::Arc;
use std::time::Duration;

use oarlock_table::{Mode, Payload};

use super::{GRACE, KEY, Server, Staged, hello};
use crate::dedup::EditId;
use crate::edit::{Decision, Edit, Rest, Source};
use crate::message::Hello;

const FIRST: EditId = EditId { client: 0, number: 1 };

/// Worker 0's first edit, of two pieces.
fn stage_two(server: &mut Server) -> Staged {
    let payload = Payload { words: vec![KEY; 2], floats: vec![1.0; 2] };
    server.stage_edit(&hello(0), 1, Edit::Push, payload)
}

/// Worker 1 has joined in the first piece's step only.
fn half_applied() -> (Server, Staged) {
    let mut server = Server::new(Mode::sync(2));
    let edit = stage_two(&mut server);
    assert_eq!(server.drive(&edit).unwrap(), "worker 1 (pid 1)");
    assert_eq!(server.push(1, 1).unwrap(), "done");
    (server, edit)
}

fn decision(seq: u64, pushes: usize, sources: &[(EditId, usize, Rest)]) -> Arc<Decision> {
    let sources = sources.iter().map(|&(id, first, then)| Source { id, first, then }).collect();
    let changes = vec![("a".into(), Edit::Push); pushes];
    Arc::new(Decision { seq, changes, sources, ..Decision::default() })
}

#[test]
fn a_frozen_leader_decides_not_even_a_refusal() {
    let (mut server, edit) = half_applied();
    let seq = server.log.state.seq;
    server.rules.freezer = Some(5);
    assert_eq!(server.ask(&edit, true).unwrap(), "a checkpoint to be loaded");
    assert_eq!(server.log.state.seq, seq);
    server.rules.freezer = None;
    server.ask(&edit, true).unwrap_err();
    assert_eq!(server.log.state.dedup.taken(FIRST), 1);
}

#[test]
fn a_half_applied_edit_outlasts_its_connection_for_as_long_as_its_client_may_return() {
    let (mut server, _) = half_applied();
    server.rules.clients.disconnect(0, Duration::ZERO, server.now);
    server.rules.discard_orphans(&mut server.log, server.now);
    assert!(server.log.state.staged(FIRST).is_some());
    let seq = server.log.state.seq;
    server.rules.discard_orphans(&mut server.log, server.now + GRACE);
    let state = &server.log.state;
    assert_eq!((state.staged.len(), state.dedup.taken(FIRST), state.seq), (0, 1, seq + 1));
}

#[test]
fn a_lost_decision_that_takes_no_piece_is_restored_once() {
    let server = &mut Server::new(Mode::Async);
    let restores = vec![decision(2, 0, &[(FIRST, 0, Rest::Waits)])];
    let edit = Staged { restores, ..server.stage(&hello(0), 1, 1.0) };
    assert_eq!((server.drive(&edit).unwrap(), server.row()), ("done".into(), -1.0));
}

#[test]
fn a_step_that_is_decided_anew_has_no_timeout_and_leaves_out_what_was_refused() {
    let (server, other) = (&mut Server::new(Mode::sync(2)), EditId { client: 1, number: 1 });
    // Worker 1 never heard of the step, and repeats its push with another behind it.
    server.join(&Hello { first_open: 2, ..hello(1) });
    let restores = vec![
        decision(2, 1, &[(FIRST, 0, Rest::Waits), (other, 0, Rest::Done)]),
        decision(3, 0, &[(FIRST, 1, Rest::Refused)]),
    ];
    let mut edit = Staged { restores, waited: Duration::MAX, ..stage_two(server) };
    assert_eq!(server.drive(&edit).unwrap(), "undecided: Timeout");
    assert_eq!(server.push(1, 2).unwrap(), "done");
    assert_eq!(server.push(1, 3).unwrap(), "worker 0 (pid 0)");
    edit.waited = Duration::ZERO;
    server.drive(&edit).unwrap_err();
    assert_eq!((server.log.state.dedup.taken(FIRST), server.row()), (1, -1.0));
}
