//! What a fold means, one element at a time. Shares no code with the kernels.

use oarlock_reduce::{DType, Op};

#[derive(Clone, Copy)]
pub enum Kind {
    Bool,
    Unsigned,
    Signed,
    Float(Format),
}

/// What a type's scalars are, and their size. A complex element has two.
pub fn kind(dtype: DType) -> (Kind, usize) {
    match dtype {
        DType::Bool => (Kind::Bool, 1),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => (Kind::Unsigned, dtype.size()),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => (Kind::Signed, dtype.size()),
        DType::F16 | DType::Complex32 => (Kind::Float(F16), 2),
        DType::BF16 => (Kind::Float(BF16), 2),
        DType::F32 | DType::Complex64 => (Kind::Float(F32), 4),
        _ => (Kind::Float(F64), 8),
    }
}

/// An IEEE format, by the widths of its fields.
#[derive(Clone, Copy, PartialEq)]
pub struct Format {
    exponent: i32,
    fraction: i32,
}

pub const F16: Format = Format { exponent: 5, fraction: 10 };
pub const BF16: Format = Format { exponent: 8, fraction: 7 };
const F32: Format = Format { exponent: 8, fraction: 23 };
const F64: Format = Format { exponent: 11, fraction: 52 };

fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Format {
    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    fn sign(self) -> u64 {
        1 << (self.exponent + self.fraction)
    }

    fn infinity(self) -> u64 {
        self.sign() - (1 << self.fraction)
    }

    pub fn max(self) -> f64 {
        self.decode(self.infinity() - 1)
    }

    pub fn decode(self, bits: u64) -> f64 {
        let unsigned = bits & !self.sign();
        let magnitude = if self == F64 {
            f64::from_bits(unsigned)
        } else if unsigned >= self.infinity() {
            if unsigned == self.infinity() { f64::INFINITY } else { f64::NAN }
        } else {
            let exponent = (unsigned >> self.fraction).max(1);
            let steps = unsigned - ((exponent - 1) << self.fraction);
            steps as f64 * two_to(exponent as i32 - self.bias() - self.fraction)
        };
        if bits == unsigned { magnitude } else { -magnitude }
    }

    pub fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign() | (self.sign() - 1);
        }
        if self == F64 {
            return value.to_bits();
        }
        let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
        let exponent = exponent.clamp(1 - self.bias(), self.bias());
        let steps = (value.abs() / two_to(exponent - self.fraction)).round_ties_even() as u64;
        let below = ((exponent + self.bias() - 1) as u64) << self.fraction;
        let sign = if value.is_sign_negative() { self.sign() } else { 0 };
        sign | below.saturating_add(steps).min(self.infinity())
    }

    /// Rounds to the precision that this format accumulates in. A float64 has bits enough that
    /// rounding one operation to it first changes nothing.
    fn round(self, value: f64) -> f64 {
        if self == F64 { value } else { f64::from(value as f32) }
    }
}

/// The fold of `sources`, each with the ranks that it holds, in a group of `ranks`.
pub fn fold(dtype: DType, op: Op, sources: &[(Vec<u8>, usize)], ranks: usize) -> Vec<u8> {
    let (kind, size) = kind(dtype);
    let held: Vec<_> = sources.iter().map(|source| source.1).collect();
    let column = |index: usize| {
        sources.iter().map(move |(bytes, _)| {
            bytes[index * size..][..size].iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
        })
    };
    let scalar = |index: usize| match kind {
        Kind::Bool => truth(op, column(index).map(|bits| bits != 0)),
        Kind::Unsigned => integer(op, column(index).map(i128::from)),
        Kind::Signed => {
            let spare = 128 - 8 * size;
            integer(op, column(index).map(|bits| i128::from(bits) << spare >> spare))
        }
        Kind::Float(format) => {
            let values = |index| column(index).map(|bits| format.decode(bits));
            format.encode(match op {
                Op::Avg => mean(format, &values(index).collect::<Vec<_>>(), &held, ranks),
                Op::Prod if dtype.size() != size => {
                    let factors = values(index & !1).zip(values(index | 1));
                    let (re, im) = factors.reduce(|a, b| complex_product(format, a, b)).unwrap();
                    [re, im][index & 1]
                }
                _ => values(index).reduce(|a, b| format.round(real(op, a, b))).unwrap(),
            })
        }
    };
    let scalars = (0..sources[0].0.len() / size).map(scalar);
    scalars.flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect()
}

fn truth(op: Op, mut values: impl Iterator<Item = bool>) -> u64 {
    u64::from(match op {
        Op::Sum | Op::Max | Op::Or => values.any(|value| value),
        Op::Xor => values.filter(|&value| value).count() % 2 == 1,
        _ => values.all(|value| value),
    })
}

fn integer(op: Op, values: impl ExactSizeIterator<Item = i128>) -> u64 {
    let divisor = if op == Op::Avg { values.len() as i128 } else { 1 };
    let result = values.reduce(|a, b| match op {
        Op::Sum | Op::Avg => a + b,
        Op::Prod => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::And => a & b,
        Op::Or => a | b,
        _ => a ^ b,
    });
    (result.unwrap() / divisor) as u64
}

fn real(op: Op, a: f64, b: f64) -> f64 {
    match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Op::Sum => a + b,
        Op::Prod => a * b,
        Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
        _ => std::cmp::max_by(a, b, f64::total_cmp),
    }
}

fn complex_product(format: Format, (a, b): (f64, f64), (c, d): (f64, f64)) -> (f64, f64) {
    let round = |value| format.round(value);
    (round(round(a * c) - round(b * d)), round(round(a * d) + round(b * c)))
}

fn mean(format: Format, values: &[f64], held: &[usize], ranks: usize) -> f64 {
    let covered: usize = held.iter().sum();
    let divisor = if covered == ranks { ranks } else { covered.next_power_of_two() } as f64;
    let sum = |scale: f64| {
        let weights = held.iter().map(|held| held.next_power_of_two() as f64 * scale);
        let terms = values.iter().zip(weights).map(|(value, weight)| format.round(value * weight));
        terms.reduce(|a, b| format.round(a + b)).unwrap()
    };
    let plain = format.round(sum(1.0) / divisor);
    if plain.abs() <= format.max() {
        return plain;
    }
    let scale = 0.5 / covered.next_power_of_two() as f64;
    let scaled = format.round(sum(scale) / (divisor * scale));
    let is_finite = values.iter().all(|value| value.is_finite());
    if is_finite { scaled.clamp(-format.max(), format.max()) } else { scaled }
}
