//! Products of FP8 and FP4 operands whose E8M0 scales the tensor cores apply.

use std::ops::Range;

use ferrogemm::DType::{E4M3, E5M2, E8M0, F32, I32, U8};
use ferrogemm::internals::{Cluster, GemmPlan, KernelSpec, Planned, Tiling};
use ferrogemm::{Gemm, GroupedGemm, RowGroups};
use ferrogemm_suite::oracle::Expected;
use ferrogemm_suite::{
    Array, Coded, Data, Factor, Format, Layout, Placed, Rng, Target, tiled_plans,
};

use super::{PAIR, tiling};
use crate::grouping::{self, window};

const UNTOUCHED: f64 = 7.0;

/// A format, with the layouts of its values and of its scales.
type Stored = (Format, [Layout; 2]);

const IN_ROWS: [Layout; 2] = [Layout::ROWS, Layout::PADDED_ROWS];
const MXFP8: Stored = (Format::MXFP8, IN_ROWS);
const MXFP4: Stored = (Format::MXFP4, IN_ROWS);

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
    formats: [Stored; 2],
    shape: [usize; 3],
    form: Form,
    tiling: Option<Tiling>,
}

impl Case {
    fn new(a: Stored, b: Stored, shape: [usize; 3], tiling: Tiling) -> Self {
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
        settings.force(self.tiling);
        if self.tiling.is_some_and(|tiling| !matches!(tiling.cluster, Cluster::SplitK(_))) {
            settings.sm_limit = Some(2);
        }
        let (stream, rng) =
            (&target.stream.clone().with_settings(settings), &mut Rng::with_seed(1));
        let batch = if let Form::Contiguous(_) = form { vec![] } else { vec![parts.len()] };
        let [(a, of_a), (b, of_b)] =
            [(0, [&batch[..], &[m, k]].concat()), (1, vec![parts.len(), n, k])].map(
                |(side, shape)| {
                    let coded = Coded::random(formats[side].0, &shape, rng);
                    (coded.place(stream, formats[side].1), coded.numbers().values)
                },
            );
        let rows_of = |numbers, matrix, rows| Factor {
            values: window(numbers, matrix, rows, 0..k),
            scales: None,
        };
        let mut expected = Array::filled(F32, &[&batch[..], &[m, n]].concat(), UNTOUCHED);
        let mut out = Placed::output(stream, &expected, Layout::PADDED_ROWS);

        let device = target.gpu.as_ref().unwrap().spec();
        let plans = if let Form::Contiguous(entries) | Form::Masked(entries) = form {
            let entries = grouping::place_entries(stream, entries, Layout::ROWS);
            let groups = if batch.is_empty() { RowGroups::Offsets } else { RowGroups::Counts };
            let gemm = GroupedGemm::new(a.operand(), b.operand().t(), groups(entries.tensor()));
            gemm.run(stream, out.tensor_mut()).unwrap_or_else(|error| panic!("{error}"));
            tiled_plans(&gemm, device, settings, &out.tensor())
        } else {
            let gemm = Gemm::new(a.operand(), b.operand().t());
            gemm.run(stream, out.tensor_mut()).unwrap_or_else(|error| panic!("{error}"));
            vec![gemm.plan(device, settings, &out.tensor()).unwrap().tiled().unwrap()]
        };

        let found = out.read();
        for (group, (matrix, rows)) in
            parts.into_iter().enumerate().filter(|(_, part)| !part.1.is_empty())
        {
            let part = window(&found, matrix, rows.clone(), 0..n);
            Expected::product(
                &rows_of(&of_a, matrix, rows.clone()),
                &rows_of(&of_b, group, 0..n),
                1.0,
                |_| 0.0,
            )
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
    let deep_gemm = |block| (Format::new(E4M3, I32, block), [Layout::ROWS, Layout::COLUMNS]);
    let transposed =
        |block| (Format::new(E5M2, E8M0, block), [Layout::PADDED_COLUMNS, Layout::COLUMNS]);
    let unaligned = (Format::MXFP4, [Layout { offset: 16, ..Layout::ROWS }, Layout::ROWS]);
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
                transposed([1, 32]),
                transposed([32, 32]),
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
        let blocks =
            [(); 2].map(|()| [[1, 1, 32, 128][rng.usize(..4)], [32, 32, 128][rng.usize(..3)]]);
        let formats = blocks.map(|block| {
            let (values, scales) =
                ([E4M3, E5M2, U8, U8][rng.usize(..4)], [E8M0, E8M0, I32][rng.usize(..3)]);
            (Format::new(values, scales, block), [(); 2].map(|()| Layout::random(rng)))
        });
        let step = match formats.map(|(format, _)| format.values == U8) {
            [false, false] => 1,
            [true, true] if blocks.iter().all(|block| block[1] == 32) => 2,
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
