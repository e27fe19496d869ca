//! Internal to oarlock: all that differs between operating systems.
//!
//! - `memory`: a sparse file in memory, with no name, that processes can map;
//! - `allowance`: how much memory this process may use;
//! - `mailbox`: a way to hand that file to a process on the same host, and to no other;
//! - `pages`: private memory, in huge pages where the system has them;
//! - `cpu`: hints to the cache, and vector instructions that are chosen at run time;
//! - `file`: keeping a file that is only written out of the system's cache;
//! - `futex`: a wait on a word of shared memory that another process can end;
//! - `socket`: writes that raise no signal, and whether the peer's kernel answers;
//! - `fork`: descriptors that a forked child does not keep open;
//! - `snapshot`: shared memory of which a forked child gets a copy;
//! - `library`: libraries that are loaded at run time;
//! - `limits`: the limits that `ulimit` sets;
//! - `machine`: who and where this process is, and the cores that it may use;
//! - `process`: starting, pinning and ending the ranks of a local job.
//!
//! Each is written for what macOS has, and defers to `linux` where that has something better.
//! `darwin` holds the few calls that only macOS answers. On Linux it is a stand-in with the same
//! limits, so that [`portable`] can run everything else there.

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
compile_error!("oarlock runs on Linux and macOS");

/// Returns the value from the calling function if Linux's own mechanisms are in use.
macro_rules! return_on_linux {
    ($value:expr) => {
        #[cfg(target_os = "linux")]
        if !$crate::portable::is_on() {
            return $value;
        }
    };
}

mod allowance;
pub mod cpu;
#[cfg_attr(target_os = "macos", path = "darwin/real.rs")]
#[cfg_attr(target_os = "linux", path = "darwin/stand_in.rs")]
mod darwin;
#[cfg(test)]
#[path = "darwin/tests.rs"]
mod darwin_tests;
pub mod file;
pub mod fork;
pub mod library;
pub mod limits;
#[cfg(target_os = "linux")]
mod linux;
mod liveness;
pub mod machine;
mod mailbox;
mod mapping;
pub mod memory;
mod pages;
pub mod pid;
pub mod portable;
pub mod process;
mod random;
mod snapshot;
pub mod socket;
mod span;

/// Sleeping on a word that may be shared with other processes.
pub mod futex {
    pub use crate::darwin::{wait, wake_all};
}

pub use mailbox::{Delivery, Mailbox};
pub use mapping::Mapping;
pub use memory::SharedFile;
pub use pages::{HUGE_PAGE_BYTES, MAP_ALIGN, Pages, page_bytes};
pub use random::random;
pub use snapshot::CopyOnFork;
pub use span::Span;
