//! What a release stored opens in every later one.
//!
//! `tests/fixtures/v1` holds the folders of two servers, with every kind of record. The first log is
//! a whole history that ends as after a kill, and the second was compacted midway. Beside them is
//! what the tables held, bit for bit, at the end and after one more step.
//!
//! `tests/fixtures/v2` goes on from those folders, with scaled pushes and new tables. Its first log
//! still has the records of version 1, and its second was compacted again.
//!
//! `tests/fixtures/v3` goes on from those, with a load, a synchronous step, an early eviction and an
//! edit that is still staged. Its first server has the records of all versions, and its second has
//! shards' files. Their checkpoints' format is the same, so it has none.
//!
//! Never change or regenerate those files: if a test here fails, the code has broken users' data. A
//! new version gets a folder of its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use oarlock_ps::{
    Adagrad, Adam, Client, Definition, Ftrl, Init, Mode, RowwiseAdagrad, Sgd, SparseTable, Table,
};
use oarlock_ps_server::{Options, Server};

use crate::servers::{Servers, unused_path};

const SAVED: &str = include_str!("../fixtures/v1/saved.txt");
const STEPPED: &str = include_str!("../fixtures/v1/stepped.txt");
const SAVED_2: &str = include_str!("../fixtures/v2/saved.txt");
const STEPPED_2: &str = include_str!("../fixtures/v2/stepped.txt");
const SAVED_3: &str = include_str!("../fixtures/v3/saved.txt");
const STEPPED_3: &str = include_str!("../fixtures/v3/stepped.txt");

/// The tables that version 2's fixtures add.
const ADDED_IN_2: [&str; 3] = ["resting", "scheduled", "set"];

/// Between them, they have every setting away from its default.
fn definitions() -> BTreeMap<&'static str, Definition> {
    let (normal, uniform) = (Init::normal(0.5, 2.0, u64::MAX), Init::uniform(-1.0, 3.0, 7));
    let sparse = |init| Definition::sparse(2).init(init);
    let adagrad =
        Adagrad::new(0.3).lr_decay(0.1).weight_decay(0.02).initial_accumulator_value(0.4).eps(1e-3);
    let adam = Adam::new(0.1).betas((0.8, 0.95)).eps(1e-2).weight_decay(0.03);
    let momentum = Sgd::new(0.2).momentum(0.9).nesterov(true).weight_decay(0.01);
    let rowwise = RowwiseAdagrad::new(0.2).initial_accumulator_value(0.3).eps(1e-4);
    BTreeMap::from([
        ("adagrad", sparse(normal).optimizer(adagrad).admit_after(3).evict_after(4)),
        ("adam", sparse(uniform).optimizer(adam).mode(Mode::sync(2))),
        ("dense", Definition::dense([2, 2]).optimizer(adam)),
        ("ftrl", sparse(Init::Zeros).optimizer(Ftrl::new(0.4).beta(0.7).l1(0.3).l2(0.2))),
        ("long", Definition::dense([1025])),
        ("momentum", sparse(uniform).optimizer(momentum).mode(Mode::stale(2, 1))),
        // Wide enough for the order of a row's sum to count.
        ("rowwise", Definition::sparse(35).init(normal).optimizer(rowwise).evict_after(2)),
        ("sgd", sparse(normal).optimizer(Sgd::new(0.1).weight_decay(0.05))),
    ])
}

#[test]
fn the_logs_of_version_1_replay_to_the_same_bits() {
    let servers = Servers::in_folder(copy_of(&[("v1/0", "0"), ("v1/1", "1")]), 2, u64::MAX);
    let client = servers.builder().worker(0).connect().unwrap();
    check(&client, SAVED);
    // Only the logs' worker slots say that worker 1 has left. So this is a new job, and the old
    // process is not named.
    let timeout = std::time::Duration::from_secs(2);
    let impatient = servers.builder().worker(0).timeout(timeout).connect().unwrap();
    let error = sparse(&impatient, "adam").push(&[], &[]).unwrap_err();
    assert!(error.to_string().contains("worker 1 (not seen yet)"), "{error}");
    for name in ["adam", "momentum"] {
        sparse(&client, name).set_mode(Mode::Async).unwrap();
    }
    step(&client);
    assert_eq!(describe(&client), STEPPED);
}

#[test]
fn a_checkpoint_of_version_1_loads_on_fewer_and_on_more_servers() {
    for count in [1, 3] {
        let servers = Servers::in_folder(checkpoints_of("v1"), count, u64::MAX);
        let client = servers.connect();
        assert_eq!(client.load("saved").unwrap(), b"epoch 3");
        check(&client, SAVED);
        for name in ["adam", "momentum"] {
            sparse(&client, name).set_mode(Mode::Async).unwrap();
        }
        step(&client);
        assert_eq!(describe(&client), STEPPED);
    }
}

/// With only that byte to change, a kill leaves the log as it was or as this test finds it.
#[test]
fn a_log_of_version_1_says_3_before_it_gets_any_record() {
    let mut servers = Servers::in_folder(copy_of(&[("v1/0", "0"), ("v1/1", "1")]), 2, u64::MAX);
    for index in 0..2 {
        let mut expected = fs::read(fixtures().join(format!("v1/{index}/log"))).unwrap();
        expected[b"oarlock log\n".len()] = 3;
        assert!(fs::read(servers.folder(index).join("log")).unwrap().starts_with(&expected));
    }
    servers.restart();
    check(&servers.connect(), SAVED);
}

#[test]
fn a_table_of_version_1_has_no_id_and_keeps_a_rate_that_was_set() {
    let logs = Servers::in_folder(copy_of(&[("v1/0", "0"), ("v1/1", "1")]), 2, u64::MAX);
    let checkpoint = Servers::in_folder(checkpoints_of("v1"), 1, u64::MAX);
    checkpoint.connect().load("saved").unwrap();
    for client in [logs.connect(), checkpoint.connect()] {
        for (name, lr) in [("adagrad", 0.15), ("sgd", 0.07)] {
            let table = sparse(&client, name);
            table.start_step(&[], &[], 0.5).unwrap().wait().unwrap();
            assert_eq!((table.id(), table.lr()), (Ok(0), Ok(lr)));
        }
    }
}

#[test]
fn the_logs_of_version_2_replay_to_the_same_bits() {
    let servers = Servers::in_folder(copy_of(&[("v2/0", "0"), ("v2/1", "1")]), 2, u64::MAX);
    check_version_2(&servers.connect());
}

#[test]
fn a_checkpoint_of_version_2_loads_on_fewer_and_on_more_servers() {
    for count in [1, 3] {
        let servers = Servers::in_folder(checkpoints_of("v2"), count, u64::MAX);
        let client = servers.connect();
        assert_eq!(client.load("saved").unwrap(), b"epoch 4");
        check_version_2(&client);
    }
}

#[test]
fn the_folders_of_version_3_open_with_the_same_bits() {
    let servers = Servers::in_folder(copy_of(&[("v3/0", "0"), ("v3/1", "1")]), 2, u64::MAX);
    let client = servers.connect();
    assert_eq!(describe_with_ids(&client), SAVED_3);
    scaled_step(&client, 0.7);
    assert_eq!(describe_with_ids(&client), STEPPED_3);
}

#[test]
fn a_later_version_is_refused_and_left_as_it_is() {
    let root = checkpoints_of("v1");
    let servers = Servers::in_folder(root.clone(), 1, u64::MAX);
    let part = fs::read_dir(root.join("0/checkpoints/saved")).unwrap().next().unwrap().unwrap();
    replace(&part.path(), br#""version":"1""#, br#""version":"9""#);

    let dir = root.join("later");
    copy(&fixtures().join("v1/0"), &dir);
    let log = replace(&dir.join("log"), b"oarlock log\n\x01", b"oarlock log\n\x09");
    let options = Options { dir: Some(dir.clone()), ..Options::new(([127, 0, 0, 1], 0).into()) };

    for refusal in [servers.connect().load("saved").err(), Server::start(options).err()] {
        let words = refusal.unwrap().to_string();
        assert!(words.contains("has format version 9") && words.contains("install"), "{words}");
    }
    assert_eq!(fs::read(dir.join("log")).unwrap(), log);
}

/// Such as a copy that was interrupted. Its rows were acknowledged long before.
#[test]
fn a_compacted_log_that_lacks_some_of_its_rows_does_not_pass_for_torn() {
    let dir = copy_of(&[("v1/1", "")]);
    let log = fs::read(dir.join("log")).unwrap();
    let head = log.windows(9).rposition(|it| it == br#""restore""#).unwrap() - 1;
    let options = Options { dir: Some(dir.clone()), ..Options::new(([127, 0, 0, 1], 0).into()) };
    // Between two records, and within one.
    for len in [head - 20, head] {
        fs::write(dir.join("log"), &log[..len]).unwrap();
        let words = Server::start(options.clone()).err().unwrap().to_string();
        assert!(words.contains("is damaged") && !words.contains("truncate"), "{words}");
    }
    fs::remove_dir_all(dir).unwrap();
}

fn check(client: &Client, expected: &str) {
    for (name, definition) in definitions() {
        match client.table(name).unwrap() {
            Table::Sparse(table) => assert_eq!(*table.definition(), definition),
            Table::Dense(table) => assert_eq!(*table.definition(), definition),
            _ => unreachable!(),
        }
    }
    assert_eq!(describe(client), expected);
}

fn check_version_2(client: &Client) {
    assert_eq!(describe_with_ids(client), SAVED_2);
    // This fails unless all servers have the same id and seed.
    let init = Init::normal(0.0, 1.0, None);
    let definition = Definition::sparse(2).init(init).optimizer(Adam::new(0.1));
    client.sparse_table("scheduled", definition).unwrap();
    scaled_step(client, 0.3);
    assert_eq!(describe_with_ids(client), STEPPED_2);
}

fn scaled_step(client: &Client, lr_factor: f64) {
    let keys = [0, 2, 3, 5, 6, 100, u64::MAX];
    for name in ["adagrad", "ftrl", "rowwise", "sgd"].into_iter().chain(ADDED_IN_2) {
        let table = sparse(client, name);
        let gradients = gradients(keys.len() * table.dim());
        table.start_step(&keys, &gradients, lr_factor).unwrap().wait().unwrap();
    }
}

fn describe_with_ids(client: &Client) -> String {
    let ids = ADDED_IN_2.map(|name| format!("{name}: id {}\n", sparse(client, name).id().unwrap()));
    ids.concat() + &describe(client)
}

/// Meets rows, candidates with one push and with two, and a new key. The rows that it leaves out
/// are evicted by their stamps.
fn step(client: &Client) {
    let keys = [0, 2, 3, 5, 6, 100, u64::MAX];
    for name in ["adagrad", "adam", "ftrl", "momentum", "rowwise", "sgd"] {
        let table = sparse(client, name);
        table.push(&keys, &gradients(keys.len() * table.dim())).unwrap();
    }
    let Table::Dense(table) = client.table("dense").unwrap() else { panic!() };
    table.push(&gradients(4)).unwrap();
}

fn gradients(count: usize) -> Vec<f32> {
    (0..count).map(|at| (at * 7 % 11) as f32 / 3.0 - 1.5).collect()
}

fn describe(client: &Client) -> String {
    let bits =
        |row: &[f32]| String::from_iter(row.iter().map(|it| format!(" {:08x}", it.to_bits())));
    let mut text = String::new();
    for name in client.tables().unwrap() {
        match client.table(&name).unwrap() {
            Table::Sparse(table) => {
                let (steps, lr) = (table.steps().unwrap(), table.lr().unwrap());
                text += &format!("{name}: {steps} steps, lr {lr}\n");
                let mut rows = BTreeMap::new();
                for (keys, values) in table.scan().map(Result::unwrap) {
                    rows.extend(keys.into_iter().zip(values.chunks(table.dim()).map(bits)));
                }
                text.extend(rows.iter().map(|(key, row)| format!("  {key}:{row}\n")));
            }
            // Two rows, of which the second is padded.
            Table::Dense(table) if name == "long" => {
                assert_eq!(table.pull().unwrap(), Vec::from_iter((0..1025_u16).map(f32::from)))
            }
            Table::Dense(table) => {
                let (steps, values) = (table.steps().unwrap(), bits(&table.pull().unwrap()));
                text += &format!("{name}: {steps} steps\n {values}\n");
            }
            _ => unreachable!(),
        }
    }
    text
}

fn sparse(client: &Client, name: &str) -> SparseTable {
    let Table::Sparse(table) = client.table(name).unwrap() else { panic!("{name} is dense") };
    table
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// A new folder, with each of these folders of the fixtures at another place in it.
fn copy_of(folders: &[(&str, &str)]) -> PathBuf {
    let root = unused_path();
    folders.iter().for_each(|(from, to)| copy(&fixtures().join(from), &root.join(to)));
    root
}

/// A new folder, whose first server has all parts of a version's checkpoint.
fn checkpoints_of(version: &str) -> PathBuf {
    let [first, second] = [0, 1].map(|server| format!("{version}/{server}/checkpoints"));
    copy_of(&[(&first, "0/checkpoints"), (&second, "0/checkpoints")])
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            copy(&from, &to)
        } else {
            fs::write(to, fs::read(from).unwrap()).unwrap()
        }
    }
}

/// Returns what the file then holds.
fn replace(path: &Path, old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    let at = bytes.windows(old.len()).position(|it| it == old).unwrap();
    bytes[at..][..new.len()].copy_from_slice(new);
    fs::write(path, &bytes).unwrap();
    bytes
}
