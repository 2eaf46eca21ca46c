//! `mma.sync`. The places of the elements restate the ISA's formulas for each shape.

use ferrogemm::{E4M3, bf16, f16};
use ferrogemm_sim::FaultKind::{Undefined, Unsupported};

use crate::harness::{Case, ptx};

/// An element's row or column and its K, from its number in a lane and that lane's place in a group.
type Place = fn(usize, usize) -> (usize, usize);

struct Shape {
    name: &'static str,
    depth: usize,
    encode: fn(f32) -> Vec<u8>,
    a: Place,
    b: Place,
}

const HALVES: Shape = Shape {
    name: "m16n8k16.row.col.f32.f16.f16.f32",
    depth: 16,
    encode: |value| f16::from_f32(value).to_le_bytes().into(),
    a: |i, thread| {
        (if i < 2 || (4..6).contains(&i) { 0 } else { 8 }, 2 * thread + i % 2 + i / 4 * 8)
    },
    b: |i, thread| (0, 2 * thread + i % 2 + i / 2 * 8),
};

const SHAPES: [Shape; 4] = [
    HALVES,
    Shape {
        name: "m16n8k16.row.col.f32.bf16.bf16.f32",
        encode: |value| bf16::from_f32(value).to_le_bytes().into(),
        ..HALVES
    },
    Shape {
        name: "m16n8k8.row.col.f32.tf32.tf32.f32",
        depth: 8,
        // The low bits are ignored.
        encode: |value| (value.to_bits() | 0x1fff).to_le_bytes().into(),
        a: |i, thread| (i % 2 * 8, thread + i / 2 * 4),
        b: |i, thread| (0, thread + 4 * i),
    },
    Shape {
        name: "m16n8k32.row.col.f32.e4m3.e4m3.f32",
        depth: 32,
        encode: |value| vec![E4M3::from_f32(value).to_bits()],
        a: |i, thread| {
            (if i < 4 || (8..12).contains(&i) { 0 } else { 8 }, 4 * thread + i % 4 + i / 8 * 16)
        },
        b: |i, thread| (0, 4 * thread + i % 4 + i / 4 * 16),
    },
];

fn a_value(row: usize, k: usize) -> f32 {
    ((row * 5 + k * k + row * k) % 17) as f32 - 8.0
}

fn b_value(column: usize, k: usize) -> f32 {
    ((column * 3 + k * 7 + column * k) % 13) as f32 - 6.0
}

/// Each lane has eight words: four of A, two of B and two unused. The sums replace the first four.
fn product(shape: &Shape) -> Case {
    let lane_bytes = |lane: usize| {
        let fragment = |count, place: Place, value: fn(usize, usize) -> f32| {
            (0..count).flat_map(move |i| {
                let (offset, k) = place(i, lane % 4);
                (shape.encode)(value(lane / 4 + offset, k))
            })
        };
        let a = fragment(shape.depth / 2, shape.a, a_value);
        a.chain(fragment(shape.depth / 4, shape.b, b_value)).chain([0; 8])
    };
    let bytes: Vec<u8> = (0..32).flat_map(lane_bytes).collect();
    ptx(&format!(
        "mad.wide.u32 d0, tid, 32, data; ld.global.v4.b32 {{r0, r1, r2, r3}}, [d0];
         ld.global.v2.b32 {{r4, r5}}, [d0+16]; mov.b32 r6, 0f3f000000;
         mma.sync.aligned.{} {{r0, r1, r2, r3}}, {{r0, r1, r2, r3}}, {{r4, r5}}, {{r6, r6, r6, r6}};
         st.global.v4.b32 [d0], {{r0, r1, r2, r3}};",
        shape.name
    ))
    .data(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)))
}

#[test]
fn every_type_multiplies_in_its_layout() {
    for shape in &SHAPES {
        for (lane, words) in product(shape).result().chunks(8).enumerate() {
            for (i, &word) in words[..4].iter().enumerate() {
                let (row, column) = (lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
                let sum: f32 = (0..shape.depth).map(|k| a_value(row, k) * b_value(column, k)).sum();
                assert_eq!(f32::from_bits(word), sum + 0.5, "{} at {row}, {column}", shape.name);
            }
        }
    }
}

#[test]
fn partial_warps_and_other_layouts_are_faults() {
    let case = product(&HALVES);
    case.clone().threads(16).assert_fault(Undefined, "all 32 lanes");
    case.replacing("row.col", "col.row").assert_fault(Unsupported, "layout");
    case.replacing("m16n8k16", "m16n8k32").assert_fault(Unsupported, "shape");
}
