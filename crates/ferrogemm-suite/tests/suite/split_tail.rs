//! Hopper's last wave, whose tiles are cut along K and joined through scratch memory.

use std::sync::Arc;

use ferrogemm::DType::{BF16, E4M3, F32};
use ferrogemm::internals::{GemmLayer, KernelPath, KernelSpec, ProductKind, Recorder, Rig};
use ferrogemm::{DeviceSpec, Stream};
use ferrogemm_suite::{
    Addend, Case, Data, Kind, Layout, Scaling, Target, Test, forcing, tests, tiled_plans,
};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::KERNELS => parts_add_up, bits_repeat;
        &[Kind::Cpu] => invariant_calls_never_split, products_need_no_memory_pools;
    ]
}

fn is_hopper(target: &Target) -> bool {
    target.path() == Some(KernelPath::Hopper)
}

/// On 8 multiprocessors, with K for up to three parts.
fn case(m: usize, n: usize) -> Case {
    Case { sm_limit: Some(8), ..Case::new(E4M3, [m, n, 2320]) }
}

fn parts_add_up(target: &Target) {
    if !is_hopper(target) {
        return;
    }
    let bias = Some((BF16, Layout::ROWS));
    let cases = [
        // Ten tiles, of which the last has one row. Then only a tail, and one that is too full.
        ("128x64_tail", case(129, 320)),
        ("128x256_tail", case(100, 264)),
        ("128x64_tail", case(64, 320)),
        // A pair whose second block has nothing to store.
        ("128x64_sharedcols_tail", Case { bias, ..case(300, 64) }),
        ("64x16_swapped_compact_tail", Case { batch: Some(3), ..case(9, 56) }),
        ("128x128_sharedrows_tail", Case { input: BF16, k: 1160, ..case(70, 120) }),
        ("128x64_tail", Case { scalings: [Scaling::Row; 2], alpha: 0.5, ..case(70, 100) }),
        (
            "256x96_tail",
            Case {
                scalings: [Scaling::Token; 2],
                output: F32,
                addend: Addend::Output,
                ..case(150, 96)
            },
        ),
        // Enough waves for tickets, alone and in pairs.
        ("128x96_tail", Case { sm_limit: Some(2), ..case(780, 90) }),
        ("128x96_sharedrows_tail", Case { sm_limit: Some(4), ..case(780, 100) }),
        // More parts than stages.
        ("128x64_tail", Case { k: 100, ..case(70, 100) }),
    ];
    target.each(cases, |target, (tiling, case)| {
        let inputs = case.generate();
        let (expected, placed) =
            (inputs.expected(), inputs.place(&forcing(&target.stream, Some(tiling))));
        // The second call finds what the first left in scratch memory.
        (0..2).for_each(|_| expected.check(&placed.run(), Data::Exact));
    });
}

/// Each item runs under its own order of blocks.
fn bits_repeat(target: &Target) {
    if !is_hopper(target) {
        return;
    }
    let inputs = Case { data: Data::Gaussian, output: F32, ..case(40, 120) }.generate();
    let run = |target: &Target| inputs.place(&forcing(&target.stream, Some("64x64_tail"))).run();
    let first = run(target);
    inputs.expected().check(&first, Data::Gaussian);
    target.each(0..4, |target, _| run(target).assert_equals(&first));
}

fn invariant_calls_never_split(_: &Target) {
    let placed = case(129, 320).generate().place(&Stream::cpu());
    let (device, out) = (DeviceSpec::named("h100").unwrap(), placed.new_output());
    for batch_invariant in [false, true] {
        let mut settings = placed.stream.settings();
        settings.batch_invariant = batch_invariant;
        let plans = tiled_plans(&placed.gemm(), &device, settings, &out.tensor());
        assert_eq!(plans.iter().any(|plan| plan.tiling.splits_tail), !batch_invariant);
    }
}

fn products_need_no_memory_pools(_: &Target) {
    for (recorder, has_pools) in
        [(Recorder::default(), true), (Recorder::without_memory_pools(), false)]
    {
        let recorder = Arc::new(recorder);
        let rig = &mut Rig::new(&recorder.stream(DeviceSpec::named("h100").unwrap()));
        let layer = GemmLayer { kind: ProductKind::BF16, experts: None, shape: [6144, 28672] };
        (1..40).try_for_each(|tiles| layer.call(rig, 128 * tiles)).unwrap();
        for word in ["_tail", "_tickets"] {
            assert_eq!(
                recorder.kernels().iter().any(|kernel| kernel.name().contains(word)),
                has_pools
            );
        }
    }
}
