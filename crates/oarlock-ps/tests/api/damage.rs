//! A folder that lacks something is refused, and is left as it was.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use oarlock_ps::{Client, Definition, Sgd, SparseTable};
use oarlock_ps_server::{Options, Server};

use crate::servers::{Servers, unused_path};

const DIM: usize = 64;
const ROWS: u64 = 100;
const SECTOR_BYTES: usize = 512;

/// By name.
type Files = BTreeMap<String, Vec<u8>>;

/// The files of a stopped server, with two segments after its shards' files.
struct Stopped {
    files: Files,
    pushes: f32,
    dir: PathBuf,
}

fn open(client: &Client, dim: usize) -> SparseTable {
    client.sparse_table("a", Definition::sparse(dim).optimizer(Sgd::new(1.0))).unwrap()
}

fn push(table: &SparseTable, dim: usize) {
    table.push(&Vec::from_iter(0..ROWS), &vec![-1.0; ROWS as usize * dim]).unwrap()
}

fn read(dir: &Path) -> Files {
    let names = fs::read_dir(dir).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let stored = names.filter(|it| !["lock", "reserve", "checkpoints"].contains(&it.as_str()));
    stored.map(|name| (name.clone(), fs::read(dir.join(name)).unwrap())).collect()
}

fn write(dir: &Path, files: &Files) {
    let _ = fs::remove_dir_all(dir);
    fs::create_dir_all(dir).unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(dir.join(name), bytes).unwrap());
}

fn stop(servers: &mut Servers) -> Files {
    servers.running.remove(0).stop().unwrap();
    read(&servers.folder(0))
}

impl Stopped {
    fn new(dim: usize) -> Stopped {
        let (mut servers, mut pushes) = (Servers::new(1, 0), 0.0);
        let table = open(&servers.connect(), dim);
        while servers.metric("oarlock_compactions_total") == 0.0 {
            push(&table, dim);
            pushes += 1.0;
        }
        drop(table);
        let root = unused_path();
        write(&root.join("0"), &stop(&mut servers));
        // This one never compacts, and its load begins a segment.
        let mut servers = Servers::in_folder(root, 1, u64::MAX);
        let client = servers.connect();
        let table = open(&client, dim);
        (0..3).for_each(|_| push(&table, dim));
        client.save("a", b"").unwrap();
        client.load("a").unwrap();
        (0..3).for_each(|_| push(&table, dim));
        drop((table, client));
        Stopped { files: stop(&mut servers), pushes: pushes + 6.0, dir: unused_path() }
    }

    /// The last two.
    fn segments(&self) -> [&str; 2] {
        let mut names = self.files.keys().rev().filter(|it| it.starts_with("log-"));
        let last = names.next().unwrap();
        [names.next().unwrap(), last]
    }

    /// Returns how many pushes the changed folder has, or why it is refused.
    fn start(&self, change: impl FnOnce(&mut Files)) -> Result<f32, String> {
        let mut files = self.files.clone();
        change(&mut files);
        write(&self.dir, &files);
        let any_port = Options::new(([127, 0, 0, 1], 0).into());
        let options = Options { dir: Some(self.dir.clone()), threads: Some(1), ..any_port };
        let server = Server::start(options).map_err(|error| {
            assert!(read(&self.dir) == files, "the folder was changed: {error}");
            error.to_string()
        })?;
        let client = Client::builder().servers([server.address().to_string()]).connect().unwrap();
        let rows = open(&client, DIM).pull(&Vec::from_iter(0..ROWS)).unwrap();
        assert!(rows.iter().all(|it| *it == rows[0]), "some rows lack pushes");
        Ok(rows[0])
    }

    #[track_caller]
    fn assert_refused(&self, words: &str, change: impl FnOnce(&mut Files)) {
        let error = self.start(change).expect_err(words);
        assert!(error.contains(words) && error.contains("Nothing was changed"), "{words}: {error}");
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}

#[test]
fn a_file_that_is_missing_or_foreign_is_refused() {
    let stopped = Stopped::new(DIM);
    assert_eq!(stopped.start(|_| {}), Ok(stopped.pushes));
    let others = [DIM, 2 * DIM].map(Stopped::new);
    for name in ["shard-00", "shard-07", "shard-15"] {
        stopped.assert_refused(name, |files| drop(files.remove(name)));
        for other in others.iter().map(|it| &it.files[name]) {
            stopped.assert_refused(name, |files| drop(files.insert(name.into(), other.clone())));
        }
        let sibling = stopped.files["shard-01"].clone();
        stopped.assert_refused(name, |files| drop(files.insert(name.into(), sibling)));
    }
    // No file knows a segment's name, so the error gives the one before.
    let [earlier, last] = stopped.segments();
    stopped.assert_refused("segment", |files| drop(files.remove(earlier)));
    stopped.assert_refused(earlier, |files| drop(files.remove(last)));
}

#[test]
fn a_flipped_bit_or_a_cut_is_refused_with_the_name_of_its_file() {
    let (stopped, mut random) = (Stopped::new(DIM), fastrand::Rng::with_seed(3));
    for name in stopped.segments().into_iter().chain(["shard-00", "shard-09"]) {
        // A shard's file begins with its format, which has errors of its own.
        let (first, len) =
            (if name.starts_with("log") { 0 } else { 16 }, stopped.files[name].len());
        let anywhere = [(); 8].map(|()| random.usize(first..len));
        for at in [first, first + 11, first + 12, first + 40, len - 1].into_iter().chain(anywhere) {
            let bit = 1 << random.u8(..8);
            stopped.assert_refused(name, |files| files.get_mut(name).unwrap()[at] ^= bit);
            stopped.assert_refused(name, |files| files.get_mut(name).unwrap().truncate(at));
        }
    }
}

#[test]
fn a_sector_of_zeros_is_a_power_loss_only_after_what_was_synced() {
    let stopped = Stopped::new(DIM);
    let (name, push_bytes) = (stopped.segments()[1], ROWS as usize * (8 + 4 * DIM));
    let (len, end) = (stopped.files[name].len(), &stopped.files["synced"][..]);
    let start = u64::from_le_bytes(end.try_into().unwrap()) - len as u64;
    // Amid the last push but one.
    let hole = (len - 3 * push_bytes / 2).next_multiple_of(SECTOR_BYTES);
    let lose = |synced: usize, bytes: usize| {
        move |files: &mut Files| {
            files.get_mut(name).unwrap()[hole..][..bytes].fill(0);
            files.insert("synced".into(), (start + synced as u64).to_le_bytes().into());
        }
    };
    assert_eq!(stopped.start(lose(hole - push_bytes, SECTOR_BYTES)), Ok(stopped.pushes - 2.0));
    stopped.assert_refused(name, lose(hole + push_bytes, SECTOR_BYTES));
    // No disk loses half a sector.
    stopped.assert_refused(name, lose(hole - push_bytes, SECTOR_BYTES / 2));
}
