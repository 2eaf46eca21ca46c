//! Four-bit weights by 16-bit tokens in Hopper's tiled GEMM, which dequantizes them in registers.

use ferrogemm::DType::{BF16, F16, F32, I32, U8};
use ferrogemm::internals::Cluster;
use ferrogemm::{DeviceSpec, Gemm};
use ferrogemm_suite::oracle::round;
use ferrogemm_suite::{
    Array, Coded, Data, Format, Kind, Layout, Placed, Rng, Target, Test, tests, tiled_plans,
};

use crate::four_bit::{
    check, check_extreme_scale, check_groups_of_any_size, check_largest_tiles, check_partial_words,
    check_plans, check_tilings, with_tiling,
};
use crate::mixed::Case;

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => every_byte_of_codes, layouts_and_ragged_edges, scales_far_apart, groups_of_any_size,
        scales_end_inside_a_word, f16_takes_any_scales, f16_takes_the_ends_of_e8m0;
        Kind::KERNELS => every_tiling;
        &[Kind::Cpu] => every_shape_has_a_plan, f16_shares_no_tokens, the_largest_tiles_compile_cleanly]
}

const MXFP4: [Format; 2] = [Format::BF16, Format::MXFP4];
const NVFP4: [Format; 2] = [Format::BF16, Format::NVFP4];
const INT4: [Format; 2] = [Format::BF16, Format::int4(BF16, 32, true)];
const IN_F16: [[Format; 2]; 3] =
    [[Format::F16, Format::NVFP4], [Format::F16, Format::int4(F16, 128, true)], F16_MXFP4];
const F16_MXFP4: [Format; 2] = [Format::F16, Format::MXFP4];
const SMALL: &str = "64x32_swapped";
const DEEP: &str = "128x32_swapped_deep";

fn every_tiling(target: &Target) {
    let in_groups_of_64 = [Format::BF16, Format::int4(BF16, 64, false)];
    check_tilings(target, &[NVFP4, INT4, MXFP4, IN_F16[1], in_groups_of_64]);
}

/// Each token picks one weight of each row, as the tensor cores got it. Random codes cover all pairs.
fn every_byte_of_codes(target: &Target) {
    target.each([MXFP4, NVFP4, INT4].into_iter().chain(IN_F16), |target, &formats| {
        let (case, [m, n, k]) = (Case::new(formats, [64, 128, 64]), [64, 128, 64]);
        let ([mut a, mut b], tokens) = (case.generate(), formats[0].values);
        a.values = Array::from_fn(tokens, &[m, k], |at| f64::from(at / k == at % k));
        let rounds = b.zero_points.is_some();
        if rounds {
            let rng = &mut Rng::with_seed(3);
            b.scales = b.scales.map(|like| Array::random(tokens, &like.shape, Data::Gaussian, rng));
        }
        let (weights, kept) = (b.numbers().values, if rounds { tokens } else { F32 });
        let expected =
            Array::from_fn(F32, &[m, n], |at| round(weights.row(0, at % n)[at / n], kept));
        case.run(&with_tiling(target, SMALL, None), &[a, b]).1.assert_equals(&expected);
    });
}

/// K ends inside a line of tokens, a group and a word of scales, which may need a copy.
fn layouts_and_ragged_edges(target: &Target) {
    let odd = [[Layout::COLUMNS; 2], [Layout::ODD_OFFSET, Layout::COLUMNS]];
    let in_columns = [[Layout::PADDED_ROWS, Layout::COLUMNS]; 2];
    let packed = [Format::BF16, Format::new(U8, I32, [1, 32])];
    let cases = [
        Case { layouts: in_columns, ..Case::new(packed, [5, 70, 704]) },
        Case { layouts: odd, batch: Some(2), ..Case::new(INT4, [40, 133, 166]) },
        Case { layouts: odd, batch: Some(2), terms: 2, ..Case::new(NVFP4, [21, 72, 130]) },
        Case { layouts: [[Layout::ROWS; 2]; 2], ..Case::new(NVFP4, [21, 72, 192]) },
        Case { output: F16, ..Case::new(IN_F16[1], [21, 72, 840]) },
    ];
    target.each(cases, |target, case| {
        check(&with_tiling(target, SMALL, Some(1)), case, &case.generate())
    });
}

/// Scales above one take a second product. Each token is zero outside one block of K, so that no sum
/// has to hold numbers of two sizes.
fn scales_far_apart(target: &Target) {
    let (case, k) = (Case::new(MXFP4, [16, 300, 512]), 512);
    let [mut a, mut b] = case.generate();
    for (at, value) in a.values.values.iter_mut().enumerate() {
        *value *= f64::from(at / k == at % k / 32);
    }
    for (at, scale) in b.scales.as_mut().unwrap().values.iter_mut().enumerate() {
        let (row, block) = (at as i32 / 16, at as i32 % 16);
        *scale = 2_f64.powi(match row / 64 % 3 {
            0 => (row * 7 + block * block * 5) % 220 - 115,
            1 => -20 * (block % 2),
            _ => 20 * i32::from((row, block) == (137, 13)),
        });
    }
    let mut operands = [a, b];
    let stream = &with_tiling(target, "192x32_swapped", None);
    let (expected, clean) = case.run(stream, &operands);
    expected.check(&clean, Data::Exact);

    operands[1].scales.as_mut().unwrap().values[70 * 16 + 5] = f64::NAN;
    let spoilt = |at| if at % 300 == 70 { f64::NAN } else { clean.values[at] };
    case.run(stream, &operands).1.assert_equals(&Array::from_fn(F32, &clean.shape, spoilt));
}

/// FP16 holds a row's weights only within a window of scales, which moves or gives way.
fn f16_takes_any_scales(target: &Target) {
    type OfRowAndBlock = fn(i32, i32) -> i32;
    let exponents: [OfRowAndBlock; 5] = [
        |row, _| row % 3 * 30 - 30,
        |row, block| (row + block / 4) % 3 * 20 - 30,
        |row, block| if (row, block) == (37, 13) { 20 } else { 0 },
        |row, block| block % 2 * (15 + row / 16 % 2) - 20,
        |row, block| (row * 7 + block * block * 5) % 220 - 115,
    ];
    let (case, k) = (Case::new(F16_MXFP4, [28, 100, 896]), 896);
    target.each(exponents, |target, exponent| {
        let [mut a, mut b] = case.generate();
        for (at, value) in a.values.values.iter_mut().enumerate() {
            *value *= f64::from(at / k == at % k / 32);
        }
        for (at, scale) in b.scales.as_mut().unwrap().values.iter_mut().enumerate() {
            *scale = 2_f64.powi(exponent((at / (k / 32)) as i32, (at % (k / 32)) as i32));
        }
        let operands = [a, b];
        for tiling in [SMALL, DEEP, "64x32_split2_swapped"] {
            check(&with_tiling(target, tiling, None), &case, &operands);
        }
    });
}

/// Such scales make warps read the tokens themselves, which raced with a pair's multicast.
fn f16_shares_no_tokens(target: &Target) {
    let (stream, [m, n, k]) = (&target.stream, [512, 512, 128]);
    let b = Coded::random(Format::MXFP4, &[n, k], &mut Rng::with_seed(0))
        .place(stream, [Layout::ROWS; 2]);
    let [in_bf16, in_f16] = [BF16, F16].map(|dtype| {
        let [a, out] = [k, n].map(|cols| Placed::blank(stream, dtype, &[m, cols], Layout::ROWS));
        let (product, h100) =
            (Gemm::new(a.tensor(), b.operand().t()), DeviceSpec::named("h100").unwrap());
        let plans = tiled_plans(&product, &h100, stream.settings(), &out.tensor());
        plans.iter().any(|plan| plan.tiling.cluster == Cluster::SharedCols)
    });
    assert!(in_bf16 && !in_f16);
}

fn f16_takes_the_ends_of_e8m0(target: &Target) {
    let case = Case::new(F16_MXFP4, [21, 70, 384]);
    target.each([-124, -8, 110], |target, &exponent| {
        check_extreme_scale(&with_tiling(target, SMALL, None), &case, case.generate(), exponent)
    });
}

fn scales_end_inside_a_word(target: &Target) {
    let trials =
        [NVFP4, INT4, IN_F16[1], F16_MXFP4].map(|formats| [(formats, SMALL), (formats, DEEP)]);
    target.each(trials.concat(), |target, &(formats, tiling)| {
        check_partial_words(target, formats, tiling)
    });
}

fn groups_of_any_size(target: &Target) {
    let trials = [
        (NVFP4, "128x32_swapped_compact"),
        (MXFP4, "128x128_sharedcols_swapped"),
        (INT4, "192x96_swapped"),
        (F16_MXFP4, "128x64_swapped_compact"),
        (MXFP4, "128x16_swapped_compact_deep"),
    ];
    target.each(trials, |target, &(formats, tiling)| {
        check_groups_of_any_size(target, formats, tiling)
    });
}

fn every_shape_has_a_plan(target: &Target) {
    check_plans(target, INT4);
}

fn the_largest_tiles_compile_cleanly(target: &Target) {
    check_largest_tiles(target, NVFP4);
    check_largest_tiles(target, F16_MXFP4);
}
