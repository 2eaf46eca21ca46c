//! MXFP4 weights by block-FP8 tokens, which Hopper multiplies on its FP8 tensor cores.

use ferrogemm::DType::{BF16, E4M3, F32, I32, U8};
use ferrogemm::{Block, Gemm, GroupedGemm, Linear, Operand, Quantize, RowGroups};
use ferrogemm_suite::oracle::Expected;
use ferrogemm_suite::{Array, Coded, Data, Format, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::{assert_blames, assert_lacks_kernel};
use crate::four_bit::{
    check, check_extreme_scale, check_groups_of_any_size, check_largest_tiles, check_partial_words,
    check_plans, check_tilings, invariant, with_tiling,
};
use crate::mixed::Case;

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => layouts_and_ragged_edges, scales_far_apart, extreme_scales, scales_end_inside_a_word, deep_stages_share_out_k, groups_of_any_size,
        tiles_keep_blocks_of_token_scales,
        rows_do_not_depend_on_m, dead_rows_steer_nothing, zeros_take_any_scale,
        linear_has_the_bits_of_its_steps, linear_refuses_other_formats;
        Kind::KERNELS => every_tiling;
        &[Kind::Cpu] => every_shape_has_a_plan, the_largest_tiles_compile_cleanly]
}

const FORMATS: [Format; 2] = [Format::TOKEN_FP8, Format::MXFP4];
/// This tile restates its weights in shared memory, and swapped ones convert them in registers.
const RESTATING: &str = "256x128";
const DEEP: &str = "128x32_swapped_deep";
const PACKED_FP4: Format = Format::new(U8, I32, [1, 32]);

fn every_tiling(target: &Target) {
    check_tilings(target, &[FORMATS]);
}

fn layouts_and_ragged_edges(target: &Target) {
    let by_blocks = Format::new(E4M3, F32, [128, 128]);
    let packed = [Format::new(E4M3, I32, [1, 128]), PACKED_FP4];
    let in_columns = [[Layout::PADDED_ROWS, Layout::COLUMNS]; 2];
    let odd = [[Layout::ODD_OFFSET, Layout::COLUMNS], [Layout::ODD_OFFSET, Layout::ROWS]];
    let cases = [
        // The rest of the last word of scales is NaN.
        Case { layouts: in_columns, ..Case::new([FORMATS[0], PACKED_FP4], [5, 70, 704]) },
        Case { layouts: odd, batch: Some(2), ..Case::new(FORMATS, [40, 133, 166]) },
        Case { output: BF16, terms: 2, ..Case::new(packed, [50, 136, 416]) },
        Case::new([by_blocks, FORMATS[1]], [150, 72, 512]),
        Case::new([Format::new(E4M3, F32, [1, 512]), FORMATS[1]], [21, 72, 512]),
    ];
    target.each(cases, Case::check);
    target.each([cases[1], cases[3], cases[4]], |target, case| {
        for tiling in [RESTATING, DEEP] {
            check(&with_tiling(target, tiling, Some(1)), case, &case.generate());
        }
    });
}

/// Each token is zero outside one block of K, so that no sum has to hold numbers of two sizes.
fn scales_far_apart(target: &Target) {
    let [m, n, k] = [32, 100, 1024];
    type OfRowAndBlock = fn(i32, i32) -> i32;
    let exponents: [(&str, OfRowAndBlock); 7] = [
        ("by row", |row, _| row % 3 * 20 - 20),
        ("by stage", |row, block| (row + block / 4) % 3 * 20 - 30),
        ("by block", |row, block| (row + block) % 2 * 20),
        ("in one block", |row, block| if (row, block) == (37, 13) { 20 } else { 0 }),
        ("by one step more than fits", |row, block| block % 2 * (7 + row / 16 % 2) - 9),
        ("by one more than fits in twelve", |row, block| block % 2 * (11 + row / 32 % 2) - 9),
        ("over all of E8M0", |row, block| (row * 7 + block * block * 5) % 220 - 115),
    ];
    target.each(exponents, |target, (_, exponent)| {
        let case = Case::new(FORMATS, [m, n, k]);
        let [mut a, mut b] = case.generate();
        for (at, value) in a.values.values.iter_mut().enumerate() {
            *value *= f64::from(at / k == at % k / 32);
        }
        for (at, scale) in b.scales.as_mut().unwrap().values.iter_mut().enumerate() {
            *scale = 2_f64.powi(exponent((at / (k / 32)) as i32, (at % (k / 32)) as i32));
        }
        let operands = [a, b];
        for tiling in ["192x32_swapped", DEEP, RESTATING] {
            check(&with_tiling(target, tiling, None), &case, &operands);
        }
    });
}

/// The ends of E8M0, blocks of zeros with any scale, and NaN in one column only.
fn extreme_scales(target: &Target) {
    let case = Case::new(FORMATS, [21, 70, 384]);
    let exponents = [(120, -127), (-120, 124), (0, -8)];
    let trials = exponents
        .into_iter()
        .flat_map(|pair| ["64x32_swapped", DEEP, RESTATING].map(|tiling| (pair, tiling)));
    target.each_or_half(trials, |target, &((of_tokens, of_weights), tiling)| {
        let stream = &with_tiling(target, tiling, None);
        let [mut a, b] = case.generate();
        a.scales
            .as_mut()
            .unwrap()
            .values
            .iter_mut()
            .for_each(|scale| *scale *= 2_f64.powi(of_tokens));
        check_extreme_scale(stream, &case, [a, b], of_weights);
    });
}

fn scales_end_inside_a_word(target: &Target) {
    target.each(["128x32_swapped_compact", DEEP, RESTATING], |target, tiling| {
        check_partial_words(target, FORMATS, tiling)
    });
}

/// K ends in the first half of a stage.
fn deep_stages_share_out_k(target: &Target) {
    let case = Case::new(FORMATS, [13, 500, 2176]);
    let trials = [("128x16_swapped_deep_tail", 3), ("128x16_split2_swapped_deep", 8)];
    target.each(trials, |target, &(tiling, sms)| {
        check(&with_tiling(target, tiling, Some(sms)), &case, &case.generate());
    });
}

fn groups_of_any_size(target: &Target) {
    let tilings = ["192x96_swapped", "128x32_swapped_compact", DEEP, "256x128_sharedrows"];
    target.each(tilings, |target, tiling| check_groups_of_any_size(target, FORMATS, tiling));
}

/// A group's tiles share its tokens evenly, but 128 of them have one scale.
fn tiles_keep_blocks_of_token_scales(target: &Target) {
    target.each(["128x128_swapped", "64x64_swapped", RESTATING], |target, tiling| {
        let (stream, rng) = (&with_tiling(target, tiling, Some(2)), &mut Rng::with_seed(0));
        let mut a = Coded::random(Format::new(E4M3, F32, [128, 128]), &[1, 270, 256], rng);
        a.scales = Some(Array::from_fn(F32, &[1, 3, 2], |at| f64::from(1 << (at / 2))));
        let b = Coded::random(FORMATS[1], &[1, 72, 256], rng);
        let counts = Placed::input(stream, &Array::filled(I32, &[1], 270.0), Layout::ROWS);
        let [placed_a, placed_b] = [&a, &b].map(|side| side.place(stream, [Layout::ROWS; 2]));
        let mut out = Placed::blank(stream, F32, &[1, 270, 72], Layout::ROWS);
        let groups = RowGroups::Counts(counts.tensor());
        let gemm = GroupedGemm::new(placed_a.operand(), placed_b.operand().t(), groups);
        gemm.run(stream, out.tensor_mut()).unwrap();
        Expected::product(&a.numbers(), &b.numbers(), 1.0, |_| 0.0).check(&out.read(), Data::Exact);
    });
}

/// Their first rows are the same for any number of them.
fn gaussian_tokens([m, k]: [usize; 2], rng: &mut Rng) -> Coded {
    let values = Array::random(E4M3, &[m, k], Data::Gaussian, rng);
    let scales = Some(Array::from_fn(F32, &[m, k.div_ceil(128)], |at| 0.3 + at as f64 / 7.0));
    Coded { values, scales, ..Coded::random(FORMATS[0], &[m, k], rng) }
}

/// Some slabs fit their windows and some do not.
fn rows_do_not_depend_on_m(target: &Target) {
    let first_rows = [(5, None), (40, Some(1)), (130, None)].map(|(m, sm_limit)| {
        let rng = &mut Rng::with_seed(0);
        let mut b = Coded::random(FORMATS[1], &[141, 1024], rng);
        let scales = &mut b.scales.as_mut().unwrap().values;
        scales.iter_mut().step_by(211).for_each(|scale| *scale /= 4096.0);
        let operands = [gaussian_tokens([m, 1024], rng), b];
        let case = Case::new(FORMATS, [m, 141, 1024]);
        case.run(&invariant(target, sm_limit), &operands).1.row(0, 0).to_vec()
    });
    assert!(
        first_rows.iter().all(|row| *row == first_rows[0] && row.iter().all(|sum| sum.is_finite()))
    );
}

/// With one multiprocessor, the last tile's dead rows hold zeros of the tiles before. The last
/// stage has no scale for its last two blocks.
fn dead_rows_steer_nothing(target: &Target) {
    let [m, n, k] = [5, 200, 3264];
    let [usual, limited] = [None, Some(1)].map(|sm_limit| {
        let rng = &mut Rng::with_seed(0);
        let mut b = Coded::random(FORMATS[1], &[n, k], rng);
        b.values.values[..192 * k].fill(0.0);
        let operands = [gaussian_tokens([m, k], rng), b];
        Case::new(FORMATS, [m, n, k]).run(&invariant(target, sm_limit), &operands).1
    });
    usual.assert_equals(&limited);
}

/// The row beside it makes its warp go block by block.
fn zeros_take_any_scale(target: &Target) {
    let case = Case::new(FORMATS, [20, 16, 128]);
    let [mut a, mut b] = case.generate();
    a.scales.as_mut().unwrap().values.fill(4.0);
    b.values.values[..32].fill(0.0);
    let scales = &mut b.scales.as_mut().unwrap().values;
    (scales[0], scales[4]) = (2_f64.powi(127), 512.0);
    let operands = [a, b];
    for stream in [target.stream.clone(), with_tiling(target, RESTATING, None)] {
        check(&stream, &case, &operands);
    }
}

/// Up to 8 tokens are quantized inside the GEMM, unless the weights' scales would have to be copied.
fn linear_has_the_bits_of_its_steps(target: &Target) {
    let cases =
        [([7, 136, 1536], Some("128x8_swapped")), ([3, 136, 704], None), ([40, 136, 512], None)];
    target.each(cases, |target, &([m, n, k], tiling)| {
        let stream = &tiling.map_or(target.stream.clone(), |name| with_tiling(target, name, None));
        let rng = &mut Rng::with_seed(0);
        let x =
            Placed::input(stream, &Array::random(BF16, &[m, k], Data::Gaussian, rng), Layout::ROWS);
        let weight = Coded::random(FORMATS[1], &[n, k], rng).place(stream, [Layout::ROWS; 2]);
        let blank = |dtype, cols| Placed::blank(stream, dtype, &[m, cols], Layout::ROWS);
        let [mut values, mut scales, mut expected, mut found] =
            [blank(E4M3, k), blank(F32, k.div_ceil(128)), blank(F32, n), blank(F32, n)];
        let quantize = Quantize::new(x.tensor(), Block::PerToken);
        quantize.run(stream, values.tensor_mut(), scales.tensor_mut()).unwrap();
        let quantized = Operand::scaled(values.tensor(), scales.tensor());
        Gemm::new(quantized, weight.operand().t()).run(stream, expected.tensor_mut()).unwrap();
        let linear = Linear::new(x.tensor(), weight.operand());
        linear
            .activation_format(ferrogemm::Format::FP8_TOKEN)
            .run(stream, found.tensor_mut())
            .unwrap();
        found.read().assert_equals(&expected.read());
    });
}

fn linear_refuses_other_formats(target: &Target) {
    let stream = &target.stream;
    let [x, plain, mut out] =
        [(); 3].map(|()| Placed::blank(stream, BF16, &[64, 64], Layout::ROWS));
    let weight = Coded::random(FORMATS[1], &[64, 64], &mut Rng::with_seed(0));
    let weight = weight.place(stream, [Layout::ROWS; 2]);
    let linear =
        Linear::new(x.tensor(), weight.operand()).activation_format(ferrogemm::Format::MXFP4);
    assert_lacks_kernel(linear.run(stream, out.tensor_mut()), "activation_format");
    let linear =
        Linear::new(x.tensor(), plain.tensor()).activation_format(ferrogemm::Format::FP8_TOKEN);
    assert_blames(linear.run(stream, out.tensor_mut()), "activation_format");
}

fn every_shape_has_a_plan(target: &Target) {
    check_plans(target, FORMATS);
}

fn the_largest_tiles_compile_cleanly(target: &Target) {
    check_largest_tiles(target, FORMATS);
}
