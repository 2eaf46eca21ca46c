//! What the tests of four-bit weights in Hopper's tiled GEMM share.

use std::collections::HashSet;

use ferrogemm::DType::{BF16, F16, F32, I32};
use ferrogemm::internals::{KernelPath, KernelSpec, Planned};
use ferrogemm::{DeviceSpec, Gemm, GroupedGemm, RowGroups, Settings, Stream};
use ferrogemm_suite::oracle::dot;
use ferrogemm_suite::{
    Array, Coded, Data, Format, Layout, Placed, Rng, Target, forcing, tiled_plans,
};

use crate::kernels::{assert_compiles_cleanly, takes_all_tilings};
use crate::mixed::Case;

/// Other paths keep their own plans.
pub fn with_tiling(target: &Target, tiling: &str, sm_limit: Option<u32>) -> Stream {
    let mut settings = target.stream.settings();
    settings.sm_limit = sm_limit;
    let is_hopper = target.path() == Some(KernelPath::Hopper);
    forcing(&target.stream.clone().with_settings(settings), is_hopper.then_some(tiling))
}

pub fn check(stream: &Stream, case: &Case, operands: &[Coded; 2]) {
    let (expected, found) = case.run(stream, operands);
    expected.check(&found, Data::Exact);
}

pub fn invariant(target: &Target, sm_limit: Option<u32>) -> Stream {
    let mut settings = target.stream.settings();
    (settings.batch_invariant, settings.sm_limit) = (true, sm_limit);
    target.stream.clone().with_settings(settings)
}

/// By default, a set in which each shape of tile, cluster and flag occurs.
pub fn check_tilings(target: &Target, formats: &[[Format; 2]]) {
    if target.path() != Some(KernelPath::Hopper) {
        return;
    }
    let shapes = [
        ([7, 520, 1408], 2),
        ([45, 520, 1024], 2),
        ([310, 520, 1024], 4),
        ([27, 120, 3200], 8),
        ([100, 120, 2560], 8),
    ];
    let (mut seen, mut trials) = (HashSet::new(), Vec::new());
    for ((shape, sms), &formats) in shapes.into_iter().zip(formats.iter().cycle()) {
        let (case, host) = (Case::new(formats, shape), Stream::cpu());
        let [a, b] = case.generate().map(|side| side.place(&host, [Layout::ROWS; 2]));
        let out = Placed::blank(&host, BF16, &shape[..2], Layout::ROWS);
        let (gemm, mut settings) = (Gemm::new(a.operand(), b.operand().t()), Settings::default());
        settings.sm_limit = Some(sms);
        let mut plans =
            tiled_plans(&gemm, target.gpu.as_ref().unwrap().spec(), settings, &out.tensor());
        Rng::with_seed(0).shuffle(&mut plans);
        for tiling in plans.iter().map(|plan| plan.tiling) {
            let traits = [
                format!(
                    "{:?}",
                    (tiling.rows(), tiling.is_swapped, tiling.is_compact, tiling.splits_tail)
                ),
                format!("{:?}", (tiling.cluster, tiling.is_swapped)),
                format!("{:?}", (tiling.is_deep, tiling.is_compact)),
                format!("{}", tiling.cols),
            ];
            if traits.map(|each| seen.insert(each)).contains(&true) || takes_all_tilings() {
                let (output, terms) = ([BF16, F32, F16][trials.len() % 3], trials.len() / 3 % 3);
                trials.push((Case { output, terms, ..case }, tiling.to_string(), sms));
            }
        }
    }
    assert!(trials.len() >= 12);
    target.each(trials, |target, (case, tiling, sms)| {
        check(&with_tiling(target, tiling, Some(*sms)), case, &case.generate());
    });
}

/// One kernel multiplies each width of tile, and no group reads another's rows.
pub fn check_groups_of_any_size(target: &Target, formats: [Format; 2], tiling: &str) {
    let (offsets, [m, n, k]) = ([0, 3, 3, 20, 53, 110, 189, 390], [400, 264, 384]);
    let groups = offsets.len() - 1;
    let (stream, rng) = (&with_tiling(target, tiling, Some(2)), &mut Rng::with_seed(0));
    let a = Coded::random(formats[0], &[m, k], rng);
    let b = Coded::random(formats[1], &[groups, n, k], rng);
    let entries = Array::from_fn(I32, &[groups + 1], |at| offsets[at] as f64);
    let entries = Placed::input(stream, &entries, Layout::ROWS);
    let [placed_a, placed_b] = [&a, &b].map(|side| side.place(stream, [Layout::ROWS; 2]));
    let mut out = Placed::output(stream, &Array::filled(BF16, &[m, n], 7.0), Layout::ROWS);
    let row_groups = RowGroups::Offsets(entries.tensor());
    let gemm = GroupedGemm::new(placed_a.operand(), placed_b.operand().t(), row_groups);
    gemm.run(stream, out.tensor_mut()).unwrap();

    let (a, b) = (a.numbers().values, b.numbers().values);
    out.read().assert_equals(&Array::from_fn(BF16, &[m, n], |at| {
        let Some(group) = offsets[1..].iter().position(|&end| at / n < end) else { return 7.0 };
        dot(a.row(0, at / n), b.row(group, at % n))
    }));
}

/// Gives MXFP4 weights one scale, but blocks of zeros another. NaN then stays in its column.
pub fn check_extreme_scale(stream: &Stream, case: &Case, [a, mut b]: [Coded; 2], exponent: i32) {
    let ([_, n, k], scales) = (case.shape, &mut b.scales.as_mut().unwrap().values);
    scales.fill(2_f64.powi(exponent));
    for block in (0..scales.len()).step_by(7).chain(24..40) {
        b.values.values[block * 32..][..32].fill(0.0);
        scales[block] = 2_f64.powi(-127);
    }
    let mut operands = [a, b];
    let (expected, clean) = case.run(stream, &operands);
    expected.check(&clean, Data::Exact);

    operands[1].scales.as_mut().unwrap().values[3 * k / 32 + 1] = f64::NAN;
    let spoilt = |at| if at % n == 3 { f64::NAN } else { clean.values[at] };
    case.run(stream, &operands).1.assert_equals(&Array::from_fn(F32, &clean.shape, spoilt));
}

/// Aligned rows of scales need no copy though they end inside a word, and the last ends its allocation.
pub fn check_partial_words(target: &Target, formats: [Format; 2], tiling: &str) {
    let case = Case { batch: Some(2), ..Case::new(formats, [40, 133, 800]) };
    let (operands, host) = (case.generate(), Stream::cpu());
    let [a, b] = operands.each_ref().map(|side| side.place(&host, [Layout::PADDED_ROWS; 2]));
    let (out, device) =
        (Placed::blank(&host, F32, &[2, 40, 133], Layout::ROWS), DeviceSpec::named("h100"));
    let gemm = Gemm::new(a.operand(), b.operand().t());
    let plan = gemm.plan(&device.unwrap(), Settings::default(), &out.tensor()).unwrap();
    assert!(plan.tiled().is_some() && !plan.to_string().contains("repack b"), "{plan}");
    check(&with_tiling(target, tiling, Some(2)), &case, &operands);
}

pub fn check_plans(target: &Target, formats: [Format; 2]) {
    let (device, host) = (DeviceSpec::named("h100").unwrap(), &target.stream);
    let operand = |side: usize, shape: &[usize]| {
        Coded::random(formats[side], shape, &mut Rng::with_seed(0)).place(host, [Layout::ROWS; 2])
    };
    let sizes = [1, 8, 9, 17, 64, 65, 128, 130, 390, 2048];
    let weights = sizes.map(|n| (n, operand(1, &[n, 128]), operand(1, &[4, n, 128])));
    for m in sizes {
        let (a, labels) = (operand(0, &[m, 128]), Placed::blank(host, I32, &[m], Layout::ROWS));
        for (n, one, stack) in &weights {
            let out = Placed::blank(host, BF16, &[m, *n], Layout::ROWS);
            let (a, one, stack) = (a.operand(), one.operand().t(), stack.operand().t());
            let grouped = GroupedGemm::new(a, stack, RowGroups::Labels(labels.tensor()));
            for settings in [Settings::default(), invariant(target, Some(1)).settings()] {
                let dense = Gemm::new(a, one).plan(&device, settings, &out.tensor());
                let in_groups = [1, 128, 256].map(|padding| {
                    grouped.zero_padding(padding).plan(&device, settings, &out.tensor())
                });
                assert!(
                    dense.is_ok() && in_groups.iter().all(Result::is_ok),
                    "{m} by {n}: {settings:?}"
                );
            }
        }
    }
}

/// For each height, the widest, which is shortest of registers.
pub fn check_largest_tiles(target: &Target, formats: [Format; 2]) {
    let (device, host) = (DeviceSpec::named("h100").unwrap(), Stream::cpu());
    let [a, b] = Case::new(formats, [500, 512, 128])
        .generate()
        .map(|side| side.place(&host, [Layout::ROWS; 2]));
    let out = Placed::blank(&host, BF16, &[500, 512], Layout::ROWS);
    let mut plans = tiled_plans(
        &Gemm::new(a.operand(), b.operand().t()),
        &device,
        Settings::default(),
        &out.tensor(),
    );
    plans.sort_by_key(|plan| std::cmp::Reverse(plan.tiling.cols));
    let mut heights = HashSet::new();
    plans.retain(|plan| heights.insert(plan.tiling.rows()));
    assert!(plans.len() >= 3 && plans.iter().all(|plan| plan.kernel.name().contains("fp4")));
    target.each(plans, |_, plan| assert_compiles_cleanly(&plan.kernel));
}
