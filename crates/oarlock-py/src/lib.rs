//! Internal to oarlock: the Python binding.
