//! The switch with which tests make Linux use the mechanisms of macOS.

use std::env;
use std::sync::LazyLock;

/// The environment variable. It is read once, and counts if it is `1`.
pub const VARIABLE: &str = "OARLOCK_PORTABLE";

/// Whether the mechanisms of macOS are in use.
pub fn is_on() -> bool {
    static IS_FORCED: LazyLock<bool> =
        LazyLock::new(|| env::var_os(VARIABLE).is_some_and(|value| value == "1"));
    cfg!(target_os = "macos") || *IS_FORCED
}
