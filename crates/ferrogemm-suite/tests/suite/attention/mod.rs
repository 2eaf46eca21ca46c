//! Fused attention.

mod case;

use std::env;

use case::Case;
use ferrogemm::Causal::{BottomRight, TopLeft};
use ferrogemm::DType::{BF16, F16, F32, I32, I64};
use ferrogemm::internals::{
    AttentionKernel, AttentionTiling, BuildOptions, KernelPath, KernelSpec, compile,
};
use ferrogemm::{Attention, DType, DeviceSpec, Error, Stream, Tensor};
use ferrogemm_sim::Simulator;
use ferrogemm_suite::{Array, Data, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::kernels::assert_compiles_cleanly;

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => masks_and_lengths, ragged_sequences, any_strides, any_scale, random_calls,
            bad_offsets_stay_inside, bad_calls_are_refused;
        Kind::KERNELS => every_tiling_gives_the_same_bits;
        &[Kind::Sim] => heads_in_bands;
        &[Kind::Cpu] => kernels_compile_cleanly, narrow_heads_fit_ada;
    ]
}

/// A stream for each kernel that the device can run, and whether it is the portable one.
fn streams(target: &Target, sm_limit: Option<u32>) -> Vec<(Stream, bool)> {
    let mut settings = target.stream.settings();
    settings.sm_limit = sm_limit;
    let mut streams = Vec::new();
    for portable in [false, true] {
        settings.portable = portable;
        let path = target.gpu.as_ref().map(|gpu| KernelPath::of(gpu.spec(), &settings));
        if portable || path == Some(KernelPath::Hopper) {
            streams.push((target.stream.clone().with_settings(settings), portable));
        }
    }
    streams
}

fn takes_all() -> bool {
    env::var_os("FERROGEMM_ALL_TILINGS").is_some()
}

fn check(target: &Target, case: &Case) {
    streams(target, None).iter().for_each(|(stream, _)| case.check(stream));
}

fn masks_and_lengths(target: &Target) {
    let dense = |lengths, causal| Case { causal, ..Case::dense(64, lengths) };
    let cases = [
        Case { batch: Some(2), heads: [4, 2], ..dense([70, 140], None) },
        Case { dtype: BF16, head_size: 128, ..dense([130, 300], Some(BottomRight)) },
        dense([20, 1300], None),
        dense([200, 200], Some(TopLeft)),
        dense([70, 200], Some(TopLeft)),
        dense([200, 70], Some(TopLeft)),
        // The first queries see no key.
        dense([270, 70], Some(BottomRight)),
        dense([5, 0], None),
        dense([0, 5], None),
        Case { batch: Some(0), ..dense([5, 5], None) },
        // Decoding, where a group's heads become rows.
        Case { batch: Some(2), heads: [6, 2], ..dense([1, 130], Some(BottomRight)) },
        Case { heads: [3, 1], ..dense([1, 9], None) },
        Case { heads: [2, 1], ..dense([1, 9], Some(TopLeft)) },
    ];
    target.each(cases, check);
}

fn ragged_sequences(target: &Target) {
    let lengths = [[1, 1], [0, 7], [9, 0], [140, 150], [3, 128], [64, 30]];
    let cases = [
        Case { heads: [2, 1], ..Case::ragged(64, &lengths) },
        Case { dtype: BF16, causal: Some(BottomRight), ..Case::ragged(128, &lengths) },
        Case { heads: [2, 2], causal: Some(TopLeft), ..Case::ragged(64, &lengths[2..]) },
        Case::ragged(64, &[]),
    ];
    target.each(cases, check);
}

fn any_strides(target: &Target) {
    let interleaved = Layout { interleaved: true, ..Layout::PADDED_ROWS };
    let layouts = [
        [interleaved; 4],
        [Layout::ODD_OFFSET, Layout::PADDED_COLUMNS, Layout::SPACED, Layout::COLUMNS],
        [Layout::COLUMNS, Layout::ROWS, Layout::ODD_OFFSET, Layout::ODD_OFFSET],
    ];
    let cases = layouts.into_iter().flat_map(|layouts| {
        [
            Case { batch: Some(2), heads: [3, 1], layouts, ..Case::dense(64, [19, 24]) },
            Case { heads: [2, 2], layouts, ..Case::ragged(64, &[[19, 24], [2, 5]]) },
        ]
    });
    target.each(cases, check);
}

/// The largest leaves each query one key, whose value it must return exactly.
fn any_scale(target: &Target) {
    let base = Case { causal: Some(BottomRight), ..Case::dense(64, [40, 150]) };
    target.each(
        [0.0, -0.2, 0.5, 1e12].map(|scale| Case { scale: Some(scale), ..base.clone() }),
        check,
    );
}

fn random_calls(target: &Target) {
    let rng = &mut Rng::with_seed(0);
    let uses_wgmma = target.kind == Kind::Gpu || takes_all();
    let cases = (0..if uses_wgmma { 60 } else { 4 }).map(|_| {
        let batch = rng.bool().then(|| rng.usize(1..3));
        let sequences = if batch.is_some() { 1 } else { rng.usize(1..6) };
        let longest = [20, 70, if uses_wgmma { 400 } else { 140 }];
        let mut length = || {
            let longest = longest[rng.usize(..3)];
            rng.usize(..longest)
        };
        let lengths: Vec<_> = (0..sequences).map(|_| [length(), length()]).collect();
        let (dtype, head_size) = [(F16, 64), (BF16, 128)][rng.usize(..2)];
        Case {
            dtype,
            batch,
            heads: [[1, 1], [2, 1], [4, 2]][rng.usize(..3)],
            causal: [None, Some(TopLeft), Some(BottomRight)][rng.usize(..3)],
            layouts: [(); 4].map(|()| Layout::random(rng)),
            ..Case::ragged(head_size, &lengths)
        }
    });
    target.each(cases, check);
}

/// With few blocks, each takes several tiles, in pairs under the dense mask.
fn every_tiling_gives_the_same_bits(target: &Target) {
    let shared_bytes = target.gpu.as_ref().unwrap().spec().shared_bytes_per_block;
    let cases = [(F16, 64), (BF16, 128)].into_iter().flat_map(|(dtype, head_size)| {
        let dense = Case {
            dtype,
            heads: [2, 1],
            causal: Some(TopLeft),
            ..Case::dense(head_size, [270, 270])
        };
        [
            dense,
            Case {
                dtype,
                causal: Some(BottomRight),
                ..Case::ragged(head_size, &[[3, 400], [200, 20]])
            },
        ]
    });
    let cases = cases.step_by(if target.kind == Kind::Gpu || takes_all() { 1 } else { 3 });
    target.each(cases, |target, case| {
        let inputs = case.generate();
        for (stream, is_portable) in streams(target, Some(1)) {
            case.check(&stream);
            let expected = case.run(&stream, &inputs);
            let tilings = AttentionTiling::all(is_portable, case.head_size as u32);
            for tiling in tilings.filter(|tiling| tiling.suits(shared_bytes)) {
                let found = Case { tiling: Some(tiling), ..case.clone() }.run(&stream, &inputs);
                found
                    .iter()
                    .zip(&expected)
                    .for_each(|(found, expected)| found.assert_equals(expected));
            }
        }
    });
}

/// An L2 so small that the portable kernel takes five heads in bands of two.
fn heads_in_bands(target: &Target) {
    let mut spec = target.gpu.as_ref().unwrap().spec().clone();
    (spec.sm_count, spec.l2_bytes, spec.forces_portable) = (1, 300_000, true);
    let case = Case { heads: [5, 5], causal: Some(TopLeft), ..Case::dense(64, [140, 140]) };
    case.check(&Simulator::new(spec, 0).gpu().default_stream());
}

/// The simulator and the canaries show an access outside. Any average of ones is one.
fn bad_offsets_stay_inside(target: &Target) {
    let offsets: [(DType, [f64; 5]); 4] = [
        (I32, [0.0, 90.0, 10.0, 150.0, 3.0]),
        (I32, [-2147483648.0, -1.0, 70.0, 2147483647.0, 151.0]),
        (I64, [-9e18, 20.0, 4294967297.0, 9e18, 0.0]),
        (I64, [150.0, 100.0, 50.0, 0.0, 150.0]),
    ];
    target.each(0..offsets.len(), |target, &index| {
        for (stream, _) in &streams(target, None) {
            let ones = Placed::input(stream, &Array::filled(F16, &[150, 1, 64], 1.0), Layout::ROWS);
            let [of_queries, of_keys] = [index, (index + 1) % offsets.len()].map(|index| {
                let (dtype, values) = offsets[index];
                Placed::input(
                    stream,
                    &Array { dtype, shape: vec![5], values: values.into() },
                    Layout::ROWS,
                )
            });
            let mut out =
                Placed::output(stream, &Array::filled(F16, &[150, 1, 64], 0.0), Layout::ROWS);
            let attention =
                Attention::new(ones.tensor(), ones.tensor(), ones.tensor()).causal(BottomRight);
            attention
                .ragged(of_queries.tensor(), of_keys.tensor())
                .run(stream, out.tensor_mut())
                .unwrap();
            assert!(out.read().values.iter().all(|value| [0.0, 1.0].contains(value)));
        }
    });
}

fn bad_calls_are_refused(target: &Target) {
    let (stream, rng) = (&target.stream, &mut Rng::with_seed(0));
    let mut place = |dtype, shape: &[usize]| {
        Placed::input(stream, &Array::random(dtype, shape, Data::Exact, rng), Layout::ROWS)
    };
    let placed = [
        place(F16, &[4, 5, 64]),
        place(F32, &[4, 5, 64]),
        place(BF16, &[4, 5, 64]),
        place(F16, &[3, 5, 64]),
        place(F16, &[4, 5, 32]),
        place(F16, &[5, 64]),
        place(I32, &[2]),
        place(I32, &[3]),
        place(I32, &[0]),
    ];
    let [x, wide, other, three_heads, small, flat, two, three, none] =
        placed.each_ref().map(Placed::tensor);
    let batch = |count| x.as_strided(0, &[count, 4, 5, 64], &[0, 320, 64, 1]).unwrap();
    let all = |x| Attention::new(x, x, x);
    let no_heads: Tensor<'_> = x.as_strided(0, &[0, 5, 64], x.strides()).unwrap();
    let calls = [
        ("query", all(wide)),
        ("query", all(x.as_strided(0, &[64], &[1]).unwrap())),
        ("query", all(flat).ragged(two, two)),
        ("key", Attention::new(x, other, x)),
        ("key", Attention::new(x, small, small)),
        ("key", Attention::new(x, flat, flat)),
        ("key", Attention::new(x, three_heads, three_heads)),
        ("key", Attention::new(x, no_heads, no_heads)),
        ("key", Attention::new(batch(3), batch(2), batch(2))),
        ("value", Attention::new(x, x, small)),
        ("scale", all(x).scale(f32::NAN)),
        ("scale", all(x).scale(f32::INFINITY)),
        ("query_offsets", all(x).ragged(none, none)),
        ("query_offsets", all(x).ragged(x, two)),
        ("key_offsets", all(x).ragged(two, three)),
        ("out", all(other)),
        ("out", all(three_heads)),
        ("lse", all(x)),
    ];
    let mut out = Placed::blank(stream, F16, &[4, 5, 64], Layout::ROWS);
    let mut lse = Placed::blank(stream, F32, &[5, 4], Layout::ROWS);
    for (name, call) in calls {
        let error = call.run_with_lse(stream, out.tensor_mut(), lse.tensor_mut()).unwrap_err();
        assert!(
            matches!(error, Error::InvalidArgument { argument, .. } if argument == name),
            "{name}: {error}"
        );
    }
    assert!(matches!(all(small).run(stream, out.tensor_mut()), Err(Error::Unsupported(_))));
    out.read().assert_equals(&out.initial);
}

/// By default, those that are shortest of registers.
fn kernels_compile_cleanly(target: &Target) {
    let kinds = [(false, 64), (false, 128), (true, 64), (true, 128)].into_iter();
    let tilings =
        kinds.flat_map(|(is_portable, head_size)| AttentionTiling::all(is_portable, head_size));
    let tilings = tilings.filter(|tiling| {
        takes_all() || tiling.rows > 128 || tiling.rows * tiling.head_size == 128 * 128
    });
    target.each(tilings, |_, &tiling| {
        assert_compiles_cleanly(&AttentionKernel { tiling, element: F16, negates: false });
    });
}

fn narrow_heads_fit_ada(target: &Target) {
    let ada = DeviceSpec::named("l4").unwrap();
    let tilings =
        AttentionTiling::all(true, 64).filter(|tiling| tiling.suits(ada.shared_bytes_per_block));
    target.each(tilings, |_, &tiling| {
        let kernel = AttentionKernel { tiling, element: F16, negates: false };
        let report =
            compile(&kernel, ada.capability, BuildOptions::default()).unwrap().report().unwrap();
        assert!(report.is_clean() && report.registers <= 128, "{report:?}");
        assert!(kernel.shared_bytes() <= 48 << 10);
    });
}
