//! The communicator and its blocking calls.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use oarlock_reduce::DType;

use crate::buffer::dtype_of;
use crate::call::Call;
use crate::group::Group;
use crate::{Buffer, Builder, Element, InputParts, Op, OutputParts, Result, Shared};

/// A group of ranks that make the same collective calls in the same order.
///
/// Counts are in elements, and ranks are numbered within this communicator. Each call also has a
/// `start_` form that returns at once. Dropping a communicator lets its started calls finish, and
/// then closes it.
pub struct Communicator(Arc<Group>);

impl Communicator {
    /// Joins the job that the launcher's environment describes. Alone, it is a group of one.
    pub fn from_env() -> Result<Communicator> {
        Communicator::builder().join()
    }

    /// Options for joining a job.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(group: Arc<Group>) -> Communicator {
        Communicator(group)
    }

    pub(crate) fn group(&self) -> &Arc<Group> {
        &self.0
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.0.run(DType::U8, Call::Barrier).map(drop)
    }

    /// Replaces `x` with the reduction of all ranks' `x`. Every rank gets the same bits.
    pub fn all_reduce<B: Buffer + ?Sized>(&self, x: &mut B, op: Op) -> Result<()> {
        let x = x.writable();
        self.run::<B>(Call::AllReduce { input: x, output: x, op })
    }

    /// Writes the reduction of all ranks' `x` to `out`.
    pub fn all_reduce_into<B, O>(&self, x: &B, out: &mut O, op: Op) -> Result<()>
    where
        B: Buffer + ?Sized,
        O: Buffer<Item = B::Item> + ?Sized,
    {
        self.run::<B>(Call::AllReduce { input: x.readable(), output: out.writable(), op })
    }

    /// Replaces the root's `x` with the reduction of all ranks' `x`.
    pub fn reduce<B: Buffer + ?Sized>(&self, x: &mut B, root: usize, op: Op) -> Result<()> {
        let x = x.writable();
        self.run::<B>(Call::Reduce { input: x, output: x, root, op })
    }

    /// Copies the root's `x` to every rank.
    pub fn broadcast<B: Buffer + ?Sized>(&self, x: &mut B, root: usize) -> Result<()> {
        self.run::<B>(Call::Broadcast { data: x.writable(), root })
    }

    /// Fills `out` with all ranks' `x`, in rank order. Pass `&mut out` for equal parts, or
    /// `(&mut out, counts)` for uneven ones; the same goes for every argument that has parts.
    pub fn all_gather<B>(&self, x: &B, out: impl OutputParts<B::Item>) -> Result<()>
    where
        B: Buffer + ?Sized,
    {
        self.run::<B>(Call::AllGather { input: x.readable(), output: out.into_parts() })
    }

    /// Reduces all ranks' `x`, and writes part r of the result to rank r's `out`.
    pub fn reduce_scatter<B>(&self, x: impl InputParts<B::Item>, out: &mut B, op: Op) -> Result<()>
    where
        B: Buffer + ?Sized,
    {
        self.run::<B>(Call::ReduceScatter { input: x.into_parts(), output: out.writable(), op })
    }

    /// Sends part r of `x` to rank r, and fills part r of `out` from rank r. Between many hosts,
    /// pass counts on all ranks or on none: small equal parts may travel packed.
    pub fn all_to_all<T: Element>(
        &self,
        x: impl InputParts<T>,
        out: impl OutputParts<T>,
    ) -> Result<()> {
        self.run::<[T]>(Call::AllToAll { input: x.into_parts(), output: out.into_parts() })
    }

    /// Fills the root's `out` with all ranks' `x`, in rank order. Elsewhere `out` is ignored, and
    /// may be empty.
    pub fn gather<B>(&self, x: &B, out: impl OutputParts<B::Item>, root: usize) -> Result<()>
    where
        B: Buffer + ?Sized,
    {
        self.run::<B>(Call::Gather { input: x.readable(), output: Some(out.into_parts()), root })
    }

    /// Writes part r of the root's `x` to rank r's `out`. Elsewhere `x` is ignored, and may be
    /// empty.
    pub fn scatter<B>(&self, x: impl InputParts<B::Item>, out: &mut B, root: usize) -> Result<()>
    where
        B: Buffer + ?Sized,
    {
        self.run::<B>(Call::Scatter { input: Some(x.into_parts()), output: out.writable(), root })
    }

    /// Sends `x` to rank `dst`. It may block until that rank receives it. Messages with the same
    /// tag arrive in order.
    pub fn send<B: Buffer + ?Sized>(&self, x: &B, dst: usize, tag: u64) -> Result<()> {
        self.run::<B>(Call::Send { data: x.readable(), dst, tag })
    }

    /// Receives a message of exactly `x`'s length from `src`, or from any rank if that is `None`.
    /// Returns the sender.
    pub fn recv<B>(&self, x: &mut B, src: impl Into<Option<usize>>, tag: u64) -> Result<usize>
    where
        B: Buffer + ?Sized,
    {
        self.0.run(dtype_of::<B>(), Call::Recv { data: x.writable(), src: src.into(), tag })
    }

    /// Makes a communicator of the ranks that pass the same `color`, ordered by `key` and then by
    /// rank. All ranks call it; one that passes `None` gets `None`.
    pub fn split(&self, color: impl Into<Option<u64>>, key: i64) -> Result<Option<Communicator>> {
        Ok(self.0.split(color.into(), key)?.map(Communicator))
    }

    /// Makes a buffer of `len` zeros in shared memory, which reductions within a host read where
    /// it lies. This is a local call, and the buffer outlives the communicator.
    pub fn empty<T: Element>(&self, len: usize) -> Result<Shared<T>> {
        Shared::new(self.0.heap(), len)
    }

    /// How long a call may wait for other ranks. [`Duration::MAX`] is for ever.
    pub fn timeout(&self) -> Duration {
        self.0.timeout()
    }

    /// Changes the timeout on this rank. A communicator made by `split` starts with its parent's.
    pub fn set_timeout(&self, timeout: Duration) {
        self.0.set_timeout(timeout);
    }

    /// Returns a communicator of the ranks that are left after a failure, numbered in order, and
    /// closes this one. All of them call it.
    ///
    /// Ranks that a [`Timeout`](crate::ErrorKind::Timeout) named are left out, and so are those
    /// that don't call it within the timeout. The survivors must be a majority of the ranks that
    /// are not proven dead; a tie goes to the side with the lowest rank. It fails on any other rank.
    pub fn shrink(&self) -> Result<Communicator> {
        self.0.shrink().map(Communicator)
    }

    /// Fails the communicator and what is pending on it, on all ranks. Any thread may call it.
    pub fn abort(&self) {
        self.0.abort();
    }

    /// Leaves the communicator without waiting for other ranks. What this rank has sent is still
    /// delivered; its pending and later calls fail. Communicators split from this one go on.
    pub fn close(&self) {
        self.0.close();
    }

    fn run<B: Buffer + ?Sized>(&self, call: Call) -> Result<()> {
        self.0.run(dtype_of::<B>(), call).map(drop)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
