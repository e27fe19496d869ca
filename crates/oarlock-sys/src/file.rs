//! Files that are written, and not read again.

use std::fs::File;

/// Begins to write a file's cached pages, and frees those that have been written. Later writes then
/// reuse that memory, and push nothing else out of the cache.
#[cfg_attr(target_os = "macos", expect(unused_variables))]
pub fn uncache(file: &File) {
    return_on_linux!(_ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed));
}
