//! Where the ranks meet: at the user's address, beside the launcher's, or at one made for the job.

use std::fmt;
use std::num::NonZeroU16;
use std::ops::Range;

use oarlock_sys::process;

use super::launcher::{Launcher, number};
use super::slurm;
use super::variable::{parse, setting, variable};
use crate::{Error, Result};

/// How far from the launcher's port, which it holds itself, the ranks meet. It is even: Linux gives
/// odd ports to listeners and even ones to outgoing connections, which are many more.
const PORT_OFFSET: u16 = 122;

/// For launchers that give no port. The kernel hands out none of these, nor do PyTorch's defaults.
const JOB_PORTS: Range<u16> = 20_000..29_000;

const FORM: &str = "host:port, such as node0:29400 or [::1]:29400";
const LOCALHOST: &str = "localhost";

/// Where rank 0 listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A name, or an IP address without brackets.
    pub host: String,
    /// Never 0.
    pub port: u16,
}

/// The address, and a name that tells this job from others that were dealt the same one.
pub(super) fn resolve(chosen: Option<&str>, rank: usize, size: usize) -> Result<(Address, String)> {
    let chosen = chosen.map(str::parse).transpose()?;
    if let Some(address) = setting(chosen, "OARLOCK_ADDRESS", FORM, parse)? {
        return Ok((address, String::new()));
    }
    if let Some(address) = beside_paddle(size)? {
        return Ok((address, String::new()));
    }
    let host = variable("MASTER_ADDR").map(|host| host.trim().trim_matches(['[', ']']).to_owned());
    let port = setting(None, "MASTER_PORT", "a port from 1", parse::<NonZeroU16>)?;
    let port = port.map(|port| offset(port.get()));
    if let (Some(host), Some(port)) = (host.clone(), port) {
        return Ok((Address { host, port }, String::new()));
    }
    let Some((launcher, job)) = Launcher::of_size(size).find_map(|it| Some((it, job_name(it)?)))
    else {
        return Err(nowhere(size));
    };
    let host = match host {
        Some(host) => host,
        None if launcher.is_local() => LOCALHOST.into(),
        None if launcher == Launcher::Slurm => slurm::first_node(rank)?,
        None => return Err(nowhere(size)),
    };
    Ok((Address { host, port: port.unwrap_or_else(|| port_of(&job)) }, job))
}

fn beside_paddle(size: usize) -> Result<Option<Address>> {
    if Launcher::innermost() != Launcher::Paddle || !Launcher::Paddle.has_size(size) {
        return Ok(None);
    }
    let master = setting(None, "PADDLE_MASTER", FORM, parse::<Address>)?;
    // Under other launchers, oarlock's adapter fills this list with mere labels.
    let master = master.or_else(|| parse(variable("PADDLE_TRAINER_ENDPOINTS")?.split(',').next()?));
    Ok(master.map(|Address { host, port }| Address {
        host: if Launcher::Paddle.is_local() { LOCALHOST.into() } else { host },
        port: offset(port),
    }))
}

/// What all ranks of a job agree on, under the launchers that give no port.
fn job_name(launcher: Launcher) -> Option<String> {
    match launcher {
        Launcher::OpenMpi => variable("PMIX_NAMESPACE"),
        // No variable names the job, but all its ranks on a host have a socket to one process.
        Launcher::Mpich if launcher.is_local() => {
            process::socket_peer(number("PMI_FD")?.try_into().ok()?).map(|pid| pid.to_string())
        }
        Launcher::Slurm => {
            Some(format!("{}.{}", variable("SLURM_JOB_ID")?, variable("SLURM_STEP_ID")?))
        }
        _ => None,
    }
}

fn port_of(job: &str) -> u16 {
    let [a, b, c, d, ..] = *blake3::hash(job.as_bytes()).as_bytes();
    JOB_PORTS.start + (u32::from_le_bytes([a, b, c, d]) % JOB_PORTS.len() as u32) as u16
}

fn offset(port: u16) -> u16 {
    port.checked_add(PORT_OFFSET).unwrap_or_else(|| port - PORT_OFFSET)
}

fn nowhere(size: usize) -> Error {
    const NEED: &str = "OARLOCK_ADDRESS=HOST:PORT, with rank 0's host and a free port";
    let mpirun = Launcher::of_size(size).find_map(|launcher| match launcher {
        Launcher::OpenMpi => Some((launcher, "-x OARLOCK_ADDRESS=HOST:PORT")),
        Launcher::Mpich => Some((launcher, "-genv OARLOCK_ADDRESS HOST:PORT")),
        _ => None,
    });
    let why = match (variable("MASTER_ADDR"), variable("MASTER_PORT"), mpirun) {
        (Some(_), None, _) => format!("MASTER_ADDR is set, but not MASTER_PORT. Set it, or {NEED}"),
        (None, Some(_), _) => format!("MASTER_PORT is set, but not MASTER_ADDR. Set it, or {NEED}"),
        (.., Some((launcher, option))) if launcher.is_local() => format!(
            "a wrapper has dropped what names mpirun's job, PMI_FD or PMIX_NAMESPACE. Start mpirun \
             with `{option}`, with localhost and a free port"
        ),
        (.., Some((_, option))) => format!(
            "mpirun gives no address across hosts. Start it with `{option}`, with rank 0's host \
             and a free port"
        ),
        _ if Launcher::of_size(size).next() == Some(Launcher::Paddle) => {
            format!("set PADDLE_MASTER, as Paddle's launcher does, or {NEED}")
        }
        _ => format!("pass an address, set MASTER_ADDR and MASTER_PORT, or set {NEED}"),
    };
    Error::argument(format!("the ranks have nowhere to meet: {why}"))
}

impl std::str::FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Address> {
        let split = || {
            let (host, port) = text.trim().rsplit_once(':')?;
            let host = match host.strip_prefix('[') {
                Some(bracketed) => bracketed.strip_suffix(']')?,
                None if host.contains([':', '/', ' ']) => return None,
                None => host,
            };
            let port = port.parse().ok().filter(|&port| port != 0 && !host.is_empty())?;
            Some(Address { host: host.into(), port })
        };
        split().ok_or_else(|| Error::argument(format!("{text:?} is no address: use {FORM}")))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Address { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_need_a_host_and_a_port() {
        for good in ["node0:29400", "127.0.0.1:1", "[::1]:65535"] {
            assert_eq!(parse::<Address>(good).unwrap().to_string(), good);
        }
        for bad in ["node0", ":1", "node0:0", "node0:65536", "::1:5", "[::1:5", "tcp://a:1", "[]:1"]
        {
            assert_eq!(parse::<Address>(bad), None, "{bad}");
        }
    }

    #[test]
    fn jobs_get_ports_that_are_spread_out() {
        let mut ports = Vec::from_iter((0..100).map(|step| port_of(&format!("4711.{step}"))));
        assert!(ports.iter().all(|port| JOB_PORTS.contains(port)));
        ports.sort_unstable();
        ports.dedup();
        assert!(ports.len() >= 98);
    }
}
