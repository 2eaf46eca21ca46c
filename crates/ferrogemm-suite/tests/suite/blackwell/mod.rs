//! The Blackwell kernels, on a simulated B200 and B300.
//!
//! These are a small set in which every part of the kernels occurs. With
//! `FERROGEMM_SIMULATED_GPU=b200` the rest of the suite runs on them too.

mod microscaled;

use ferrogemm::DType::{BF16, E4M3, F16, F32};
use ferrogemm::internals::{
    Cluster, GemmPlan, KernelPath, KeySource, LogitsKernel, LogitsProblem, Planned, Tiling,
};
use ferrogemm::{DeviceSpec, Stream};
use ferrogemm_suite::{Addend, Case, Data, Kind, Layout, Scaling, Target, Test, forcing, tests};

use crate::kernels::{self, takes_all_tilings};
use crate::machine_code::assert_machine_code;
use crate::{indexer, k_groups, moe, row_groups};

pub fn tests() -> Vec<Test> {
    tests![
        &[Kind::Sim] => dense_products, microscaled_products, groups, fused_experts, indexer_logits,
            small_maps_are_not_marked_large;
        &[Kind::Cpu] => machine_code_uses_tensor_memory, large_products_take_pairs;
    ]
}

const PAIR: Cluster = Cluster::SharedCols;

fn tiling(cols: u32, cluster: Cluster) -> Tiling {
    let (is_swapped, is_compact, stages_whole_output) = (false, false, false);
    Tiling {
        is_swapped,
        warpgroups: 2,
        row_steps: 1,
        cols,
        cluster,
        is_compact,
        stages_whole_output,
        splits_tail: false,
        is_deep: false,
    }
}

fn b200() -> Target {
    Target::simulating("b200", 0)
}

/// The simulator's driver marks every map, as Blackwell's drivers wrongly do for some.
fn small_maps_are_not_marked_large(_: &Target) {
    let case = Case { layouts: [Layout::PADDED_ROWS; 2], ..Case::new(BF16, [9, 40, 72]) };
    Case::check(&b200(), &case);
    k_groups::small_groups_of_large_operands(&b200());
}

/// Two multiprocessors take several ragged tiles each, with more of K than the stages hold.
fn dense_cases() -> [(Case, Tiling); 10] {
    let case = |input, shape| Case { sm_limit: Some(2), ..Case::new(input, shape) };
    let (bf16, fp8) = (case(BF16, [270, 280, 464]), case(E4M3, [270, 280, 912]));
    let (rows, columns) = (Layout::PADDED_ROWS, Layout::PADDED_COLUMNS);
    let weight_gradient = Case {
        scalings: [Scaling::Token; 2],
        layouts: [columns; 2],
        output: F32,
        addend: Addend::Output,
        ..fp8
    };
    let (addend, bias) = (Addend::Separate(F32, rows), Some((BF16, rows)));
    let swapped = |cols, cluster| Tiling { is_swapped: true, ..tiling(cols, cluster) };
    [
        (bf16, tiling(256, PAIR)),
        (fp8, tiling(256, PAIR)),
        (weight_gradient, tiling(256, PAIR)),
        (Case { layouts: [columns; 2], input: F16, output: F16, ..bf16 }, tiling(128, PAIR)),
        (
            Case { layouts: [rows, columns], addend, bias, alpha: -0.5, ..bf16 },
            tiling(64, Cluster::Single),
        ),
        (
            Case { layouts: [columns, rows], out_layout: Layout::ODD_OFFSET, ..bf16 },
            tiling(32, Cluster::Single),
        ),
        (Case { k: 272, ..fp8 }, tiling(160, Cluster::Single)),
        (Case { k: 0, ..bf16 }, tiling(256, PAIR)),
        (Case::new(E4M3, [7, 200, 2192]), swapped(16, Cluster::SplitK(4))),
        (
            Case { data: Data::Gaussian, ..case(E4M3, [70, 136, 2048]) },
            tiling(160, Cluster::Single),
        ),
    ]
}

fn plan(model: &str, case: &Case, tiling: Option<Tiling>) -> GemmPlan {
    let placed = case.generate().place(&forcing(&Stream::cpu(), tiling));
    let (device, out) = (DeviceSpec::named(model).unwrap(), placed.new_output());
    placed.gemm().plan(&device, placed.stream.settings(), &out.tensor()).unwrap().tiled().unwrap()
}

fn dense_products(_: &Target) {
    let check = |target: &Target, (case, tiling): &(Case, Tiling)| {
        let inputs = case.generate();
        let out = inputs.place(&forcing(&target.stream, Some(*tiling))).run();
        inputs.expected().check(&out, case.data);
    };
    b200().each(dense_cases(), check);
    check(&Target::simulating("b300", 0), &dense_cases()[8]);
}

fn microscaled_products(_: &Target) {
    // The first two have the widest tiles for FP8 and for FP4.
    microscaled::check_chosen(&b200(), |index, plan| match index {
        0 => assert_machine_code(&plan.kernel, (10, 0), &["UTCQMMA.2CTA", "UTCCP", "LDTM"]),
        1 => assert_machine_code(&plan.kernel, (10, 3), &["UTCOMMA.2CTA", "UTCCP", "LDTM"]),
        _ if takes_all_tilings() => assert_machine_code(&plan.kernel, (10, 0), &["UTCCP"]),
        _ => {}
    });
    if takes_all_tilings() {
        microscaled::check_random(&b200(), 60);
    }
}

/// Of each schedule, the widest pair and a swapped tile.
fn groups(_: &Target) {
    let target = b200();
    let device = target.gpu.as_ref().unwrap().spec();
    let trials = [row_groups::trials(device), k_groups::trials(device)].map(|mut trials| {
        let mut take = |wanted: fn(&Tiling) -> bool| {
            trials.remove(trials.iter().position(|trial| wanted(&trial.plan.tiling)).unwrap())
        };
        [take(|tiling| tiling.cluster == PAIR), take(|tiling| tiling.is_swapped)]
    });
    target.each(trials.as_flattened(), |target, trial| (trial.check)(target));
}

fn fused_experts(_: &Target) {
    moe::every_fused_tiling(&b200());
}

fn indexer_logits(_: &Target) {
    indexer::one_of_each_loader(&b200());
}

/// The tiles that are shortest of registers.
fn machine_code_uses_tensor_memory(target: &Target) {
    target.each(&dense_cases()[..3], |_, (case, tiling)| {
        let mma = if case.input == E4M3 { "UTCQMMA.2CTA" } else { "UTCHMMA.2CTA" };
        assert_machine_code(&plan("b200", case, Some(*tiling)).kernel, (10, 0), &[mma, "LDTM"]);
    });
    let (source, path) = (KeySource::Matrix, KernelPath::Blackwell);
    let problem = LogitsProblem {
        heads: 64,
        head_size: 128,
        steps: None,
        source,
        is_csr: false,
        output: F32,
        path,
    };
    assert_machine_code(&LogitsKernel::new(&problem, 227 << 10), (10, 0), &["UTCQMMA", "LDTM"]);
    if takes_all_tilings() {
        let device = &DeviceSpec::named("b200").unwrap();
        let grouped = row_groups::trials(device).into_iter().chain(k_groups::trials(device));
        let plans = grouped
            .map(|trial| trial.plan)
            .chain(moe::tiled(device).1)
            .chain(kernels::wide_plans(device));
        target.each(plans, |_, plan| assert_machine_code(&plan.kernel, (10, 0), &["UTC", "LDTM"]));
    }
}

fn large_products_take_pairs(_: &Target) {
    for model in ["b200", "b300"] {
        let case = |m| Case { sm_limit: Some(4), ..Case::new(BF16, [m, 512, 512]) };
        let tiling = |m| plan(model, &case(m), None).tiling;
        assert_eq!(tiling(512).cluster, PAIR);
        assert!(tiling(8).is_swapped && tiling(8).cols == 16);
    }
}
