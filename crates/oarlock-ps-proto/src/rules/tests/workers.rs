//! Which client is which worker, and whom a push waits for.

use std::time::Duration;

use oarlock_base::{ErrorKind, Result};
use oarlock_table::Mode;

use super::{GRACE, Server, hello};
use crate::edit::Edit;
use crate::message::Hello;

#[test]
fn a_step_waits_for_all_workers_and_applies_their_mean_once() {
    let mut server = Server::new(Mode::sync(2));
    let first = server.stage(&hello(0), 1, 3.0);
    assert_eq!(server.drive(&first).unwrap(), "worker 1 (pid 1)");
    assert_eq!(server.push(1, 1).unwrap(), "done");
    assert_eq!(server.drive(&first).unwrap(), "done");
    assert_eq!(server.push(0, 1).unwrap(), "done", "it was sent again");
    assert_eq!(server.row(), -2.0);
}

#[test]
fn a_worker_is_lost_only_after_its_grace_period() {
    let mut server = Server::new(Mode::stale(2, 1));
    assert_eq!(server.push(0, 1).unwrap(), "done");
    server.rules.clients.disconnect(1, Duration::from_secs(2), server.now);
    assert_eq!(server.push(0, 2).unwrap(), "worker 1 (pid 1)");
    server.now += Duration::from_secs(2);
    let error = server.push(0, 2).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[1][..]));
}

/// Worker 2 is cut off, and the others then leave.
fn deserted() -> Server {
    let mut server = Server::new(Mode::sync(3));
    server.rules.clients.disconnect(2, GRACE, server.now);
    server.leave(0);
    server.leave(1);
    server
}

#[test]
fn a_new_job_expects_all_workers_although_a_death_is_unproven() {
    for (worker, declares) in [(Some(0), true), (Some(2), true), (Some(2), false), (None, false)] {
        let (mut server, first) = (deserted(), Hello { client: 10, worker, ..hello(0) });
        if declares {
            server.join(&first);
        } else {
            server.rules.clients.connect(&first, &server.log.state, server.now).unwrap();
        }
        let awaited = server.push_as(&first, 1).unwrap();
        assert_eq!(awaited.matches("not seen yet").count(), 2, "{awaited}");
    }
}

#[test]
fn a_worker_that_was_cut_off_finishes_its_job_without_those_that_have_left() {
    let mut server = deserted();
    server.join(&hello(2));
    assert_eq!(server.push(2, 1).unwrap(), "done");
}

/// A client that has just started as this worker, with an id of 10 or more.
fn start(server: &mut Server, worker: usize) -> Hello {
    server.now += Duration::from_secs(1);
    let hello = Hello { client: 10 + worker as u64, process: "new".into(), ..hello(worker) };
    server.join(&Hello { server_ids: Vec::new(), ..hello.clone() });
    hello
}

#[test]
fn a_new_job_expects_all_workers_while_one_of_the_old_is_still_connected() {
    for leaves in [false, true] {
        let server = &mut Server::new(Mode::sync(3));
        server.leave(0);
        server.leave(1);
        let sender = start(server, 0);
        let first = server.stage(&sender, 1, 1.0);
        if leaves {
            server.leave(2);
        }
        assert!(server.drive(&first).unwrap().starts_with("worker 1 (not seen yet) and"));
        let third = start(server, 2);
        assert_eq!(server.push_as(&third, 1).unwrap(), "worker 1 (not seen yet)");
    }
}

#[test]
fn a_waiting_push_joins_a_later_workers_step_only_if_its_sender_lives() {
    let server = &mut Server::new(Mode::sync(3));
    server.leave(2);
    let waiting = server.stage(&hello(1), 1, 3.0);
    assert_eq!(server.drive(&waiting).unwrap(), "worker 0 (pid 0)");
    server.rules.clients.disconnect(0, GRACE, server.now);
    let new = start(server, 0);
    let late = server.stage(&new, 1, 1.0);
    assert_eq!(server.drive(&late).unwrap(), "worker 2 (not seen yet)");
    assert_eq!(server.drive(&waiting).unwrap(), "worker 2 (not seen yet)");

    assert!(server.rules.clients.note_beat(1, server.now));
    assert_eq!(server.drive(&waiting).unwrap(), "done");
    assert_eq!((server.drive(&late).unwrap(), server.row()), ("done".into(), -2.0));
}

#[test]
fn a_worker_that_was_replaced_while_it_was_cut_off_pushes_no_more() {
    let is_refused = |outcome: Result<String>| outcome.unwrap_err().kind() == ErrorKind::Aborted;
    let server = &mut deserted();
    let first = start(server, 0);
    server.push_as(&first, 1).unwrap();
    server.join(&hello(2));
    assert!(is_refused(server.push(2, 1)), "a new job has begun");

    let server = &mut Server::new(Mode::stale(2, 5));
    server.rules.clients.disconnect(1, GRACE, server.now);
    let restarted = start(server, 1);
    assert_eq!(server.push_as(&restarted, 1).unwrap(), "done");
    server.rules.clients.disconnect(restarted.client, GRACE, server.now);
    server.join(&hello(1));
    assert!(is_refused(server.push(1, 1)));
}

#[test]
fn a_client_that_only_opens_the_table_does_not_displace_a_worker_that_is_cut_off() {
    for (restarts, worker, leaves) in [(false, 0, false), (true, 0, true), (true, 1, false)] {
        let server = &mut Server::new(Mode::sync(2));
        server.leave(1);
        assert_eq!(server.push(0, 1).unwrap(), "done");
        match restarts {
            true => server.restart(),
            false => server.rules.clients.disconnect(0, GRACE, server.now),
        }
        let loader = start(server, worker);
        if leaves {
            server.leave(loader.client);
        }
        server.join(&hello(0));
        assert_eq!(server.push(0, 2).unwrap(), "done");
    }

    let server = &mut Server::new(Mode::sync(2));
    server.rules.clients.disconnect(0, GRACE, server.now);
    let loader = start(server, 0);
    server.leave(loader.client);
    server.rules.clients.note_beat(1, server.now);
    assert_eq!(server.push(1, 1).unwrap(), "worker 0 (pid 0)");
}

#[test]
fn an_evaluator_with_a_workers_number_does_not_leave_in_its_place() {
    for leaves_first in [true, false] {
        let mut server = Server::new(Mode::sync(2));
        server.leave(0);
        server.leave(1);
        let evaluator = Hello { client: 20, ..hello(0) };
        server.join(&evaluator);
        if leaves_first {
            server.leave(evaluator.client);
        } else {
            start(&mut server, 0);
        }
        let second = start(&mut server, 1);
        if !leaves_first {
            server.leave(evaluator.client);
        }
        assert!(server.push_as(&second, 1).unwrap().starts_with("worker 0"));
    }
}

#[test]
fn a_restarted_worker_with_no_number_leaves_a_slot_for_one_that_is_cut_off() {
    for is_death_proven in [true, false] {
        let server = &mut Server::new(Mode::stale(2, 5));
        let [cut_off, restarted] = [1, 10].map(|it| Hello { worker: None, ..hello(it) });
        let grace = Duration::from_secs(if is_death_proven { 0 } else { 1 });
        server.rules.clients.disconnect(0, grace, server.now);
        server.rules.clients.disconnect(1, GRACE, server.now);
        server.join(&restarted);
        assert_eq!(server.push_as(&restarted, 1).unwrap(), "done");
        assert_eq!(server.log.state.slots("a")[&1].client == 1, is_death_proven);
        server.now += grace;
        server.join(&cut_off);
        assert_eq!(server.push_as(&cut_off, 1).unwrap(), "done");
        assert_eq!(server.push_as(&restarted, 2).unwrap(), "done");
    }
}

#[test]
fn a_replaced_worker_does_not_evict_its_successor_after_the_server_restarts() {
    for successor_returns in [true, false] {
        let server = &mut Server::new(Mode::stale(2, 5));
        assert_eq!(server.push(1, 1).unwrap(), "done");
        server.rules.clients.disconnect(1, GRACE, server.now);
        let successor = start(server, 1);
        assert_eq!(server.push_as(&successor, 1).unwrap(), "done");
        server.restart();
        server.join(&hello(1));
        assert_eq!(server.push(1, 2).unwrap(), "another worker 1 (new) to end");
        if successor_returns {
            server.join(&successor);
            assert_eq!(server.push(1, 2).unwrap(), "another worker 1 (new) to end");
            assert_eq!(server.push_as(&successor, 2).unwrap(), "done");
        } else {
            server.now += GRACE;
            assert_eq!(server.push(1, 2).unwrap(), "done");
        }
    }
}

#[test]
fn a_restart_within_a_new_job_does_not_bring_back_those_that_left_the_old() {
    for is_new_job in [true, false] {
        let server = &mut Server::new(Mode::sync(3));
        server.leave(0);
        server.rules.clients.disconnect(1, Duration::ZERO, server.now);
        let second = start(server, 1);
        let third = if is_new_job { start(server, 2) } else { hello(2) };
        server.push_as(&third, 1).unwrap();
        server.rules.clients.disconnect(second.client, Duration::ZERO, server.now);
        server.now += Duration::from_secs(1);
        let again = Hello { client: 20, server_ids: Vec::new(), ..second };
        server.join(&again);
        server.rules.clients.note_beat(third.client, server.now);
        let awaited = server.push_as(&third, 1).unwrap();
        assert_eq!(awaited.contains("worker 0 (not seen yet)"), is_new_job, "{awaited}");
    }
}

#[test]
fn a_table_that_is_declared_again_has_replaced_nobody() {
    let server = &mut deserted();
    let (first, header) = (start(server, 0), server.log.state.tables["a"].clone());
    server.push_as(&first, 1).unwrap();
    server.administer(Edit::Drop);
    server.administer(Edit::Define(header.into()));
    server.join(&hello(2));
    assert!(server.push(2, 1).is_ok());
}

#[test]
fn a_new_job_does_not_inherit_the_lead_of_an_old_worker() {
    let server = &mut Server::new(Mode::stale(2, 2));
    for (worker, number) in [(1, 1), (0, 1), (1, 2), (1, 3)] {
        assert_eq!(server.push(worker, number).unwrap(), "done");
    }
    (0..2).for_each(|client| server.rules.clients.disconnect(client, GRACE, server.now));
    let first = start(server, 0);
    let outcomes = [1, 2, 3].map(|number| server.push_as(&first, number).unwrap());
    assert_eq!(outcomes, ["done", "done", "worker 1 (pid 1)"]);
    let second = start(server, 1);
    let outcomes = [1, 2, 3, 4, 5].map(|number| server.push_as(&second, number).unwrap());
    assert_eq!(outcomes, ["done", "done", "done", "done", "worker 0 (new)"]);
}

#[test]
fn a_closed_heartbeat_proves_a_death_unless_the_worker_comes_back() {
    for (is_closed_first, comes_back) in [(false, false), (true, false), (true, true)] {
        let server = &mut Server::new(Mode::sync(2));
        let close = |server: &mut Server| server.rules.clients.note_closed(1, server.now);
        if is_closed_first {
            close(server);
        }
        if comes_back {
            server.rules.clients.note_beat(1, server.now);
        }
        server.rules.clients.disconnect(1, GRACE, server.now);
        if !is_closed_first {
            close(server);
        }
        assert_eq!(server.push(0, 1).unwrap(), "worker 1 (pid 1)");
        server.now += Duration::from_millis(500);
        assert_eq!(server.push(0, 1).is_ok(), comes_back);
    }
}

#[test]
fn a_death_before_a_client_joined_stays_so_when_it_reconnects() {
    let (mut server, returning) = (Server::new(Mode::sync(2)), Hello { client: 10, ..hello(0) });
    [0, 1]
        .into_iter()
        .for_each(|it| server.rules.clients.disconnect(it, Duration::ZERO, server.now));
    server.now += Duration::from_secs(1);
    server.join(&Hello { server_ids: Vec::new(), ..returning.clone() });
    for is_break_seen in [false, true] {
        if is_break_seen {
            server.rules.clients.disconnect(10, GRACE, server.now);
        }
        server.join(&returning);
        assert_eq!(server.push_as(&returning, 1).unwrap(), "worker 1 (pid 1)");
    }
}

#[test]
fn a_new_jobs_change_of_mode_does_not_release_the_push_of_a_worker_that_died_unseen() {
    let server = &mut Server::new(Mode::sync(2));
    let waiting = server.stage(&hello(1), 1, 3.0);
    assert_eq!(server.drive(&waiting).unwrap(), "worker 0 (pid 0)");
    start(server, 0);
    server.administer(Edit::SetMode(Mode::Async));
    assert_eq!(server.drive(&waiting).unwrap(), "a sign of life from this client");
    assert_eq!(server.row(), 0.0);

    server.rules.clients.note_beat(1, server.now);
    assert_eq!((server.drive(&waiting).unwrap(), server.row()), ("done".into(), -3.0));
}
