//! The oarlock command, without Python.

use std::env;

fn main() {
    let mut args = env::args_os();
    let name = args.next().unwrap_or_else(|| "oarlock".into());
    let program = env::current_exe().map_or(name, Into::into);
    std::process::exit(oarlock_cli::main(args.collect(), vec![program]));
}
