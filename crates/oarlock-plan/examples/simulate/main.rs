//! Prints the simulated time and sockets of a collective beside its lower bounds.
//!
//!     cargo run --release -p oarlock-plan --example simulate -- --help

mod cluster;
mod options;
mod scenario;
#[cfg(test)]
mod tests;

use std::env;
use std::process::ExitCode;

use options::{Options, USAGE};
use scenario::Scenario;

fn main() -> ExitCode {
    if env::args().any(|word| word == "--help" || word == "-h") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    match Options::parse(env::args().skip(1)) {
        Ok(options) => {
            print_table(&options);
            ExitCode::SUCCESS
        }
        Err(problem) => {
            eprintln!("simulate: {problem}; see --help");
            ExitCode::from(2)
        }
    }
}

fn print_table(options: &Options) {
    let &Options { operation, per_host, network, pipe, fold, .. } = options;
    println!(
        "Simulated, not measured: {operation:?}, {per_host} per host, {} Gbit/s, {} us in flight, \
         {} us a message.\n",
        network.bytes_per_us / options::BYTES_PER_US_IN_A_GBIT,
        network.latency_us,
        network.message_us,
    );
    println!(
        "| Ranks |   Size | Algorithm              | Simulated us | Latency bound | Bandwidth bound | Sockets |"
    );
    println!(
        "|------:|-------:|------------------------|-------------:|--------------:|----------------:|--------:|"
    );
    for &ranks in &options.ranks {
        for &bytes in &options.sizes {
            let scenario = Scenario::new(operation, ranks, per_host, bytes, fold);
            let (chosen, outcome) = scenario.run(network, pipe);
            let mut rows = vec![(chosen.to_string(), outcome)];
            if options.all {
                let all = scenario.run_all(network, pipe).into_iter();
                rows.extend(all.map(|(algorithm, outcome)| (format!("({algorithm})"), outcome)));
            }
            for (algorithm, outcome) in rows {
                println!(
                    "| {ranks:5} | {:>6} | {algorithm:22} | {:12.0} | {:13.0} | {:15.0} | {:7} |",
                    size_label(bytes),
                    outcome.time_us,
                    scenario.latency_bound_us(network),
                    scenario.bandwidth_bound_us(network),
                    outcome.sockets,
                );
            }
        }
    }
}

fn size_label(bytes: usize) -> String {
    let units = [(1 << 30, "G"), (1 << 20, "M"), (1 << 10, "K")];
    let (unit, suffix) =
        units.into_iter().find(|(unit, _)| bytes.is_multiple_of(*unit)).unwrap_or((1, ""));
    format!("{}{suffix}", bytes / unit)
}
