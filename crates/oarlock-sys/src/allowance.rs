//! How much memory this process may use.

use rustix::process::{Resource, getrlimit};

#[cfg(target_os = "linux")]
use crate::linux;
use crate::{darwin, machine};

/// The tightest limit on this process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// What the limit leaves for data.
    pub bytes: u64,
    /// The limit's name in a message, such as "the cgroup's limit".
    pub source: &'static str,
}

/// The least of the machine's memory without swap, the cgroup's limit, and what `ulimit -d` and
/// `ulimit -v` leave beyond what is mapped now.
///
/// Call it once, before starting threads: it also keeps the allocator from holding much for each.
pub fn allowed() -> Option<Allowance> {
    let [data_max, total_max] = [Resource::Data, Resource::As].map(|it| getrlimit(it).current);
    limit_arenas(total_max.is_some());
    let (data_bytes, total_bytes) = darwin::mapped_bytes().unwrap_or_default();
    let limits = [
        (machine::physical_bytes(), "the machine's memory"),
        (cgroup_limit(), "the cgroup's limit"),
        (data_max.map(|max| max.saturating_sub(data_bytes)), "`ulimit -d`"),
        (total_max.map(|max| max.saturating_sub(total_bytes)), "`ulimit -v`"),
    ];
    let known =
        limits.into_iter().filter_map(|(it, source)| Some(Allowance { bytes: it?, source }));
    known.min_by_key(|allowance| allowance.bytes)
}

fn cgroup_limit() -> Option<u64> {
    return_on_linux!(linux::machine::memory_limit());
    None
}

/// glibc gives threads arenas of their own. Each reserves 64 MB of addresses, and by default keeps up
/// to as much of what has been freed.
#[cfg_attr(not(all(target_os = "linux", target_env = "gnu")), expect(unused_variables))]
fn limit_arenas(are_addresses_scarce: bool) {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        let sizes = [(libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)];
        let count = are_addresses_scarce.then_some((libc::M_ARENA_MAX, 1));
        for (setting, value) in sizes.into_iter().chain(count) {
            // SAFETY: `mallopt` has no preconditions, and takes the allocator's lock.
            unsafe { libc::mallopt(setting, value) };
        }
    }
}
