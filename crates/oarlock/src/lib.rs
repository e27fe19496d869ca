//! Collective communication for distributed training.
