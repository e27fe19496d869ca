//! `oarlock bench`, with real ranks. It checks its own results, so success means right values.

use std::net::TcpListener;

use oarlock::{Communicator, Op};
use serde_json::{Value, json};

use crate::support::*;

const COLLECTIVES: [&str; 8] = [
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
];

#[track_caller]
fn rows(args: &str) -> Vec<Value> {
    let outcome = Outcome::of(&mut oarlock(&format!("{args} --seconds 0 --json")));
    outcome.assert_ok().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// These fields of every row.
fn fields(rows: &[Value], names: &[&str]) -> Value {
    rows.iter().map(|row| names.iter().map(|&name| row[name].clone()).collect::<Value>()).collect()
}

#[test]
fn every_collective_gives_a_row_for_each_size_on_each_transport() {
    for transport in ["shm", "tcp"] {
        for op in COLLECTIVES {
            let rows = rows(&format!("bench {op} -n 3 --sizes 96,300K --transport {transport}"));
            assert_eq!(
                fields(&rows, &["op", "bytes", "ranks", "transport"]),
                json!([[op, 96, 3, transport], [op, 300 << 10, 3, transport]]),
            );
            assert!(rows.iter().all(|row| row["median_us"].as_f64().unwrap() > 0.0));
        }
    }
}

#[test]
fn a_barrier_has_no_size() {
    assert_eq!(fields(&rows("bench barrier -n 2"), &["bytes", "reduce_op"]), json!([[0, null]]));
}

#[test]
fn types_and_ops_give_what_the_reference_expects() {
    for (dtype, ops) in [
        ("bool", "sum prod xor"),
        ("uint8", "prod min"),
        ("int64", "sum avg prod and or xor"),
        ("float16", "sum avg"),
        ("bfloat16", "sum avg max"),
        ("float64", "avg prod"),
        ("complex64", "sum avg prod"),
    ] {
        for op in ops.split(' ') {
            let rows = rows(&format!("bench all_reduce -n 3 --sizes 8K --dtype {dtype} --op {op}"));
            assert_eq!(fields(&rows, &["dtype", "reduce_op"]), json!([[dtype, op]]));
        }
    }
}

#[test]
fn sizes_round_to_equal_parts_of_whole_elements() {
    let rows = rows("bench all_gather -n 3 --sizes 1,64 --rewrite");
    assert_eq!(fields(&rows, &["bytes", "rewrite"]), json!([[12, true], [60, true]]));
}

#[test]
fn without_n_it_is_one_rank_of_the_launchers_job() {
    let launched = rows(&format!("run -n 2 --no-label -- {OARLOCK} bench broadcast --sizes 1K"));
    assert_eq!(fields(&launched, &["ranks"]), json!([[2]]));
    assert_eq!(fields(&rows("bench broadcast --sizes 1K"), &["ranks"]), json!([[1]]));
}

#[test]
fn ranks_that_outnumber_the_cpus_are_not_pinned() {
    let cpus = oarlock_sys::process::pinnable_cpus().len();
    assert_eq!(rows("bench barrier -n 1")[0]["pinned"], cpus >= 1);
    assert_eq!(rows("bench barrier -n 5")[0]["pinned"], cpus >= 5);
}

#[test]
fn the_table_says_what_was_timed() {
    let outcome = Outcome::of(&mut oarlock("bench all_reduce -n 2 --sizes 64,1M --seconds 0"));
    let lines: Vec<_> = outcome.assert_ok().stdout.lines().map(str::trim).collect();
    let [title, "", head, small, large] = lines[..] else { panic!("{lines:#?}") };
    assert!(title.starts_with("all_reduce, float32, sum") && title.contains("2 ranks over shm"));
    assert!(head.starts_with("size") && small.starts_with("64 B") && large.starts_with("1 MiB"));
}

#[test]
fn ranks_that_disagree_fail_and_print_no_figure() {
    let ranks = format!("{OARLOCK} bench all_reduce --sizes $((64 + 64 * RANK))");
    let outcome = Outcome::of(&mut script("-n 2", &ranks));
    outcome.assert_failed(1, &["all_reduce", "first to fail"]);
    assert_eq!(outcome.stdout, "");
}

#[test]
fn a_wrong_result_is_an_error() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let job = Job::start(oarlock("bench all_reduce --sizes 64").envs([
        ("RANK", "0"),
        ("WORLD_SIZE", "2"),
        ("OARLOCK_ADDRESS", &address),
        ("OARLOCK_SECRET", "test"),
    ]));
    // The other rank agrees on pinning as it should, and then adds nothing to the sum.
    let comm = Communicator::builder().rank(1).size(2).address(address).secret("test");
    let comm = comm.join().unwrap();
    comm.all_gather(&[0_u64], &mut [0; 2]).unwrap();
    comm.all_reduce(&mut [false], Op::And).unwrap();
    let _ = comm.all_reduce(&mut [0.0_f32; 16], Op::Sum);
    job.finish().assert_failed(1, &["rank 0 a wrong value at element 0"]);
}

#[test]
fn mistakes_are_named_with_their_cure() {
    for (args, status, words) in [
        ("bench allreduce", 2, "all_reduce"),
        ("bench reduce --sizes 64,4X", 2, "such as 64, 4M or 8G"),
        ("bench reduce --dtype float", 2, "float32"),
        ("bench reduce --op mean", 2, "avg"),
        ("bench reduce -n 2 --op xor", 2, "float32"),
        ("bench reduce --transport udp", 2, "auto, shm, tcp or rdma"),
        ("bench reduce --sizes 9999999999G", 1, "smaller --sizes"),
    ] {
        Outcome::of(&mut oarlock(args)).assert_failed(status, &[words]);
    }
}
