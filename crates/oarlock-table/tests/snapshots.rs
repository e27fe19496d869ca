//! A snapshot gives the rows of its moment, whatever happens between its chunks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use oarlock_table::hash::shard_of;
use oarlock_table::{
    Adagrad, Arena, ByShard, Definition, Header, Init, Payload, Section, Sink, Table,
};

/// Rows so wide that a few hundred make many chunks.
const DIM: usize = 512;

/// By key, the stamp, the values and the state.
type Rows = BTreeMap<u64, (u64, Vec<f32>, Vec<f32>)>;

/// A snapshot, with what each section had at its moment and what it has given since.
struct Watched {
    id: u64,
    expected: [Rows; 2],
    given: [Arc<Mutex<Rows>>; 2],
    has_more: [bool; 2],
}

fn add(rows: &mut Rows, chunk: &Payload, (dim, state_width): (usize, usize)) {
    let (keys, stamps) = chunk.words.split_at(chunk.words.len() / 2);
    let (values, state) = chunk.floats.split_at(keys.len() * dim);
    assert_eq!(state.len(), keys.len() * state_width);
    for (at, (&key, &stamp)) in keys.iter().zip(stamps).enumerate() {
        let (values, state) =
            (&values[at * dim..][..dim], &state[at * state_width..][..state_width]);
        assert!(
            rows.insert(key, (stamp, values.into(), state.into())).is_none(),
            "{key} came twice"
        );
    }
}

fn export(table: &Table, section: Section) -> Rows {
    let (mut rows, mut next) = (Rows::new(), Some(0));
    while let Some(cursor) = next {
        let chunk;
        (chunk, next) = table.export(section, cursor);
        add(&mut rows, &chunk, table.header.widths(section));
    }
    rows
}

impl Watched {
    fn begin(table: &mut Table, id: u64) -> Watched {
        let (expected, header) = (Section::ALL.map(|it| export(table, it)), table.header.clone());
        let given: [Arc<Mutex<Rows>>; 2] = Default::default();
        table.begin_snapshot(id, |section| -> Sink {
            let (rows, widths) = (Arc::clone(&given[section as usize]), header.widths(section));
            Arc::new(move |chunk| add(&mut rows.lock().unwrap(), &chunk, widths))
        });
        Watched { id, expected, given, has_more: [true; 2] }
    }

    /// Takes a section's next chunk, and returns whether the snapshot has ended.
    fn advance(&mut self, table: &mut Table, section: Section, seed: u64) -> bool {
        let (rows, at) = (table.section_mut(section), section as usize);
        assert_eq!(rows.snapshot_len(self.id), Some(self.expected[at].len()), "seed {seed}");
        self.has_more[at] = rows.advance_snapshot(self.id);
        if self.has_more.contains(&true) {
            return false;
        }
        table.end_snapshot(self.id);
        for (given, expected) in self.given.iter().zip(&self.expected) {
            assert!(*given.lock().unwrap() == *expected, "seed {seed}, snapshot {}", self.id);
        }
        true
    }
}

fn change(table: &mut Table, all_keys: &[u64], random: &mut Rng) {
    let count = random.usize(1..80);
    let keys = random.choose_multiple(all_keys.iter().copied(), count);
    let floats = Vec::from_iter(keys.iter().map(|_| vec![random.f32(); DIM])).concat();
    let by_shard = ByShard::new(&keys);
    let share = by_shard.share(0, &floats);
    match random.u8(..12) {
        0 | 1 => table.assign(share).unwrap(),
        2 | 3 => table.remove(&keys),
        4 => drop(table.create_rows(share).unwrap()),
        5 => table.evict_before(table.header.steps.saturating_sub(random.u64(..12))),
        _ => table.push(share, 1.0).unwrap(),
    }
}

#[test]
fn a_snapshot_gives_and_counts_the_rows_of_its_moment() {
    let keys = Vec::from_iter((0..).filter(|&key| shard_of(key) == 0).take(1500));
    for seed in 0..8 {
        let plain = Definition::sparse(DIM).optimizer(Adagrad::new(0.1));
        let plain = plain.init(Init::uniform(0.0, 1.0, seed)).admit_after(1 + seed as u32 % 2);
        let definition = if seed % 4 < 3 { plain.evict_after(4 + 3 * seed) } else { plain };
        let mut table = Table::new(Header::new(definition, seed), 0, &Arena::default()).unwrap();
        let (mut random, mut open, mut ended) = (Rng::with_seed(seed), Vec::new(), 0);
        for step in 0.. {
            change(&mut table, &keys, &mut random);
            if step > 20 && open.len() < 2 && random.u8(..4) == 0 {
                open.push(Watched::begin(&mut table, step));
            }
            let section = Section::ALL[usize::from(random.u8(..4) > 0)];
            let is_over = |it: &mut Watched| random.bool() && it.advance(&mut table, section, seed);
            ended += open.extract_if(.., is_over).count();
            if ended >= 12 {
                break;
            }
        }
    }
}

/// Only a sweep of a large shard leaves expired rows in place, and the index grows meanwhile.
#[test]
fn rows_that_have_expired_but_are_not_swept_are_left_out() {
    let keys = Vec::from_iter((0..).filter(|&key| shard_of(key) == 0).take(9000));
    let definition = Definition::sparse(1).optimizer(Adagrad::new(0.1)).evict_after(40);
    let mut table = Table::new(Header::new(definition, 1), 0, &Arena::default()).unwrap();
    let push = |table: &mut Table, keys: &[u64]| {
        table.push(ByShard::new(keys).share(0, &vec![1.0; keys.len()]), 1.0).unwrap()
    };
    push(&mut table, &keys[..3000]);
    keys[3000..3400].chunks(10).for_each(|keys| push(&mut table, keys));
    let mut watched = Watched::begin(&mut table, 1);
    assert_eq!(watched.expected[Section::Rows as usize].len(), 400);
    assert!(table.section(Section::Rows).len() > 2000);
    push(&mut table, &keys[..1000]);
    table.remove(&keys[1000..1500]);
    push(&mut table, &keys[3200..]);
    while !Section::ALL.into_iter().any(|it| watched.advance(&mut table, it, 0)) {}
}
