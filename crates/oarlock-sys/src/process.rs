//! Starting, placing and ending processes.
