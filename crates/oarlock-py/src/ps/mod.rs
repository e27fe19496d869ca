//! The parameter server's client, under the Python package `oarlock.ps`.

mod bags;
mod client;
mod input;
mod keys;
mod many;
mod pooling;
mod table;

pub use self::bags::Bags;
pub use self::client::PsClient;
pub use self::keys::{are_finite, distinct_keys, hash_keys, sum_rows};
pub use self::many::{start_pulls, start_steps};
pub use self::table::PsTable;
