//! The command as a user meets it: real processes, signals and pipes.

mod bench;
mod run;
mod support;
