//! The kernels that the planners can choose, whether or not they are the cheapest at test sizes.
//!
//! There are too many to run each time, so the tests take a set in which every tile shape, cluster
//! and way of storing occurs. `FERROGEMM_ALL_TILINGS=1` takes them all.

use std::collections::HashSet;
use std::mem::discriminant;
use std::sync::Arc;
use std::{env, fmt};

use ferrogemm::DType::{BF16, E4M3, F16, F32};
use ferrogemm::internals::{Cluster, GemmPlan, KernelSpec, RecordedKernel, Recorder, samples};
use ferrogemm::{DeviceSpec, Stream};
use ferrogemm_suite::{
    Addend, Case, Data, Kind, Layout, Scaling, Target, Test, tests, tiled_plans,
};

use crate::machine_code::{assert_machine_code, clean_cubin};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::KERNELS => every_tiling;
        &[Kind::Cpu] => products_compile_cleanly, samples_compile_cleanly;
    ]
}

/// Ragged shapes that between them suit every tiling, and the SMs that each may use: few, so that
/// blocks take several tiles, or enough for the clusters that divide K.
const SHAPES: [([usize; 3], u32); 9] = [
    ([400, 536, 400], 4),
    ([7, 600, 912], 2),
    ([13, 600, 912], 2),
    ([30, 600, 912], 2),
    ([45, 600, 656], 2),
    ([120, 600, 656], 2),
    ([7, 56, 2192], 8),
    ([56, 120, 2192], 8),
    ([136, 120, 1040], 8),
];

/// Each changes the main loop or the epilogue.
fn variants(shape: [usize; 3]) -> [Case; 9] {
    let (fp8, bf16) = (Case::new(E4M3, shape), Case::new(BF16, shape));
    let row_scales = Case { scalings: [Scaling::Token; 2], ..fp8 };
    let (c, bias) = (Addend::Separate(F32, Layout::ROWS), Some((BF16, Layout::ROWS)));
    [
        fp8,
        bf16,
        Case { output: F32, addend: Addend::Output, ..row_scales },
        Case { addend: c, bias, alpha: -0.5, ..fp8 },
        Case { out_layout: Layout::ODD_OFFSET, ..fp8 },
        Case { layouts: [Layout::PADDED_COLUMNS; 2], input: F16, output: F16, ..bf16 },
        Case { out_layout: Layout::PADDED_COLUMNS, output: F32, ..bf16 },
        Case { scalings: [Scaling::Row; 2], bias, ..fp8 },
        Case { scalings: [Scaling::Token, Scaling::Row], ..fp8 },
    ]
}

struct Trial {
    case: Case,
    variant: usize,
    plan: GemmPlan,
}

impl fmt::Debug for Trial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} for {:?}", self.plan.kernel.name(), self.case)
    }
}

impl Trial {
    /// What this trial covers.
    fn features(&self) -> [String; 4] {
        let (tiling, variant) = (&self.plan.tiling, self.variant);
        let (scaled, swapped) = (self.case.input == E4M3, tiling.is_swapped);
        let (warps, cluster) =
            ((tiling.warpgroups, tiling.row_steps), discriminant(&tiling.cluster));
        let staging = (tiling.is_compact, tiling.stages_whole_output);
        [
            format!("tile {:?}", (scaled, warps, tiling.cols)),
            format!("cluster {:?}", (scaled, tiling.cluster, swapped)),
            format!("warps {:?}", (warps, cluster, staging)),
            format!("variant {:?}", (variant, cluster, swapped)),
        ]
    }
}

pub fn takes_all_tilings() -> bool {
    env::var_os("FERROGEMM_ALL_TILINGS").is_some_and(|flag| flag == "1")
}

/// For each variant, a plan of each width from 128 columns, where registers may run short.
pub fn wide_plans(device: &DeviceSpec) -> impl Iterator<Item = GemmPlan> {
    let (mut trials, mut seen) = (all_trials(device), HashSet::new());
    trials.retain(|Trial { variant, plan, .. }| {
        plan.tiling.cols >= 128 && seen.insert((*variant, plan.tiling.cols))
    });
    trials.into_iter().map(|trial| trial.plan)
}

fn all_trials(device: &DeviceSpec) -> Vec<Trial> {
    let mut trials = Vec::new();
    for (shape, sms) in SHAPES {
        for (variant, case) in variants(shape).into_iter().enumerate() {
            let case = Case { sm_limit: Some(sms), ..case };
            let placed = case.generate().place(&Stream::cpu());
            let (settings, out) = (placed.stream.settings(), placed.new_output());
            let plans = tiled_plans(&placed.gemm(), device, settings, &out.tensor());
            let keeps_to_limit = |plan: &GemmPlan| plan.blocks <= sms || sms >= device.sm_count;
            assert!(plans.iter().all(keeps_to_limit), "{case:?} has too many blocks");
            trials.extend(plans.into_iter().map(|plan| Trial { case, variant, plan }));
        }
    }
    trials
}

fn covering_trials(device: &DeviceSpec) -> Vec<Trial> {
    let mut trials = all_trials(device);
    if takes_all_tilings() {
        let mut seen = HashSet::new();
        trials.retain(|trial| trial.variant < 3 && seen.insert(trial.plan.kernel));
        return trials;
    }
    // Trials that cover the most go first, which keeps the set small.
    let (mut covered, mut chosen) = (HashSet::new(), Vec::new());
    for least in (1..=4).rev() {
        chosen.extend(trials.extract_if(.., |trial| {
            let features = trial.features();
            let is_worthwhile = features.iter().filter(|&f| !covered.contains(f)).count() >= least;
            if is_worthwhile {
                covered.extend(features);
            }
            is_worthwhile
        }));
    }
    chosen
}

fn every_tiling(target: &Target) {
    let trials = covering_trials(target.gpu.as_ref().unwrap().spec());
    for &cluster in target.clusters() {
        let has_several_tiles = |plan: &GemmPlan| plan.cluster_tiles * cluster.size() > plan.blocks;
        let mut plans = trials.iter().map(|trial| &trial.plan);
        assert!(plans.any(|plan| plan.tiling.cluster == cluster && has_several_tiles(plan)));
    }
    let splits_k = |trial: &Trial| matches!(trial.plan.tiling.cluster, Cluster::SplitK(_));
    assert!(target.is_portable() || trials.iter().any(splits_k));
    target.each(trials, |target, Trial { case, plan, .. }| {
        let mut settings = target.stream.settings();
        settings.force(Some(plan.tiling));
        let inputs = case.generate();
        let out = inputs.place(&target.stream.clone().with_settings(settings)).run();
        inputs.expected().check(&out, Data::Exact);
    });
}

pub fn assert_compiles_cleanly(kernel: &impl KernelSpec) {
    clean_cubin(kernel, (9, 0));
}

/// The tiles that are shortest of registers, and a sample of the rest.
fn products_compile_cleanly(target: &Target) {
    let trials = covering_trials(&DeviceSpec::named("h100").unwrap()).into_iter().enumerate();
    let spread = trials.filter(|(index, Trial { plan, .. })| {
        plan.tiling.rows() * plan.tiling.cols >= 128 * 192 || index % 6 == 0
    });
    target.each(spread.map(|(_, trial)| trial), |_, trial| {
        assert_compiles_cleanly(&trial.plan.kernel);
    });
}

/// Every kernel that any operation's samples ask for.
fn samples_compile_cleanly(target: &Target) {
    let recorder = Arc::<Recorder>::default();
    for sample in samples() {
        sample.results(&recorder.stream(DeviceSpec::named("h100").unwrap())).unwrap();
    }
    assert!(recorder.kernels().len() > samples().count());
    target.each(recorder.kernels().into_iter().map(Named), |_, kernel| {
        assert_machine_code(&kernel.0, (9, 0), &[])
    });
}

/// Shows a kernel's name in place of its source.
struct Named(RecordedKernel);

impl fmt::Debug for Named {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.name())
    }
}
