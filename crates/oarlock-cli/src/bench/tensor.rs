//! The memory that a benchmark passes to its calls.

use oarlock::raw::Span;

use crate::failure::{Failure, Result};

/// Bytes that live somewhere. Only [`Tensor::on_heap`] knows where.
pub struct Tensor(Box<dyn AsMut<[u8]>>);

impl Tensor {
    /// Ordinary memory, with no more alignment than the allocator gives anyone.
    pub fn on_heap(len: usize) -> Result<Tensor> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| {
            Failure::new(format!("could not allocate {len} bytes; give smaller --sizes"))
        })?;
        bytes.resize(len, 0_u8);
        Ok(Tensor(Box::new(bytes)))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        (*self.0).as_mut()
    }
}

/// Lends two tensors to blocking calls, which must not keep the spans.
#[inline]
pub fn lend<T>(tensors: [&mut Tensor; 2], calls: impl FnOnce([Span; 2]) -> T) -> T {
    calls(tensors.map(|tensor| {
        let bytes = tensor.bytes();
        // SAFETY: the tensor stays borrowed exclusively until the calls have returned.
        unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) }
    }))
}
