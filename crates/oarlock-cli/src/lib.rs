//! The oarlock command.

mod bench;
mod doctor;
mod failure;
mod run;
mod serve;
mod size;

use std::ffi::OsString;
use std::io::{self, Write};
use std::iter;
use std::time::Duration;

use clap::Parser;

/// Collective communication for distributed training.
#[derive(Parser)]
#[command(name = "oarlock", version)]
enum Command {
    /// Start a job's ranks on this machine
    Run(run::Options),
    /// Time a collective, and check its results
    Bench(bench::Options),
    /// Check the paths and settings of this machine, and under a launcher every link
    Doctor(doctor::Options),
    /// Be a parameter server
    Serve(serve::Options),
}

/// Runs the command and returns its exit status. `args` leaves out the program's name, and
/// `self_command` is how to run this command again.
///
/// It takes over the process's signals and children, so the caller should exit afterwards.
pub fn main(args: Vec<OsString>, self_command: Vec<OsString>) -> i32 {
    let outcome = match Command::try_parse_from(iter::once("oarlock".into()).chain(args.clone())) {
        Ok(Command::Run(options)) => run::main(options, &self_command),
        Ok(Command::Serve(options)) => serve::main(options),
        Ok(Command::Bench(options)) => bench::main(&options, [self_command, args].concat()),
        Ok(Command::Doctor(options)) => doctor::main(&options),
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code();
        }
    };
    outcome.map_or_else(
        |failure| {
            say(&failure.message);
            failure.status
        },
        |()| 0,
    )
}

/// Tells the user something. Unlike `eprintln!` it survives a closed terminal, and writes once.
fn say(message: &str) {
    let _ = io::stderr().write_all(format!("oarlock: {message}\n").as_bytes());
}

fn parse_count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("give a whole number, at least 1")
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds, such as 0.5 or 30")
}
