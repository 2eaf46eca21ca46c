//! Products of MX, NVFP4 and mixed operands.

use std::collections::HashSet;
use std::env;

use ferrogemm::DType::{self, BF16, E4M3, E8M0, F16, F32, I32, U8};
use ferrogemm::internals::{
    KernelPath, KernelSpec, MixedPlan, MixedProblem, MixedTiling, MixedTypes, SideFormat,
};
use ferrogemm::{DeviceSpec, Gemm, GroupedGemm, RowGroups, Settings, Stream};
use ferrogemm_suite::oracle::{Expected, dot};
use ferrogemm_suite::{Array, Coded, Data, Format, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::kernels::assert_compiles_cleanly;

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => every_pair_of_formats, divided_k, odd_views_and_sizes, converted_operands,
        extreme_scales, groups, rows_do_not_depend_on_m, random_products, scales_end_inside_a_stage;
        Kind::KERNELS => every_tiling, wgmma_edges;
        &[Kind::Cpu] => every_card_has_a_plan, kernels_compile_cleanly]
}

const PACKED_FP8: Format = Format::new(E4M3, I32, [1, 128]);
const PACKED_FP4: Format = Format::new(U8, I32, [1, 32]);
const FORMATS: [Format; 12] = [
    Format::BF16,
    Format::F16,
    Format::TOKEN_FP8,
    Format::MXFP8,
    Format::MXFP8_E5M2,
    Format::MXFP4,
    Format::NVFP4,
    PACKED_FP8,
    PACKED_FP4,
    Format::new(U8, F32, [1, 32]),
    Format::new(E4M3, F32, [32, 32]),
    Format::new(E4M3, E8M0, [128, 128]),
];
pub const WGMMA: MixedTiling =
    MixedTiling { uses_wgmma: true, rows: 128, cols: 32, warps: 4, k_splits: 1, stages: 3 };

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub formats: [Format; 2],
    pub batch: Option<usize>,
    pub shape: [usize; 3],
    /// Of each operand's values and scales.
    pub layouts: [[Layout; 2]; 2],
    pub output: DType,
    /// A bias and an alpha, or those and `c`.
    pub terms: usize,
    pub portable: bool,
    pub sm_limit: Option<u32>,
    pub tiling: Option<MixedTiling>,
}

impl Case {
    pub fn new(formats: [Format; 2], shape: [usize; 3]) -> Self {
        let layouts = [[Layout::PADDED_ROWS; 2]; 2];
        Self {
            formats,
            batch: None,
            shape,
            layouts,
            output: F32,
            terms: 0,
            portable: false,
            sm_limit: None,
            tiling: None,
        }
    }

    /// Whether the target has the forced tiling for these formats.
    pub fn can_run_on(&self, target: &Target) -> bool {
        let problem = problem(self.formats, false, self.shape.map(|size| size as u32));
        target.gpu.as_ref().is_some_and(|gpu| {
            let plans = problem.candidates(gpu.spec(), &target.stream.settings()).unwrap();
            plans.iter().any(|plan| Some(plan.kernel.tiling) == self.tiling)
        })
    }

    pub fn stream(&self, target: &Target) -> Stream {
        let mut settings = target.stream.settings();
        (settings.portable, settings.sm_limit) = (self.portable, self.sm_limit);
        settings.force(self.tiling);
        target.stream.clone().with_settings(settings)
    }

    fn stack(&self, rows: usize, cols: usize) -> Vec<usize> {
        self.batch.into_iter().chain([rows, cols]).collect()
    }

    pub fn generate(&self) -> [Coded; 2] {
        let ([m, n, k], rng) = (self.shape, &mut Rng::with_seed(1));
        [(0, m), (1, n)]
            .map(|(side, rows)| Coded::random(self.formats[side], &self.stack(rows, k), rng))
    }

    pub fn check(target: &Target, case: &Self) {
        let (expected, found) = case.run(&case.stream(target), &case.generate());
        expected.check(&found, Data::Exact);
    }

    pub fn run(&self, stream: &Stream, [a, b]: &[Coded; 2]) -> (Expected, Array) {
        let ([m, n, _], rng) = (self.shape, &mut Rng::with_seed(2));
        let bias = Array::random(BF16, &[n], Data::Exact, rng);
        let c = Array::random(F32, &self.stack(m, n), Data::Exact, rng);
        let alpha = if self.terms > 0 { -0.5 } else { 1.0 };
        let expected = Expected::product(&a.numbers(), &b.numbers(), alpha, |[batch, row, col]| {
            [bias.values[col], c.row(batch, row)[col]][..self.terms].iter().sum()
        });
        let (a, b) = (a.place(stream, self.layouts[0]), b.place(stream, self.layouts[1]));
        let [bias, c] = [&bias, &c].map(|term| Placed::input(stream, term, Layout::ROWS));
        let gemm = Gemm::new(a.operand(), b.operand().t()).alpha(alpha as f32);
        let gemm =
            [gemm, gemm.bias(bias.tensor()), gemm.bias(bias.tensor()).c(c.tensor())][self.terms];
        let mut out = Placed::blank(stream, self.output, &self.stack(m, n), Layout::PADDED_ROWS);
        gemm.run(stream, out.tensor_mut()).unwrap();
        (expected, out.read())
    }
}

pub fn sweeps_widely(target: &Target) -> bool {
    target.kind == Kind::Cpu || env::var_os("FERROGEMM_ALL_TILINGS").is_some_and(|flag| flag == "1")
}

/// By default, a set in which each way to dequantize and to scale occurs on both sides.
fn every_pair_of_formats(target: &Target) {
    let few = [[0, 5], [0, 6], [0, 3], [1, 9], [2, 5], [3, 10], [4, 3], [6, 6], [7, 8], [0, 11]];
    let all = (0..FORMATS.len()).flat_map(|a| (2..FORMATS.len()).map(move |b| [a, b]));
    let pairs = if sweeps_widely(target) { all.collect() } else { few.to_vec() };
    let cases = pairs.into_iter().flat_map(|pair| {
        let formats = pair.map(|index| FORMATS[index]);
        let mma = Case { sm_limit: Some(1), ..Case::new(formats, [5 + pair[1] % 2 * 8, 41, 1352]) };
        let wgmma = Case { tiling: Some(WGMMA), ..Case::new(formats, [21, 41, 712]) };
        [mma].into_iter().chain(wgmma.can_run_on(target).then_some(wgmma))
    });
    target.each(cases, Case::check);
}

/// Some lanes of a warp copy scales while others write zeros.
fn scales_end_inside_a_stage(target: &Target) {
    let by_32 = |element, rows| Format::new(element, F32, [rows, 32]);
    let pairs = [
        [Format::TOKEN_FP8, by_32(U8, 1)],
        [by_32(E4M3, 1), by_32(E4M3, 32)],
        [Format::MXFP8; 2],
        [Format::BF16, Format::NVFP4],
    ];
    let shapes = [[10, 72, 96], [10, 1, 64], [136, 160, 288], [136, 288, 160]];
    let cases = pairs.into_iter().flat_map(|formats| shapes.map(|shape| Case::new(formats, shape)));
    target.each_or_half(cases, Case::check);
}

pub fn check_deep_product(target: &Target, shape: [usize; 3]) {
    Case::check(target, &Case::new([Format::BF16, Format::MXFP4], shape));
}

fn divided_k(target: &Target) {
    let weights_only = |shape| Case::new([Format::BF16, Format::MXFP4], shape);
    let cases = [
        weights_only([16, 100, 2200]),
        Case { terms: 2, output: BF16, sm_limit: Some(3), ..weights_only([30, 120, 1000]) },
        // Without clusters, only the warps divide it.
        Case { portable: true, terms: 1, ..Case::new([PACKED_FP8, Format::NVFP4], [7, 130, 1536]) },
    ];
    target.each(cases, Case::check);
}

/// By default, a set in which each size of a tile and each division of K occurs.
fn every_tiling(target: &Target) {
    let weights_only = [Format::BF16, Format::MXFP4];
    // Several laps of the ring for few warps, and ragged ends.
    let products = [
        (weights_only, [16, 61, 4200]),
        ([PACKED_FP8, Format::NVFP4], [3, 61, 4200]),
        ([Format::TOKEN_FP8, Format::MXFP8], [30, 61, 2200]),
        ([Format::TOKEN_FP8, Format::MXFP4], [20, 140, 1100]),
        (weights_only, [140, 270, 1100]),
    ];
    let device = target.gpu.as_ref().unwrap().spec();
    let (mut seen, mut cases) = (HashSet::new(), Vec::new());
    for (turn, (formats, shape)) in products.into_iter().enumerate() {
        let problem = problem(formats, false, shape.map(|size| size as u32));
        let mut plans = problem.candidates(device, &target.stream.settings()).unwrap();
        Rng::with_seed(0).shuffle(&mut plans);
        for tiling in plans.iter().map(|plan| plan.kernel.tiling) {
            let MixedTiling { uses_wgmma, rows, cols, warps, k_splits, stages } = tiling;
            let traits = [[0, rows, stages], [1, cols, 0], [2, warps, 0], [3, k_splits, 0]];
            let is_new = traits.map(|each| seen.insert((uses_wgmma, each))).contains(&true);
            if is_new || sweeps_widely(target) {
                let case = Case::new(formats, shape);
                cases.push(Case { tiling: Some(tiling), terms: turn % 3, ..case });
            }
        }
    }
    target.each(cases, Case::check);
}

fn wgmma_edges(target: &Target) {
    if target.path() != Some(KernelPath::Hopper) {
        return;
    }
    let wgmma = |formats, shape| Case { tiling: Some(WGMMA), ..Case::new(formats, shape) };
    let odd = [[Layout::ODD_OFFSET, Layout::COLUMNS]; 2];
    let cases = [
        Case { terms: 2, ..wgmma([Format::BF16, Format::MXFP4], [20, 9, 0]) },
        Case { sm_limit: Some(1), ..wgmma([PACKED_FP8, Format::MXFP4], [70, 270, 520]) },
        Case { batch: Some(2), layouts: odd, ..wgmma([Format::NVFP4; 2], [33, 130, 166]) },
    ];
    target.each(cases, Case::check);
}

fn odd_views_and_sizes(target: &Target) {
    let odd = [[Layout::ODD_OFFSET, Layout::COLUMNS], [Layout::COLUMNS, Layout::ROWS]];
    let case = |shape| Case {
        layouts: odd,
        terms: 2,
        output: F16,
        ..Case::new([Format::MXFP8, Format::MXFP4], shape)
    };
    let several_tiles = Case::new([Format::BF16, Format::NVFP4], [70, 530, 160]);
    let cases = [
        Case { batch: Some(2), ..case([3, 150, 166]) },
        case([1, 1, 2]),
        case([4, 9, 0]),
        Case { batch: Some(2), sm_limit: Some(2), ..several_tiles },
    ];
    target.each(cases, Case::check);
}

/// With many rows, a pass over the operands or their scales leads to the ordinary kernels.
fn converted_operands(target: &Target) {
    let packed = Case::new([PACKED_FP8, FORMATS[11]], [40, 140, 640]);
    let cases = [
        Case { terms: 1, ..Case::new([Format::MXFP8, Format::MXFP4], [512, 512, 40]) },
        Case {
            batch: Some(2),
            layouts: [[Layout::PADDED_ROWS, Layout::PADDED_COLUMNS]; 2],
            ..packed
        },
    ];
    target.each(cases, Case::check);
}

/// The smallest scale under large tokens, the largest under small ones, and NaN in one column only.
fn extreme_scales(target: &Target) {
    let mma = [Format::BF16, Format::MXFP8].map(|a| Case::new([a, Format::MXFP4], [21, 70, 384]));
    let wgmma = mma.map(|case| Case { tiling: Some(WGMMA), ..case });
    let cases = mma.into_iter().chain(wgmma.into_iter().filter(|case| case.can_run_on(target)));
    target.each(cases, |target, case| {
        let stream = case.stream(target);
        for (of_tokens, of_weights) in [(120, -127), (-120, 124)] {
            let [mut a, mut b] = case.generate();
            let scaled = a.scales.as_mut().unwrap_or(&mut a.values);
            scaled.values.iter_mut().for_each(|value| *value *= 2_f64.powi(of_tokens));
            b.scales.as_mut().unwrap().values.fill(2_f64.powi(of_weights));
            let mut operands = [a, b];
            let (expected, clean) = case.run(&stream, &operands);
            expected.check(&clean, Data::Exact);

            operands[1].scales.as_mut().unwrap().values[3 * 12 + 5] = f64::NAN;
            let spoilt = Array::from_fn(F32, &clean.shape, |at| {
                if at % 70 == 3 { f64::NAN } else { clean.values[at] }
            });
            case.run(&stream, &operands).1.assert_equals(&spoilt);
        }
    });
}

/// So many expected rows take the wgmma kernel, where there is one.
pub const MANY: usize = 100;

fn groups(target: &Target) {
    let cases = [
        ("labels", [Format::TOKEN_FP8, PACKED_FP4], 4),
        ("ends", [Format::TOKEN_FP8, PACKED_FP4], 4),
        ("counts", [Format::BF16, Format::NVFP4], 12),
        ("ends", [PACKED_FP8; 2], 40),
        ("labels", [Format::TOKEN_FP8, PACKED_FP4], MANY),
        ("counts", [Format::BF16, Format::MXFP4], MANY),
    ];
    check_groups(target, &cases);
}

/// Each case has the form of the groups, the formats and the expected rows.
pub fn check_groups(target: &Target, cases: &[(&str, [Format; 2], usize)]) {
    const UNTOUCHED: f64 = 7.0;
    let spans = [0..5, 8..8, 8..45, 48..49];
    target.each(cases, |target, &&(form, formats, expected_rows)| {
        let (rng, [m, n, k]) = (&mut Rng::with_seed(0), [160, 140, 288]);
        let case = Case { tiling: Some(WGMMA), ..Case::new(formats, [expected_rows, n, k]) };
        let uses_wgmma = expected_rows == MANY && case.can_run_on(target);
        let stream = &if uses_wgmma { case.stream(target) } else { target.stream.clone() };
        let is_stacked = form == "counts";
        let shape = |cols| [spans.len(), m, cols][usize::from(!is_stacked)..].to_vec();
        let rows_of =
            |group: usize| if is_stacked { 0..spans[group].len() } else { spans[group].clone() };
        let group_at = |matrix: usize, row: usize| {
            (0..spans.len())
                .find(|&group| rows_of(group).contains(&row) && (!is_stacked || group == matrix))
        };
        let mut a = Coded::random(formats[0], &shape(k), rng);
        let b = Coded::random(formats[1], &[spans.len(), n, k], rng);
        for array in a.scales.iter_mut().chain([&mut a.values]) {
            for index in 0..array.values.len() {
                let [matrix, row, _] = array.position(index);
                if group_at(matrix, row).is_none() {
                    array.values[index] = f64::NAN;
                }
            }
        }
        let entries = match form {
            "labels" => {
                Array::from_fn(I32, &[m], |row| group_at(0, row).map_or(-1.0, |group| group as f64))
            }
            _ => Array::from_fn(I32, &[spans.len()], |group| rows_of(group).end as f64),
        };
        let entries = Placed::input(stream, &entries, Layout::ROWS);
        let groups = match form {
            "labels" => RowGroups::Labels(entries.tensor()),
            "ends" => RowGroups::Ends { ends: entries.tensor(), alignment: 8 },
            _ => RowGroups::Counts(entries.tensor()),
        };
        let [placed_a, placed_b] =
            [&a, &b].map(|side| side.place(stream, [Layout::PADDED_ROWS, Layout::COLUMNS]));
        let mut out =
            Placed::output(stream, &Array::filled(BF16, &shape(n), UNTOUCHED), Layout::ROWS);
        GroupedGemm::new(placed_a.operand(), placed_b.operand().t(), groups)
            .expected_rows(expected_rows)
            .zero_padding(8)
            .run(stream, out.tensor_mut())
            .unwrap();

        let (a, b) = (a.numbers().values, b.numbers().values);
        let expected = Array::from_fn(BF16, &shape(n), |index| {
            let (matrix, row, col) = (index / n / m, index / n % m, index % n);
            match group_at(matrix, row) {
                Some(group) => dot(a.row(matrix, row), b.row(group, col)),
                None if group_at(matrix, row / 8 * 8).is_some() => 0.0,
                None => UNTOUCHED,
            }
        });
        out.read().assert_equals(&expected);
    });
}

fn rows_do_not_depend_on_m(target: &Target) {
    let first_rows = [(5, None), (13, Some(1)), (130, None)].map(|(m, sm_limit)| {
        let mut settings = target.stream.settings();
        (settings.batch_invariant, settings.sm_limit) = (true, sm_limit);
        let stream = target.stream.clone().with_settings(settings);
        let case = Case::new([Format::BF16, Format::MXFP4], [m, 41, 1352]);
        let b = Coded::random(Format::MXFP4, &[41, 1352], &mut Rng::with_seed(0));
        let values = Array::random(BF16, &[m, 1352], Data::Gaussian, &mut Rng::with_seed(0));
        let a = Coded {
            format: Format::BF16,
            values,
            scales: None,
            tensor_scale: None,
            zero_points: None,
        };
        let (expected, found) = case.run(&stream, &[a, b]);
        expected.check(&found, Data::Gaussian);
        found.row(0, 0).to_vec()
    });
    assert!(first_rows.iter().all(|row| *row == first_rows[0]));
}

fn random_products(target: &Target) {
    let cases = (0..if sweeps_widely(target) { 48 } else { 2 }).map(|seed| {
        let rng = &mut Rng::with_seed(seed);
        let formats = [FORMATS[rng.usize(..FORMATS.len())], FORMATS[rng.usize(2..FORMATS.len())]];
        Case {
            batch: (rng.u8(..4) == 0).then_some(2),
            layouts: [(); 2].map(|()| [(); 2].map(|()| Layout::random(rng))),
            terms: rng.usize(..3),
            portable: rng.u8(..4) == 0,
            ..Case::new(formats, [rng.usize(1..70), rng.usize(1..200), 2 * rng.usize(1..400)])
        }
    });
    target.each(cases, Case::check);
}

pub fn problem(formats: [Format; 2], is_grouped: bool, [m, n, k]: [u32; 3]) -> MixedProblem {
    let [tokens, weights] = formats.map(|Format { values, scales, has_zero_points }| SideFormat {
        values,
        scales: scales.map(|(dtype, _)| if dtype == I32 { E8M0 } else { dtype }),
        k_per_scale: scales.map_or(128, |(_, [_, k])| k as u32),
        has_zero_points,
        has_aligned_scales: true,
    });
    let types = MixedTypes { weights, tokens, output: BF16, addend: None, bias: None, is_grouped };
    MixedProblem { types, batch: if is_grouped { 32 } else { 1 }, m, n, k }
}

fn every_card_has_a_plan(_: &Target) {
    let mut invariant = Settings::default();
    invariant.batch_invariant = true;
    for name in ["h100", "a100", "l4", "b200", "rtx5090"] {
        let device = DeviceSpec::named(name).unwrap();
        let fits = |plan: &MixedPlan| plan.kernel.shared_bytes() <= device.shared_bytes_per_block;
        for formats in FORMATS.into_iter().flat_map(|a| FORMATS[2..].iter().map(move |&b| [a, b])) {
            for shape in [[1, 1, 2], [16, 4096, 4096], [100, 576, 7168], [8192, 28672, 4096]] {
                for (is_grouped, settings) in [(false, Settings::default()), (true, invariant)] {
                    let problem = problem(formats, is_grouped, shape);
                    let plans = problem.candidates(&device, &settings).unwrap();
                    assert!(!plans.is_empty() && plans.iter().all(fits), "{name}: {problem:?}");
                }
            }
        }
    }
}

/// The largest tiles, which are shortest of registers, and the smallest, on which NVRTC can hang.
fn kernels_compile_cleanly(target: &Target) {
    let problems = [
        problem([Format::BF16, Format::MXFP4], false, [16, 6144, 4096]),
        problem([Format::TOKEN_FP8, Format::MXFP4], true, [8, 4096, 4096]),
        problem([Format::TOKEN_FP8, Format::MXFP4], false, [500, 4096, 4096]),
        problem([Format::BF16, Format::NVFP4], true, [200, 4096, 4096]),
    ];
    let device = DeviceSpec::named("h100").unwrap();
    let kernels = |problem: MixedProblem| {
        let plans = problem.candidates(&device, &Settings::default()).unwrap();
        plans.into_iter().map(|plan| plan.kernel)
    };
    let largest = problems.into_iter().flat_map(|problem| {
        [false, true].map(|uses_wgmma| {
            let of_kind = kernels(problem).filter(|kernel| kernel.tiling.uses_wgmma == uses_wgmma);
            of_kind.max_by_key(|kernel| kernel.tiling.rows * kernel.tiling.cols)
        })
    });
    let smallest = kernels(problem([Format::BF16, Format::NVFP4], false, [4, 2112, 7168]))
        .filter(|kernel| (kernel.tiling.rows, kernel.tiling.k_splits) == (16, 2));
    target.each(largest.flatten().chain(smallest), |_, kernel| assert_compiles_cleanly(kernel));
}
