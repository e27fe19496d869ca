//! A communicator's state.
#![allow(unused, missing_docs)]

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use oarlock_reduce::DType;

use crate::call::Call;
use crate::{Builder, Result};

/// What owns a started call's memory. It is dropped with the [`Pending`] if the call has ended by
/// then, and otherwise when the call ends, on any thread, which it must not block.
pub type Keep = Box<dyn Any + Send>;

/// A started call. Dropping it cancels nothing. Any number of threads may wait on it.
pub struct Pending;

impl Pending {
    /// The call's result if it has ended: the sender of a `recv`, this rank for any other call.
    pub fn result(&self) -> Option<Result<usize>> {
        todo!()
    }
    /// Drives the call until it ends. `None` if `limit` runs out first, which harms nothing.
    pub fn wait(&self, limit: Option<Duration>) -> Option<Result<usize>> {
        todo!()
    }
    pub(crate) fn take_keep(&self) -> Option<Keep> {
        todo!()
    }
}

pub(crate) struct Group;

impl Group {
    pub fn join(builder: Builder) -> Result<Arc<Group>> {
        todo!()
    }
    pub fn rank(&self) -> usize {
        todo!()
    }
    pub fn size(&self) -> usize {
        todo!()
    }
    pub fn run(&self, dtype: DType, call: Call) -> Result<usize> {
        todo!()
    }
    pub fn start(self: &Arc<Self>, dtype: DType, call: Call, keep: Keep) -> Result<Pending> {
        todo!()
    }
    pub fn subgroup(&self, ranks: &[usize], name: &str) -> Result<Arc<Group>> {
        todo!()
    }
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Arc<Group>>> {
        todo!()
    }
    pub fn transport(&self) -> &'static str {
        todo!()
    }
    pub fn timeout(&self) -> Duration {
        todo!()
    }
    pub fn set_timeout(&self, timeout: Duration) {
        todo!()
    }
    pub fn abort(&self) {
        todo!()
    }
    pub fn close(&self) {
        todo!()
    }
    pub fn release(&self) {
        todo!()
    }
}
