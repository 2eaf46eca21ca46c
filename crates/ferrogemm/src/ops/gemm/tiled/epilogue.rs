//! How a finished tile leaves the registers, on the paths that have TMA.

use super::problem::{Addend, Problem, Schedule, WeightConversion};
use super::tiling::{Cluster, Tiling};
use crate::DType;

/// Rows that one warp holds of a slab.
pub(crate) const WARP_ROWS: u32 = 16;
const TURNED_COLS: u32 = 16;
/// Two of the widest chunks: one is filled while the other drains.
const SMALL_STAGING_BYTES: u32 = 2 * WARP_ROWS * 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Epilogue {
    /// Through shared memory, in boxes of 16 rows of this many bytes.
    Staged {
        row_bytes: u32,
        adds_to_output: bool,
    },
    Direct,
    /// Turned in shared memory, 16 columns at a time, for an output whose lines run down the tile.
    Transposed,
    SplitK,
    Gated,
}

impl Epilogue {
    /// The one for a tiling, unless that does not suit the problem.
    pub fn new(problem: &Problem, tiling: &Tiling) -> Option<Self> {
        let (a, b) = problem.sides(tiling.is_swapped);
        let line_bytes = tiling.cols * problem.output.size() as u32;
        let adds_to_output = problem.addend == Addend::Output && problem.output == DType::F32;
        let epilogue = match tiling.cluster {
            _ if problem.is_gated => holds_gates_and_ups(tiling).then_some(Self::Gated)?,
            Cluster::SplitK(_) if tiling.row_steps > 1 || problem.schedule != Schedule::Dense => {
                return None;
            }
            Cluster::SplitK(_) => Self::SplitK,
            _ if b.has_output_lines && line_bytes.is_multiple_of(32) => {
                // Narrower boxes leave room for a fourth stage of restated weights.
                let restates = problem.conversion(tiling) == Some(WeightConversion::Restated);
                let widest = if restates { 64 } else { 128 };
                Self::Staged { row_bytes: common_power_of_two(line_bytes, widest), adds_to_output }
            }
            _ if problem.has_four_bit_weights()
                && tiling.is_swapped
                && a.has_output_lines
                && problem.output.size() == 2
                && tiling.cols.is_multiple_of(TURNED_COLS) =>
            {
                Self::Transposed
            }
            _ => Self::Direct,
        };
        let can_stage_more = matches!(epilogue, Self::Staged { .. })
            && output_bytes_per_warp(tiling, problem.output) > SMALL_STAGING_BYTES;
        (can_stage_more || !tiling.stages_whole_output).then_some(epilogue)
    }

    /// The type of the C that the warps read themselves.
    pub fn addend(self, problem: &Problem) -> Option<DType> {
        match problem.addend {
            Addend::Output if !self.adds_to_output() => Some(problem.output),
            Addend::Other(dtype) => Some(dtype),
            Addend::None | Addend::Output => None,
        }
    }

    pub fn adds_to_output(self) -> bool {
        matches!(self, Self::Staged { adds_to_output: true, .. })
    }

    /// The width of TMA's boxes, or zero if it has no part.
    pub fn chunk_row_bytes(self) -> u32 {
        if let Self::Staged { row_bytes, .. } = self { row_bytes } else { 0 }
    }

    pub fn shared_bytes_per_warp(self, tiling: &Tiling, output: DType) -> u32 {
        match self {
            Self::Direct | Self::Gated => 0,
            Self::Transposed => TURNED_COLS * WARP_ROWS * output.size() as u32,
            Self::Staged { .. } if tiling.stages_whole_output => {
                output_bytes_per_warp(tiling, output)
            }
            Self::Staged { .. } => output_bytes_per_warp(tiling, output).min(SMALL_STAGING_BYTES),
            Self::SplitK => {
                (tiling.cols / 8).next_multiple_of(tiling.cluster.size()) * WARP_ROWS * 8 * 4
            }
        }
    }

    /// Its file under `kernels/gemm/epilogue/`, and its template there.
    pub fn header_and_type(self) -> (&'static str, &'static str) {
        match self {
            Self::Staged { .. } => ("staged", "StagedStore"),
            Self::Direct => ("direct", "DirectStore"),
            Self::Transposed => ("transposed", "TransposedStore"),
            Self::Gated => ("gated", "GatedStore"),
            Self::SplitK => ("split_k", "SplitKStore"),
        }
    }

    pub fn in_words(self) -> &'static str {
        match self {
            Self::Staged { adds_to_output: true, .. } => "added by TMA",
            Self::Staged { .. } => "stored by TMA",
            Self::Direct => "stored from registers",
            Self::Transposed => "transposed in shared memory, then stored",
            Self::Gated => "activated and quantized, then stored from registers",
            Self::SplitK => "summed across the cluster, then stored",
        }
    }
}

pub(crate) fn output_bytes_per_warp(tiling: &Tiling, output: DType) -> u32 {
    tiling.row_steps * WARP_ROWS * tiling.cols * output.size() as u32
}

/// Whether a warp ends up with a whole block of scales' worth of gates, and their ups.
fn holds_gates_and_ups(tiling: &Tiling) -> bool {
    tiling.cols == 256 && !tiling.is_swapped && tiling.cluster.k_splits() == 1
}

/// The largest power of two that divides both.
pub(crate) fn common_power_of_two(first: u32, second: u32) -> u32 {
    1 << (first | second).trailing_zeros()
}
