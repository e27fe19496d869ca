//! Internal to oarlock: all that differs between operating systems.

pub mod process;
mod span;

pub use span::Span;
