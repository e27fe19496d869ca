//! What the fuzz targets share: corrupted input, and checks of the state.

use std::mem;
use std::sync::{Arc, mpsc};

use oarlock_base::Result;
use oarlock_ps_proto::{Buffer, Op, Record, Staged, State, frame};
use oarlock_sys::memory::Allowance;
use oarlock_table::{
    Adam, ByShard, Definition, Header, Init, Payload, SHARDS, Section, Sink, Table, hash,
};
use serde::{Deserialize, Serialize};

use crate::data_dir::DataDir;
use crate::log::replay::recover;
use crate::memory::Memory;
use crate::shards::Shards;

/// A request or a record, which is well-formed unless its head has been corrupted.
#[derive(Deserialize)]
pub(crate) struct Frame<Head> {
    pub(crate) head: Head,
    corruption: Corruption,
    words: Vec<u64>,
    values: Vec<f32>,
    /// The floats for each word.
    width: usize,
    /// Whether each word comes twice, as a key and as a stamp.
    is_chunk: bool,
}

/// A change to some bytes.
#[derive(Deserialize)]
pub(crate) struct Corruption {
    /// Most bytes are left alone, or few scripts would get far.
    chance: u8,
    kind: Option<(u16, Mutation)>,
}

#[derive(Deserialize)]
enum Mutation {
    Cut,
    Flip(u8),
    Insert(String),
    Overwrite(u64),
}

impl<Head: Serialize> Frame<Head> {
    pub fn encode(&self) -> (Vec<u8>, Payload) {
        let mut head = frame::encode(&self.head);
        self.corruption.apply(&mut head);
        let mut floats = Vec::from_iter(self.values.iter().copied().cycle().take(64));
        floats.resize(self.words.len() * (self.width % 64), 1.0);
        (head, Payload { words: self.words.repeat(1 + usize::from(self.is_chunk)), floats })
    }
}

impl Corruption {
    pub fn apply(&self, bytes: &mut Vec<u8>) {
        let Some((at, mutation)) = self.kind.as_ref().filter(|_| self.chance >= 192) else {
            return;
        };
        let Some(at) = usize::from(*at).checked_rem(bytes.len()) else { return };
        match mutation {
            Mutation::Cut => bytes.truncate(at),
            Mutation::Flip(bits) => bytes[at] ^= bits,
            Mutation::Insert(text) => _ = bytes.splice(at..at, text.bytes()),
            Mutation::Overwrite(number) => {
                bytes[at..].iter_mut().zip(number.to_le_bytes()).for_each(|(old, new)| *old = new)
            }
        }
    }
}

/// The table "a", with which scripts begin.
pub(crate) fn first_table() -> Header {
    let definition =
        Definition::sparse(2).optimizer(Adam::new(0.1)).init(Init::normal(0.0, 1.0, 1));
    Header::new(definition.admit_after(2).evict_after(3), 1)
}

/// The server 1, with which folders begin.
pub(crate) fn identity() -> Record {
    Record::Identity { server_id: 1, membership: Default::default(), dedup: Default::default() }
}

pub(crate) fn apply(
    state: &mut State,
    record: Record,
    payload: Payload,
    position: u64,
) -> Result<Vec<Op>> {
    state.check(&record, &payload)?;
    Ok(state.apply(record, &(Arc::new(Box::new(payload)) as Buffer), position))
}

/// What a server that has little memory reads from a folder.
pub(crate) fn restart(dir: &DataDir) -> Result<(State, Shards)> {
    let allowance = Allowance { bytes: 32 << 20, source: "the fuzzer" };
    let (shards, memory) = (Shards::default(), Memory::new(None, Some(allowance), Arc::default()));
    Ok((recover(dir, &shards, &memory)?.state, shards))
}

/// All of a state as text, and checksums of its shards.
pub(crate) fn digest(state: &State, shards: &Shards) -> Vec<String> {
    let is_void = |it: &Record| matches!(it, Record::SetSlots { slots, .. } if slots.is_empty());
    let metadata = state.metadata().into_iter().filter(|it| !is_void(it));
    let mut digest = Vec::from_iter(metadata.map(|it| format!("{it:?}")));
    for (client, Staged { edit, payload, done, .. }) in &state.staged {
        digest.push(format!("{client} {edit:?} {done} {:?}", payload.parts()));
    }
    for index in 0..SHARDS {
        let add = |(name, it): (&String, &mut Table)| format!("{name} {:?}", checksums(it));
        shards.change(index, |shard| digest.extend(shard.tables.iter_mut().map(add)));
    }
    digest
}

/// Neither the order of the rows counts, nor where their chunks end.
fn checksums(table: &mut Table) -> (u64, f64, [(usize, u32); 2]) {
    let (sender, chunks) = mpsc::channel::<Payload>();
    let sink: Sink = Arc::new(move |chunk| sender.send(chunk).unwrap());
    table.begin_snapshot(0, |_| Arc::clone(&sink));
    let sums = Section::ALL.map(|section| {
        let (section, mut rows, mut sum) = (table.section_mut(section), 0, 0_u32);
        let (count, mut has_more) = (section.snapshot_len(0), true);
        while has_more {
            has_more = section.len() > 0 && section.advance_snapshot(0);
            for Payload { words, floats } in chunks.try_iter() {
                rows += words.len() / 2;
                let all = bytemuck::cast_slice(&words).iter().chain(bytemuck::cast_slice(&floats));
                sum = all.fold(sum, |sum, bits| sum.wrapping_add(*bits));
            }
        }
        assert_eq!(Some(rows), count, "a save would write past its tensors");
        (rows, sum)
    });
    table.end_snapshot(0);
    (table.header.steps, table.header.lr, sums)
}

/// Tables that were accepted must also work.
pub(crate) fn exercise(shards: Shards) {
    let (keys, index) = ([0, 1], hash::shard_of(0));
    for mut table in shards.change(index, |it| mem::take(&mut it.tables)).into_values() {
        let mut rows = vec![0.0; keys.len() * table.dim()];
        Table::pull(&[&table; SHARDS], &keys, &mut rows, &mut Vec::new());
        table.push(ByShard::new(&keys).share(index, &rows), 1.0).expect("there is memory");
        checksums(&mut table);
    }
}
