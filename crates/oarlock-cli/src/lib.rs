//! The oarlock command.

use std::ffi::OsString;

/// Runs the command and returns its exit status. `args` leaves out the program's name, and
/// `self_command` is how to run this command again.
pub fn main(args: Vec<OsString>, self_command: Vec<OsString>) -> i32 {
    let _ = (args, self_command);
    2
}
