//! Reading each variable on its own, so that `oarlock doctor` can report every bad one.

use std::time::Duration;

use super::{Options, Settings, servers};
use crate::{Result, Transport};

type Override = fn(&mut Options);

/// Each variable that oarlock reads, and an option that hides a bad value of it.
const VARIABLES: &[(&str, Override)] = &[
    ("OARLOCK_ADDRESS", |it| it.address = Some("localhost:1".into())),
    ("OARLOCK_CHECKPOINTS", |_| ()),
    ("OARLOCK_ENCRYPT", |it| it.encrypt = Some(false)),
    ("OARLOCK_IFACE", |_| ()),
    ("OARLOCK_LOG", |it| it.log = Some(crate::LogLevel::Off)),
    ("OARLOCK_PEER_TIMEOUT", |it| it.peer_timeout = Some(Duration::MAX)),
    ("OARLOCK_PORTS", |it| it.ports = Some(1..=1)),
    ("OARLOCK_RDMA_DEVICES", |it| it.rdma_devices = Some(vec!["any".into()])),
    ("OARLOCK_REPLACE", |_| ()),
    ("OARLOCK_REPRODUCIBLE", |it| it.reproducible = Some(false)),
    ("OARLOCK_SECRET", |_| ()),
    ("OARLOCK_SERVERS", |_| ()),
    ("OARLOCK_SERVER_DIR", |_| ()),
    ("OARLOCK_TIMEOUT", |it| it.timeout = Some(Duration::MAX)),
    ("OARLOCK_TRACE", |_| ()),
    ("OARLOCK_TRANSPORT", |it| it.transport = Some(Transport::Auto)),
];

/// The names of the variables that oarlock reads.
pub fn variables() -> impl Iterator<Item = &'static str> {
    VARIABLES.iter().map(|(name, _)| *name)
}

/// Fails if joining would refuse the variable's value.
pub fn check_variable(name: &str) -> Result<()> {
    match name {
        "OARLOCK_SERVERS" => servers().map(drop),
        _ => settings_from(name).map(drop),
    }
}

/// What `OARLOCK_TIMEOUT` asks for.
pub fn chosen_timeout() -> Result<Duration> {
    Ok(settings_from("OARLOCK_TIMEOUT")?.timeout)
}

/// What `OARLOCK_TRANSPORT` asks for.
pub fn chosen_transport() -> Result<Transport> {
    Ok(settings_from("OARLOCK_TRANSPORT")?.transport)
}

/// What `OARLOCK_ENCRYPT` asks for.
pub fn chosen_encryption() -> Result<Option<bool>> {
    Ok(settings_from("OARLOCK_ENCRYPT")?.encrypt)
}

/// Settings in which only one variable counts, so that a bad value of another does not hide it.
pub fn settings_from(name: &str) -> Result<Settings> {
    let others = VARIABLES.iter().filter(|(other, _)| *other != name);
    let mut options = Options { rank: Some(0), size: Some(2), ..Options::default() };
    others.for_each(|(_, hide)| hide(&mut options));
    Settings::resolve(&options)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_variable_that_is_read_is_listed() {
        let texts = concat!(include_str!("job.rs"), include_str!("rendezvous.rs")).split('"');
        for name in texts.filter(|text| text.starts_with("OARLOCK_") && !text.contains(' ')) {
            assert!(super::variables().any(|it| it == name), "add {name} to VARIABLES");
        }
    }
}
