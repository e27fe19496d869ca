//! For the targets in `fuzz/`.

mod checkpoint;
mod input;
mod log;
mod requests;
mod session;

pub use checkpoint::{FuzzedPart, load};
pub use log::{FolderWrite, replay};
pub use session::{ClientAction, serve};
