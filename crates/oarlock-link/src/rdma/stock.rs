//! The buffers whose registrations may be kept.
//!
//! A registration holds pages, not addresses. If a user's memory were freed and its addresses used
//! again, a kept one would move stale bytes with no error. So only oarlock's own buffers qualify.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use oarlock_sys::Span;
use oarlock_sys::fork::Generation;
use oarlock_verbs::{Device, Region};

use crate::frame::Loan;

pub(super) struct Stock {
    /// By address.
    buffers: Mutex<BTreeMap<usize, Entry>>,
    /// What all registrations together may lock.
    bytes_max: usize,
}

struct Entry {
    span: Span,
    /// For each device that has been asked. `None` if it refused.
    regions: Vec<(Arc<Device>, Option<Arc<Region>>)>,
}

/// A promise that a buffer keeps its pages until this is dropped.
pub struct Lasting {
    stock: Weak<Stock>,
    address: usize,
    generation: Generation,
}

/// A span's registration on each rail. Its pages stay reachable for as long as this lives.
pub(crate) struct Lease {
    pub(super) regions: Vec<Arc<Region>>,
    pub(crate) loan: Loan,
}

impl Stock {
    pub(super) fn new(bytes_max: usize) -> Arc<Stock> {
        Arc::new(Stock { buffers: Mutex::default(), bytes_max })
    }

    pub(super) fn add(self: &Arc<Self>, span: Span) -> Lasting {
        let address = span.as_ptr().addr();
        self.buffers().insert(address, Entry { span, regions: Vec::new() });
        Lasting { stock: Arc::downgrade(self), address, generation: Generation::current() }
    }

    /// Registers the buffer around `span` on first need.
    pub(super) fn lease<'a>(
        &self,
        span: Span,
        devices: impl Iterator<Item = &'a Arc<Device>>,
    ) -> Option<Lease> {
        let (mut buffers, start) = (self.buffers(), span.as_ptr().addr());
        let (&address, entry) = buffers.range(..=start).next_back()?;
        if start + span.len() > address + entry.span.len() {
            return None;
        }
        let mut lease = Lease { regions: Vec::new(), loan: Loan::default() };
        for (index, device) in devices.enumerate() {
            let region = self.region(&mut buffers, address, device)?;
            let remote = region.remote(span);
            (lease.loan.address, lease.loan.keys[index]) = (remote.address, remote.key);
            lease.regions.push(region);
        }
        Some(lease)
    }

    fn region(
        &self,
        buffers: &mut BTreeMap<usize, Entry>,
        address: usize,
        device: &Arc<Device>,
    ) -> Option<Arc<Region>> {
        let Entry { span, regions } = &buffers[&address];
        if let Some((_, region)) = regions.iter().find(|(other, _)| Arc::ptr_eq(other, device)) {
            return region.clone();
        }
        let locked = |it: &Entry| it.span.len() * it.regions.iter().flat_map(|it| &it.1).count();
        if buffers.values().map(locked).sum::<usize>() + span.len() > self.bytes_max {
            return None;
        }
        let region = Region::readable(device, *span).ok().map(Arc::new);
        buffers.get_mut(&address)?.regions.push((Arc::clone(device), region.clone()));
        region
    }

    fn buffers(&self) -> MutexGuard<'_, BTreeMap<usize, Entry>> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lasting {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that is not there.
        if let Some(stock) = self.stock.upgrade().filter(|_| !self.generation.is_inherited()) {
            stock.buffers().remove(&self.address);
        }
    }
}
