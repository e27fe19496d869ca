//! Nanoseconds per in-place fold on one core, `Reducer::new` included.
//!
//!     cargo bench -p oarlock-reduce -- "float32 sum" "int8 max"

use std::hint::black_box;
use std::time::Instant;

use oarlock_reduce::{DType, Op, Reducer, instruction_set};
use oarlock_sys::Span;

const SIZES: [usize; 4] = [64, 1 << 10, 32 << 10, 128 << 10];
const USUAL: [&str; 5] =
    ["float32 sum", "float32 avg", "bfloat16 sum", "bfloat16 avg", "float16 sum"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut cases: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    if cases.is_empty() {
        cases.extend(USUAL.map(String::from));
    }
    println!("{:16}sources{}", instruction_set(), SIZES.map(|size| format!("{size:9} B")).concat());
    for case in cases {
        let (dtype, op) = case.split_once(' ').ok_or("expected a case like \"float32 sum\"")?;
        let (dtype, op) = (dtype.parse()?, op.parse()?);
        Reducer::new(dtype, op, 1)?;
        for ranks in [2, 3, 8, 64] {
            let times = SIZES.map(|bytes| format!("{:11.1}", best_ns(dtype, op, ranks, bytes)));
            println!("{case:16}{ranks:7}{}", times.concat());
        }
    }
    Ok(())
}

fn best_ns(dtype: DType, op: Op, ranks: usize, bytes: usize) -> f64 {
    // Zeros, since they stay the same however often they are folded in place.
    let mut memory = Vec::new();
    memory.resize(ranks * bytes + 64, black_box(0));
    let aligned = memory.as_ptr().align_offset(64);
    // SAFETY: `memory` outlives the spans, and is used only through them.
    let whole = unsafe { Span::new(memory.as_mut_ptr(), memory.len()) };
    let sources: Vec<_> = (0..ranks).map(|r| whole.slice(aligned + r * bytes, bytes)).collect();

    let repeats = ((2 << 20) / (ranks * bytes)).max(1);
    let batch = |_| {
        let start = Instant::now();
        for _ in 0..repeats {
            let reducer = Reducer::new(black_box(dtype), black_box(op), ranks).unwrap();
            reducer.fold(black_box(&sources), sources[0]);
        }
        start.elapsed().as_secs_f64() * 1e9 / repeats as f64
    };
    (0..100).map(batch).fold(f64::INFINITY, f64::min)
}
