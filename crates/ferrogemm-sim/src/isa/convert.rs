//! `cvt` between integers and floats, scalar and packed.

use super::float::saturate;
use super::{Decoder, Op, Type};
use crate::fault::{Result, ensure};
use crate::number::{Format, Rounding, sticky_sum};

pub fn cvt(d: &mut Decoder) -> Result<Op> {
    let (to, from) = (d.ty()?, d.ty()?);
    match (to, from) {
        (Type::Float(to, count), Type::Float(from, from_count)) => {
            float_to_float(d, to, count, from, from_count)
        }
        (Type::Float(format, _), _) => {
            let rounding = d.rounding("").unwrap_or(Rounding::NearestEven);
            d.lanewise([from], move |[a]| {
                // In two exact parts, since `f64` cannot hold every 64-bit integer.
                let low = a & 0xffff_ffff;
                let value = sticky_sum(from.integer(a - low) as f64, low as f64);
                format.encode(value, rounding, false)
            })
        }
        (_, Type::Float(format, _)) => {
            let rounding = d.rounding("i").unwrap_or(Rounding::TowardZero);
            let flush = d.flag("ftz");
            // The result saturates with or without the modifier.
            d.flag("sat");
            let (least, most) = to.range();
            d.lanewise([from], move |[a]| {
                let value = if flush { format.flush(format.decode(a)) } else { format.decode(a) };
                (rounding.to_integer(value) as i128).clamp(least, most) as u64
            })
        }
        _ if d.flag("sat") => {
            let (least, most) = to.range();
            d.lanewise([from], move |[a]| from.integer(a).clamp(least, most) as u64)
        }
        _ => d.lanewise([from], move |[a]| to.extend(a)),
    }
}

fn float_to_float(
    d: &mut Decoder,
    to: Format,
    count: u32,
    from: Format,
    from_count: u32,
) -> Result<Op> {
    let to_integer = d.rounding("i");
    let rounding = d.rounding("").unwrap_or(Rounding::NearestEven);
    let (flush, unit, finite, relu) =
        (d.flag("ftz"), d.flag("sat"), d.flag("satfinite"), d.flag("relu"));
    ensure!(finite || to != Format::E4m3, Unsupported, "a conversion to e4m3 without `.satfinite`");
    let convert = move |code: u64| {
        let value = from.decode(code);
        let value = if flush { Format::F32.flush(value) } else { value };
        let value = to_integer.map_or(value, |rounding| rounding.to_integer(value));
        let value = if unit { saturate(value) } else { value };
        to.encode(if relu && value <= 0.0 { 0.0 } else { value }, rounding, finite)
    };
    let source = Type::Float(from, from_count);
    match (count, from_count) {
        (1, _) => d.lanewise([source], move |[a]| convert(a)),
        (_, 1) => {
            d.lanewise([source; 2], move |[high, low]| convert(high) << to.bits() | convert(low))
        }
        _ => d.lanewise([source], move |[a]| convert(a >> from.bits()) << to.bits() | convert(a)),
    }
}
