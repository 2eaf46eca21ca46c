//! Weakens the fences and scopes of the real kernels. No result would show that, so each test
//! demands a race that names both source lines, and none in the untouched kernel.

use ferrogemm::internals::{Cluster, MixedTiling, Tiling};
use ferrogemm::{
    Attention, DeviceSpec, E4M3, E8M0, Element, Gemm, IndexerKeys, IndexerLogits, Operand,
    PrenormGemm, Result, Stream, bf16,
};
use ferrogemm_sim::{FaultKind, Simulator};

const PROXY_FENCE: &str = "fence.proxy.async.shared::cta;";
const NO_PROXY_FENCE: &str = "no fence.proxy.async";
const TOO_NARROW: &str = "no release and acquire of cluster scope";

/// A call that the simulator lets pass.
struct Sound {
    spec: DeviceSpec,
    call: fn(Stream) -> Result<()>,
}

impl Sound {
    #[track_caller]
    fn new(model: &str, sm_count: u32, call: fn(Stream) -> Result<()>) -> Self {
        let mut spec = DeviceSpec::named(model).unwrap();
        spec.sm_count = sm_count;
        call(Simulator::new(spec.clone(), 0).gpu().default_stream()).unwrap();
        Self { spec, call }
    }

    /// With each text replaced in the PTX, the report must have all of `words`.
    #[track_caller]
    fn assert_races(&self, edits: &'static [(&str, &str)], words: &[&str]) {
        for seed in 0..2 {
            let simulator = Simulator::new(self.spec.clone(), seed);
            simulator.tamper_with_ptx(move |ptx| {
                edits.iter().fold(ptx.to_owned(), |ptx, (old, new)| ptx.replace(old, new))
            });
            (self.call)(simulator.gpu().default_stream()).expect_err("the fault did not show");
            let fault = simulator.last_fault().unwrap();
            let has_words = words.iter().all(|word| fault.to_string().contains(word));
            assert!(fault.kind() == FaultKind::Race && has_words, "seed {seed}: {fault}");
        }
    }
}

#[test]
fn the_paged_indexer_refills_scales_that_were_read() {
    let indexer = Sound::new("h100", 1, |stream| {
        const PAGES: usize = 40;
        let (q, weights) = (stream.zeros::<E4M3>(32 * 128)?, stream.zeros::<f32>(32)?);
        let (cache, table) = (stream.zeros::<u8>(64 * 132)?, stream.zeros::<i32>(PAGES)?);
        let (lengths, mut out) =
            (stream.upload(&[64 * PAGES as i32])?, stream.zeros::<f32>(64 * PAGES)?);
        let keys = IndexerKeys::paged(
            cache.tensor(&[1, 64, 1, 132])?,
            table.tensor(&[1, PAGES])?,
            lengths.tensor(&[1])?,
        );
        IndexerLogits::new(q.tensor(&[1, 1, 32, 128])?, weights.tensor(&[1, 32])?, keys)
            .run(&stream, out.tensor_mut(&[1, 64 * PAGES])?)
    });
    indexer.assert_races(
        &[(PROXY_FENCE, "")],
        &[NO_PROXY_FENCE, "earlier read", "scores.cuh", "loaders.cuh"],
    );
}

#[test]
fn attention_refills_the_queries_that_results_left_from() {
    let attention = Sound::new("h100", 1, |stream| {
        const SHAPE: [usize; 4] = [1, 3, 32, 64];
        let (input, mut out) =
            (stream.zeros::<bf16>(3 * 32 * 64)?, stream.zeros::<bf16>(3 * 32 * 64)?);
        let input = input.tensor(&SHAPE)?;
        Attention::new(input, input, input).run(&stream, out.tensor_mut(&SHAPE)?)
    });
    let words = [NO_PROXY_FENCE, "results.cuh", "sm90_tma.cuh"];
    attention.assert_races(&[(PROXY_FENCE, "")], &words);
    // A fence between the stores of the results and their loads is too early.
    attention.assert_races(
        &[(PROXY_FENCE, ""), ("ld.shared.v4", "fence.proxy.async.shared::cta; ld.shared.v4")],
        &[&words[..], &["earlier read"]].concat(),
    );
}

#[test]
fn the_prenorm_projection_refills_rows_that_ldmatrix_read() {
    let prenorm = Sound::new("h100", 1, |stream| {
        const K: usize = 2048;
        let (a, b) = (stream.zeros::<bf16>(16 * K)?, stream.zeros::<f32>(8 * K)?);
        let (mut out, mut squares) = (stream.zeros::<f32>(16 * 8)?, stream.zeros::<f32>(16)?);
        PrenormGemm::new(a.tensor(&[16, K])?, b.tensor(&[8, K])?.t()).run(
            &stream,
            out.tensor_mut(&[16, 8])?,
            squares.tensor_mut(&[16])?,
        )
    });
    // The stores of `b` need a fence too. Ahead of the consumers' `ldmatrix`, it does not cover that.
    prenorm.assert_races(
        &[(PROXY_FENCE, ""), ("ldmatrix", "fence.proxy.async.shared::cta; ldmatrix")],
        &[NO_PROXY_FENCE, "earlier read", "ldmatrix", "cp.async.bulk.tensor", "prenorm.cuh"],
    );
}

/// Of zeros in MXFP8, by `a` in that format too or without scales.
fn product<A: Element>(stream: &Stream, [m, n, k]: [usize; 3]) -> Result<()> {
    let (a, b) = (stream.zeros::<A>(m * k)?, stream.zeros::<E4M3>(n * k)?);
    let (scales, mut out) = (stream.zeros::<E8M0>(m.max(n) * k / 32)?, stream.zeros::<f32>(m * n)?);
    let scales =
        |rows| scales.tensor(&[m.max(n) * k / 32])?.as_strided(0, &[rows, k / 32], &[k / 32, 1]);
    let a = match A::DTYPE == E4M3::DTYPE {
        true => Operand::scaled(a.tensor(&[m, k])?, scales(m)?),
        false => a.tensor(&[m, k])?.into(),
    };
    let b = Operand::scaled(b.tensor(&[n, k])?, scales(n)?);
    Gemm::new(a, b.t()).run(stream, out.tensor_mut(&[m, n])?)
}

#[test]
fn the_mixed_input_inbox_takes_the_place_of_stages() {
    let gemm = Sound::new("h100", 8, |stream| {
        let mut settings = stream.settings();
        settings.force(Some(MixedTiling {
            uses_wgmma: true,
            rows: 128,
            cols: 32,
            warps: 4,
            k_splits: 2,
            stages: 3,
        }));
        product::<bf16>(&stream.with_settings(settings), [20, 128, 2048])
    });
    gemm.assert_races(
        &[("fence.release.sync_restrict::shared::cta.cluster;", "")],
        &[TOO_NARROW, "wgmma_producer.cuh", "store.cuh"],
    );
    gemm.assert_races(&[(".acquire.cluster", "")], &[TOO_NARROW, "st.async", "ld.shared"]);
}

#[test]
fn a_blackwell_pair_signals_across_blocks() {
    let gemm = Sound::new("b200", 2, |stream| {
        let mut settings = stream.settings();
        settings.force(Some(Tiling {
            is_swapped: false,
            warpgroups: 2,
            row_steps: 1,
            cols: 128,
            cluster: Cluster::SharedCols,
            is_compact: false,
            stages_whole_output: false,
            splits_tail: false,
            is_deep: false,
        }));
        product::<E4M3>(&stream.with_settings(settings), [256, 128, 256])
    });
    let narrow = [
        "cluster scope",
        "the arrival: warp 11 of rank 1",
        "the wait: warp 11 of rank 0",
        "products.cuh",
    ];
    gemm.assert_races(&[("arrive.relaxed.cluster", "arrive")], &narrow);
    gemm.assert_races(&[("parity.relaxed.cluster", "parity")], &narrow);
    gemm.assert_races(
        &[("fence.release.sync_restrict::shared::cta.cluster;", "")],
        &[TOO_NARROW, "scales.cuh", "products.cuh"],
    );
    gemm.assert_races(
        &[("fence.mbarrier_init.release.cluster;", "")],
        &[TOO_NARROW, "mbarrier.init"],
    );
}
