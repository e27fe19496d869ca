//! Internal to oarlock: the shards of an embedding table. It has the definitions, the key
//! index, the row store and the optimizers, and does no I/O.

#![allow(missing_docs, reason = "only the items that oarlock-ps publishes need them")]

mod arena;
pub mod batch;
mod definition;
pub mod hash;
mod header;
mod index;
mod pool;
mod rows;
mod share;
mod slab;
mod snapshot;
mod table;
mod update;

pub use arena::Arena;
pub use batch::Payload;
pub use definition::{
    Adagrad, Adam, Definition, Ftrl, Init, Layout, Mode, Optimizer, RowwiseAdagrad, Sgd,
};
pub use hash::{SHARDS, hash_key};
pub use header::{Header, Section};
pub use pool::ThreadPool;
pub use rows::CHUNK_BYTES;
pub use share::{ByShard, Share};
pub use snapshot::Sink;
pub use table::Table;
