//! Parsing the names of types and ops.

use std::fmt::Display;

/// Text that names no element type, or no reduce op.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {given:?}; expected one of {known}")]
pub struct UnknownName {
    kind: &'static str,
    given: String,
    known: String,
}

/// Finds the choice that displays as `text`, ignoring case and surrounding space.
pub(crate) fn parse<T: Copy + Display>(
    kind: &'static str,
    choices: &[T],
    text: &str,
    name: fn(T) -> &'static str,
) -> Result<T, UnknownName> {
    let found = choices.iter().find(|&&choice| name(choice).eq_ignore_ascii_case(text.trim()));
    found.copied().ok_or_else(|| UnknownName { kind, given: text.into(), known: list(choices) })
}

/// Joins names with commas.
pub(crate) fn list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
