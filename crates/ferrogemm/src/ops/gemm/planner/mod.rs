//! Plans a tiled GEMM: lists the kernels of a path that could compute it, and takes the cheapest.

mod kernel;

use std::fmt;

pub use kernel::PathKernel;

use super::tiled::problem::Problem;
use super::tiled::tiling::{Cluster, Tiling};
use super::tiled::{Pick, TiledPlan};
use super::{sm80, sm90, sm100};
use crate::device::{KernelPath, Resources};
use crate::jit::KernelSpec;
use crate::memo::Memo;

/// A tiled kernel of any path, and how to launch it for one problem.
pub type GemmPlan = TiledPlan<PathKernel>;

/// The path's plans whose tilings are `wanted`, which is also told if a tiling can ever win.
fn plans(
    problem: &Problem,
    resources: &Resources,
    wanted: impl Fn(&Tiling, bool) -> bool,
) -> Vec<GemmPlan> {
    macro_rules! of_path {
        ($path:ident, $kernel:ident) => {
            $path::tilings(problem)
                .filter(|tiling| wanted(tiling, $path::is_plausible(problem, tiling, resources)))
                .filter_map(|tiling| $path::plan(problem, tiling, resources))
                .map(|plan| plan.map(PathKernel::$kernel))
                .collect()
        };
    }
    match resources.path {
        KernelPath::Portable => of_path!(sm80, Portable),
        KernelPath::Hopper => of_path!(sm90, Hopper),
        KernelPath::Blackwell => of_path!(sm100, Blackwell),
    }
}

/// Every plan that is worth pricing.
pub(super) fn candidates(problem: &Problem, resources: &Resources) -> Vec<GemmPlan> {
    plans(problem, resources, |_, is_plausible| is_plausible)
}

pub(super) fn choose(problem: &Problem, resources: &Resources, pick: Pick) -> Option<GemmPlan> {
    thread_local! {
        static CHOSEN: Memo<(Problem, Resources, Pick), Option<GemmPlan>> = Memo::default();
    }
    Memo::get_or_make(&CHOSEN, (*problem, *resources, pick), || {
        let wanted = plans(problem, resources, |tiling, is_plausible| match pick {
            Pick::Cheapest => is_plausible,
            Pick::Tuned(name) => is_plausible && tiling.to_string() == name,
            Pick::Forced(name) => tiling.to_string() == name,
        });
        wanted
            .into_iter()
            .min_by(|first, second| first.microseconds.total_cmp(&second.microseconds))
    })
}

impl fmt::Display for GemmPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tiling, kernel) = (&self.tiling, &self.kernel);
        let (rows, cols) = if tiling.is_swapped { ("N", "M") } else { ("M", "N") };
        writeln!(formatter, "tile:      {} of {rows} by {} of {cols}", tiling.rows(), tiling.cols)?;
        match tiling.cluster {
            Cluster::Single => writeln!(formatter, "cluster:   none")?,
            Cluster::SharedRows => {
                writeln!(formatter, "cluster:   2 blocks load their {rows} side once")?
            }
            Cluster::SharedCols => {
                writeln!(formatter, "cluster:   2 blocks load their {cols} side once")?
            }
            Cluster::SplitK(blocks) => writeln!(formatter, "cluster:   {blocks} blocks split K")?,
        }
        let tiles = self.cluster_tiles * tiling.cluster.size();
        writeln!(
            formatter,
            "grid:      {} blocks of {} threads for {tiles} tiles",
            self.blocks,
            kernel.threads()
        )?;
        writeln!(
            formatter,
            "pipeline:  {} stages, {} bytes of shared memory",
            kernel.stages(),
            kernel.shared_bytes()
        )?;
        writeln!(formatter, "output:    {}", kernel.way_of_storing())
    }
}
