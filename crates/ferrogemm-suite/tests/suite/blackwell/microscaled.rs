//! Products of FP8 and FP4 operands whose E8M0 scales the tensor cores apply.

use std::ops::Range;

use ferrogemm::DType::{self, E4M3, E5M2, F32, I32, U8};
use ferrogemm::internals::{Cluster, GemmPlan, KernelSpec, Tiling};
use ferrogemm::{Gemm, GroupedGemm, Operand, RowGroups, Stream};
use ferrogemm_suite::oracle::Expected;
use ferrogemm_suite::{Array, Data, Factor, Layout, Placed, Rng, Target};

use super::{PAIR, tiling};
use crate::grouping::{self, window};

const FP4: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const UNTOUCHED: f64 = 7.0;

#[derive(Clone, Copy, Debug)]
struct Format {
    /// `U8` for FP4.
    element: DType,
    /// The rows, and the values along K, that take the same scale.
    block: [usize; 2],
    has_packed_scales: bool,
    layout: Layout,
    scale_layout: Layout,
}

const MXFP8: Format = Format {
    element: E4M3,
    block: [1, 32],
    has_packed_scales: false,
    layout: Layout::ROWS,
    scale_layout: Layout::PADDED_ROWS,
};
const MXFP4: Format = Format { element: U8, ..MXFP8 };

/// An operand on a device, and the numbers that it stands for.
struct Scaled {
    format: Format,
    values: Placed,
    scales: Placed,
    numbers: Array,
}

impl Scaled {
    fn random(stream: &Stream, format: Format, shape: &[usize], rng: &mut Rng) -> Self {
        let (batch, &[rows, k]) = shape.split_last_chunk().unwrap();
        let ([height, depth], shaped) =
            (format.block, |rows, cols| [batch, &[rows, cols]].concat());
        let (values, mut numbers) = if format.element == U8 {
            let pairs = Array::from_fn(U8, &shaped(rows, k / 2), |_| rng.u8(..).into());
            let numbers = Array::from_fn(F32, shape, |at| {
                let code = pairs.values[at / 2] as usize >> (at % 2 * 4);
                FP4[code & 7] * if code & 8 == 0 { 1.0 } else { -1.0 }
            });
            (pairs, numbers)
        } else {
            let values = Array::random(format.element, shape, Data::Exact, rng);
            (values.clone(), values)
        };
        let (down, across) = (rows.div_ceil(height), k.div_ceil(depth));
        let mut scales = Array::from_fn(U8, &shaped(down, across), |_| rng.u8(126..=129).into());
        for at in 0..numbers.values.len() {
            let [matrix, row, col] = numbers.position(at);
            numbers.values[at] *= (scales.row(matrix, row / height)[col / depth] - 127.0).exp2();
        }
        if format.has_packed_scales {
            // The bytes past the last scale are NaN.
            let word = |bytes: &[f64]| {
                let byte = |at: usize| bytes.get(at).map_or(0xff, |&code| code as u8);
                f64::from(i32::from_le_bytes([0, 1, 2, 3].map(byte)))
            };
            let values =
                scales.values.chunks(across).flat_map(|row| row.chunks(4).map(word)).collect();
            scales = Array { dtype: I32, shape: shaped(down, across.div_ceil(4)), values };
        }
        let values = Placed::input(stream, &values, format.layout);
        Self {
            format,
            values,
            scales: Placed::input(stream, &scales, format.scale_layout),
            numbers,
        }
    }

    fn operand(&self) -> Operand<'_> {
        let (values, scales) = (self.values.tensor(), self.scales.tensor());
        match self.format.has_packed_scales {
            true => Operand::with_packed_scales(values, scales, self.format.block[1]),
            false => Operand::scaled(values, scales),
        }
    }

    fn rows(&self, matrix: usize, rows: Range<usize>) -> Factor {
        let k = self.numbers.extents()[2];
        Factor { values: window(&self.numbers, matrix, rows, 0..k), scales: None }
    }
}

#[derive(Clone, Copy, Debug)]
enum Form {
    Batch(usize),
    /// Where each group starts, then where the last ends.
    Contiguous(&'static [i32]),
    /// Each group's live rows.
    Masked(&'static [i32]),
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    formats: [Format; 2],
    shape: [usize; 3],
    form: Form,
    tiling: Option<Tiling>,
}

impl Case {
    fn new(a: Format, b: Format, shape: [usize; 3], tiling: Tiling) -> Self {
        Self { formats: [a, b], shape, form: Form::Batch(1), tiling: Some(tiling) }
    }

    /// For each matrix of `b`, the matrix and the rows of `a` that it multiplies.
    fn parts(&self) -> Vec<(usize, Range<usize>)> {
        match self.form {
            Form::Batch(count) => (0..count).map(|matrix| (matrix, 0..self.shape[0])).collect(),
            Form::Contiguous(starts) => {
                starts.windows(2).map(|ends| (0, ends[0] as usize..ends[1] as usize)).collect()
            }
            Form::Masked(counts) => {
                counts.iter().map(|&count| 0..count as usize).enumerate().collect()
            }
        }
    }

    /// Runs the product, compares it with the oracle, and returns a plan for it.
    fn check(&self, target: &Target) -> GemmPlan {
        let (&Self { formats, shape: [m, n, k], form, .. }, parts) = (self, self.parts());
        let mut settings = target.stream.settings();
        settings.tiling = self.tiling;
        if self.tiling.is_some_and(|tiling| !matches!(tiling.cluster, Cluster::SplitK(_))) {
            settings.sm_limit = Some(2);
        }
        let (stream, rng) =
            (&target.stream.clone().with_settings(settings), &mut Rng::with_seed(1));
        let batch = if let Form::Contiguous(_) = form { vec![] } else { vec![parts.len()] };
        let a = Scaled::random(stream, formats[0], &[&batch[..], &[m, k]].concat(), rng);
        let b = Scaled::random(stream, formats[1], &[parts.len(), n, k], rng);
        let mut expected = Array::filled(F32, &[&batch[..], &[m, n]].concat(), UNTOUCHED);
        let mut out = Placed::output(stream, &expected, Layout::PADDED_ROWS);

        let device = target.gpu.as_ref().unwrap().spec();
        let plans = if let Form::Contiguous(entries) | Form::Masked(entries) = form {
            let entries = grouping::place_entries(stream, entries, Layout::ROWS);
            let groups = if batch.is_empty() { RowGroups::Offsets } else { RowGroups::Counts };
            let gemm = GroupedGemm::new(a.operand(), b.operand().t(), groups(entries.tensor()));
            gemm.run(stream, out.tensor_mut()).unwrap_or_else(|error| panic!("{error}"));
            gemm.candidates(device, settings, &out.tensor()).unwrap()
        } else {
            let gemm = Gemm::new(a.operand(), b.operand().t());
            gemm.run(stream, out.tensor_mut()).unwrap_or_else(|error| panic!("{error}"));
            vec![gemm.plan(device, settings, &out.tensor()).unwrap()]
        };

        let found = out.read();
        for (group, (matrix, rows)) in
            parts.into_iter().enumerate().filter(|(_, part)| !part.1.is_empty())
        {
            let part = window(&found, matrix, rows.clone(), 0..n);
            Expected::product(&a.rows(matrix, rows.clone()), &b.rows(group, 0..n), 1.0, |_| 0.0)
                .check(&part, Data::Exact);
            expected.values[(matrix * m + rows.start) * n..][..part.values.len()]
                .copy_from_slice(&part.values);
        }
        found.assert_equals(&expected);
        let plan =
            plans.into_iter().find(|plan| self.tiling.is_none_or(|tiling| tiling == plan.tiling));
        let plan = plan.expect("the planner does not consider this tiling");
        assert!(plan.kernel.name().contains("_mx_"), "{}", plan.kernel.name());
        plan
    }
}

/// K has more stages than the rings hold, and where it may, it ends inside a word of scales.
fn cases() -> [Case; 7] {
    let deep_gemm =
        |block| Format { block, has_packed_scales: true, scale_layout: Layout::COLUMNS, ..MXFP8 };
    let transposed = Format {
        element: E5M2,
        layout: Layout::PADDED_COLUMNS,
        scale_layout: Layout::COLUMNS,
        ..MXFP8
    };
    let unaligned = Format { layout: Layout { offset: 16, ..Layout::ROWS }, ..MXFP4 };
    let swapped = |cols, cluster| Tiling { is_swapped: true, ..tiling(cols, cluster) };
    [
        Case::new(MXFP8, MXFP8, [260, 264, 936], tiling(256, PAIR)),
        Case::new(MXFP4, MXFP4, [260, 200, 1320], tiling(192, PAIR)),
        Case::new(
            deep_gemm([1, 128]),
            deep_gemm([128, 128]),
            [130, 232, 784],
            tiling(224, Cluster::Single),
        ),
        Case::new(MXFP8, unaligned, [9, 200, 1152], swapped(16, Cluster::SplitK(4))),
        Case {
            form: Form::Batch(2),
            ..Case::new(
                transposed,
                Format { block: [32, 32], ..transposed },
                [140, 136, 200],
                tiling(128, Cluster::Single),
            )
        },
        Case {
            form: Form::Contiguous(&[3, 280, 280, 297, 430]),
            ..Case::new(deep_gemm([1, 128]), MXFP4, [440, 136, 384], tiling(128, PAIR))
        },
        Case {
            form: Form::Masked(&[20, 0, 3]),
            ..Case::new(MXFP4, MXFP4, [20, 200, 320], swapped(64, Cluster::Single))
        },
    ]
}

pub fn check_chosen(target: &Target, then: impl Fn(usize, &GemmPlan) + Sync) {
    target.each(cases().into_iter().enumerate(), |target, (index, case)| {
        then(*index, &case.check(target))
    });
}

pub fn check_random(target: &Target, count: u64) {
    let case = |seed| {
        let rng = &mut Rng::with_seed(seed);
        let formats = [(); 2].map(|()| Format {
            element: [E4M3, E5M2, U8, U8][rng.usize(..4)],
            block: [[1, 1, 32, 128][rng.usize(..4)], [32, 32, 128][rng.usize(..3)]],
            has_packed_scales: rng.u8(..3) == 0,
            layout: Layout::random(rng),
            scale_layout: Layout::random(rng),
        });
        let is_fp4 = formats.map(|format| format.element == U8);
        let step = match is_fp4 {
            [false, false] => 1,
            [true, true] if formats.iter().all(|format| format.block[1] == 32) => 2,
            _ => 128,
        };
        let [m, n] = [(); 2].map(|()| [rng.usize(1..20), rng.usize(1..400)][rng.usize(..2)]);
        let shape = [m, n, rng.usize(1..900).next_multiple_of(step)];
        Case { formats, shape, form: Form::Batch(rng.usize(1..3)), tiling: None }
    };
    target.each((0..count).map(case), |target, case| {
        case.check(target);
    });
}
