//! Makes `-malloc_limit_mb` work. libFuzzer learns of allocations only from a sanitizer, and stable
//! Rust has none, so this stands in for one.
//!
//! It reports all the bytes that are held, so that many small allocations count as one large one.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

type MallocHook = extern "C" fn(*const u8, usize);

static HOOK: OnceLock<MallocHook> = OnceLock::new();
static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
extern "C" fn __sanitizer_install_malloc_and_free_hooks(hook: MallocHook, _: *const ()) -> c_int {
    HOOK.set(hook).is_ok().into()
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: `System` does all the allocating.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let held = HELD_BYTES.fetch_add(layout.size(), Relaxed) + layout.size();
        // Beyond the limit the hook ends the process. A panic's backtrace alone would exceed it.
        if let Some(hook) = HOOK.get().filter(|_| !std::thread::panicking()) {
            hook(std::ptr::null(), held);
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}
