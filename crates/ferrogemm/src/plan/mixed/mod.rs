//! Plans the GEMM that decodes its operands in registers: lists its tilings, and takes the cheapest.

pub(crate) mod cost;
pub(crate) mod kernel;
pub(crate) mod tiling;

use cost::{MixedCostModel, Workload};
use kernel::{MixedKernel, MixedTypes, STAGE_K};
use tiling::{MOST_COLS, MixedTiling, STRIP_COLS};

use super::gemm::problem::Resources;
use super::path::KernelPath;
use crate::memo::Memo;
use crate::{DeviceSpec, Error, Result, Settings};

/// The warps divide K, so their number sets the order of the sums.
const INVARIANT_WARPS: u32 = 4;

/// A product without its addresses. For groups, it describes the typical one that has any rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MixedProblem {
    /// What it multiplies.
    pub types: MixedTypes,
    /// Matrices or groups.
    pub batch: u32,
    /// Tokens of each.
    pub m: u32,
    /// Rows of the weights.
    pub n: u32,
    /// Values in each sum.
    pub k: u32,
}

impl MixedProblem {
    /// Every plan that such a device chooses among.
    pub fn candidates(&self, device: &DeviceSpec, settings: &Settings) -> Result<Vec<MixedPlan>> {
        Ok(MixedPlan::candidates(self, &Resources::new(device, settings)?).collect())
    }

    /// The width of the fewest tiles that hold the tokens.
    fn cols(&self) -> u32 {
        // Groups differ, and one that outgrows a tile reads its weights twice.
        let longest = self.m.saturating_add(if self.types.is_grouped { self.m / 2 + 2 } else { 0 });
        let tiles = longest.div_ceil(MOST_COLS);
        longest.div_ceil(tiles).next_multiple_of(STRIP_COLS)
    }
}

/// A kernel, and how to launch it for one problem.
#[derive(Clone, Copy, Debug)]
pub struct MixedPlan {
    /// The code.
    pub kernel: MixedKernel,
    pub(crate) blocks: u32,
    workload: Workload,
}

impl MixedPlan {
    /// The plan with the `forced` tiling, or else the cheapest.
    pub(crate) fn choose(
        problem: &MixedProblem,
        resources: &Resources,
        forced: Option<MixedTiling>,
    ) -> Result<Self> {
        thread_local!(static PLANS: Memo<(MixedProblem, Resources), MixedPlan> = Memo::default());
        if let Some(tiling) = forced {
            return Self::new(problem, tiling, resources).ok_or_else(|| {
                Error::invalid("tiling", "one that can compute the problem", tiling)
            });
        }
        Memo::get_or_make(&PLANS, (*problem, *resources), || {
            let priced = Self::candidates(problem, resources)
                .map(|plan| (plan, plan.microseconds_under(&MixedCostModel::FITTED)));
            let cheapest = priced.min_by(|first, second| first.1.total_cmp(&second.1));
            cheapest.map(|(plan, _)| plan).ok_or_else(|| {
                let MixedProblem { batch, m, n, .. } = problem;
                Error::Unsupported(format!(
                    "no kernel fits {batch} products of {m} by {n} on this GPU"
                ))
            })
        })
    }

    /// The estimated time.
    pub fn microseconds_under(&self, model: &MixedCostModel) -> f32 {
        model.microseconds(&self.kernel, &self.workload)
    }

    fn candidates(problem: &MixedProblem, resources: &Resources) -> impl Iterator<Item = Self> {
        let is_allowed = |tiling: &MixedTiling| match resources.may_split_k {
            true => tiling.warps * tiling.k_splits <= problem.k.div_ceil(STAGE_K).max(1),
            false => (tiling.warps, tiling.k_splits) == (INVARIANT_WARPS, 1),
        };
        MixedTiling::all(problem.cols())
            .filter(is_allowed)
            .filter_map(|tiling| Self::new(problem, tiling, resources))
    }

    fn new(problem: &MixedProblem, tiling: MixedTiling, resources: &Resources) -> Option<Self> {
        let (MixedProblem { types, batch, m, n, k }, k_splits) = (*problem, tiling.k_splits);
        let across = m.div_ceil(tiling.cols);
        let tiles = n.div_ceil(tiling.rows).checked_mul(across)?.checked_mul(batch)?;
        let turns = (tiles < 1 << 28).then(|| tiles * k_splits)?;

        // Groups may turn out to have many more tiles than expected.
        let needed = if types.is_grouped { u32::MAX } else { turns };
        let room = |blocks_per_sm| resident_blocks(resources.sms, blocks_per_sm, k_splits);
        let most = resources.blocks_per_sm(MixedKernel::most_blocks(types, tiling, resources)?);
        let blocks_per_sm = (1..most).find(|&blocks| room(blocks) >= needed).unwrap_or(most);
        let room = room(blocks_per_sm);
        // A block's inbox for partial sums serves one tile.
        if k_splits > 1 && (resources.path == KernelPath::Portable || room < needed) {
            return None;
        }
        // Where it may, the hardware hands out the tiles, and so evens out the multiprocessors.
        let blocks =
            if types.is_grouped || resources.is_limited { needed.min(room) } else { turns };

        let is_column = !types.is_grouped && batch == 1 && across == 1;
        let kernel = MixedKernel::new(types, tiling, is_column, blocks_per_sm, resources);
        let k_stages = k.div_ceil(STAGE_K);
        let stage_bytes = batch as f32 * n as f32 * types.weights.stage_bytes() as f32;
        let workload = Workload {
            busiest_turns: if k_splits > 1 { blocks_per_sm } else { turns.div_ceil(resources.sms) },
            steps: k_stages.div_ceil(k_splits * tiling.warps),
            live_cols: m.div_ceil(across),
            read_microseconds: k_stages as f32 * stage_bytes
                / (resources.memory_gb_per_s as f32 * 1e3),
        };
        Some(Self { kernel, blocks, workload })
    }
}

/// A cluster must lie within one group of about 16 multiprocessors, and a GPU's groups are uneven.
fn resident_blocks(sms: u32, blocks_per_sm: u32, cluster_size: u32) -> u32 {
    let usable = if cluster_size <= 2 { sms } else { sms * 10 / 11 };
    usable / cluster_size * cluster_size * blocks_per_sm
}
