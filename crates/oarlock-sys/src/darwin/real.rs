//! The calls that only macOS answers. `stand_in.rs` has the same for Linux.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::{io, mem, ptr};

pub(crate) use rustix::fs::ftruncate;
pub(crate) use rustix::shm::open as shm_open;

use crate::Mapping;
use crate::liveness::SendQueue;

/// Sleeps while `word` holds `expected`, for at most `limit`. It may return early for no reason.
pub fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let limit_ns = limit.as_nanos().clamp(1, i64::MAX as u128) as u64;
    // SAFETY: the word is aligned, and outlives the call, which only reads it.
    unsafe {
        libc::os_sync_wait_on_address_with_timeout(
            word.as_ptr().cast(),
            expected.into(),
            size_of_val(word),
            libc::OS_SYNC_WAIT_ON_ADDRESS_SHARED,
            libc::OS_CLOCK_MACH_ABSOLUTE_TIME,
            limit_ns,
        )
    };
}

/// Wakes every thread that sleeps on `word`.
pub fn wake_all(word: &AtomicU32) {
    let flags = libc::OS_SYNC_WAKE_BY_ADDRESS_SHARED;
    // SAFETY: the address serves only as a key.
    unsafe { libc::os_sync_wake_by_address_all(word.as_ptr().cast(), size_of_val(word), flags) };
}

/// Lets the system take pages back when it needs them. They may then hold anything.
pub(crate) fn discard(pages: &Mapping) {
    // SAFETY: the pages are mapped, and the caller never looks at them again.
    unsafe {
        libc::madvise(pages.span().as_ptr().cast(), pages.span().len(), libc::MADV_FREE_REUSABLE)
    };
}

/// `None` if the connection has ended.
pub(crate) fn send_queue(socket: BorrowedFd) -> Option<SendQueue> {
    const CLOSED: u8 = 0;
    const ESTABLISHED: u8 = 4;
    // SAFETY: all zeros is a valid value, and the call fills in at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_connection_info = mem::zeroed();
        let (into, mut len) = ((&raw mut info).cast(), size_of_val(&info) as _);
        let option = libc::TCP_CONNECTION_INFO;
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, option, into, &mut len);
        info
    };
    (info.tcpi_state != CLOSED).then(|| SendQueue {
        is_established: info.tcpi_state == ESTABLISHED,
        bytes: info.tcpi_snd_sbbytes.into(),
        window_bytes: info.tcpi_snd_wnd.into(),
        segment_bytes: info.tcpi_maxseg.into(),
    })
}

/// Sets options. That fails on a connection that has ended.
pub(crate) fn set_options(
    socket: BorrowedFd,
    set: impl FnOnce(BorrowedFd) -> io::Result<()>,
) -> io::Result<()> {
    set(socket)
}

/// A label that no other machine has, nor this one after a restart.
pub(crate) fn boot_id() -> Option<String> {
    let mut text = [0_u8; 64];
    let (name, mut len) = (c"kern.bootsessionuuid".as_ptr(), text.len() - 1);
    // SAFETY: the name is a C string, and the call fills in at most `len` bytes.
    unsafe { libc::sysctlbyname(name, text.as_mut_ptr().cast(), &mut len, ptr::null_mut(), 0) };
    let id = CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?;
    (!id.is_empty()).then(|| id.to_owned())
}

/// A Mac has one network.
pub(crate) fn network_id() -> u64 {
    0
}

/// The bytes that count against `ulimit -d`, and against `ulimit -v`. Here both count all mappings.
pub(crate) fn mapped_bytes() -> Option<(u64, u64)> {
    // SAFETY: all zeros is a valid value, and the call fills in at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::proc_taskinfo = mem::zeroed();
        let (into, len) = ((&raw mut info).cast(), size_of_val(&info) as _);
        (libc::proc_pidinfo(libc::getpid(), libc::PROC_PIDTASKINFO, 0, into, len) == len)
            .then_some(info)?
    };
    Some((info.pti_virtual_size, info.pti_virtual_size))
}
