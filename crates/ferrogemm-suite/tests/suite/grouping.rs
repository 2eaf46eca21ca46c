//! What the tests of both kinds of groups share.

use std::collections::HashSet;
use std::fmt;
use std::mem::discriminant;
use std::ops::Range;

use ferrogemm::internals::{Cluster, GemmPlan, KernelPath, KernelSpec, Tiling};
use ferrogemm::{DType, DeviceSpec, Result, Stream, Tensor};
use ferrogemm_suite::{Array, Case, Layout, Placed, Rng, Target};

/// Part of one matrix of an array.
pub fn window(array: &Array, matrix: usize, rows: Range<usize>, cols: Range<usize>) -> Array {
    let shape = vec![rows.len(), cols.len()];
    let values = Vec::from_iter(rows.map(|row| &array.row(matrix, row)[cols.clone()])).concat();
    Array { dtype: array.dtype, shape, values }
}

/// Groups of these sizes, each starting at the previous end rounded up.
pub fn spans(first: usize, sizes: &[usize], alignment: usize) -> Vec<Range<usize>> {
    let next = |end: &mut usize, &size| {
        let start = end.next_multiple_of(alignment);
        *end = start + size;
        Some(start..*end)
    };
    sizes.iter().scan(first, next).collect()
}

/// Many of them are empty or short. One draw in four has more groups than a warp has lanes.
pub fn random_sizes(rng: &mut Rng) -> Vec<usize> {
    let (count, longest) =
        if rng.u8(..4) == 0 { (rng.usize(33..70), 20) } else { (rng.usize(1..6), 300) };
    (0..count)
        .map(|_| [0, rng.usize(1..10), rng.usize(..longest), rng.usize(..longest)][rng.usize(..4)])
        .collect()
}

/// An index as this type holds it. In I64 the extremes move to where their low halves are one.
pub fn widened(index: i32, dtype: DType) -> f64 {
    match index {
        i32::MIN | i32::MAX if dtype == DType::I64 => {
            f64::from(index.signum()) * 2_f64.powi(32) + 1.0
        }
        _ => index.into(),
    }
}

pub fn place_entries(stream: &Stream, entries: &[i32], layout: Layout) -> Placed {
    place_entries_as(DType::I32, stream, entries, layout)
}

pub fn place_entries_as(dtype: DType, stream: &Stream, entries: &[i32], layout: Layout) -> Placed {
    let array = Array::from_fn(dtype, &[entries.len()], |index| widened(entries[index], dtype));
    Placed::input(stream, &array, layout)
}

pub fn with_settings(stream: &Stream, case: &Case, tiling: Option<Tiling>) -> Stream {
    let mut settings = stream.settings();
    (settings.sm_limit, settings.dependent_launch) = (case.sm_limit, case.dependent_launch);
    settings.force(tiling);
    stream.clone().with_settings(settings)
}

/// The largest tile for each orientation and kind of cluster.
pub fn largest_of_each_kind(mut plans: Vec<GemmPlan>) -> Vec<GemmPlan> {
    plans.sort_by_key(|plan| {
        std::cmp::Reverse((plan.tiling.rows() * plan.tiling.cols, plan.tiling.rows()))
    });
    let mut seen = HashSet::new();
    plans.retain(|plan| seen.insert((plan.tiling.is_swapped, discriminant(&plan.tiling.cluster))));
    plans
}

/// Captures once, then replays on each list of entries and has the result checked.
pub fn replay_with_entries<const LEN: usize>(
    target: &Target,
    lists: &[[i32; LEN]],
    out: &mut Placed,
    enqueue: impl Fn(&Stream, Tensor<'_>, &mut Placed) -> Result<()>,
    check: impl Fn(&[i32], &Placed),
) {
    let stream = &target.stream;
    let mut entries = stream.zeros(LEN).unwrap();
    let mut graph = stream.capture(|stream| enqueue(stream, entries.tensor(&[LEN])?, out)).unwrap();
    for list in lists {
        stream.write(list, &mut entries, 0).unwrap();
        graph.replay().unwrap();
        check(list, out);
    }
}

/// A check under a forced plan.
pub struct Trial {
    pub plan: GemmPlan,
    pub check: Box<dyn Fn(&Target) + Sync>,
}

impl fmt::Debug for Trial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.plan.kernel.name())
    }
}

/// Runs trials, which must include every cluster that groups can have, and a swapped one.
pub fn check_trials(target: &Target, trials: fn(&DeviceSpec) -> Vec<Trial>) {
    let trials = trials(target.gpu.as_ref().unwrap().spec());
    let tilings = || trials.iter().map(|trial| trial.plan.tiling);
    for &cluster in target.clusters() {
        assert!(tilings().any(|tiling| tiling.cluster == cluster));
    }
    // Only Hopper pairs tiles as narrow as the swapped ones.
    let is_hopper = target.path() == Some(KernelPath::Hopper);
    let is_paired = |tiling: &Tiling| tiling.cluster != Cluster::Single || !is_hopper;
    assert!(tilings().any(|tiling| tiling.is_swapped && is_paired(&tiling)));
    target.each(&trials, |target, trial| (trial.check)(target));
}
