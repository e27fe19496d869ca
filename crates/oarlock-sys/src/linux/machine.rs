//! What limits a process, and how fast its interfaces are.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

pub(crate) fn interface_speed(name: &str) -> Option<u32> {
    // A tun or tap device claims 10 Gb/s, whatever carries its packets.
    if Path::new(&format!("/sys/class/net/{name}/tun_flags")).exists() {
        return None;
    }
    let speed = fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?;
    speed.trim().parse().ok().filter(|&speed| speed > 0)
}

pub(crate) fn allowed_cores() -> Vec<usize> {
    match sched_getaffinity(None) {
        Ok(set) => (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect(),
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

pub(crate) fn core_quota() -> Option<f64> {
    let ratio = |quota: &str, period: &str| {
        let (quota, period): (f64, f64) = (quota.trim().parse().ok()?, period.trim().parse().ok()?);
        (quota > 0.0).then_some(quota / period)
    };
    let read = |folder: &Path, file| fs::read_to_string(folder.join(file)).ok();
    let quota_of = |folder: &Path| match read(folder, "cpu.max") {
        Some(max) => max.split_once(' ').and_then(|(quota, period)| ratio(quota, period)),
        None => ratio(&read(folder, "cpu.cfs_quota_us")?, &read(folder, "cpu.cfs_period_us")?),
    };
    cgroup_folders("cpu").iter().filter_map(|folder| quota_of(folder)).reduce(f64::min)
}

/// With no limit, version 2 says "max", and version 1 a number beyond any machine's memory.
pub(crate) fn memory_limit() -> Option<u64> {
    let files = ["memory.max", "memory.high", "memory.limit_in_bytes"];
    let paths = cgroup_folders("memory").into_iter().flat_map(|it| files.map(|file| it.join(file)));
    paths.filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok()).min()
}

/// The folders of this process's control groups, of either version, and of their ancestors.
fn cgroup_folders(controller: &str) -> Vec<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let folders =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => Some(format!("/sys/fs/cgroup{path}")),
            [_, kinds, path] if kinds.split(',').any(|kind| kind == controller) => {
                Some(format!("/sys/fs/cgroup/{controller}{path}"))
            }
            _ => None,
        });
    folders.flat_map(|it| Vec::from_iter(Path::new(&it).ancestors().map(PathBuf::from))).collect()
}

pub(crate) fn memory_bytes() -> usize {
    let info = rustix::system::sysinfo();
    (info.totalram + info.totalswap) as usize * info.mem_unit as usize
}
