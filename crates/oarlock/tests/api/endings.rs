//! Waits that must end, and departures that must harm no one.

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use oarlock::{ErrorKind, Transport, raw};

use crate::{job, on_every_path};

#[test]
fn ranks_that_leave_together_are_not_taken_for_dead() {
    // Ranks 0 and 6 have no control line to rank 3, whose neighbours all leave just before it.
    let (all, leavers) = (Barrier::new(8), Barrier::new(6));
    on_every_path(&[8], |comm| {
        all.wait();
        match comm.rank() {
            0 => {
                comm.recv(&mut [0_u8], 6, 0).unwrap();
                let error = comm.recv(&mut [0_u8], 1, 0).unwrap_err();
                assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[1][..]));
            }
            6 => {
                sleep(Duration::from_millis(1500));
                comm.send(&[1_u8], 0, 0).unwrap();
            }
            3 => _ = leavers.wait(),
            _ => {
                comm.close();
                leavers.wait();
            }
        }
    });
}

#[test]
fn a_call_that_needs_a_rank_that_left_unheard_names_it() {
    let (all, leavers, over) = (Barrier::new(8), Barrier::new(6), Barrier::new(2));
    on_every_path(&[8], |comm| {
        all.wait();
        match comm.rank() {
            0 => {
                let error = comm.recv(&mut [0_u8], 3, 0).unwrap_err();
                over.wait();
                assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[3][..]));
            }
            6 => _ = over.wait(),
            3 => _ = leavers.wait(),
            _ => {
                comm.close();
                leavers.wait();
            }
        }
    });
}

#[test]
fn a_series_of_short_waits_notices_a_departure() {
    on_every_path(&[2], |comm| {
        if comm.rank() == 0 {
            let (work, began_at) = (comm.start_barrier().unwrap(), Instant::now());
            while !work.wait_for(Duration::from_millis(1)) {
                assert!(began_at.elapsed() < Duration::from_secs(10));
            }
            assert_eq!(work.wait().unwrap_err().kind(), ErrorKind::PeerLost);
        } else {
            sleep(Duration::from_millis(50));
        }
    });
}

#[test]
fn a_panic_in_the_interrupt_check_does_not_leave_a_receive_posted() {
    static IS_ARMED: AtomicBool = AtomicBool::new(false);
    let check = || if IS_ARMED.swap(false, SeqCst) { panic!("on purpose") } else { false };
    let step = Barrier::new(2);
    let options = |builder: oarlock::Builder| builder.transport(Transport::Tcp);
    job(
        2,
        |builder| options(builder).interrupt_check(check),
        |comm| {
            step.wait();
            let outcome = (comm.rank() == 0).then(|| {
                IS_ARMED.store(true, SeqCst);
                comm.recv(&mut [0_u8], 1, 0).map_err(|error| error.kind())
            });
            assert!(outcome.is_none_or(|outcome| outcome == Err(ErrorKind::Aborted)));
            if comm.rank() == 1 {
                // It stays until the abort arrives, without a wait that would run the check.
                let work = comm.start_barrier();
                while work.as_ref().is_ok_and(|work| !work.done()) {
                    sleep(Duration::from_millis(5));
                }
            }
        },
    );
}

#[test]
fn an_abort_ends_the_wait_for_a_subgroup() {
    let over = Barrier::new(2);
    on_every_path(&[2], |comm| {
        comm.set_timeout(Duration::from_secs(10));
        let error = (comm.rank() == 0).then(|| raw::subgroup(&comm, &[0, 1], "pair").unwrap_err());
        if comm.rank() == 1 {
            sleep(Duration::from_millis(100));
            comm.abort();
        }
        over.wait();
        if let Some(error) = error {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[1][..]), "{error}");
        }
    });
}
