//! `mma.sync`: one warp's product of 16 rows by 8 columns, all in registers.

use std::array::from_fn;
use std::sync::LazyLock;

use super::{Decoder, Op, Type, whole_warp};
use crate::fault::{Result, bail, ensure, fault};
use crate::machine::registers::Row;
use crate::machine::warp::Flow;
use crate::number::Format;
use crate::simd::{canonical_bits, multiply_16x4};

const MOST_DEPTH: usize = 32;

/// The values of a register's elements, lowest first. Only the first `32 / bits` mean anything.
type Unpack = fn(u32) -> [f32; 4];

fn all_values(format: Format) -> Vec<f32> {
    (0..1 << format.bits()).map(|code| format.decode(code) as f32).collect()
}

fn unpacker(format: Format) -> Option<Unpack> {
    static F16: LazyLock<Vec<f32>> = LazyLock::new(|| all_values(Format::F16));
    static E4M3: LazyLock<Vec<f32>> = LazyLock::new(|| all_values(Format::E4m3));
    Some(match format {
        Format::Tf32 => |word| [word & !0x1fff, 0, 0, 0].map(f32::from_bits),
        Format::Bf16 => |word| [word << 16, word & !0xffff, 0, 0].map(f32::from_bits),
        Format::F16 => |word| [F16[word as usize & 0xffff], F16[word as usize >> 16], 0.0, 0.0],
        Format::E4m3 => |word| word.to_le_bytes().map(|code| E4M3[usize::from(code)]),
        _ => return None,
    })
}

pub fn mma(d: &mut Decoder) -> Result<Op> {
    let depth: usize = d
        .modifier(|name| name.strip_prefix("m16n8k")?.parse().ok())
        .ok_or_else(|| fault!(Unsupported, "unknown mma shape"))?;
    let layouts = [d.one_of(&["row", "col"])?, d.one_of(&["row", "col"])?];
    let (Type::F32, Type::Float(format, 1), b_type, Type::F32) =
        (d.ty()?, d.ty()?, d.ty()?, d.ty()?)
    else {
        bail!(Unsupported, "mma other than of floats into f32");
    };
    let per_word = 32 / format.bits() as usize;
    let valid = layouts == ["row", "col"] && b_type == Type::Float(format, 1);
    let Some(unpack) = unpacker(format).filter(|_| valid && depth == 8 * per_word) else {
        bail!(Unsupported, "this mma shape, layout and type");
    };
    let results = d.destinations()?;
    let (a, b, c) = (d.sources(Type::U32)?, d.sources(Type::U32)?, d.sources(Type::F32)?);
    let counts = [results.len(), a.len(), b.len(), c.len()];
    ensure!(counts == [4, 4, 2, 4], Unsupported, "mma with operands of {counts:?} registers");

    whole_warp(move |context| {
        ensure!(context.active == u32::MAX, Undefined, "mma needs all 32 lanes");
        let registers = &mut context.warp.registers;
        // A register holds half of K for eight rows or columns, in four lanes each.
        let first_k = |half: usize, lane: usize| (4 * half + lane % 4) * per_word;
        let (mut rows, mut columns) = ([[0.0; 16]; MOST_DEPTH], [[0.0; MOST_DEPTH]; 8]);
        for (index, source) in a.iter().enumerate() {
            for (lane, &word) in registers.row(source.slot).iter().enumerate() {
                let along_k = &mut rows[first_k(index / 2, lane)..][..per_word];
                for (at_k, value) in along_k.iter_mut().zip(unpack(word)) {
                    at_k[lane / 4 + 8 * (index % 2)] = value;
                }
            }
        }
        for (half, source) in b.iter().enumerate() {
            for (lane, &word) in registers.row(source.slot).iter().enumerate() {
                let along_k = &mut columns[lane / 4][first_k(half, lane)..][..per_word];
                along_k.iter_mut().zip(unpack(word)).for_each(|(at_k, value)| *at_k = value);
            }
        }
        let products = [0, 1]
            .map(|odd| multiply_16x4(&rows[..depth], from_fn(|pair| &columns[2 * pair + odd][..])));
        let sums: [Row; 4] = from_fn(|index| {
            let (addends, products) = (registers.row(c[index].slot), &products[index % 2]);
            from_fn(|lane| {
                let product = products[lane % 4][lane / 4 + 8 * (index / 2)];
                canonical_bits(f32::from_bits(addends[lane]) + product)
            })
        });
        for (result, sums) in results.iter().zip(sums) {
            *registers.row_mut(result.slot) = sums;
        }
        Ok(Flow::Next)
    })
}
