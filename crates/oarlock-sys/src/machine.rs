//! Where this process runs, and with what.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[cfg(target_os = "linux")]
use crate::linux;
use crate::{darwin, page_bytes};

/// The host's name, for messages.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A label that is the same for processes that compete for the same cores.
pub fn kernel_id() -> String {
    darwin::boot_id().unwrap_or_else(hostname)
}

/// A label that, within a kernel, is the same for processes with the same loopback interface.
pub fn network_id() -> u64 {
    darwin::network_id()
}

/// The megabits per second that a network interface claims, if it claims any.
#[cfg_attr(target_os = "macos", expect(unused_variables))]
pub fn interface_speed(name: &str) -> Option<u32> {
    return_on_linux!(linux::machine::interface_speed(name));
    None
}

/// The cores on which this thread may run.
pub fn allowed_cores() -> Vec<usize> {
    return_on_linux!(linux::machine::allowed_cores());
    (0..count(libc::_SC_NPROCESSORS_ONLN)).collect()
}

/// How many cores the machine has, whichever this process may use.
pub fn online_cores() -> usize {
    count(libc::_SC_NPROCESSORS_ONLN)
}

/// How many cores' worth of time the process's control group may use, if it is limited.
pub fn core_quota() -> Option<f64> {
    return_on_linux!(linux::machine::core_quota());
    None
}

/// Raises the soft limit on open descriptors to `count`, as far as the hard limit allows.
pub fn allow_descriptors(count: usize) {
    /// macOS may refuse more than this, whatever the hard limit says.
    const OPEN_MAX: u64 = 10_240;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raise = |wanted| match current.is_some_and(|current| current < wanted) {
        true => setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }),
        false => Ok(()),
    };
    let wanted = maximum.unwrap_or(u64::MAX).min(count as u64);
    let _ = raise(wanted).or_else(|_| raise(wanted.min(OPEN_MAX)));
}

/// The machine's memory, with its swap if that has a fixed size.
pub fn memory_bytes() -> usize {
    return_on_linux!(linux::machine::memory_bytes());
    count(libc::_SC_PHYS_PAGES) * page_bytes()
}

/// The machine's memory without swap.
pub(crate) fn physical_bytes() -> Option<u64> {
    let pages = count(libc::_SC_PHYS_PAGES);
    (pages > 1).then(|| pages as u64 * page_bytes() as u64)
}

fn count(of: libc::c_int) -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(of) }.max(1) as usize
}
