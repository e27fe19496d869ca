//! Arguments that have a part for each rank.

use crate::Buffer;
use crate::call::Parts;

/// An input with a part for each rank: `&buffer` for equal parts, or `(&buffer, counts)`.
pub trait InputParts<T>: sealed::Borrowed {}

/// An output with a part for each rank: `&mut buffer` for equal parts, or `(&mut buffer, counts)`.
pub trait OutputParts<T>: sealed::Borrowed {}

/// A started call's buffer with a part for each rank: `buffer` for equal parts, or
/// `(buffer, counts)`.
pub trait OwnedParts<T>: sealed::Owned {
    /// The buffer, which `wait` gives back.
    type Buffer: Buffer<Item = T> + Send + 'static;

    #[doc(hidden)]
    fn into_buffer(self) -> (Self::Buffer, Option<Vec<usize>>);
}

pub(crate) mod sealed {
    pub trait Borrowed {
        fn into_parts(self) -> super::Parts;
    }

    pub trait Owned {}
}

impl<B: Buffer + ?Sized> InputParts<B::Item> for &B {}
impl<B: Buffer + ?Sized> sealed::Borrowed for &B {
    fn into_parts(self) -> Parts {
        Parts::Even(self.readable())
    }
}

impl<B: Buffer + ?Sized, C: AsRef<[usize]>> InputParts<B::Item> for (&B, C) {}
impl<B: Buffer + ?Sized, C: AsRef<[usize]>> sealed::Borrowed for (&B, C) {
    fn into_parts(self) -> Parts {
        Parts::Counted(self.0.readable(), self.1.as_ref().to_vec())
    }
}

impl<B: Buffer + ?Sized> OutputParts<B::Item> for &mut B {}
impl<B: Buffer + ?Sized> sealed::Borrowed for &mut B {
    fn into_parts(self) -> Parts {
        Parts::Even(self.writable())
    }
}

impl<B: Buffer + ?Sized, C: AsRef<[usize]>> OutputParts<B::Item> for (&mut B, C) {}
impl<B: Buffer + ?Sized, C: AsRef<[usize]>> sealed::Borrowed for (&mut B, C) {
    fn into_parts(self) -> Parts {
        Parts::Counted(self.0.writable(), self.1.as_ref().to_vec())
    }
}

impl<B: Buffer> sealed::Owned for B {}
impl<B: Buffer + Send + 'static> OwnedParts<B::Item> for B {
    type Buffer = B;

    fn into_buffer(self) -> (B, Option<Vec<usize>>) {
        (self, None)
    }
}

impl<B: Buffer, C: AsRef<[usize]>> sealed::Owned for (B, C) {}
impl<B: Buffer + Send + 'static, C: AsRef<[usize]>> OwnedParts<B::Item> for (B, C) {
    type Buffer = B;

    fn into_buffer(self) -> (B, Option<Vec<usize>>) {
        (self.0, Some(self.1.as_ref().to_vec()))
    }
}
