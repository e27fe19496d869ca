// A job with a thread for each rank. The examples in the docs include this file too.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use oarlock::{Builder, Communicator, Store, StoreError};

#[derive(Clone, Default)]
struct MapStore(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl Store for MapStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), StoreError> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

/// Runs a job, and returns what each rank returned.
pub fn job<T: Send>(
    size: usize,
    options: impl Fn(Builder) -> Builder + Sync,
    rank_main: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    // Tests run side by side, and macOS allows a process 256 by default.
    oarlock_sys::machine::allow_descriptors(4096);
    let store = MapStore::default();
    let run = |rank| {
        let builder = Communicator::builder().rank(rank).size(size).store(store.clone());
        rank_main(options(builder.timeout(Duration::from_secs(60))).join().unwrap())
    };
    thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}
