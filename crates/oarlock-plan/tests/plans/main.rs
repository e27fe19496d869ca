//! Tests of the plans, most of them through the symbolic `checker`.

mod broken;
mod call;
mod checker;
mod contract;
mod proofs;
