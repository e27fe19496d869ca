//! Internal to oarlock: bytes between two processes.
