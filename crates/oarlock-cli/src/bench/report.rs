//! Results as people and programs read them.

use std::io::{self, Write};

use crate::size::format_bytes;

/// The result at one size. `docs/command.md` explains the fields.
#[derive(serde::Serialize)]
pub struct Row {
    pub op: String,
    pub bytes: usize,
    pub ranks: usize,
    pub transport: String,
    pub median_us: f64,
    pub p10_us: f64,
    pub p90_us: f64,
    pub dtype: String,
    pub reduce_op: Option<String>,
    pub rewrite: bool,
    pub shared: bool,
    pub pinned: bool,
    pub instruction_set: &'static str,
    pub samples: usize,
    pub calls: usize,
    pub peak_memory_bytes: u64,
}

impl Row {
    pub fn print(&self, json: bool, first: bool) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if json {
            return writeln!(out, "{}", serde_json::to_string(self)?);
        }
        if first {
            writeln!(out, "{}\n", self.title())?;
            writeln!(out, "{}", columns(["size", "median µs", "p10 µs", "p90 µs", "GB/s"]))?;
        }
        let rate = self.bytes as f64 / self.median_us / 1e3;
        let [median, p10, p90, rate] = [self.median_us, self.p10_us, self.p90_us, rate].map(figure);
        writeln!(out, "{}", columns([&format_bytes(self.bytes), &median, &p10, &p90, &rate]))
    }

    fn title(&self) -> String {
        let Row { op, dtype, ranks, transport, .. } = self;
        let plural = if *ranks == 1 { "" } else { "s" };
        let facts = [
            Some(op.clone()),
            (self.bytes > 0).then(|| dtype.clone()),
            self.reduce_op.as_ref().map(|op| format!("{op} with {}", self.instruction_set)),
            Some(format!("{ranks} rank{plural} over {transport}")),
            Some(if self.pinned { "pinned" } else { "not pinned" }.into()),
            self.rewrite.then(|| "input rewritten".into()),
        ];
        facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

fn columns(cells: [&str; 5]) -> String {
    cells.map(|cell| format!("{cell:>11}")).concat()
}

/// Three digits, or all those before the point.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].into_iter().filter(|&limit| value < limit).count();
    format!("{value:.decimals$}")
}
