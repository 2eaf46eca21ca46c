//! How the blocks of a launch share out their work, beyond taking tiles in rotation.

use super::skew::MANY_ROWS;
use crate::Result;
use crate::device::Resources;
use crate::ops::gemm::feed::Feed;
use crate::ops::gemm::tiled::parameters::{Parameters, Tail, Tickets};
use crate::ops::gemm::tiled::problem::{Problem, Schedule};
use crate::ops::gemm::tiled::tiling::Tiling;

const FLAG_BYTES: usize = 8;
/// A flag and a counter, in a line of their own.
const COUNTER_BYTES: usize = 128;
/// Stages that hide the drawing of a ticket, and the reading of any labels.
const TICKET_STAGES: u32 = 5;
/// Stages that take as long as handing on a tile's sums.
const HANDOVER_STAGES: u32 = 4;
/// Equal tiles gain from tickets only once blocks have had this many stages to drift apart.
const DRIFT_STAGES: u64 = 96;
/// Blocks with equal work end up to one stage in so many apart.
const DRIFT_SHARE: u32 = 7;
/// Smaller tiles belong to short products, which would notice the scratch memory.
const LARGE_TILE: u32 = 128 * 96;
/// After more, the last one counts for little.
const FEW_WAVES: u32 = 6;

fn clusters(tiling: &Tiling, resources: &Resources) -> u32 {
    tiling.resident_clusters(resources).max(1)
}

fn waves(problem: &Problem, tiling: &Tiling, resources: &Resources) -> u32 {
    problem.cluster_tiles(tiling).unwrap_or(0).div_ceil(clusters(tiling, resources))
}

/// Whether clusters take their next tile when they are ready for it.
pub(super) fn draws_tickets(problem: &Problem, tiling: &Tiling, resources: &Resources) -> bool {
    let waves = waves(problem, tiling, resources);
    let pays = match problem.schedule {
        Schedule::RowGroups => waves > 1 && problem.feed.and_then(Feed::token_type).is_none(),
        Schedule::Dense | Schedule::KGroups => {
            waves > 2
                && u64::from(waves) * u64::from(problem.k_slices()) >= DRIFT_STAGES
                && tiling.rows() * tiling.cols >= LARGE_TILE
        }
    };
    pays && resources.has_scratch && tiling.cluster.k_splits() == 1
}

/// The most parts worth cutting a tile into. Adding up one more takes about as long as two stages.
fn most_parts(problem: &Problem) -> u32 {
    (problem.k_slices() / 2).isqrt().clamp(2, 8)
}

/// Into how many parts a kernel that splits its last wave cuts each of those tiles.
pub(super) fn tail_parts(problem: &Problem, tiling: &Tiling, resources: &Resources) -> u32 {
    let clusters = clusters(tiling, resources);
    let left = problem.cluster_tiles(tiling).unwrap_or(0) % clusters;
    clusters.checked_div(left).map_or(1, |parts| parts.min(most_parts(problem)))
}

pub(super) fn tail_may_pay(problem: &Problem, tiling: &Tiling, resources: &Resources) -> bool {
    let may_leave_some_idle = match problem.schedule {
        // While memory sets the pace, a few blocks keep it busy. Counting the tiles costs time too.
        Schedule::RowGroups => {
            problem.a.len >= MANY_ROWS
                && problem.k_slices() >= 8 * HANDOVER_STAGES
                && waves(problem, tiling, resources) <= FEW_WAVES
        }
        Schedule::Dense | Schedule::KGroups => tail_parts(problem, tiling, resources) > 1,
    };
    problem.k_slices() >= 4 * HANDOVER_STAGES
        && tiling.rows() * tiling.cols >= LARGE_TILE
        && tiling.warpgroups > 1
        && !(tiling.is_compact || tiling.stages_whole_output)
        && may_leave_some_idle
        && resources.has_scratch
}

/// If a quick block ends before the next kernel's are placed, two of those take its multiprocessor and
/// hold up their kernel in turn. So blocks with one tile each allow for that share of their stages.
pub(crate) fn next_kernel_lead(problem: &Problem, tiling: &Tiling, blocks: u32) -> i32 {
    let has_one_turn = problem.schedule == Schedule::Dense
        && problem.cluster_tiles(tiling) == Some(blocks / tiling.cluster.size());
    let stages = problem.k_slices() / tiling.slices() / tiling.cluster.k_splits();
    if has_one_turn { (stages / DRIFT_SHARE) as i32 } else { 0 }
}

/// Finds room for what the blocks tell each other. None of it needs to be cleared.
pub(crate) fn set_turns(
    problem: &Problem,
    tiling: &Tiling,
    blocks: u32,
    parameters: &mut Parameters,
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<()> {
    let sharers = if tiling.splits_tail { blocks as usize } else { 0 };
    let sums_bytes = sharers * (tiling.rows() * tiling.cols) as usize * size_of::<f32>();
    let flags_bytes = sharers * tiling.warpgroups as usize * 4 * FLAG_BYTES;
    let address = allocate(COUNTER_BYTES + sums_bytes + flags_bytes)?;
    let (sums, most_parts) = (address + COUNTER_BYTES as u64, most_parts(problem));
    let in_stages = |slices: u32| slices.div_ceil(tiling.slices());
    parameters.tickets = Tickets { address, lead_stages: in_stages(TICKET_STAGES) as i32 };
    parameters.tail = Tail {
        flags: sums + sums_bytes as u64,
        sums,
        most_parts,
        lead_stages: in_stages(HANDOVER_STAGES),
    };
    Ok(())
}
