//! The threads that work beside the sessions.

pub(crate) mod compaction;
pub(crate) mod liveness;
pub(crate) mod saves;
pub(crate) mod syncing;
