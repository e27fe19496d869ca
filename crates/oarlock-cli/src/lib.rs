//! The oarlock command.
