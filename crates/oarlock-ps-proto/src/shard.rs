//! One shard of all a server's tables, and the operations that the log's records become.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use oarlock_base::{Result, errors};
use oarlock_table::{Arena, ByShard, Header, Layout, Payload, Section, Share, Sink, Table};

use crate::edit::Edit;

/// About what a table takes in each shard besides its rows.
const EMPTY_TABLE_BYTES: u64 = 2 << 10;

/// A payload that the state and the shards share.
pub type Buffer = Arc<dyn Deref<Target = Payload> + Send + Sync>;

/// Gives the sink for a section of a table.
pub type Sinks = Box<dyn Fn(&str, Section) -> Sink + Send + Sync>;

/// What each shard does with its own keys.
pub enum Op {
    /// A push takes the mean of its inputs.
    Edit {
        table: String,
        edit: Edit,
        inputs: Vec<Input>,
    },
    Define {
        table: String,
        header: Header,
        arena: Arena,
    },
    CreateRows {
        table: String,
        input: Input,
    },
    Restore {
        table: String,
        section: Section,
        input: Input,
    },
    Evict {
        table: String,
        before: u64,
    },
    /// Gives the memory of a table's freed rows back. It changes no contents, so it needs no record.
    Shrink {
        table: String,
    },
    /// Begins a snapshot of all tables.
    Snapshot {
        id: u64,
        sinks: Sinks,
    },
}

/// Some keys of a payload, and their floats.
pub struct Input {
    pub buffer: Buffer,
    keys: Range<usize>,
    floats: Range<usize>,
    /// Made on first use, which is outside the log's lock.
    by_shard: OnceLock<ByShard>,
}

#[derive(Default)]
pub struct Shard {
    pub tables: BTreeMap<String, Table>,
    /// The memory that the rows take, with those that were freed.
    pub bytes: u64,
    /// What the rows take in a file.
    pub exported_bytes: u64,
    /// Tables that were dropped or replaced while a snapshot needed them.
    retired: Vec<(String, Table)>,
}

impl Op {
    pub fn inputs(&self) -> &[Input] {
        match self {
            Op::Edit { inputs, .. } => inputs,
            Op::CreateRows { input, .. } | Op::Restore { input, .. } => std::slice::from_ref(input),
            _ => &[],
        }
    }
}

impl Input {
    pub fn new(buffer: &Buffer, keys: Range<usize>, floats: Range<usize>) -> Input {
        Input { buffer: Arc::clone(buffer), keys, floats, by_shard: OnceLock::new() }
    }

    /// The first `keys` of the words, and all floats.
    pub fn whole(buffer: &Buffer, keys: usize) -> Input {
        Input::new(buffer, 0..keys, 0..buffer.floats.len())
    }

    pub fn keys(&self) -> &[u64] {
        &self.buffer.words[self.keys.clone()]
    }

    pub fn floats(&self) -> &[f32] {
        &self.buffer.floats[self.floats.clone()]
    }

    pub fn share(&self, shard: usize) -> Share<'_> {
        let by_shard = self.by_shard.get_or_init(|| ByShard::new(self.keys()));
        by_shard.share(shard, self.floats())
    }
}

impl Shard {
    /// The table that a client knows by this name and layout.
    pub fn table(&self, name: &str, layout: &Layout) -> Result<&Table> {
        let unknown = || crate::name::unknown("table", name, self.tables.keys());
        let table = self.tables.get(name).ok_or_else(unknown)?;
        check_layout(&table.header, layout).map(|()| table)
    }

    /// Fails only if the system has no memory, and may then have applied a part.
    pub fn apply(&mut self, index: usize, op: &Op) -> io::Result<()> {
        match op {
            Op::Define { table, header, arena } => {
                self.tables.insert(table.clone(), Table::new(header.clone(), index, arena)?);
                self.bytes += EMPTY_TABLE_BYTES;
                Ok(())
            }
            Op::Edit { table, edit: Edit::Drop, .. } => {
                let Some(dropped) = self.tables.remove_entry(table) else { return Ok(()) };
                self.exported_bytes -= sizes(&dropped.1).1;
                self.retired.push(dropped);
                self.free_retired();
                Ok(())
            }
            Op::Edit { table, edit, inputs } => {
                let shares = Vec::from_iter(inputs.iter().map(|it| it.share(index)));
                self.change(table, |table| edit_table(table, edit, &shares))
            }
            Op::CreateRows { table, input } => {
                self.change(table, |it| it.create_rows(input.share(index)).map(drop))
            }
            Op::Restore { table, section, input } => {
                let stamps = &input.buffer.words[input.keys.end..];
                self.change(table, |it| it.import(*section, input.share(index), stamps))
            }
            Op::Evict { table, before } => self.change(table, |it| {
                it.evict_before(*before);
                Ok(())
            }),
            Op::Shrink { table } => self.change(table, |it| {
                Section::ALL.into_iter().for_each(|section| it.section_mut(section).shrink());
                Ok(())
            }),
            Op::Snapshot { id, sinks } => {
                for (name, table) in &mut self.tables {
                    table.begin_snapshot(*id, |section| sinks(name, section));
                }
                Ok(())
            }
        }
    }

    /// How many rows a snapshot has of the table that had this name when it began.
    pub fn snapshot_len(&self, id: u64, name: &str, section: Section) -> usize {
        let retired = self.retired.iter().filter(|it| it.0 == name).map(|it| &it.1);
        let mut tables = retired.chain(self.tables.get(name));
        tables.find_map(|it| it.section(section).snapshot_len(id)).unwrap_or(0)
    }

    /// Passes the next chunk of that table to its sink, and returns whether more are to come.
    pub fn advance_snapshot(&mut self, id: u64, name: &str, section: Section) -> bool {
        let retired = self.retired.iter_mut().filter(|it| it.0 == name).map(|it| &mut it.1);
        retired
            .chain(self.tables.get_mut(name))
            .any(|it| it.section_mut(section).advance_snapshot(id))
    }

    pub fn end_snapshot(&mut self, id: u64) {
        let retired = self.retired.iter_mut().map(|it| &mut it.1);
        retired.chain(self.tables.values_mut()).for_each(|table| table.end_snapshot(id));
        self.free_retired();
    }

    fn free_retired(&mut self) {
        let unneeded = self.retired.extract_if(.., |it| it.1.snapshots().next().is_none());
        self.bytes -= unneeded.map(|it| sizes(&it.1).0 + EMPTY_TABLE_BYTES).sum::<u64>();
    }

    fn change(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Table) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(table) = self.tables.get_mut(name) else { return Ok(()) };
        let (before, outcome, after) = (sizes(table), change(table), sizes(table));
        self.bytes = self.bytes + after.0 - before.0;
        self.exported_bytes = self.exported_bytes + after.1 - before.1;
        outcome
    }
}

fn edit_table(table: &mut Table, edit: &Edit, shares: &[Share]) -> io::Result<()> {
    if let Some(lr_factor) = edit.lr_factor() {
        return Share::with_mean(shares, table.dim(), |mean| table.push(mean, lr_factor));
    }
    match edit {
        Edit::Assign => shares.iter().try_for_each(|share| table.assign(*share))?,
        Edit::Remove => shares.iter().for_each(|share| table.remove(share.keys)),
        _ => edit_header(&mut table.header, edit),
    }
    Ok(())
}

/// Refuses a table that is not the one that a client knows.
pub(crate) fn check_layout(header: &Header, layout: &Layout) -> Result<()> {
    match &header.definition.layout {
        ours if ours == layout => Ok(()),
        ours => Err(errors::mismatch(format!(
            "a drop or a load has replaced the table by one that is {ours}. Open it again"
        ))),
    }
}

/// What an edit does to a table besides its rows.
pub(crate) fn edit_header(header: &mut Header, edit: &Edit) {
    match (edit, edit.lr_factor()) {
        (_, Some(lr_factor)) => header.count_step(lr_factor),
        (Edit::SetLr(lr), _) => (header.lr, header.is_lr_set) = (*lr, true),
        (Edit::SetMode(mode), _) => header.definition.mode = *mode,
        _ => {}
    }
}

fn sizes(table: &Table) -> (u64, u64) {
    (table.bytes().1, Section::ALL.map(|it| table.section(it).exported_bytes()).iter().sum())
}
