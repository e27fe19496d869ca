//! Reading environment variables.

use std::env;
use std::str::FromStr;

use crate::{Error, Result};

/// The option if it was given, or else the variable if it is set. `good` describes a valid value.
pub(super) fn setting<T>(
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
pub(super) fn variable(name: &str) -> Option<String> {
    env::var_os(name).filter(|text| !text.is_empty()).map(|text| text.to_string_lossy().into())
}

pub(super) fn parse<T: FromStr>(text: &str) -> Option<T> {
    text.trim().parse().ok()
}
