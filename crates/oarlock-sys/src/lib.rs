//! Internal to oarlock: all that differs between operating systems.

mod span;

pub use span::Span;
