//! All that a parameter server reads. The first byte chooses: requests, a folder, or a checkpoint.

#![no_main]

use std::path::{Path, PathBuf};
use std::{env, fs, process};

use oarlock_fuzz::steps;
use oarlock_ps_server::fuzzing::{load, replay, serve};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, input)) = input.split_first() else { return };
    let folder = folder();
    match choice % 3 {
        0 => serve(steps(input), &folder),
        1 => replay(steps(input), &folder),
        _ => steps(input).take(1).for_each(|fuzzed| load(fuzzed, &folder)),
    }
    let _ = fs::remove_dir_all(folder);
});

/// In memory if it can be, since a server syncs its files.
fn folder() -> PathBuf {
    let memory = Path::new("/dev/shm");
    let parent = if memory.is_dir() { memory.into() } else { env::temp_dir() };
    parent.join(format!("fuzz-server-{}", process::id()))
}
