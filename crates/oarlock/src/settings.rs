//! A job's settings: the builder's options, and the environment for the rest.

use std::env;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::call::RANKS_MAX;
use crate::{Builder, Error, LogLevel, Result, Transport};

/// How far from `MASTER_PORT`, which the launcher itself holds, the ranks meet.
const PORT_OFFSET: u16 = 123;

/// The variables in which launchers give the rank and the size. One may run under a later one.
const LAUNCHERS: [[&str; 2]; 3] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
];
const SLURM: [&str; 2] = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"];

const TIMEOUT: Duration = Duration::from_secs(30 * 60);
const PEER_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct Settings {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// `None` for a rank that is alone, or that has a store.
    pub(crate) address: Option<Address>,
    /// Whether the launcher says that it started all ranks on one machine.
    pub(crate) is_local: bool,
    pub(crate) job_id: String,
    pub(crate) timeout: Duration,
    /// The silence after which a host is lost.
    pub(crate) peer_timeout: Duration,
    pub(crate) transport: Transport,
    pub(crate) secret: Option<String>,
    pub(crate) iface: Option<String>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) rdma_devices: Option<Vec<String>>,
    pub(crate) reproducible: bool,
    pub(crate) log: Option<LogLevel>,
    pub(crate) trace: Option<PathBuf>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Settings {
    pub(crate) fn resolve(builder: &Builder) -> Result<Settings> {
        let (rank, size) = rank_and_size(builder)?;
        let address =
            if size > 1 && builder.store.is_none() { Some(address(builder)?) } else { None };
        let timeout = duration(builder.timeout, "OARLOCK_TIMEOUT", "timeout")?;
        let peer_timeout = duration(builder.peer_timeout, "OARLOCK_PEER_TIMEOUT", "peer timeout")?;
        let range = "a port, or a range such as 40000-40100";
        let ports = setting(builder.ports.clone(), "OARLOCK_PORTS", range, ports)?;
        if let Some(ports) = ports.as_ref().filter(|ports| ports.is_empty() || ports.contains(&0)) {
            return Err(Error::argument(format!("the ports {ports:?} must rise from 1 or more")));
        }
        let transport = setting(builder.transport, "OARLOCK_TRANSPORT", Transport::NAMES, parse)?;
        let reproducible = setting(builder.reproducible, "OARLOCK_REPRODUCIBLE", "1 or 0", flag)?;
        let job_id = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"].map(variable);
        Ok(Settings {
            rank,
            size,
            address,
            is_local: variable("LOCAL_WORLD_SIZE").as_deref().and_then(parse) == Some(size),
            job_id: job_id.map(Option::unwrap_or_default).join("/"),
            timeout: timeout.unwrap_or(TIMEOUT),
            peer_timeout: peer_timeout.unwrap_or(PEER_TIMEOUT),
            transport: transport.unwrap_or_default(),
            secret: builder.secret.clone().or_else(|| variable("OARLOCK_SECRET")),
            iface: builder.iface.clone().or_else(|| variable("OARLOCK_IFACE")),
            ports,
            rdma_devices: rdma_devices(builder)?,
            reproducible: reproducible.unwrap_or(false),
            log: setting(builder.log, "OARLOCK_LOG", LogLevel::NAMES, parse)?,
            trace: trace_folder(builder)?,
        })
    }
}

/// For the log. There is no `Debug`, which would show the secret.
impl std::fmt::Display for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Settings { size, transport, .. } = self;
        write!(f, "size {size}, transport {transport}, ")?;
        if let Some(address) = &self.address {
            write!(f, "address {address}, ")?;
        }
        for (name, limit) in [("timeout", self.timeout), ("peer timeout", self.peer_timeout)] {
            match limit {
                Duration::MAX => write!(f, "no {name}, ")?,
                limit => write!(f, "{name} {limit:?}, ")?,
            }
        }
        f.write_str(if self.secret.is_some() { "and a secret" } else { "and no secret" })
    }
}

fn duration(option: Option<Duration>, name: &str, words: &str) -> Result<Option<Duration>> {
    match setting(option, name, "seconds above 0, or inf", seconds)? {
        Some(Duration::ZERO) => Err(Error::argument(format!("the {words} must be above 0"))),
        duration => Ok(duration),
    }
}

fn rdma_devices(builder: &Builder) -> Result<Option<Vec<String>>> {
    const FORM: &str = "names of devices, such as mlx5_0,mlx5_1";
    let split = |text: &str| {
        let names = text.split([',', ' ']).filter(|name| !name.is_empty());
        Some(Vec::from_iter(names.map(String::from))).filter(|names| !names.is_empty())
    };
    match setting(builder.rdma_devices.clone(), "OARLOCK_RDMA_DEVICES", FORM, split)? {
        Some(names) if names.is_empty() => Err(Error::argument(
            "the list of RDMA devices is empty: name one, or use the transport tcp",
        )),
        names => Ok(names),
    }
}

fn trace_folder(builder: &Builder) -> Result<Option<PathBuf>> {
    match &builder.trace {
        Some(folder) if folder.as_os_str().is_empty() => Err(Error::argument(
            "the trace folder has an empty name: use \".\" for the current one",
        )),
        Some(folder) => Ok(Some(folder.clone())),
        // Not `variable`: a path need not be UTF-8.
        None => Ok(env::var_os("OARLOCK_TRACE").filter(|it| !it.is_empty()).map(PathBuf::from)),
    }
}

pub(crate) fn rank_and_size(builder: &Builder) -> Result<(usize, usize)> {
    let is_set = |names: &[&str; 2]| names.iter().any(|name| variable(name).is_some());
    // A batch script has a rank too, but only `srun` sets this size.
    let slurm = variable(SLURM[1]).map(|_| SLURM);
    let [rank_name, size_name] =
        LAUNCHERS.into_iter().find(is_set).or(slurm).unwrap_or(LAUNCHERS[0]);
    let rank = setting(builder.rank, rank_name, "a whole number from 0", parse)?;
    let size = setting(builder.size, size_name, "a whole number from 1", parse)?;
    let why = match (rank, size) {
        (None, None | Some(1)) => return Ok((0, 1)),
        (_, Some(size)) if !(1..=RANKS_MAX).contains(&size) => {
            format!("the size is {size}, but must be from 1 to {RANKS_MAX}")
        }
        (Some(rank), Some(size)) if rank < size => return Ok((rank, size)),
        (Some(rank), Some(size)) => {
            format!("rank {rank} is not in a job of size {size}: use 0 to {}", size - 1)
        }
        (Some(rank), None) => {
            format!("the rank is {rank}, but no size is given: pass one, or set WORLD_SIZE")
        }
        (None, Some(size)) => {
            format!("the size is {size}, but no rank is given: pass one, or set RANK")
        }
    };
    Err(Error::argument(why))
}

fn address(builder: &Builder) -> Result<Address> {
    const FORM: &str = "host:port, such as node0:29400 or [::1]:29400";
    if let Some(text) = &builder.address {
        let refuse = || Error::argument(format!("{text:?} is no address: use {FORM}"));
        return Address::parse(text).ok_or_else(refuse);
    }
    if let Some(address) = setting(None, "OARLOCK_ADDRESS", FORM, Address::parse)? {
        return Ok(address);
    }
    match (variable("MASTER_ADDR"), setting::<u16>(None, "MASTER_PORT", "a port", parse)?) {
        (Some(host), Some(port)) => Ok(Address {
            host: host.trim().trim_matches(['[', ']']).into(),
            port: port.checked_add(PORT_OFFSET).unwrap_or_else(|| port - PORT_OFFSET),
        }),
        _ => Err(Error::argument(
            "the ranks have nowhere to meet: pass an address, set OARLOCK_ADDRESS to host:port, or \
             use a launcher such as `oarlock run` or torchrun",
        )),
    }
}

impl Address {
    fn parse(text: &str) -> Option<Address> {
        let (host, port) = text.trim().rsplit_once(':')?;
        let host = match host.strip_prefix('[') {
            Some(bracketed) => bracketed.strip_suffix(']')?,
            None if host.contains([':', '/', ' ']) => return None,
            None => host,
        };
        let port = port.parse().ok().filter(|&port| port != 0 && !host.is_empty())?;
        Some(Address { host: host.into(), port })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Address { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// The option if it was given, or else the variable if it is set.
fn setting<T>(
    option: Option<T>,
    name: &str,
    good: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let (None, Some(text)) = (&option, variable(name)) else { return Ok(option) };
    let refuse = || Error::argument(format!("{name} is {text:?}: use {good}"));
    parse(&text).map(Some).ok_or_else(refuse)
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var_os(name).filter(|text| !text.is_empty()).map(|text| text.to_string_lossy().into())
}

fn parse<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.trim().parse().ok()
}

fn seconds(text: &str) -> Option<Duration> {
    let seconds = parse::<f64>(text).filter(|seconds| *seconds > 0.0)?;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(parse(first)?..=parse(last)?).filter(|ports| !ports.is_empty() && !ports.contains(&0))
}

fn flag(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_need_a_host_and_a_port() {
        for good in ["node0:29400", "127.0.0.1:1", "[::1]:65535"] {
            assert_eq!(Address::parse(good).unwrap().to_string(), good);
        }
        for bad in ["node0", ":1", "node0:0", "node0:65536", "::1:5", "[::1:5", "tcp://a:1", "[]:1"]
        {
            assert_eq!(Address::parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn timeouts_are_positive_and_may_be_endless() {
        assert_eq!(seconds(" 1.5 "), Some(Duration::from_millis(1500)));
        assert_eq!(seconds("inf"), Some(Duration::MAX));
        assert_eq!(["0", "-1", "nan", "5s"].map(seconds), [None; 4]);
    }

    #[test]
    fn port_ranges_rise() {
        assert_eq!(["5", "5-7"].map(ports), [Some(5..=5), Some(5..=7)]);
        assert!(["7-5", "0-5", "5-", "a"].map(ports).iter().all(Option::is_none));
    }
}
