//! The variables that tell a rank about its job.

use std::net::{Ipv4Addr, TcpListener};
use std::{env, io, thread};

use crate::failure::{Failure, Result};

const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;

/// The variables that all ranks share.
pub struct Environment(Vec<(&'static str, String)>);

impl Environment {
    pub fn new(ranks: usize) -> Result<Environment> {
        let [store_port, meeting_port] =
            free_ports().map_err(Failure::to("find a free port on the loopback interface"))?;
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        let mut variables = vec![
            ("WORLD_SIZE", ranks.to_string()),
            ("LOCAL_WORLD_SIZE", ranks.to_string()),
            ("MASTER_ADDR", HOST.to_string()),
            ("MASTER_PORT", store_port.to_string()),
            ("OARLOCK_ADDRESS", format!("{HOST}:{meeting_port}")),
        ];
        let defaults = [
            ("OARLOCK_SECRET", secret()?),
            // Otherwise every rank starts a thread for every CPU.
            ("OMP_NUM_THREADS", (cpus / ranks).max(1).to_string()),
            // Python holds back what it writes to a pipe, and loses it in a crash.
            ("PYTHONUNBUFFERED", "1".to_owned()),
        ];
        let unset = |name| env::var_os(name).is_none_or(|value| value.is_empty());
        variables.extend(defaults.into_iter().filter(|&(name, _)| unset(name)));
        Ok(Environment(variables))
    }

    /// All the variables of one rank.
    pub fn of(&self, rank: usize) -> impl Iterator<Item = (&'static str, String)> {
        self.0.iter().cloned().chain(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())))
    }
}

fn free_ports() -> io::Result<[u16; 2]> {
    // Both are held at once, so that they differ.
    let (first, second) = (TcpListener::bind((HOST, 0))?, TcpListener::bind((HOST, 0))?);
    Ok([first.local_addr()?.port(), second.local_addr()?.port()])
}

fn secret() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(Failure::to("make a secret for the job"))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}
