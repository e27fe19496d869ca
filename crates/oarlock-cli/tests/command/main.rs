//! The command as a user meets it: real processes, signals and pipes.

mod run;
mod support;
