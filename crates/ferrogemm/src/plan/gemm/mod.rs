//! Plans a product: lists the kernels that could compute it, and takes the cheapest.

pub(crate) mod blackwell;
pub(crate) mod cost;
pub(crate) mod epilogue;
pub(crate) mod kernel;
pub(crate) mod locality;
pub(crate) mod parameters;
pub(crate) mod paths;
mod portable;
pub(crate) mod problem;
mod source;
pub(crate) mod tiling;
pub(crate) mod tuning;
pub(crate) mod workload;

use std::fmt;

use cost::CostModel;
use kernel::GemmKernel;
use locality::Locality;
use paths::PathKernel;
use problem::{Problem, Resources};
use tiling::{Cluster, Tiling};
use tuning::Tuning;
use workload::Workload;

use crate::jit::KernelSpec;
use crate::memo::Memo;
use crate::{Error, Result};

/// A kernel, and how to launch it for one problem.
#[derive(Clone, Copy, Debug)]
pub struct GemmPlan {
    /// The choices that were made.
    pub tiling: Tiling,
    /// The code that they lead to.
    pub kernel: PathKernel,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Turns of work, each for one cluster.
    pub cluster_tiles: u32,
    pub(crate) locality: Locality,
    /// What the launch has to do, if the fitted model prices it.
    pub(crate) workload: Option<Workload>,
    /// The cost model's estimate.
    pub microseconds: f32,
}

impl GemmPlan {
    fn for_hopper(problem: &Problem, tiling: Tiling, resources: &Resources) -> Option<Self> {
        let (cluster_tiles, blocks) = problem.tiles_and_blocks(&tiling, resources)?;
        let kernel = GemmKernel::new(problem, tiling, resources)?;
        let locality = Locality::new(problem, &tiling, blocks, resources);
        let workload = Workload::new(problem, kernel, &locality, resources);
        let microseconds = CostModel::FITTED.microseconds(&workload);
        let (kernel, workload) = (PathKernel::Hopper(kernel), Some(workload));
        Some(Self { tiling, kernel, blocks, cluster_tiles, locality, workload, microseconds })
    }

    fn hopper_candidates(problem: &Problem, resources: &Resources) -> impl Iterator<Item = Self> {
        Tiling::all(problem)
            .filter(|tiling| is_plausible(problem, tiling))
            .filter_map(|tiling| Self::for_hopper(problem, tiling, resources))
    }

    /// Every plan that is worth pricing.
    pub(crate) fn candidates(
        problem: &Problem,
        resources: &Resources,
    ) -> impl Iterator<Item = Self> {
        paths::candidates(problem, resources).into_iter()
    }

    /// The estimate under other coefficients. Only Hopper's plans depend on them.
    pub fn microseconds_under(&self, model: &CostModel) -> f32 {
        self.workload.map_or(self.microseconds, |workload| model.microseconds(&workload))
    }

    /// The plan with the `forced` tiling, or else with the tuned one, or else the cheapest.
    pub(crate) fn choose(
        problem: &Problem,
        resources: &Resources,
        forced: Option<Tiling>,
    ) -> Result<Self> {
        thread_local! {
            static CHOSEN: Memo<(Problem, Resources), GemmPlan> = Memo::default();
        }
        if let Some(tiling) = forced {
            let plan = paths::plan(problem, tiling, resources);
            return plan.ok_or_else(|| {
                Error::invalid("tiling", "one that can compute the problem", tiling)
            });
        }
        Memo::get_or_make(&CHOSEN, (*problem, *resources), || {
            let tuned = Tuning::stored(problem, resources);
            let price = |plan: &Self| match tuned {
                Some(name) if plan.tiling.to_string() == name => 0.0,
                _ => plan.microseconds,
            };
            let cheapest = Self::candidates(problem, resources)
                .min_by(|first, second| price(first).total_cmp(&price(second)));
            cheapest.ok_or_else(|| {
                Error::Unsupported("the product has too many tiles for one launch".into())
            })
        })
    }
}

/// Rules out tilings that never win, which keeps planning quick and the set of kernels small.
fn is_plausible(problem: &Problem, tiling: &Tiling) -> bool {
    let (a, b) = problem.with_longest_group().sides(tiling.is_swapped);
    let is_thin = a.len.min(b.len) <= 128;
    let orientation_helps = match tiling.is_swapped {
        true => (b.len <= 128 && b.len < a.len) || (b.has_output_lines && !a.has_output_lines),
        false => true,
    };
    let cluster_helps = match tiling.cluster {
        Cluster::Single => true,
        Cluster::SharedRows => b.len > tiling.cols && a.len > 64 && !tiling.is_compact,
        Cluster::SharedCols => {
            a.len > tiling.rows() && b.len > 32 && tiling.cols > 32 && !tiling.is_compact
        }
        Cluster::SplitK(blocks) => problem.k_stages() >= 2 * blocks && tiling.cols <= 128,
    };
    let fits_rows = tiling.rows() < a.len + 64;
    let fits_cols = tiling.cols < 2 * b.len.max(8) || (!b.is_k_major && tiling.cols == 64);
    let fills_lines = tiling.cols >= 32
        || b.len <= tiling.cols
        || (is_thin && !tiling.is_swapped && tiling.cols >= 16);
    let one_pass = !(tiling.is_swapped && is_thin) || 2 * tiling.cols >= b.len;
    // With block scales along the columns, a wide tile always beats a tall one.
    let height_helps = tiling.row_steps == 1 || !problem.is_scaled() || b.has_row_scales;
    // Narrow tiles read their rows more often, and only serve to occupy every multiprocessor.
    let is_large = !is_thin && u64::from(a.len) * u64::from(b.len) > 1 << 22;
    orientation_helps
        && (tiling.cols >= 96 || !is_large)
        && height_helps
        && cluster_helps
        && fits_rows
        && fits_cols
        && fills_lines
        && one_pass
        && ((is_thin && tiling.warpgroups < 3) || !tiling.is_compact)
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
            Cluster::SplitK(blocks) => writeln!(formatter, "cluster:   {blocks} blocks divide K")?,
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
        writeln!(formatter, "output:    {}", kernel.way_of_storing())?;
        write!(formatter, "estimate:  {:.1} us", self.microseconds)
    }
}
