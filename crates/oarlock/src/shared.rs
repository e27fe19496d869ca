//! Buffers that live in the host's shared memory.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};
use std::{fmt, slice};

use oarlock_link::Host;
use oarlock_sys::fork::Generation;
use oarlock_sys::{MAP_ALIGN, Mapping, Span};

use crate::{Element, Error, Result, lock};

/// A slice in shared memory, from [`Communicator::empty`](crate::Communicator::empty).
pub struct Shared<T: Element> {
    heap: Arc<Heap>,
    mapping: Mapping,
    offset: u64,
    len: usize,
    of: PhantomData<T>,
}

/// This rank's live [`Shared`] buffers.
pub(crate) struct Heap {
    host: Arc<Host>,
    generation: Generation,
    /// The length and the offset in the host's file, by address.
    blocks: Mutex<BTreeMap<usize, (usize, u64)>>,
}

impl Heap {
    pub(crate) fn new(host: Arc<Host>) -> Heap {
        Heap { host, generation: Generation::current(), blocks: Mutex::default() }
    }

    /// Where in the host's file a span lies, if it does.
    pub(crate) fn locate(&self, span: Span) -> Option<u64> {
        let blocks = lock(&self.blocks);
        let (start, (len, offset)) = blocks.range(..=span.as_ptr().addr()).next_back()?;
        let within = span.as_ptr().addr() - start;
        (within + span.len() <= *len).then(|| offset + within as u64)
    }
}

impl<T: Element> Shared<T> {
    pub(crate) fn new(heap: &Arc<Heap>, len: usize) -> Result<Shared<T>> {
        if heap.generation.is_inherited() {
            return Err(Error::forked());
        }
        let bytes = len.saturating_mul(size_of::<T>());
        // Pages come only when touched, so nothing else would refuse an absurd size in time.
        let memory = oarlock_sys::machine::memory_bytes();
        if bytes > memory {
            return Err(Error::argument(format!(
                "empty: {len} elements need more than this host's {memory} bytes of memory"
            )));
        }
        let offset = heap.host.allocate(bytes.max(1));
        let mapping = heap.host.file().map(offset, bytes.max(1));
        let mapping =
            mapping.map_err(|cause| Error::system(format_args!("map {bytes} bytes"), cause))?;
        let shared = Self { heap: Arc::clone(heap), mapping, offset, len, of: PhantomData };
        lock(&heap.blocks).insert(shared.start().addr(), (bytes, offset));
        Ok(shared)
    }

    pub(crate) fn start(&self) -> *mut T {
        // SAFETY: only the address is taken.
        unsafe { self.mapping.span() }.as_ptr().cast()
    }
}

impl<T: Element> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping holds `len` aligned elements, which begin as zeros, a value of every
        // element type. Other ranks only read it.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Element> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`. A rank that reads it outside a call throws away what it read.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T: Element> Drop for Shared<T> {
    fn drop(&mut self) {
        if !self.heap.generation.is_inherited() {
            lock(&self.heap.blocks).remove(&self.start().addr());
            let bytes = (self.len * size_of::<T>()).next_multiple_of(MAP_ALIGN);
            self.heap.host.file().release(self.offset, bytes);
        }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
