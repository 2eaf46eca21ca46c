//! What the tiled GEMMs of all three paths share: problems, tilings, epilogues and parameters.

pub(super) mod epilogue;
pub(super) mod locality;
pub(super) mod maps;
pub(super) mod microscales;
pub(super) mod parameters;
pub(super) mod problem;
pub(super) mod tiling;

use locality::Locality;
use tiling::Tiling;

/// A kernel, and how to launch it for one problem.
#[derive(Clone, Copy, Debug)]
pub struct TiledPlan<Kernel> {
    /// The choices that were made.
    pub tiling: Tiling,
    /// The code that they lead to.
    pub kernel: Kernel,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Turns of work, each for one cluster.
    pub cluster_tiles: u32,
    pub(super) locality: Locality,
    /// The cost model's estimate.
    pub microseconds: f32,
}

impl<Kernel> TiledPlan<Kernel> {
    pub(super) fn map<Any>(self, wrap: fn(Kernel) -> Any) -> TiledPlan<Any> {
        let Self { tiling, kernel, blocks, cluster_tiles, locality, microseconds } = self;
        TiledPlan { tiling, kernel: wrap(kernel), blocks, cluster_tiles, locality, microseconds }
    }
}

/// Which of its plans a planner is to return.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pick {
    Cheapest,
    /// The one of this name among those that are worth pricing.
    Tuned(&'static str),
    /// The one of this name among all that can compute the problem.
    Forced(&'static str),
}
