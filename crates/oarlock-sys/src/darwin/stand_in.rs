//! The functions of `real.rs` on Linux. Each tells no more than macOS does, and refuses what it
//! refuses.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::{fs, io};

use rustix::io::{Errno, Result};
use rustix::shm::{self, Mode, OFlags};
use rustix::thread::futex::{self, Flags, Timespec};

use crate::linux::tcp;
use crate::liveness::SendQueue;
use crate::{Mapping, page_bytes};

/// Including the leading slash.
const NAME_BYTES_MAX: usize = 31;

/// Sleeps while `word` holds `expected`, for at most `limit`. It may return early for no reason.
pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let limit = Timespec::try_from(limit).ok();
    // A changed word, a signal and the limit all mean "look again".
    let _ = futex::wait(word, Flags::empty(), expected, limit.as_ref());
}

/// Wakes every thread that sleeps on `word`.
pub fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}

pub(crate) fn shm_open(name: &str, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    if name.len() > NAME_BYTES_MAX {
        return Err(Errno::NAMETOOLONG);
    }
    shm::open(name, flags, mode)
}

/// An object gets its size once, in whole pages.
pub(crate) fn ftruncate(object: impl AsFd, len: u64) -> Result<()> {
    if rustix::fs::fstat(&object)?.st_size != 0 {
        return Err(Errno::INVAL);
    }
    rustix::fs::ftruncate(object, len.next_multiple_of(page_bytes() as u64))
}

/// The system need never take the pages back.
pub(crate) fn discard(_pages: &Mapping) {}

pub(crate) fn send_queue(socket: BorrowedFd) -> Option<SendQueue> {
    let info = tcp::info(socket);
    (info.tcpi_state != tcp::CLOSED).then(|| SendQueue {
        is_established: info.tcpi_state == tcp::ESTABLISHED,
        bytes: tcp::unacknowledged_bytes(socket),
        window_bytes: info.tcpi_snd_wnd.into(),
        segment_bytes: info.tcpi_snd_mss.into(),
    })
}

pub(crate) fn set_options(
    socket: BorrowedFd,
    set: impl FnOnce(BorrowedFd) -> io::Result<()>,
) -> io::Result<()> {
    if crate::portable::is_on() && send_queue(socket).is_none() {
        return Err(Errno::INVAL.into());
    }
    set(socket)
}

pub(crate) fn boot_id() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().to_owned())
}

/// Each network namespace stands for a machine.
pub(crate) fn network_id() -> u64 {
    match ["/proc/thread-self/ns/net", "/proc"].map(rustix::fs::stat) {
        // In an older gVisor it is a plain file of `/proc`, with another number in each process.
        [Ok(namespace), Ok(proc)] if namespace.st_dev != proc.st_dev => namespace.st_ino,
        _ => 0,
    }
}

pub(crate) fn mapped_bytes() -> Option<(u64, u64)> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let bytes = |field| {
        let kilobytes = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some(kilobytes.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    };
    Some((bytes("VmData:")?, bytes("VmSize:")?))
}
