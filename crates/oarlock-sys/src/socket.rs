//! What TCP sockets need beyond the standard library.

use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::{self, SendAncillaryBuffer, SendFlags, sockopt};

/// Writes what fits. A closed connection is an error, never SIGPIPE.
#[inline]
pub fn send(socket: impl AsFd, parts: &[IoSlice]) -> io::Result<usize> {
    Ok(net::sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
}

/// Whether the peer's kernel has yet to acknowledge some of what was written, and still might.
pub fn has_unacknowledged(socket: impl AsFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request stores one int.
    let status = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    status == 0 && bytes > 0 && net::getpeername(socket).is_ok()
}

/// Makes this kernel ask the peer's for a sign of life whenever it has had none for `period`.
pub fn keep_probing(socket: impl AsFd, period: Duration) -> io::Result<()> {
    /// The most that Linux allows. It is for the caller to give up, not the kernel.
    const PROBES_MAX: u32 = 127;
    sockopt::set_tcp_keepidle(&socket, period)?;
    sockopt::set_tcp_keepintvl(&socket, period)?;
    sockopt::set_tcp_keepcnt(&socket, PROBES_MAX)?;
    Ok(sockopt::set_socket_keepalive(&socket, true)?)
}

/// Makes closing the socket reset the connection, where the end of its process would close it.
pub fn reset_on_close(socket: impl AsFd) -> io::Result<()> {
    Ok(sockopt::set_socket_linger(socket, Some(Duration::ZERO))?)
}

/// The signs of life from the kernel at a connection's other end. It gives them even for a
/// process that is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pulse {
    /// The time since the last one.
    pub silence: Duration,
    /// Whether it has been asked twice since. A kernel whose buffer is full is rarely asked.
    pub is_overdue: bool,
}

/// `None` unless the connection is established.
pub fn pulse(socket: impl AsFd) -> Option<Pulse> {
    const ESTABLISHED: u8 = 1;
    // SAFETY: all zeros is a valid `tcp_info`, and the call fills in at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = mem::zeroed();
        let (descriptor, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as _);
        let into = (&raw mut info).cast();
        libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len);
        info
    };
    let silence_ms = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    let is_resending = info.tcpi_retransmits >= 2 && info.tcpi_last_data_sent < silence_ms;
    (info.tcpi_state == ESTABLISHED).then(|| Pulse {
        silence: Duration::from_millis(silence_ms.into()),
        is_overdue: info.tcpi_probes >= 2 || is_resending,
    })
}
