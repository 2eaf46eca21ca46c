//! Plans the GEMM that decodes its operands in registers.
//!
//! The prices count instructions and bytes. Unlike those of `plan/gemm/`, they are not fitted.

pub(crate) mod kernel;

use kernel::{MixedKernel, MixedTypes, STAGE_K, WARP_SIZE};

use super::gemm::problem::Resources;
use super::path::KernelPath;
use crate::jit::KernelSpec;
use crate::memo::Memo;
use crate::{DeviceSpec, Error, Result, Settings};

const COLS: [u32; 4] = [8, 16, 32, 64];
const SPLITS: [u32; 6] = [1, 2, 3, 4, 6, 8];
const MOST_STAGES: u32 = 6;
/// Filling the pipeline and storing a tile take about as long as this many stages.
const TILE_OVERHEAD: f32 = 2.0;
/// A multiprocessor with fewer warps than this cannot hide their latencies.
const BUSY_WARPS: u32 = 8;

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
    /// The kernel that it gets on such a device.
    pub fn kernel(&self, device: &DeviceSpec, settings: &Settings) -> Result<MixedKernel> {
        Ok(MixedPlan::choose(self, &Resources::new(device, settings)?)?.kernel)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MixedPlan {
    pub kernel: MixedKernel,
    pub blocks: u32,
    price: f32,
}

impl MixedPlan {
    pub fn choose(problem: &MixedProblem, resources: &Resources) -> Result<Self> {
        thread_local!(static PLANS: Memo<(MixedProblem, Resources), MixedPlan> = Memo::default());
        Memo::get_or_make(&PLANS, (*problem, *resources), || {
            // Groups differ, and one that outgrows a tile reads its weights twice.
            let longest = problem.m + if problem.types.is_grouped { problem.m / 2 + 2 } else { 0 };
            let widest = COLS.iter().position(|&cols| cols >= longest).unwrap_or(COLS.len() - 1);
            // Narrower tiles are only for cards that lack the shared memory.
            let plan = COLS[..=widest].iter().rev().find_map(|&cols| {
                let choices =
                    [4, 8].into_iter().flat_map(|warps| SPLITS.map(|splits| (warps, splits)));
                choices
                    .filter_map(|(warps, splits)| {
                        Self::new(problem, resources, warps, cols, splits)
                    })
                    .min_by(|a, b| a.price.total_cmp(&b.price))
            });
            plan.ok_or_else(|| {
                let MixedProblem { batch, m, n, .. } = problem;
                Error::Unsupported(format!(
                    "no kernel fits {batch} products of {m} by {n} on this GPU"
                ))
            })
        })
    }

    fn new(
        problem: &MixedProblem,
        resources: &Resources,
        warps: u32,
        cols: u32,
        k_splits: u32,
    ) -> Option<Self> {
        let (types, rows, k_stages) =
            (problem.types, warps * WARP_SIZE, problem.k.div_ceil(STAGE_K));
        let may_split = resources.may_split_k
            && resources.path != KernelPath::Portable
            && !types.is_grouped
            && k_stages >= 2 * k_splits
            && resources.sms >= k_splits;
        if k_splits > 1 && !may_split {
            return None;
        }
        let tiles = problem.n.div_ceil(rows).checked_mul(problem.m.div_ceil(cols))?;
        let all_blocks =
            tiles.checked_mul(problem.batch).filter(|&tiles| tiles < 1 << 28)? * k_splits;
        // Wide tiles have registers for fewer warps. Room for more blocks than the work needs would
        // let them crowd on some multiprocessors, so that memory goes to stages instead.
        let most_blocks = resources.blocks_per_sm(if cols <= 16 { 16 } else { 8 } / warps);
        let room = |blocks_per_sm| resident_blocks(resources.sms, blocks_per_sm, k_splits);
        let enough =
            (1..most_blocks).find(|&blocks| room(blocks) >= all_blocks && !types.is_grouped);
        let wanted = enough.unwrap_or(most_blocks);
        let fitting = |blocks_per_sm, least_stages| {
            (least_stages..=MOST_STAGES)
                .rev()
                .map(|stages| MixedKernel { types, warps, cols, k_splits, stages, blocks_per_sm })
                .find(|kernel| {
                    kernel.shared_bytes() <= resources.shared_bytes_for_each(blocks_per_sm)
                })
        };
        let kernel =
            (1..=wanted).rev().find_map(|blocks| fitting(blocks, 3)).or_else(|| fitting(1, 2))?;
        let room = room(kernel.blocks_per_sm);
        if k_splits > 1 && all_blocks > room {
            return None;
        }

        let bytes = |rows: u32, side: kernel::SideFormat| (rows * side.stage_bytes()) as f32;
        let traffic = 1.0 + 0.25 * bytes(cols, types.tokens) / bytes(rows, types.weights);
        let busiest =
            if k_splits > 1 { kernel.blocks_per_sm } else { all_blocks.div_ceil(resources.sms) };
        let resident_warps = busiest.min(kernel.blocks_per_sm) * warps;
        let idleness = (BUSY_WARPS as f32 / resident_warps as f32).max(1.0).sqrt();
        let steps = k_stages.div_ceil(k_splits) as f32 + TILE_OVERHEAD;
        let price = busiest as f32 * warps as f32 * steps * traffic * idleness;
        let blocks = if types.is_grouped { room } else { all_blocks.min(room) };
        Some(Self { kernel, blocks, price })
    }
}

/// A cluster must lie within one group of about 16 multiprocessors, and a GPU's groups are uneven.
fn resident_blocks(sms: u32, blocks_per_sm: u32, cluster_size: u32) -> u32 {
    let clusters = match cluster_size {
        ..=2 => sms * blocks_per_sm / cluster_size,
        _ => sms * (16 * blocks_per_sm / cluster_size) / 17,
    };
    clusters.max(1) * cluster_size
}
