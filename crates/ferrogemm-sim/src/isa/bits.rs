//! Logic, shifts and bit fields.

use super::{Decoder, Op, Type};
use crate::fault::Result;

fn low_bits(count: u64) -> u64 {
    ((1u128 << count.min(64)) - 1) as u64
}

pub fn binary(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let shift = [ty, Type::U32];
    match d.name {
        "and" => d.lanewise([ty; 2], |[a, b]| a & b),
        "or" => d.lanewise([ty; 2], |[a, b]| a | b),
        "xor" => d.lanewise([ty; 2], |[a, b]| a ^ b),
        "shl" => d.lanewise(shift, |[a, by]| a.unbounded_shl(by as u32)),
        _ if ty.is_signed() => {
            d.lanewise(shift, |[a, by]| (a as i64).unbounded_shr(by as u32) as u64)
        }
        _ => d.lanewise(shift, |[a, by]| a.unbounded_shr(by as u32)),
    }
}

pub fn unary(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let spare = 64 - ty.bits();
    match d.name {
        "not" => d.lanewise([ty], |[a]| !a),
        "brev" => d.lanewise([ty], move |[a]| a.reverse_bits() >> spare),
        "popc" => d.lanewise([ty], |[a]| a.count_ones().into()),
        "clz" => d.lanewise([ty], move |[a]| (a << spare).leading_zeros().min(ty.bits()).into()),
        _ => {
            let as_shift = d.flag("shiftamt");
            d.lanewise([ty], move |[a]| {
                let magnitude = if ty.integer(a) < 0 { !a } else { a };
                let found = magnitude.checked_ilog2();
                found
                    .map_or(u32::MAX, |bit| if as_shift { ty.bits() - 1 - bit } else { bit })
                    .into()
            })
        }
    }
}

pub fn shf(d: &mut Decoder) -> Result<Op> {
    let left = d.one_of(&["l", "r"])? == "l";
    let clamp = d.one_of(&["clamp", "wrap"])? == "clamp";
    d.one_of(&["b32"])?;
    d.lanewise([Type::U32; 3], move |[low, high, by]| {
        let (both, by) = (high << 32 | low, if clamp { by.min(32) } else { by % 32 });
        if left { both << by >> 32 } else { both >> by }
    })
}

pub fn bfe(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    d.lanewise([ty, Type::U32, Type::U32], move |[a, start, length]| {
        let field = (ty.integer(a) >> (start & 0xff).min(64)) as u64;
        match (length as u32 & 0xff).min(64) {
            0 => 0,
            length if ty.is_signed() => Type::Signed(length).extend(field),
            length => Type::Unsigned(length).extend(field),
        }
    })
}

pub fn bfi(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    d.lanewise([ty, ty, Type::U32, Type::U32], |[field, base, start, length]| {
        let start = start as u32 & 0xff;
        let mask = low_bits(length & 0xff).unbounded_shl(start);
        base & !mask | field.unbounded_shl(start) & mask
    })
}

pub fn prmt(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["b32"])?;
    d.lanewise([Type::U32; 3], |[low, high, selectors]| {
        let bytes = (high << 32 | low).to_le_bytes();
        let pick = |at: usize| {
            let selector = selectors as usize >> (4 * at);
            let byte = bytes[selector & 7];
            if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
        };
        u32::from_le_bytes(std::array::from_fn(pick)).into()
    })
}

pub fn lop3(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["b32"])?;
    d.lanewise([Type::U32; 4], |[a, b, c, table]| {
        let literal = |value: u64, wanted: u64| if wanted != 0 { value } else { !value };
        let rows = (0..8).filter(|row| (table >> row) & 1 == 1);
        rows.fold(0, |sum, row| {
            sum | literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1)
        })
    })
}
