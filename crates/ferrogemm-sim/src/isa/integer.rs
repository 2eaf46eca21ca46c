//! Integer arithmetic.

use super::{Decoder, Op, Type};
use crate::fault::Result;

pub fn binary(d: &mut Decoder) -> Result<Op> {
    if d.name == "max" && d.flag("u16x2") {
        let larger = |[a, b]: [u64; 2]| (a & 0xffff).max(b & 0xffff) | (a >> 16).max(b >> 16) << 16;
        return d.lanewise([Type::U32; 2], larger);
    }
    let ty = d.ty()?;
    // Division by zero does not trap; its result is unspecified, so it is poison.
    let divide = move |a, b, by: fn(i128, i128) -> Option<i128>| {
        by(ty.integer(a), ty.integer(b)).map_or(u64::MAX, |result| result as u64)
    };
    match d.name {
        "add" => d.lanewise([ty; 2], |[a, b]| a.wrapping_add(b)),
        "sub" => d.lanewise([ty; 2], |[a, b]| a.wrapping_sub(b)),
        "min" => d.lanewise([ty; 2], move |[a, b]| ty.integer(a).min(ty.integer(b)) as u64),
        "max" => d.lanewise([ty; 2], move |[a, b]| ty.integer(a).max(ty.integer(b)) as u64),
        "div" => d.lanewise([ty; 2], move |[a, b]| divide(a, b, i128::checked_div)),
        _ => d.lanewise([ty; 2], move |[a, b]| divide(a, b, i128::checked_rem)),
    }
}

pub fn multiply(d: &mut Decoder) -> Result<Op> {
    let part = d.one_of(&["lo", "hi", "wide"])?;
    let ty = d.ty()?;
    let addend = if part == "wide" { Type::Unsigned(2 * ty.bits()) } else { ty };
    let high = move |a, b| (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits()) as u64;
    match (d.name, part) {
        ("mul", "hi") => d.lanewise([ty; 2], move |[a, b]| high(a, b)),
        ("mul", _) => d.lanewise([ty; 2], |[a, b]| a.wrapping_mul(b)),
        (_, "hi") => d.lanewise([ty; 3], move |[a, b, c]| high(a, b).wrapping_add(c)),
        _ => d.lanewise([ty, ty, addend], |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
    }
}

pub fn sign(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    match d.name {
        "abs" => d.lanewise([ty], |[a]| (a as i64).unsigned_abs()),
        _ => d.lanewise([ty], |[a]| a.wrapping_neg()),
    }
}
