//! When decoding is so small that a cluster for each tile beats dividing all keys evenly.

use super::job::AttentionJob;
use super::tiling::AttentionTiling;
use crate::device::Resources;

/// As in `attention/clustered.cuh`.
const LARGEST_CLUSTER: u32 = 8;
/// The host sees only the room in the page table. If one sequence alone fills that, so many steps
/// of a block take as long as the other kernels need to start and to merge.
const MOST_STEPS: usize = 8;

/// The blocks that share each of so many tiles: one for each multiprocessor, if all may have keys.
pub(super) fn size(
    job: &AttentionJob,
    tiling: &AttentionTiling,
    tiles: usize,
    resources: &Resources,
) -> u32 {
    // One block alone cannot keep a multiprocessor's share of memory busy.
    let pairs = (resident(tiling, resources) / tiles).min(2);
    let wanted = (resources.sms as usize / tiles).max(pairs);
    let largest = LARGEST_CLUSTER.min(resources.largest_cluster) as usize;
    1 << wanted.clamp(1, largest.min(steps(job, tiling).next_power_of_two())).ilog2()
}

pub(super) fn pays(
    job: &AttentionJob,
    tiling: &AttentionTiling,
    tiles: usize,
    resources: &Resources,
) -> bool {
    let keeps_limit = !resources.is_limited || tiles <= resident(tiling, resources);
    keeps_limit && steps(job, tiling) <= MOST_STEPS * size(job, tiling, tiles, resources) as usize
}

/// The blocks that run at once.
fn resident(tiling: &AttentionTiling, resources: &Resources) -> usize {
    (resources.sms * resources.blocks_per_sm(tiling.blocks_per_sm)) as usize
}

fn steps(job: &AttentionJob, tiling: &AttentionTiling) -> usize {
    let (queries, keys) = (job.query.shape[2], tiling.keys as usize);
    let seen = job.window.map_or(usize::MAX, |window| window + queries + keys);
    job.capacity().min(seen).div_ceil(keys)
}
