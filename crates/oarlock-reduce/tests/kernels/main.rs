//! The kernels of every instruction set that this CPU has, against a scalar reference.

mod api;
mod halves;
mod properties;
mod reference;
mod support;
mod values;
