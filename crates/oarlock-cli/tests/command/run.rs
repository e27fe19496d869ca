//! `oarlock run`, with shell scripts for ranks.

use std::collections::HashSet;
use std::fs::File;
use std::net::TcpListener;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::support::*;

/// Keeps a rank alive, and able to run its traps, for longer than any test waits.
const IDLE: &str = "i=0; while [ $((i += 1)) -lt 3000 ]; do sleep 0.1 & wait; done";

#[test]
fn each_rank_learns_its_place() {
    let echo = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $PYTHONUNBUFFERED";
    let outcome = Outcome::of(script("-n 3", echo).env("RANK", "7").env("PYTHONUNBUFFERED", ""));
    let lines = ["[0] 0 0 3 3 1", "[1] 1 1 3 3 1", "[2] 2 2 3 3 1"];
    assert_eq!(outcome.assert_ok().sorted_lines(), lines);
}

#[test]
fn ranks_share_two_loopback_addresses_and_a_secret_that_is_new() {
    let echo = "echo $MASTER_ADDR:$MASTER_PORT $OARLOCK_ADDRESS $OARLOCK_SECRET";
    let [first, second] = [(); 2].map(|()| {
        let outcome = Outcome::of(script("-n 2 --no-label", echo).env_remove("OARLOCK_SECRET"));
        let lines = outcome.assert_ok().sorted_lines();
        assert_eq!(lines[0], lines[1]);
        lines[0].split(' ').map(String::from).collect::<Vec<_>>()
    });
    assert_ne!(first[0], first[1]);
    for address in &second[..2] {
        assert!(TcpListener::bind(address).unwrap().local_addr().unwrap().ip().is_loopback());
    }
    assert!(first[2].len() >= 32 && first[2] != second[2]);
}

#[test]
fn the_users_secret_and_thread_count_are_kept() {
    let mut command = script("-n 1", "echo $OARLOCK_SECRET $OMP_NUM_THREADS");
    command.env("OARLOCK_SECRET", "mine").env("OMP_NUM_THREADS", "99");
    assert_eq!(Outcome::of(&mut command).stdout, "[0] mine 99\n");

    let cpus = std::thread::available_parallelism().unwrap();
    let outcome = Outcome::of(command.env_remove("OMP_NUM_THREADS"));
    assert_eq!(outcome.stdout, format!("[0] mine {cpus}\n"));
    let mut command = script("-n 1", "echo $RAYON_NUM_THREADS");
    assert_eq!(Outcome::of(command.env("RAYON_NUM_THREADS", "")).stdout, format!("[0] {cpus}\n"));
}

#[test]
fn the_options_for_several_nodes_come_together_and_agree() {
    for (options, words) in [
        ("--nodes 2", &["--node-rank", "--address"][..]),
        ("--address localhost:1", &["--nodes", "--node-rank"]),
        ("--nodes 2 --node-rank 2 --address localhost:1", &["--node-rank 2", "--nodes 2"]),
        ("--nodes 2 --node-rank 0 --address localhost", &["--address", "host:port"]),
    ] {
        Outcome::of(&mut oarlock(&format!("run -n 1 {options} true"))).assert_failed(2, words);
    }
}

#[test]
fn flags_after_the_program_are_the_programs() {
    let outcome = Outcome::of(&mut oarlock("run -n 1 printf %s, -n 2 --help"));
    assert_eq!(outcome.assert_ok().stdout, "[0] -n,2,--help,\n");
}

#[test]
fn lines_stay_whole_in_order_and_on_their_stream() {
    let chatter = "for i in $(seq 2000); do printf $RANK:; echo $i; done; printf bye >&2";
    let outcome = Outcome::of(&mut script("-n 4", chatter));
    for rank in 0..4 {
        let label = format!("[{rank}] ");
        let lines = outcome.stdout.lines().filter_map(|line| line.strip_prefix(&label));
        assert!(lines.eq((1..=2000).map(|i| format!("{rank}:{i}"))));
        assert!(outcome.stderr.contains(&format!("{label}bye\n")));
    }
}

#[test]
fn only_rank_0_reads_the_input() {
    let input = File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap();
    let outcome = Outcome::of(script("-n 3", "read -r line; echo \"<$line>\"").stdin(input));
    assert_eq!(outcome.sorted_lines(), ["[0] <[package]>", "[1] <>", "[2] <>"]);
}

#[test]
fn a_closed_output_ends_ranks_that_write_to_it() {
    let mut job = Job::start(&mut oarlock("run -n 2 yes"));
    job.line();
    job.close_stdout();
    job.finish().assert_failed(128 + 13, &["SIGPIPE"]);
}

#[test]
fn the_first_failure_is_named_and_the_others_are_told_to_exit() {
    let ranks = format!("trap 'echo told; exit 9' TERM; trap 'exit 5' USR1; echo $$; {IDLE}");
    let mut job = Job::start(&mut script("-n 3", &ranks));
    let mut lines = [(); 3].map(|()| job.line());
    lines.sort();
    let victim = pids_in(&lines[1])[0];
    assert!(signal(victim, "USR1"));
    let outcome = job.finish();
    outcome.assert_failed(5, &[&format!("rank 1 (pid {victim}) was the first"), "status 5"]);
    assert_eq!(outcome.sorted_lines(), ["[0] told", "[2] told"]);
}

#[test]
fn the_others_may_report_a_failure_before_they_are_ended() {
    let mut job = Job::start(&mut script("-n 2", "echo $$; kill -STOP $$; echo lost one; exit 1"));
    let pids = job.pids(2);
    eventually("the ranks stop", || pids.iter().all(|&pid| state(pid) == Some('T')));
    assert!(signal(pids[0], "KILL"));
    assert_all_end(&pids[..1]);
    signal(pids[1], "CONT");
    let outcome = job.finish();
    outcome.assert_failed(128 + 9, &[&format!("pid {}", pids[0]), "SIGKILL"]);
    assert!(outcome.stdout.ends_with("] lost one\n"), "{outcome:#?}");
}

#[test]
fn signals_reach_every_rank() {
    // If this process ignored hangups, its children would too. A handler is not inherited.
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::<AtomicBool>::default()).unwrap();
    for name in ["TERM", "INT", "HUP", "USR1"] {
        let ranks = format!("trap 'echo saved; exit 0' {name}; echo $$; {IDLE}");
        let mut job = Job::start(&mut script("-n 2", &ranks));
        job.pids(2);
        job.signal(name);
        assert_eq!(job.finish().assert_ok().sorted_lines(), ["[0] saved", "[1] saved"], "{name}");
    }
}

#[test]
fn a_job_under_nohup_outlives_a_hangup() {
    let ranks = format!("trap 'echo alive; exit 0' USR1; echo $$; {IDLE}");
    let args = [OARLOCK, "run", "-n", "2", "--", "sh", "-c", &ranks];
    let mut job = Job::start(Command::new("nohup").args(args));
    job.pids(2);
    job.signal("HUP");
    job.signal("USR1");
    assert_eq!(job.finish().assert_ok().sorted_lines(), ["[0] alive", "[1] alive"]);
}

#[test]
fn a_rank_that_will_not_exit_is_killed_after_its_grace() {
    let mut job = Job::start(&mut script("-n 2 --grace 0.1", "trap '' TERM; echo $$; sleep 300"));
    job.pids(2);
    job.signal("TERM");
    job.finish().assert_failed(128 + 9, &["--grace"]);
}

#[test]
fn a_second_ctrl_c_kills_at_once() {
    let ranks = format!("trap 'echo no' INT; echo $$; {IDLE}");
    let mut job = Job::start(&mut script("-n 1 --grace 1000", &ranks));
    job.pids(1);
    job.signal("INT");
    assert_eq!(job.line(), "[0] no");
    job.signal("INT");
    job.finish().assert_failed(128 + 9, &["SIGKILL"]);
}

#[test]
fn ctrl_z_stops_the_ranks_until_the_launcher_goes_on() {
    let mut job = Job::start(&mut script("-n 2", "echo $$; exec sleep 300"));
    let pids = [job.pids(2), vec![job.pid()]].concat();
    let states = || pids.iter().map(|&pid| state(pid).unwrap()).collect::<HashSet<_>>();
    job.signal("TSTP");
    eventually("all stop", || states() == HashSet::from(['T']));
    job.signal("CONT");
    eventually("all go on", || !states().contains(&'T'));
}

#[test]
fn what_ranks_leave_running_ends_with_the_job() {
    let outcome = Outcome::of(&mut script("-n 2", "sleep 300 & echo $!"));
    assert_all_end(&pids_in(&outcome.assert_ok().stdout));
}

#[test]
fn a_killed_launcher_leaves_no_orphan() {
    let ranks = "trap '' HUP TERM; (sleep 300 & echo $!); sleep 300 & echo $$ $!; wait";
    let mut job = Job::start(&mut script("-n 2", ranks));
    let pids = job.pids(4);
    assert!(pids.iter().all(|&pid| state(pid).is_some()));
    job.signal("KILL");
    assert_all_end(&pids);
}

#[test]
fn descendants_in_a_session_of_their_own_end_too() {
    // macOS has no setsid command.
    let escapee = r#"perl -MPOSIX -e 'setsid; exec @ARGV' sh -c 'echo $$; exec sleep 300'"#;
    // The rank speaks once more so that the launcher has surely finished starting it.
    let mut job = Job::start(&mut script("-n 1", &format!("trap 'echo' USR1; {escapee} & {IDLE}")));
    let pids = job.pids(1);
    job.signal("USR1");
    job.line();
    job.signal("KILL");
    assert_all_end(&pids);
}

#[test]
fn children_from_before_the_launcher_are_left_alone() {
    let entry_point = "sleep 300 >/dev/null 2>&1 & echo $!; exec \"$0\" run -n 1 true";
    let outcome = Outcome::of(Command::new("sh").args(["-c", entry_point, OARLOCK]));
    let sidecar = pids_in(&outcome.assert_ok().stdout)[0];
    assert!(state(sidecar).is_some());
    signal(sidecar, "KILL");
}

#[test]
fn a_low_soft_limit_on_descriptors_is_raised_for_the_ranks_pipes() {
    let entry_point = "ulimit -Sn 32; exec \"$0\" run -n 20 echo here";
    let outcome = Outcome::of(Command::new("sh").args(["-c", entry_point, OARLOCK]));
    assert_eq!(outcome.assert_ok().stdout.matches("here").count(), 20);
}

#[test]
fn mistakes_are_named_with_their_cure() {
    for (args, status, words) in [
        ("run -n 0 true", 2, "at least 1"),
        ("run true", 2, "--ranks"),
        ("run -n 2", 2, "<COMMAND>"),
        ("run -n 2 --grace soon true", 2, "number of seconds"),
        ("run -n 2 no-such-program", 127, "no-such-program as rank 0"),
        ("run -n 2 train.py", 127, "-- python train.py"),
        ("run -n 2 ./Cargo.toml", 126, "executable"),
    ] {
        Outcome::of(&mut oarlock(args)).assert_failed(status, &[words]);
    }
}
