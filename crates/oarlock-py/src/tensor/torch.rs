//! What DLPack leaves unsaid about a PyTorch tensor.

use oarlock::raw::DType::{BF16, Complex32, Complex64, Complex128, F16, F32, F64};
use pyo3::intern;
use pyo3::prelude::*;

use super::packed::Signs;
use super::{Refusal, View};

/// No offset into a storage gets this far, so a higher address needs no second look.
const STORAGE_BYTES_MAX: usize = 1 << 40;

#[inline]
pub fn amend(view: &mut View, tensor: &Bound<'_, PyAny>) -> Result<(), Refusal> {
    let (py, size) = (tensor.py(), view.dtype.size());

    // FSDP frees storage under its tensors, whose address is then just their offset.
    if view.data.addr() < STORAGE_BYTES_MAX {
        let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        if view.data.addr() == offset * size {
            view.data = std::ptr::null_mut();
        }
    }

    // PyTorch negates and conjugates by setting a bit, and leaves memory as it is.
    let is_negated = tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
    view.signs = match view.dtype {
        Complex32 | Complex64 | Complex128 => {
            let is_conjugated = tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?;
            Signs::of_complex(size, is_negated, is_negated != is_conjugated)
        }
        F16 | BF16 | F32 | F64 => Signs::of_real(size, is_negated),
        _ if is_negated => {
            return Err(Refusal::Value("is a negated view: pass its resolve_neg()".into()));
        }
        _ => Signs::default(),
    };
    Ok(())
}
