//! The kernels' tilings: equal results, and clean machine code.

use ferrogemm::Causal::{BottomRight, TopLeft};
use ferrogemm::DType::{BF16, F16};
use ferrogemm::DeviceSpec;
use ferrogemm::internals::{
    AttentionKernel, AttentionTiling, BuildOptions, CacheFormat, KernelSpec, compile,
};
use ferrogemm_sim::Simulator;
use ferrogemm_suite::{Kind, Target};

use super::bound::assert_same;
use super::case::Case;
use super::{batch_invariant, streams, takes_all};
use crate::kernels::assert_compiles_cleanly;

/// With few blocks, each takes several tiles, in pairs under the dense mask.
pub fn every_tiling_gives_the_same_bits(target: &Target) {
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
        for stream in streams(target, Some(1)).map(batch_invariant) {
            case.check([stream.clone()]);
            let (expected, is_portable) = (case.run(&stream, &inputs), stream.settings().portable);
            let tilings = AttentionTiling::all(is_portable, case.head_size as u32);
            for tiling in
                tilings.filter(|tiling| tiling.suits(shared_bytes) && !tiling.has_few_rows())
            {
                let found = Case { tiling: Some(tiling), ..case.clone() }.run(&stream, &inputs);
                assert_same(&found, &expected, &format!("{tiling:?}"));
            }
        }
    });
}

/// An L2 so small that the portable kernel takes five heads in bands of two.
pub fn heads_in_bands(target: &Target) {
    let mut spec = target.gpu.as_ref().unwrap().spec().clone();
    (spec.sm_count, spec.l2_bytes, spec.forces_portable) = (1, 300_000, true);
    let case = Case { heads: [5, 5], causal: Some(TopLeft), ..Case::dense(64, [140, 140]) };
    case.check([Simulator::new(spec, 0).gpu().default_stream()]);
}

/// By default, those that are shortest of registers.
pub fn kernels_compile_cleanly(target: &Target) {
    let sizes = [64, 96, 128, 192, 256, 576].into_iter();
    let tilings = sizes.flat_map(|size| [false, true].map(|path| AttentionTiling::all(path, size)));
    let kernels = tilings.flatten().flat_map(|tiling| {
        let plain = AttentionKernel::plain(tiling, BF16);
        let fp8 = AttentionKernel { format: CacheFormat::Fp8, ..plain };
        let sparse = AttentionKernel { is_sparse: true, ..plain };
        let is_latent = tiling.head_size == 576;
        let is_tight = tiling.rows > 128 || tiling.rows * tiling.head_size == 128 * 128;
        let is_tuned = is_latent && tiling.rows == 64;
        [
            (plain, is_tight || takes_all()),
            (AttentionKernel { has_window: true, has_cap: true, ..plain }, takes_all()),
            (fp8, tiling.gathers && takes_all()),
            (AttentionKernel { multiplicand: F16, ..fp8 }, is_tuned),
            (sparse, is_latent && takes_all()),
            (
                AttentionKernel { format: CacheFormat::ScaledFp8, ..sparse },
                is_latent && takes_all(),
            ),
        ]
    });
    let kernels = kernels.filter_map(|(kernel, is_taken)| is_taken.then_some(kernel));
    let kernels = kernels.filter(|of| {
        let format = if of.tiling.is_clustered() { CacheFormat::Plain } else { CacheFormat::Fp8 };
        !of.tiling.has_few_rows() || (of.format == format && !of.is_sparse)
    });
    target.each(kernels, |_, kernel| assert_compiles_cleanly(kernel));
}

pub fn narrow_heads_fit_ada(target: &Target) {
    let ada = DeviceSpec::named("l4").unwrap();
    let tilings = AttentionTiling::all(true, 64)
        .filter(|of| !of.gathers && of.suits(ada.shared_bytes_per_block));
    target.each(tilings, |_, &tiling| {
        let kernel = AttentionKernel::plain(tiling, F16);
        let report =
            compile(&kernel, ada.capability, BuildOptions::default()).unwrap().report().unwrap();
        assert!(report.is_clean() && report.registers <= 128, "{report:?}");
        assert!(kernel.shared_bytes() <= 48 << 10);
    });
}
