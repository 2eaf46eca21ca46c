//! A product without its addresses: all that planning depends on.

use super::tiling::Tiling;
use crate::ops::operand::values_per_element;
use crate::plan::path::KernelPath;
use crate::{DType, DeviceSpec, Error, Result, Settings};

/// Bytes along K in one pipeline stage.
pub(crate) const LINE_BYTES: u32 = 128;
pub(crate) const BARRIER_BYTES: u32 = 8;
/// A launch has fewer tiles than this.
pub(crate) const TILE_LIMIT: u32 = 1 << 28;
/// Shared memory that the system keeps for each resident block.
const RESERVED_BYTES: u32 = 1024;

/// One operand, as the kernel will find it after any repacking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Side {
    /// M or N.
    pub len: u32,
    pub is_k_major: bool,
    /// False for scales that 128 rows share, and where there are none.
    pub has_row_scales: bool,
    /// Whether the copy engine can store the output in lines that run along this side.
    pub has_output_lines: bool,
    pub microscales: Option<Microscales>,
}

/// An operand whose E8M0 scales the tensor cores apply. The problem's input is then `U8` if both
/// operands are FP4 that stays packed, and otherwise `E4M3`, for a byte to each value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Microscales {
    /// E4M3, E5M2, or `U8` for FP4.
    pub element: DType,
    /// The rows, and the values along K, that take the same scale.
    pub rows: u32,
    pub depth: u32,
}

/// What is added to the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Addend {
    None,
    Output,
    Other(DType),
}

/// What yields the tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Schedule {
    Dense,
    /// The problem's batch and M are guesses: how many groups have rows, and how many each.
    RowGroups,
    /// The problem's K is a guess: the mean of the groups'.
    KGroups,
}

impl Schedule {
    /// The part of a kernel's name that says what it computes.
    pub fn kind_of_kernel(self) -> &'static str {
        match self {
            Self::Dense => "gemm",
            Self::RowGroups => "grouped_gemm",
            Self::KGroups => "k_grouped_gemm",
        }
    }

    /// Its file under `kernels/schedule/`, and its template there.
    pub fn header_and_type(self) -> (&'static str, &'static str) {
        match self {
            Self::Dense => ("dense", "DenseSchedule"),
            Self::RowGroups => ("row_groups", "RowGroupSchedule"),
            Self::KGroups => ("k_groups", "KGroupSchedule"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub schedule: Schedule,
    pub batch: u32,
    pub a: Side,
    pub b: Side,
    pub k: u32,
    pub input: DType,
    pub output: DType,
    pub addend: Addend,
    pub bias: Option<DType>,
    /// B stacks gates and ups, and the output is their quantized SwiGLU, half as wide.
    pub is_gated: bool,
}

impl Problem {
    pub fn k_stages(&self) -> u32 {
        self.k
            .div_ceil(LINE_BYTES / self.input.size() as u32 * values_per_element(self.input) as u32)
    }

    pub fn is_microscaled(&self) -> bool {
        self.a.microscales.is_some()
    }

    pub fn is_scaled(&self) -> bool {
        self.input == DType::E4M3
    }

    /// The problem with the M that its longest groups are likely to reach.
    pub fn with_longest_group(mut self) -> Self {
        if self.schedule == Schedule::RowGroups {
            self.a.len += (self.a.len / 4).min(64) + 2 * self.a.len.isqrt().min(4);
        }
        self
    }

    /// Turns of work for a cluster each, unless they are too many for one launch.
    pub fn cluster_tiles(&self, tiling: &Tiling) -> Option<u32> {
        let ((a, b), (rows, cols)) = (self.sides(tiling.is_swapped), tiling.cluster_extent());
        let per_matrix = a.len.div_ceil(rows).checked_mul(b.len.div_ceil(cols))?;
        per_matrix.checked_mul(self.batch).filter(|&tiles| tiles < TILE_LIMIT)
    }

    /// The cluster tiles and the blocks of a launch, unless the resources rule it out.
    pub fn tiles_and_blocks(&self, tiling: &Tiling, resources: &Resources) -> Option<(u32, u32)> {
        let tiles = self.cluster_tiles(tiling)?;
        let room =
            resources.sms * resources.blocks_per_sm(tiling.blocks_per_sm()) / tiling.cluster.size();
        // A block's inbox for partial sums serves one tile.
        let needed = if tiling.cluster.k_splits() > 1 { tiles } else { 1 };
        if room < needed || (tiling.cluster.k_splits() > 1 && !resources.may_split_k) {
            return None;
        }
        // Groups may turn out to have many more tiles than expected.
        let clusters = if self.schedule == Schedule::RowGroups { room } else { tiles.min(room) };
        Some((tiles, clusters * tiling.cluster.size()))
    }

    /// The sides that become the tile's rows and columns.
    pub fn sides(&self, is_swapped: bool) -> (Side, Side) {
        if is_swapped { (self.b, self.a) } else { (self.a, self.b) }
    }
}

/// The share of a GPU that a call may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Resources {
    pub path: KernelPath,
    pub sms: u32,
    /// Whether the GPU has further multiprocessors, which must stay free.
    pub is_limited: bool,
    pub shared_bytes: u32,
    pub l2_bytes: u32,
    pub memory_gb_per_s: u32,
    /// Every other choice of the planner leaves the order of the sums alone.
    pub may_split_k: bool,
}

impl Resources {
    pub fn new(device: &DeviceSpec, settings: &Settings) -> Result<Self> {
        device.check_is_supported()?;
        if settings.sm_limit == Some(0) {
            return Err(Error::invalid("sm_limit", "at least 1", 0));
        }
        Ok(Self {
            path: KernelPath::of(device, settings),
            sms: device.sm_count.min(settings.sm_limit.unwrap_or(u32::MAX)),
            is_limited: settings.sm_limit.is_some_and(|limit| limit < device.sm_count),
            shared_bytes: device.shared_bytes_per_block,
            l2_bytes: device.l2_bytes,
            memory_gb_per_s: device.memory_gb_per_s,
            may_split_k: !settings.batch_invariant,
        })
    }

    /// How many blocks to launch for each multiprocessor, of which `fitting` would fit one. The
    /// hardware spreads blocks over all that it has, so under a limit each must count as a whole.
    pub fn blocks_per_sm(&self, fitting: u32) -> u32 {
        if self.is_limited { 1 } else { fitting }
    }

    /// The shared memory of each of `blocks` blocks on one multiprocessor.
    pub fn shared_bytes_for_each(&self, blocks: u32) -> u32 {
        (self.shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES
    }
}
