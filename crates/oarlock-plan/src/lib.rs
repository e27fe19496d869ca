//! Internal to oarlock: collective algorithms as data.
