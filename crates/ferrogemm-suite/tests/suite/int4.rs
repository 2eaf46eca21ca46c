//! INT4 weights: products under 16-bit activations, quantizing and dequantizing.

use ferrogemm::DType::{BF16, F16, F32, I32, U8};
use ferrogemm::internals::{KernelPath, KernelSpec, MixedPlan, MixedTiling};
use ferrogemm::{
    Dequantize, DeviceSpec, Einsum, GappedGemm, Gemm, KGroupedGemm, KGroups, Linear, Operand,
    Quantize, Settings,
};
use ferrogemm_suite::oracle::{self, Expected, round};
use ferrogemm_suite::{Array, Coded, Data, Format, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::{assert_blames, assert_lacks_kernel};
use crate::kernels::assert_compiles_cleanly;
use crate::mixed::{Case, MANY, WGMMA, check_groups, problem, sweeps_widely};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => every_format, ends_of_k_and_odd_views, groups, every_route_rounds_alike,
            extreme_scales_and_zero_points, other_products, quantizing, dequantizing;
        Kind::KERNELS => large_tiles_and_split_k;
        &[Kind::Cpu] => bad_operands_are_refused, bad_outputs_are_refused, every_card_has_a_plan,
            largest_tiles_compile_cleanly;
    ]
}

const SYMMETRIC: Format = Format::int4(BF16, 128, false);
const ASYMMETRIC: Format = Format::int4(BF16, 32, true);

fn formats() -> impl Iterator<Item = Format> {
    let kinds = [(BF16, false), (BF16, true), (F16, false), (F16, true)];
    [32, 64, 128]
        .into_iter()
        .flat_map(move |group| kinds.map(|(scales, zeros)| Format::int4(scales, group, zeros)))
}

fn every_pair() -> impl Iterator<Item = [Format; 2]> {
    formats().flat_map(|b| [[Format::BF16, b], [Format::F16, b]])
}

/// The case on the `mma.sync` kernel, and on the wgmma kernel if that can take it.
fn on_both_kernels(target: &Target, case: Case) -> impl Iterator<Item = Case> + use<> {
    let wgmma = Case { tiling: Some(WGMMA), shape: [21, case.shape[1], case.shape[2]], ..case };
    [case].into_iter().chain(wgmma.can_run_on(target).then_some(wgmma))
}

/// By default, each size of group with its scales in the values and on the sums.
fn every_format(target: &Target) {
    let few = [
        [Format::BF16, ASYMMETRIC],
        [Format::F16, Format::int4(F16, 64, true)],
        [Format::F16, Format::int4(F16, 128, false)],
        [Format::F16, Format::int4(BF16, 32, false)],
        [Format::BF16, Format::int4(F16, 64, false)],
        [Format::BF16, Format::int4(F16, 128, true)],
    ];
    let pairs = if sweeps_widely(target) { every_pair().collect() } else { few.to_vec() };
    let cases = pairs
        .into_iter()
        .map(|formats| Case { sm_limit: Some(1), ..Case::new(formats, [5, 41, 1352]) });
    target.each_or_half(cases.flat_map(|case| on_both_kernels(target, case)), Case::check);
}

/// K ends inside a group, a word of scales and a word of zero points, at the end of the allocation.
fn ends_of_k_and_odd_views(target: &Target) {
    let case = |shape| Case::new([Format::BF16, ASYMMETRIC], shape);
    let odd = |b, scales| Case {
        layouts: [[Layout::ROWS; 2], [Layout::ODD_OFFSET, scales]],
        batch: Some(2),
        terms: 2,
        output: BF16,
        ..Case::new([Format::BF16, b], [3, 70, 422])
    };
    let ragged = [2, 66, 160, 0].map(|k| case([5, 41, k]));
    let others = [
        Case { portable: true, ..case([5, 1, 300]) },
        odd(Format::int4(BF16, 64, true), Layout::COLUMNS),
        odd(SYMMETRIC, Layout::ODD_OFFSET),
    ];
    let cases = ragged
        .into_iter()
        .chain(others)
        .chain(on_both_kernels(target, odd(ASYMMETRIC, Layout::SPACED)));
    target.each(cases, Case::check);
}

/// Lanes load several words of scales and zero points, and consumers share a producer's rows.
fn large_tiles_and_split_k(target: &Target) {
    let mma =
        MixedTiling { uses_wgmma: false, rows: 64, cols: 16, warps: 4, k_splits: 2, stages: 2 };
    let wgmma = MixedTiling { rows: 256, warps: 8, k_splits: 2, ..WGMMA };
    let unsplit = MixedTiling { k_splits: 1, ..mma };
    let cases = [
        (ASYMMETRIC, unsplit, Layout::ROWS),
        (Format::int4(BF16, 64, true), mma, Layout::PADDED_ROWS),
        (ASYMMETRIC, wgmma, Layout::PADDED_ROWS),
        (Format::int4(F16, 128, true), wgmma, Layout::ROWS),
    ];
    let cases = cases.map(|(b, tiling, scales)| Case {
        tiling: Some(tiling),
        layouts: [[Layout::PADDED_ROWS, scales]; 2],
        ..Case::new([Format::BF16, b], [if tiling.uses_wgmma { 21 } else { 13 }, 200, 1120])
    });
    // Only Hopper has them all.
    let has_all = target.path() == Some(KernelPath::Hopper);
    target.each(cases.into_iter().filter(|case| has_all || case.can_run_on(target)), Case::check);
}

fn groups(target: &Target) {
    let cases = [
        ("labels", [Format::BF16, ASYMMETRIC], 4),
        ("counts", [Format::BF16, Format::int4(BF16, 128, true)], MANY),
    ];
    check_groups(target, &cases);
}

/// Tokens that are rows of the identity show each weight as the tensor cores got it. The larger
/// shape takes the pre-pass.
fn every_route_rounds_alike(target: &Target) {
    let case = |formats, [m, n]: [usize; 2]| Case::new(formats, [m, n, 66]);
    let of_f16 = [Format::F16, Format::int4(F16, 64, true)];
    let cases = on_both_kernels(target, case([Format::BF16, ASYMMETRIC], [5, 41]))
        .chain([
            case(of_f16, [5, 41]),
            case(of_f16, [512, 512]),
            case([Format::BF16, SYMMETRIC], [512, 512]),
        ])
        .chain([case([Format::BF16, Format::int4(F16, 64, false)], [5, 41])]);
    target.each(cases, |target, case| {
        let ([mut a, mut b], [m, n, k], rng) =
            (case.generate(), case.shape, &mut Rng::with_seed(3));
        let (tokens, scales) = (a.format.values, b.format.scales.unwrap().0);
        a.values = Array::from_fn(tokens, &[m, k], |at| f64::from(at / k * 13 % k == at % k));
        b.scales = b.scales.map(|like| Array::random(scales, &like.shape, Data::Gaussian, rng));
        let (weights, kept) = (b.numbers().values, if tokens == scales { scales } else { F32 });
        let expected =
            Array::from_fn(F32, &[m, n], |at| round(weights.row(0, at % n)[at / n * 13 % k], kept));
        case.run(&case.stream(target), &[a, b]).1.assert_equals(&expected);
    });
}

/// Scales at both ends of their range, any byte as a zero point, and NaN in one column only.
fn extreme_scales_and_zero_points(target: &Target) {
    let of_f16 = [Format::F16, Format::int4(F16, 64, true)];
    let cases = [([Format::BF16, ASYMMETRIC], [-119, 100, -100]), (of_f16, [-23, 6, -6])];
    target.each(cases, |target, &(formats, [least, most, against_most])| {
        let case = Case { sm_limit: Some(1), ..Case::new(formats, [5, 41, 256]) };
        let stream = &case.stream(target);
        for (of_weights, of_tokens) in [(least, most), (most, against_most)] {
            let [mut a, mut b] = case.generate();
            a.values.values.iter_mut().for_each(|value| *value *= 2_f64.powi(of_tokens));
            b.scales.as_mut().unwrap().values.fill(2_f64.powi(of_weights));
            let zero_points = b.zero_points.as_mut().unwrap().values.iter_mut();
            zero_points.zip((0..=255).rev().cycle()).for_each(|(to, byte)| *to = byte.into());
            let mut operands = [a, b];
            let (expected, clean) = case.run(stream, &operands);
            expected.check(&clean, Data::Exact);

            let scales = operands[1].scales.as_mut().unwrap();
            scales.values[3 * scales.shape[1] + 1] = f64::NAN;
            let spoilt = |at| if at % 41 == 3 { f64::NAN } else { clean.values[at] };
            case.run(stream, &operands).1.assert_equals(&Array::from_fn(F32, &clean.shape, spoilt));
        }
    });
}

/// The operations that take parts of a weight must take the same parts of its zero points.
fn other_products(target: &Target) {
    let (stream, [m, n, k]) = (&target.stream, [5, 24, 128]);
    let case = Case::new([Format::BF16, ASYMMETRIC], [m, n, k]);
    let place =
        |sides: &[Coded; 2]| sides.each_ref().map(|side| side.place(stream, [Layout::ROWS; 2]));
    let product = |[a, b]: &[Coded; 2]| Expected::product(&a.numbers(), &b.numbers(), 1.0, |_| 0.0);
    let blank = || Placed::blank(stream, F32, &[m, n], Layout::ROWS);

    let sides = case.generate();
    let ([a, b], [mut layer, mut heads]) = (place(&sides), [blank(), blank()]);
    Linear::new(a.values.tensor(), b.operand()).run(stream, layer.tensor_mut()).unwrap();
    product(&sides).check(&layer.read(), Data::Exact);
    GappedGemm::new(a.operand(), b.operand().t(), [5, 0, 3])
        .run(stream, heads.tensor_mut())
        .unwrap();
    heads.read().assert_equals(&layer.read());

    // More matrices than one round of an invariant sum takes.
    let (batch, mut settings) = (9, stream.settings());
    settings.batch_invariant = true;
    let sides = Case { batch: Some(batch), ..case }.generate();
    let ([a, b], mut sum) = (place(&sides), blank());
    let einsum = Einsum::new("hmk,hnk->mn", a.operand(), b.operand()).unwrap();
    einsum.run(&stream.clone().with_settings(settings), sum.tensor_mut()).unwrap();
    let [a, b] = sides.map(|side| side.numbers().values);
    let dot = |head, at: usize| -> f64 { oracle::dot(a.row(head, at / n), b.row(head, at % n)) };
    sum.read().assert_equals(&Array::from_fn(F32, &[m, n], |at| {
        (0..batch).map(|head| dot(head, at)).sum()
    }));
}

/// The scale, the zero point and the codes of one group, with each step rounded to FP32.
fn quantized_group(format: Format, group: &[f64]) -> (f64, f64, Vec<f64>) {
    if group.iter().any(|value| !value.is_finite()) {
        return (f64::NAN, 8.0, vec![8.0; group.len()]);
    }
    let (low, high) = group.iter().fold((0.0, 0.0), |(low, high), &x| (x.min(low), x.max(high)));
    let range = if format.has_zero_points { high - low } else { 2.0 * high.max(-low) };
    let dtype = format.scales.unwrap().0;
    let (least, most) =
        if dtype == F16 { (2_f64.powi(-24), 65504.0) } else { (2_f64.powi(-126), f64::MAX) };
    let scale = round(round(round(range / 2.0, F32) / 7.5, F32).clamp(least, most), dtype);
    let steps = |value: f64| round(value / scale, F32).round_ties_even();
    let zero_point = if format.has_zero_points { steps(-low).min(15.0) } else { 8.0 };
    (scale, zero_point, group.iter().map(|&x| (steps(x) + zero_point).clamp(0.0, 15.0)).collect())
}

fn quantizing(target: &Target) {
    let few = [SYMMETRIC, ASYMMETRIC, Format::int4(F16, 64, true), Format::int4(F16, 32, false)];
    let formats = if sweeps_widely(target) { formats().collect() } else { few.to_vec() };
    let inputs = [
        (BF16, 392, Layout::ROWS),
        (F32, 330, Layout::COLUMNS),
        (F32, 264, Layout::PADDED_ROWS),
        (F16, 66, Layout::ODD_OFFSET),
        (F32, 2, Layout::SPACED),
    ];
    target.each(
        formats.into_iter().zip(inputs.into_iter().cycle()),
        |target, &(format, (input, k, layout))| {
            let (stream, rng, (dtype, [_, group])) =
                (&target.stream, &mut Rng::with_seed(0), format.scales.unwrap());
            let noise = Array::random(F32, &[2, 19, k], Data::Gaussian, rng);
            let x = Array::from_fn(input, &noise.shape, |at| match (at / k, noise.values[at]) {
                (0, _) => 0.0,
                (1, value) => value.abs(),
                (2, value) => -value.abs(),
                (3, value) => value * 1e-39,
                (4, value) => value.clamp(-1.0, 1.0) * 3e38,
                // Ties, under a scale of one.
                (5, _) => (at % 31) as f64 / 2.0 - 7.5,
                (6, _) if at % k == 1 => f64::NAN,
                (7, _) if at % k == 1 => f64::NEG_INFINITY,
                (_, value) => value,
            });
            let groups = x.values.chunks(k).flat_map(|row| row.chunks(group));
            let groups = Vec::from_iter(groups.map(|values| quantized_group(format, values)));
            let codes = Vec::from_iter(groups.iter().flat_map(|group| group.2.iter().copied()));
            let blocks = [2, 19, k.div_ceil(group)];
            let expected = [
                Array::from_fn(U8, &[2, 19, k / 2], |at| codes[2 * at] + 16.0 * codes[2 * at + 1]),
                Array::from_fn(dtype, &blocks, |at| groups[at].0),
                Array::from_fn(U8, &blocks, |at| groups[at].1),
            ];

            let x = Placed::input(stream, &x, layout);
            let mut outputs = expected
                .each_ref()
                .map(|like| Placed::blank(stream, like.dtype, &like.shape, layout));
            let [values, scales, zero_points] = outputs.each_mut().map(Placed::tensor_mut);
            let quantize = Quantize::to(x.tensor(), format.stated().unwrap());
            match format.has_zero_points {
                true => quantize.run_with_zero_points(stream, values, scales, zero_points).unwrap(),
                false => quantize.run(stream, values, scales).unwrap(),
            }
            for (found, expected) in
                outputs.iter().zip(&expected).take(2 + usize::from(format.has_zero_points))
            {
                found.read().assert_equals(expected);
            }
        },
    );
}

fn dequantizing(target: &Target) {
    let cases = [
        (SYMMETRIC, F32, Layout::ROWS),
        (ASYMMETRIC, BF16, Layout::COLUMNS),
        (Format::int4(F16, 64, true), F16, Layout::ODD_OFFSET),
    ];
    target.each(cases, |target, &(format, output, layout)| {
        let (stream, rng) = (&target.stream, &mut Rng::with_seed(0));
        for shape in [[2, 19, 328], [1, 1, 2]] {
            let mut coded = Coded::random(format, &shape, rng);
            coded.scales = coded.scales.map(|like| {
                Array::random(format.scales.unwrap().0, &like.shape, Data::Gaussian, rng)
            });
            let (numbers, placed) = (coded.numbers().values, coded.place(stream, [layout; 2]));
            let expected = Array::from_fn(output, &shape, |at| numbers.values[at]);
            let [mut plain, mut turned] =
                [(); 2].map(|()| Placed::blank(stream, output, &shape, layout));
            Dequantize::new(placed.operand()).run(stream, plain.tensor_mut()).unwrap();
            Dequantize::new(placed.operand().t()).run(stream, turned.tensor_mut().t()).unwrap();
            plain.read().assert_equals(&expected);
            turned.read().assert_equals(&expected);
        }
    });
}

fn bad_operands_are_refused(target: &Target) {
    let (stream, rng, size) = (&target.stream, &mut Rng::with_seed(0), 64);
    let [x, fp8, fp4, int4] = [Format::BF16, Format::TOKEN_FP8, Format::MXFP4, ASYMMETRIC]
        .map(|format| Coded::random(format, &[size, size], rng).place(stream, [Layout::ROWS; 2]));
    let other = |dtype, shape: &[usize]| {
        Placed::input(stream, &Array::filled(dtype, shape, 1.0), Layout::ROWS)
    };
    let (one_column, halves, words) =
        (other(U8, &[size, 1]), other(F16, &[size, 2]), other(I32, &[size, 2]));
    let mut out = Placed::blank(stream, F32, &[size, size], Layout::ROWS);
    let mut gemm =
        |a: Operand<'_>, b: Operand<'_>| Gemm::new(a, b.t()).run(stream, out.tensor_mut());

    let (values, zero_points) = (int4.values.tensor(), int4.zero_points.as_ref().unwrap().tensor());
    let pair = Operand::scaled(values, int4.scales.as_ref().unwrap().tensor());
    let named = |name: &str| name.parse::<ferrogemm::Format>().unwrap();
    let wrong = [
        (pair, "b's scales"),
        (pair.zero_points(zero_points), "zero_points"),
        (pair.with_format(named("int4_g64")), "b's scales"),
        (pair.with_format(named("int4_g32_zp")), "zero_points"),
        (pair.with_format(named("mxfp4")), "b's scales"),
        (Operand::scaled(values, halves.tensor()).with_format(named("int4_g32")), "b's scales"),
        (fp4.operand().with_format(named("int4_g32")), "b's scales"),
        (fp4.operand().zero_points(zero_points), "zero_points"),
        (int4.operand().with_format(named("int4_g32")), "zero_points"),
        (int4.operand().zero_points(one_column.tensor()), "zero_points"),
        (int4.operand().zero_points(words.tensor()), "zero_points"),
        (int4.operand().tensor_scale(halves.tensor()), "tensor_scale"),
        (int4.operand().scale_block(128), "scale_block"),
    ];
    for (b, blamed) in wrong {
        assert_blames(gemm(x.operand(), b), blamed);
    }
    assert_lacks_kernel(gemm(x.operand(), pair.with_format(named("int4_g32.T"))), "b");
    for (a, b) in [(&fp8, &int4), (&int4, &fp4), (&int4, &int4)] {
        assert_lacks_kernel(gemm(a.operand(), b.operand()), "a");
    }
    let (sizes, mut stack) =
        (other(I32, &[1]), Placed::blank(stream, F32, &[1, size, size], Layout::ROWS));
    let along_k = KGroupedGemm::new(
        x.operand(),
        int4.operand().t(),
        KGroups::Sizes { sizes: sizes.tensor(), alignment: 1 },
    );
    assert_lacks_kernel(along_k.run(stream, stack.tensor_mut()), "b");
    out.read().assert_equals(&out.initial);
}

fn bad_outputs_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank =
        |dtype, cols| Placed::output(stream, &Array::filled(dtype, &[3, cols], 1.0), Layout::ROWS);
    let quantize = |k, format: Format, scales, zero_points: Option<Placed>| {
        let (x, mut values, mut scales) = (blank(BF16, k), blank(U8, k / 2), blank(scales, 1));
        let quantize = Quantize::to(x.tensor(), format.stated().unwrap());
        let (values, scales) = (values.tensor_mut(), scales.tensor_mut());
        match zero_points {
            Some(mut bytes) => {
                quantize.run_with_zero_points(stream, values, scales, bytes.tensor_mut())
            }
            None => quantize.run(stream, values, scales),
        }
    };
    assert_blames(quantize(31, SYMMETRIC, BF16, None), "x");
    assert_blames(quantize(32, SYMMETRIC, F16, None), "scales");
    assert_blames(quantize(130, SYMMETRIC, BF16, None), "scales");
    assert_blames(quantize(32, SYMMETRIC, BF16, Some(blank(U8, 1))), "zero_points");
    for zero_points in [None, Some(blank(U8, 2)), Some(blank(BF16, 1))] {
        assert_blames(quantize(32, ASYMMETRIC, BF16, zero_points), "zero_points");
    }
}

fn every_card_has_a_plan(_: &Target) {
    for name in ["h100", "a100", "l4", "b200", "rtx5090"] {
        let device = DeviceSpec::named(name).unwrap();
        let fits = |plan: &MixedPlan| plan.kernel.shared_bytes() <= device.shared_bytes_per_block;
        for (formats, m) in every_pair().flat_map(|formats| [(formats, 1), (formats, 300)]) {
            let plans = problem(formats, m > 1, [m, 4096, 7168])
                .candidates(&device, &Settings::default())
                .unwrap();
            assert!(!plans.is_empty() && plans.iter().all(fits), "{name}: {formats:?}");
        }
    }
}

/// Groups of 32 with zero points keep the most in registers.
fn largest_tiles_compile_cleanly(target: &Target) {
    let problem = problem([Format::BF16, ASYMMETRIC], true, [200, 4096, 4096]);
    let plans =
        problem.candidates(&DeviceSpec::named("h100").unwrap(), &Settings::default()).unwrap();
    let largest = [false, true].map(|uses_wgmma| {
        let kernels = plans
            .iter()
            .map(|plan| plan.kernel)
            .filter(|kernel| kernel.tiling.uses_wgmma == uses_wgmma);
        kernels.max_by_key(|kernel| kernel.tiling.rows * kernel.tiling.cols).unwrap()
    });
    target.each(largest, |_, kernel| assert_compiles_cleanly(kernel));
}
