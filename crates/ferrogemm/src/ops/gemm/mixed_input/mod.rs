//! Plans a mixed-input GEMM (W4A16, W4A8, W8A8 in MX formats), which dequantizes in registers: lists
//! its tilings, and takes the cheapest.

pub(crate) mod cost;
mod footprint;
pub(crate) mod kernel;
pub(crate) mod tiling;
pub(crate) mod types;

use std::fmt;

use cost::{MixedCostModel, Workload};
use kernel::MixedKernel;
use tiling::{MOST_MMA_COLS, MixedTiling, STRIP_COLS};
use types::{MixedTypes, STAGE_K, ScaleUse, SideFormat};

use super::job::{GemmJob, Grouping};
use super::tiled::Pick;
use super::tiled::problem::TILE_LIMIT;
use crate::device::{KernelPath, Resources};
use crate::jit::KernelSpec;
use crate::memo::Memo;
use crate::{DeviceSpec, Result, Settings};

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
    pub(super) fn of(job: &GemmJob) -> Self {
        let product = &job.product;
        let types = MixedTypes {
            weights: SideFormat::of(&product.b),
            tokens: SideFormat::of(&product.a),
            output: product.out.dtype,
            addend: product.c.map(|c| c.dtype),
            bias: product.bias.map(|bias| bias.dtype),
            is_grouped: matches!(job.grouping, Grouping::Rows(_)),
        };
        let [batch, m, n, k] = job.typical_sizes().map(|size| size as u32);
        Self { types, batch, m, n, k }
    }

    /// Every plan that such a device chooses among.
    pub fn candidates(&self, device: &DeviceSpec, settings: &Settings) -> Result<Vec<MixedPlan>> {
        Ok(MixedPlan::candidates(self, &Resources::new(device, settings)?).collect())
    }

    /// What the longest groups are likely to reach. One that outgrows a tile reads its weights twice.
    fn most_tokens(&self) -> u32 {
        self.m.max(1).saturating_add(if self.types.is_grouped { self.m / 2 + 2 } else { 0 })
    }

    /// The width of the fewest `mma.sync` tiles that hold the tokens.
    fn mma_cols(&self) -> u32 {
        let tiles = self.most_tokens().div_ceil(MOST_MMA_COLS);
        self.most_tokens().div_ceil(tiles).next_multiple_of(STRIP_COLS)
    }

    /// The mean number of tiles side by side, for groups within 30% of the typical one.
    fn mean_across(&self, cols: u32) -> f32 {
        let shares: &[f32] =
            if self.types.is_grouped { &[0.75, 0.85, 0.95, 1.05, 1.15, 1.25] } else { &[1.0] };
        let tiles = shares.iter().map(|share| (share * self.m as f32 / cols as f32).ceil());
        tiles.sum::<f32>() / shares.len() as f32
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
    pub(super) fn choose(
        problem: &MixedProblem,
        resources: &Resources,
        pick: Pick,
    ) -> Option<Self> {
        thread_local! {
            static CHOSEN: Memo<(MixedProblem, Resources, Pick), Option<MixedPlan>> = Memo::default();
        }
        Memo::get_or_make(&CHOSEN, (*problem, *resources, pick), || {
            let mut plans = Self::candidates(problem, resources);
            if let Pick::Tuned(name) | Pick::Forced(name) = pick {
                return plans.find(|plan| plan.kernel.tiling.to_string() == name);
            }
            let priced = plans.map(|plan| (plan, plan.microseconds_under(&MixedCostModel::FITTED)));
            priced.min_by(|first, second| first.1.total_cmp(&second.1)).map(|(plan, _)| plan)
        })
    }

    /// The estimated time.
    pub fn microseconds_under(&self, model: &MixedCostModel) -> f32 {
        model.microseconds(&self.kernel, &self.workload)
    }

    pub(super) fn candidates(
        problem: &MixedProblem,
        resources: &Resources,
    ) -> impl Iterator<Item = Self> {
        let is_allowed = |tiling: &MixedTiling| match resources.may_split_k {
            true => tiling.k_shares() <= problem.k.div_ceil(STAGE_K).max(1),
            false => {
                (tiling.uses_wgmma, tiling.warps, tiling.k_splits) == (false, INVARIANT_WARPS, 1)
            }
        };
        MixedTiling::for_mma(problem.mma_cols())
            .chain(
                MixedTiling::for_wgmma().filter(|tiling| tiling.cols / 2 < problem.most_tokens()),
            )
            .filter(is_allowed)
            .filter_map(|tiling| Self::new(problem, tiling, resources))
    }

    fn new(problem: &MixedProblem, tiling: MixedTiling, resources: &Resources) -> Option<Self> {
        let (MixedProblem { types, batch, m, n, k }, k_splits) = (*problem, tiling.k_splits);
        let scales_blocks = types.scale_uses(&tiling).contains(&ScaleUse::PerBlock);
        if tiling.uses_wgmma && (resources.path != KernelPath::Hopper || scales_blocks) {
            return None;
        }
        let across = m.div_ceil(tiling.cols).max(1);
        let tiles = n.div_ceil(tiling.rows).checked_mul(across)?.checked_mul(batch)?;
        let turns = (tiles < TILE_LIMIT).then(|| tiles * k_splits)?;

        // Groups may turn out to have many more tiles than expected.
        let needed = if types.is_grouped { u32::MAX } else { turns };
        let room = |blocks_per_sm| resident_blocks(resources.sms, blocks_per_sm, k_splits);
        let most = resources.blocks_per_sm(footprint::most_blocks(&types, &tiling, resources)?);
        let blocks_per_sm = (1..most).find(|&blocks| room(blocks) >= needed).unwrap_or(most);
        let room = room(blocks_per_sm);
        let fits = resources.path != KernelPath::Portable && k_splits <= resources.largest_cluster;
        // A block's inbox for partial sums serves one tile.
        if k_splits > 1 && (!fits || room < needed) {
            return None;
        }
        // Where it may, the hardware hands out the tiles, and so evens out the multiprocessors.
        let blocks =
            if types.is_grouped || resources.is_limited { needed.min(room) } else { turns };

        let is_column = !types.is_grouped && batch == 1 && across == 1;
        let kernel = MixedKernel::new(types, tiling, is_column, blocks_per_sm, resources);
        let k_stages = k.div_ceil(STAGE_K);
        let stage_bytes = batch as f32 * n as f32 * types.weights.stage_bytes() as f32;
        let mean_across = problem.mean_across(tiling.cols);
        let mean_turns = (tiles / across) as f32 * mean_across;
        let workload = Workload {
            busiest_turns: if k_splits > 1 {
                blocks_per_sm
            } else {
                (mean_turns / resources.sms as f32).ceil() as u32
            },
            steps: k_stages.div_ceil(tiling.k_shares()),
            live_cols: m as f32 / mean_across,
            read_microseconds: k_stages as f32 * stage_bytes
                / (resources.memory_gb_per_s as f32 * 1e3),
        };
        Some(Self { kernel, blocks, workload })
    }
}

impl fmt::Display for MixedPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MixedTiling { uses_wgmma, rows, cols, warps, k_splits, stages } = self.kernel.tiling;
        writeln!(formatter, "tile:      {rows} of N by {cols} of M")?;
        match uses_wgmma {
            true => writeln!(formatter, "mainloop:  mixed-input wgmma, {warps} warps divide N")?,
            false => writeln!(formatter, "mainloop:  mixed-input mma.sync, {warps} warps split K")?,
        }
        match k_splits {
            1 => writeln!(formatter, "cluster:   none")?,
            blocks => writeln!(formatter, "cluster:   {blocks} blocks split K")?,
        }
        writeln!(
            formatter,
            "grid:      {} blocks of {} threads",
            self.blocks,
            self.kernel.threads()
        )?;
        writeln!(
            formatter,
            "pipeline:  {stages} stages, {} bytes of shared memory",
            self.kernel.shared_bytes()
        )
    }
}

/// A cluster must lie within one group of about 16 multiprocessors, and a GPU's groups are uneven.
fn resident_blocks(sms: u32, blocks_per_sm: u32, cluster_size: u32) -> u32 {
    let usable = match cluster_size {
        ..=2 => sms,
        _ => sms * (16 - 16 % cluster_size) * 10 / (16 * 11),
    };
    usable / cluster_size * cluster_size * blocks_per_sm
}
