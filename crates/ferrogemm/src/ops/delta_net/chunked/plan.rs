//! How the chunked kernels spread a call over the multiprocessors.

use super::kernel::{self, CHUNK, GROUP_ROWS, MOST_SORTED};
use crate::device::Resources;
use crate::ops::delta_net::job::Sizes;

/// What the launch for summaries costs, in the time of one chunk.
const CUT_OVERHEAD_CHUNKS: usize = 16;
/// From so many segments on, cutting one sequence gains more than preparing it beside its scan.
const SEGMENTS_THAT_BEAT_OVERLAP: usize = 4;
/// The first records take as long as the scan of about so many.
const LEAST_OVERLAPPED_CHUNKS: usize = 8;
/// Up to this mean length, blocks spend more time on states than on chunks.
const SHORT_CHUNKS: usize = 3;

/// Long sequences are cut into segments, which run side by side.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub segment_chunks: usize,
    /// Sequences of up to so many chunks stay whole.
    pub uncut_chunks: usize,
    /// The most segments that cut sequences can have.
    pub segments: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Plan {
    /// One launch for each pass. A block of the last has so many warpgroups of rows.
    InTurn { cut: Option<Cut>, groups: usize },
    /// One launch, in which so many blocks prepare.
    Overlapped { preparers: usize },
}

impl Plan {
    /// Tests may force `"cut"`, which cuts wherever it can.
    pub fn of(
        sizes: &Sizes,
        total_tokens: usize,
        resources: &Resources,
        forced: Option<&str>,
    ) -> Self {
        let (sms, chunks) = (resources.sms as usize, total_tokens.div_ceil(CHUNK));
        let (is_hopper, parts) = (kernel::is_hopper(resources), sizes.value_size / GROUP_ROWS);
        let side_by_side = sms / (sizes.value_heads * parts);
        // A segment first goes through the summaries of all before it, so they must stay few.
        let segment_chunks = chunks.div_ceil(side_by_side.max(1)).max((chunks / 2).isqrt());
        // A cut sequence is gone through twice, and by then the memory is the limit.
        let uncut_chunks = 5 * segment_chunks / 2 + CUT_OVERHEAD_CHUNKS;
        let must_cut = forced == Some("cut");
        let (segment_chunks, uncut_chunks) =
            if must_cut { (2, 2) } else { (segment_chunks, uncut_chunks) };
        let cuts = sizes.tokens.div_ceil(CHUNK) > uncut_chunks && sizes.sequences <= MOST_SORTED;
        let overlaps = is_hopper
            && !must_cut
            && sizes.sequences == 1
            && side_by_side >= 2
            && chunks >= LEAST_OVERLAPPED_CHUNKS
            && !(cuts && side_by_side >= SEGMENTS_THAT_BEAT_OVERLAP);
        if overlaps {
            return Self::Overlapped { preparers: sms - sizes.value_heads * parts };
        }
        let segments = chunks / segment_chunks + (chunks / uncut_chunks).min(sizes.sequences);
        let are_short = sizes.sequences > side_by_side && chunks <= SHORT_CHUNKS * sizes.sequences;
        Self::InTurn {
            cut: cuts.then_some(Cut { segment_chunks, uncut_chunks, segments }),
            groups: if is_hopper && are_short { parts } else { 1 },
        }
    }
}
