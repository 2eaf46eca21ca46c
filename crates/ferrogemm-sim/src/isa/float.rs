//! Floating-point arithmetic, scalar and packed. It computes in `f64` and rounds once, so the
//! approximate instructions come out more exact than on the hardware.

use std::array::from_fn;

use super::{Decoder, Op, Type, effect};
use crate::fault::Result;
use crate::number::{Format, Rounding, sticky_sum};
use crate::simd::{canonical_bits, fused_multiply_add};

/// The modifiers that all floating-point instructions share.
#[derive(Clone, Copy)]
struct Mode {
    format: Format,
    packed: u32,
    rounding: Rounding,
    flush: bool,
    saturate: bool,
}

impl Mode {
    fn decode(d: &mut Decoder) -> Result<Self> {
        let (format, packed) = d.float_type()?;
        let rounding = d.rounding("").unwrap_or(Rounding::NearestEven);
        Ok(Self { format, packed, rounding, flush: d.flag("ftz"), saturate: d.flag("sat") })
    }

    /// Whether the host's own `f32` arithmetic gives the same result.
    fn is_native(self) -> bool {
        self.format == Format::F32
            && self.rounding == Rounding::NearestEven
            && !self.flush
            && !self.saturate
    }

    fn apply<const N: usize>(self, d: &mut Decoder, function: fn([f64; N]) -> f64) -> Result<Op> {
        let Self { format, packed, .. } = self;
        let flush = move |value| if self.flush { format.flush(value) } else { value };
        d.lanewise([Type::Float(format, packed); N], move |inputs| {
            (0..packed).map(|part| part * format.bits()).fold(0, |result, shift| {
                let value = flush(function(inputs.map(|code| flush(format.decode(code >> shift)))));
                let value = if self.saturate { saturate(value) } else { value };
                result | format.encode(value, self.rounding, false) << shift
            })
        })
    }
}

/// Clamps to [0, 1], and turns NaN into zero.
pub fn saturate(value: f64) -> f64 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}

fn native(
    d: &mut Decoder,
    function: impl Fn(f32, f32) -> f32 + Send + Sync + 'static,
) -> Result<Op> {
    let (result, [a, b]) = d.lanewise_operands([Type::F32; 2])?;
    effect(move |context| {
        let registers = &mut context.warp.registers;
        let (a, b) = (registers.row(a.slot), registers.row(b.slot));
        let row = from_fn(|lane| {
            canonical_bits(function(f32::from_bits(a[lane]), f32::from_bits(b[lane])))
        });
        registers.set_row(result.slot, context.active, &row);
        Ok(())
    })
}

fn native_fma(d: &mut Decoder) -> Result<Op> {
    let (result, [a, b, c]) = d.lanewise_operands([Type::F32; 3])?;
    effect(move |context| {
        let registers = &mut context.warp.registers;
        let row =
            fused_multiply_add(registers.row(a.slot), registers.row(b.slot), registers.row(c.slot));
        registers.set_row(result.slot, context.active, &row);
        Ok(())
    })
}

pub fn arithmetic(d: &mut Decoder) -> Result<Op> {
    let mode = Mode::decode(d)?;
    match (d.name, mode.is_native()) {
        ("add", true) => native(d, |a, b| a + b),
        ("sub", true) => native(d, |a, b| a - b),
        ("mul", true) => native(d, |a, b| a * b),
        (_, true) => native_fma(d),
        ("add", _) => mode.apply(d, |[a, b]| sticky_sum(a, b)),
        ("sub", _) => mode.apply(d, |[a, b]| sticky_sum(a, -b)),
        ("mul", _) => mode.apply(d, |[a, b]| a * b),
        _ if d.flag("relu") => {
            mode.apply(d, |[a, b, c]| sticky_sum(a * b, c).clamp(0.0, f64::INFINITY))
        }
        _ => mode.apply(d, |[a, b, c]| sticky_sum(a * b, c)),
    }
}

/// Prefers a number to NaN, and +0 to -0.
fn larger(a: f64, b: f64) -> f64 {
    if b.is_nan() || (!a.is_nan() && a.total_cmp(&b).is_ge()) { a } else { b }
}

fn larger_or_nan(a: f64, b: f64) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { larger(a, b) }
}

pub fn extremum(d: &mut Decoder) -> Result<Op> {
    let mode = Mode::decode(d)?;
    if d.name == "max" && d.flag("xorsign") {
        d.one_of(&["abs"])?;
        d.one_of(&["NaN"])?;
        return mode.apply(d, |[a, b]| larger_or_nan(a.abs(), b.abs()) * a.signum() * b.signum());
    }
    match (d.name, d.flag("NaN")) {
        ("max", false) => mode.apply(d, |[a, b]| larger(a, b)),
        ("max", true) => mode.apply(d, |[a, b]| larger_or_nan(a, b)),
        (_, false) => mode.apply(d, |[a, b]| -larger(-a, -b)),
        (_, true) => mode.apply(d, |[a, b]| -larger_or_nan(-a, -b)),
    }
}

pub fn sign(d: &mut Decoder) -> Result<Op> {
    let mode = Mode::decode(d)?;
    match d.name {
        "abs" => mode.apply(d, |[a]| a.abs()),
        _ => mode.apply(d, |[a]| -a),
    }
}

pub fn copysign(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["f32"])?;
    d.lanewise([Type::F32; 2], |[sign, magnitude]| sign & 0x8000_0000 | magnitude & 0x7fff_ffff)
}

pub fn divide(d: &mut Decoder) -> Result<Op> {
    let mode = Mode::decode(d)?;
    match d.any_of(&["approx", "full"]) {
        // It multiplies by a reciprocal, which is zero for the largest divisors.
        Some("approx") => mode.apply(d, |[a, b]| a * Format::F32.flush(1.0 / b)),
        _ => mode.apply(d, |[a, b]| a / b),
    }
}

pub fn function(d: &mut Decoder) -> Result<Op> {
    let mode = Mode::decode(d)?;
    d.flag("approx");
    match d.name {
        "rcp" => mode.apply(d, |[a]| 1.0 / a),
        "sqrt" => mode.apply(d, |[a]| a.sqrt()),
        "rsqrt" => mode.apply(d, |[a]| 1.0 / a.sqrt()),
        "ex2" => mode.apply(d, |[a]| a.exp2()),
        "lg2" => mode.apply(d, |[a]| a.log2()),
        _ => mode.apply(d, |[a]| a.tanh()),
    }
}
