//! Examples that run on several ranks.

/// Opens an example that runs on a thread for each rank, with `comm` and `Op` in scope. Its last
/// line must be `# Ok(()) });`.
macro_rules! on_ranks {
    ($size:literal) => {
        concat!(
            "```\n",
            "# use oarlock::Op;\n",
            "# mod ranks { include!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/tests/api/ranks.rs\")); }\n",
            "# fn run(size: usize, example: fn(oarlock::Communicator) -> oarlock::Result<()>) {\n",
            "#     ranks::job(size, |builder| builder, |comm| example(comm).unwrap());\n",
            "# }\n",
            concat!("# run(", $size, ", |comm| {\n"),
            concat!("// On each of ", $size, " ranks:"),
        )
    };
}

pub(crate) use on_ranks;
