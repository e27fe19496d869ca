//! Where this process runs, and with what.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The host's name, for messages.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A label that is the same for processes that compete for the same cores.
pub fn kernel_id() -> String {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    boot_id.map_or_else(|_| hostname(), |id| id.trim().to_owned())
}

/// A label that, within a kernel, is the same for processes with the same loopback interface.
pub fn network_id() -> u64 {
    rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.st_ino)
}

/// The megabits per second that a network interface claims, if it claims any.
pub fn interface_speed(name: &str) -> Option<u32> {
    let speed = fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?;
    speed.trim().parse().ok().filter(|&speed| speed > 0)
}

/// The cores on which this thread may run.
pub fn allowed_cores() -> Vec<usize> {
    match sched_getaffinity(None) {
        Ok(set) => (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect(),
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

/// How many cores' worth of time the process's control group may use, if it is limited.
pub fn core_quota() -> Option<f64> {
    let ratio = |quota: &str, period: &str| {
        let (quota, period): (f64, f64) = (quota.trim().parse().ok()?, period.trim().parse().ok()?);
        (quota > 0.0).then_some(quota / period)
    };
    let read = |folder: &Path, file| fs::read_to_string(folder.join(file)).ok();
    let quota_of = |folder: &Path| match read(folder, "cpu.max") {
        Some(max) => max.split_once(' ').and_then(|(quota, period)| ratio(quota, period)),
        None => ratio(&read(folder, "cpu.cfs_quota_us")?, &read(folder, "cpu.cfs_period_us")?),
    };
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let folders =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => Some(format!("/sys/fs/cgroup{path}")),
            [_, kinds, path] if kinds.split(',').any(|kind| kind == "cpu") => {
                Some(format!("/sys/fs/cgroup/cpu{path}"))
            }
            _ => None,
        });
    folders
        .filter_map(|folder| Path::new(&folder).ancestors().filter_map(quota_of).reduce(f64::min))
        .reduce(f64::min)
}

/// Raises the soft limit on open descriptors to `count`, as far as the hard limit allows.
pub fn allow_descriptors(count: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(count as u64);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// The machine's memory, with its swap.
pub fn memory_bytes() -> usize {
    let info = rustix::system::sysinfo();
    (info.totalram + info.totalswap) as usize * info.mem_unit as usize
}
