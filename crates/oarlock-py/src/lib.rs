//! Internal to oarlock: the Python binding.
//!
//! The Rust library, here called the core, is only entered with the GIL released. A waiting main
//! thread takes the GIL to check for Ctrl-C, so another that kept it while waiting could deadlock.

mod argument;
mod array;
mod client_handle;
mod communicator;
mod device;
mod exit;
mod init;
mod interrupt;
mod log;
mod modules;
mod operands;
mod ps;
mod pybuffer;
mod sealed;
mod table_call;
mod tensor;
mod work;

/// The private extension module of the oarlock package.
#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::exit::{
        close_communicators, close_communicators_with, finish_exit, has_communicators_with,
        prepare_exit,
    };
    #[pymodule_export]
    use crate::ps::{
        Bags, PsClient, PsTable, are_finite, distinct_keys, hash_keys, start_pulls, start_steps,
        sum_rows,
    };
    #[pymodule_export]
    use crate::sealed::{Recipient, seal};
    #[pymodule_export]
    use crate::{communicator::Communicator, init::init, init::timeout_variable, work::Work};

    /// Runs the oarlock command, and returns its exit status.
    #[pyfunction]
    fn run_command(py: Python<'_>, args: Vec<OsString>, self_command: Vec<OsString>) -> i32 {
        py.detach(|| oarlock_cli::main(args, self_command))
    }

    #[pymodule_init]
    fn set_up(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        crate::device::install(module.py())?;
        crate::exit::install(module.py());
        Ok(())
    }
}
