//! Turns of a recovery that the simulator seldom reaches, played to a `Committer` one answer at a time.

use std::sync::Arc;
use std::time::Instant;

use oarlock_base::ErrorKind;
use oarlock_ps_proto::{
    Answer, Committer, Decided, Decision, Edit, EditId, Outcome, Output, Piece, Position, Request,
    Rest, Source, Welcome,
};
use oarlock_table::{Layout, Payload};

const ID: EditId = EditId { client: 7, number: 1 };

/// It has begun one push.
fn pushing(servers: usize) -> Committer<()> {
    let mut committer = Committer::new(ID.client, servers);
    (0..servers).for_each(|server| welcome(&mut committer, server, 1, (0, 0)));
    let piece = Piece { table: "a".into(), layout: Layout::Sparse(1), edit: Edit::Push, keys: 0 };
    let shares = vec![(vec![piece], Arc::new(Payload::default())); servers];
    committer.submit_edit((), shares.into(), 0, Instant::now());
    committer
}

fn welcome(
    committer: &mut Committer<()>,
    server: usize,
    incarnation: u64,
    (last_applied, seq): (u64, u64),
) {
    let (server_id, membership, staged, kept) = Default::default();
    let welcome = Welcome { server_id, membership, last_applied, seq, staged, incarnation, kept };
    committer.handle_welcome(server, &welcome, Vec::new, Instant::now()).unwrap();
}

/// Gives the one answer to the last request that went to this server, of those that are new.
fn answer(committer: &mut Committer<()>, server: usize, answer: Answer) {
    let tag = |output| match output {
        Output::Send(tag, outgoing) if outgoing.server == server => Some(tag),
        _ => None,
    };
    let tag = committer.take_outputs().into_iter().rev().find_map(tag).expect("it was asked");
    committer.handle_answer(tag, server, Ok(answer), Instant::now());
}

/// With the push as the decision 5, if it was applied.
fn decided(outcome: Outcome) -> Answer {
    let sources = vec![Source { id: ID, first: 0, then: Rest::Done }];
    let decisions = vec![Arc::new(Decision { seq: 5, sources, ..Decision::default() })];
    let (taken, settled, synced, summaries) = Default::default();
    Answer::Decided(Decided { outcome, taken, decisions, settled, synced, summaries })
}

#[test]
fn an_edit_that_may_have_been_restored_under_a_later_number_is_kept_until_that_is_on_disk() {
    let committer = &mut pushing(1);
    answer(committer, 0, decided(Outcome::Applied));
    welcome(committer, 0, 2, (ID.number, 9));
    committer.note_synced(0, 8);
    assert!(committer.keeps_edits());
    committer.note_synced(0, 9);
    assert!(!committer.keeps_edits());
}

#[test]
fn a_second_restart_puts_nothing_ahead_of_an_edit_that_is_being_restored() {
    let committer = &mut pushing(1);
    answer(committer, 0, decided(Outcome::Applied));
    for (incarnation, count) in [(2, 2), (3, 0)] {
        committer.take_outputs();
        welcome(committer, 0, incarnation, (0, 0));
        assert!(
            matches!(&committer.take_outputs()[..], [Output::SendFirst(it)] if it.len() == count)
        );
    }
}

#[test]
fn a_server_that_lacks_a_payload_which_was_left_out_gets_the_edit_again() {
    let committer = &mut pushing(2);
    answer(committer, 1, Answer::Position(Position { lacks_edit: true, ..Position::default() }));
    let is_staging = |it: &Output<()>| matches!(it, Output::Send(_, it) if matches!(it.request, Request::Stage { .. }));
    assert_eq!(committer.take_outputs().into_iter().filter(is_staging).count(), 2);
}

#[test]
fn a_leader_that_lacks_decisions_which_all_have_forgotten_is_an_error() {
    let committer = &mut pushing(2);
    for output in committer.take_outputs() {
        let Output::Send(tag, outgoing) = output else { panic!("it stages first") };
        let position =
            Answer::Position(Position { seq: 9 * outgoing.server as u64, ..Position::default() });
        committer.handle_answer(tag, outgoing.server, Ok(position), Instant::now());
    }
    answer(committer, 0, decided(Outcome::Behind(0)));
    answer(committer, 1, Answer::Decisions(Vec::new()));
    let outputs = committer.take_outputs();
    assert!(
        matches!(&outputs[..], [Output::Fail(0, error)] if error.kind() == ErrorKind::Mismatch)
    );
}
