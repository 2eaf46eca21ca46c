//! The terms on which a kernel divides keys among its blocks. It does that itself, from the lengths.

use super::job::{AttentionJob, CacheFormat, KeyIndex};
use super::parameters::Split;
use super::tiling::AttentionTiling;
use crate::Result;

/// Up to this many queries, a sequence is decoding.
pub(super) const FEW_TOKENS: usize = 16;
/// More blocks in a team would leave too many multiprocessors over.
const LARGEST_TEAM: usize = 8;
const TEAM_OF_HEADS: usize = 4;
/// As in `attention/parts.cuh`.
const BLOCK_SLOTS: u32 = 2;
const PART_NOTE_BYTES: u64 = 32;
/// What a block asks L2 for early. That of all blocks is about a third of L2.
const EARLY_BYTES: usize = 128 << 10;
const MOST_EARLY_KEYS: usize = 256;

/// The terms for at most `blocks` blocks and tiles that hold `pack` heads, or none if no sequence
/// could gain.
pub(super) fn terms(
    job: &AttentionJob,
    tiling: &AttentionTiling,
    pack: usize,
    blocks: usize,
) -> Option<Split> {
    let [batch, all_heads, queries] = job.query.shape;
    let (rows, heads, is_ragged) =
        (tiling.rows as usize, all_heads / pack, job.query_offsets.is_some());
    let tiles = (queries * pack).div_ceil(rows);
    let all_tiles = tiles.saturating_mul(batch * heads);
    let seen = job.window.map_or(usize::MAX, |window| window + queries + tiling.keys as usize);
    let steps = job.capacity().min(seen).div_ceil(tiling.keys as usize);

    let part_rows = rows.min(queries * pack);
    // A part's results are written and read again in FP32. A latent tile's outweigh several steps.
    let least_steps =
        if tiling.is_latent() { part_rows.div_ceil(12).max(128 / tiling.keys as usize) } else { 1 };
    let (overhead, tolerance) =
        if tiling.is_latent() { (96 / tiling.keys as usize, 2 * least_steps) } else { (1, 1) };
    let most_tiles = (FEW_TOKENS * pack).div_ceil(rows);
    let most_tiles_in_all = if all_tiles <= 2 * blocks { 2 * blocks } else { 0 };

    let has_known_lengths = match job.keys {
        KeyIndex::Dense => true,
        KeyIndex::Sparse(slots) => slots.lengths.is_none(),
        KeyIndex::Ragged(_) | KeyIndex::Paged(_) => false,
    };
    let cost = |tiles: usize| tiles.saturating_mul(steps + overhead);
    let dealt = cost(all_tiles.div_ceil(blocks));
    let gains = !has_known_lengths || cost(all_tiles) / blocks + dealt / 24 + tolerance < dealt;
    let may_qualify = is_ragged
        || tiles <= most_tiles
        || (most_tiles_in_all > 0 && queries <= job.capacity() / 4);
    if steps <= least_steps || blocks == 1 || !(gains && may_qualify) {
        return None;
    }

    // A team takes the tiles that every sequence has over the same keys, or else a few heads. Short
    // sequences are then spread over more blocks.
    let alike = if is_ragged { pack.div_ceil(rows) } else { tiles };
    let (members, largest) = if alike > 1 { (alike, LARGEST_TEAM) } else { (heads, TEAM_OF_HEADS) };
    let team = (1..=largest.min(blocks / 2)).rfind(|&team| members.is_multiple_of(team))?;
    // The kernel counts steps in 31 bits, whatever the offsets hold.
    let most_of_one = tiles.min(most_tiles.max(most_tiles_in_all)).saturating_mul(heads);
    if cost(most_of_one.div_ceil(team).saturating_mul(job.sequences)) >= 1 << 30 {
        return None;
    }
    let element_bytes = if job.format == CacheFormat::Plain { 2 } else { 1 };
    let key_values = job.head_size + if tiling.is_latent() { 0 } else { job.value_size };
    let early_keys = (EARLY_BYTES / (key_values * element_bytes)).min(MOST_EARLY_KEYS);
    // Widening sets the latent kernel's pace, and asking early would only delay its start.
    let waits_for_memory =
        !tiling.is_latent() || tiling.has_few_rows() || job.format == CacheFormat::Plain;
    Some(Split {
        part_rows: part_rows as u32,
        team: team.into(),
        teams: (blocks / team).into(),
        most_tiles: most_tiles as u32,
        most_tiles_in_all: most_tiles_in_all as u32,
        overhead: overhead as u32,
        least_steps: least_steps as u32,
        tolerance: tolerance as u32,
        early_keys: if waits_for_memory { early_keys as u32 } else { 0 },
        ..Split::default()
    })
}

/// Lays the parts out, at the address that `allocate` gives for their size.
pub(super) fn place_parts(
    split: &mut Split,
    tiling: &AttentionTiling,
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<()> {
    let slots = u64::from(split.teams.value * split.team.value * BLOCK_SLOTS);
    let floats = |each: u32| slots * u64::from(split.part_rows * each) * size_of::<f32>() as u64;
    let [totals, notes, softmaxes] =
        [floats(tiling.value_size()), slots * PART_NOTE_BYTES, floats(2)];
    split.totals = allocate((totals + notes + softmaxes) as usize)?;
    split.notes = split.totals + totals;
    split.softmaxes = split.notes + notes;
    Ok(())
}
