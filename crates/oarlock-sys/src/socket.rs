//! What TCP sockets need beyond the standard library.

use std::io::{self, IoSlice};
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

/// Makes the connection fail once the peer's kernel has been silent for about `limit`.
pub fn fail_after_silence(socket: impl AsFd, limit: Duration) -> io::Result<()> {
    let second = Duration::from_secs(1);
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, second)?;
    sockopt::set_tcp_keepintvl(&socket, second)?;
    sockopt::set_tcp_keepcnt(&socket, limit.as_secs().saturating_sub(1).clamp(1, 127) as u32)?;
    Ok(())
}
