//! The client of oarlock's parameter server, which `oarlock serve` runs.
//!
//! Servers hold tables that are too large for a trainer, each a share of the rows. Trainers *pull*
//! the rows that a batch needs and *push* their gradients, which the servers apply.
//!
//! ```
//! use oarlock_ps::{Client, Definition, Sgd};
//!
//! # use oarlock_ps_server::{Options, Server};
//! # let server = Server::start(Options::new(([127, 0, 0, 1], 0).into()))?;
//! # let address = server.address().to_string();
//! let client = Client::connect([address])?; // Waits for servers that are not up yet.
//! let table = client.sparse_table("users", Definition::sparse(2).optimizer(Sgd::new(0.5)))?;
//! table.push(&[7, 7], &[1.0, 2.0, 1.0, 2.0])?;
//! assert_eq!(table.pull(&[7, 8])?, [-1.0, -2.0, 0.0, 0.0]);
//! # Ok::<(), oarlock_ps::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Connect | [`Client::connect`], [`Client::builder`] |
//! | Make a table | [`Definition`], [`Optimizer`], [`Init`] |
//! | Turn a string into a key | [`hash_key`] |
//! | Train | [`SparseTable`], [`DenseTable`] |
//! | Keep workers in step | [`Mode`] |
//! | Prefetch, or push without waiting | [`Work`] |
//! | Save and load | [`Client::save`], [`Client::load`] |

mod batches;
mod call;
mod catalog;
mod client;
mod connection;
mod core;
mod dense;
mod dial;
mod handle;
mod load;
mod membership;
mod outgoing;
mod queue;
mod save;
mod shared;
mod sparse;
mod succession;
mod unfinished;

pub use client::{Builder, Client, Table};
pub use core::Work;
pub use dense::DenseTable;
pub use load::Others;
pub use oarlock_base::{Error, ErrorKind, Result, Transport};
pub use oarlock_table::batch::{distinct_keys, sum_rows};
pub use oarlock_table::{
    Adagrad, Adam, Definition, Ftrl, Init, Mode, Optimizer, RowwiseAdagrad, Sgd, hash_key,
};
pub use sparse::{Scan, SparseTable, start_pulls, start_steps};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/parameter-server.md")]
struct Manual;
