//! The ways to divide a mixed-input product among blocks and warps.

use std::fmt;

/// Rows and columns of one matrix instruction.
pub(super) const SLAB_ROWS: u32 = 16;
pub(super) const STRIP_COLS: u32 = 8;
pub(super) const MOST_MMA_COLS: u32 = 32;
/// The producer warps of the wgmma kernel.
pub(super) const PRODUCER_WARPS: u32 = 4;

const MMA_PREFIX: &str = "mma_";
const WGMMA_PREFIX: &str = "wgmma_";

/// The planner's free choices. The rest of a plan follows from them and the problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MixedTiling {
    /// Chooses the wgmma kernel, whose warps divide the rows. In the `mma.sync` one they split K.
    pub uses_wgmma: bool,
    /// The weights of a tile.
    pub rows: u32,
    /// Its tokens.
    pub cols: u32,
    /// The consumer warps.
    pub warps: u32,
    /// The blocks of a cluster, which divide K.
    pub k_splits: u32,
    /// The depth of the pipeline.
    pub stages: u32,
}

impl MixedTiling {
    /// Whether a plan's name is that of such a tiling, and not of a tiled GEMM's.
    pub(crate) fn is_name(name: &str) -> bool {
        name.starts_with(MMA_PREFIX) || name.starts_with(WGMMA_PREFIX)
    }

    /// Every tiling of this width for the `mma.sync` kernel.
    pub(super) fn for_mma(cols: u32) -> impl Iterator<Item = Self> {
        let divisions =
            [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (4, 2), (8, 2), (4, 4), (8, 4), (4, 8)];
        divisions.into_iter().flat_map(move |(warps, k_splits)| {
            [16, 32, 48, 64].into_iter().flat_map(move |rows| {
                [2, 3].map(|stages| Self { uses_wgmma: false, rows, cols, warps, k_splits, stages })
            })
        })
    }

    /// Every tiling for the wgmma kernel.
    pub(super) fn for_wgmma() -> impl Iterator<Item = Self> {
        let shapes = [
            (128, 32, 4),
            (128, 64, 4),
            (128, 96, 4),
            (128, 128, 4),
            (128, 96, 8),
            (128, 128, 8),
            (256, 32, 8),
            (256, 64, 8),
            (256, 96, 8),
            (256, 128, 8),
        ];
        shapes.into_iter().flat_map(|(rows, cols, warps)| {
            [1, 2, 3, 4, 8].map(|k_splits| Self {
                uses_wgmma: true,
                rows,
                cols,
                warps,
                k_splits,
                stages: 3,
            })
        })
    }

    /// The weights and the tokens that one warp loads.
    pub(super) fn loaded_by_warp(&self) -> [u32; 2] {
        [self.rows, self.cols]
            .map(|size| if self.uses_wgmma { size / PRODUCER_WARPS } else { size })
    }

    /// The warps of a block.
    pub(super) fn all_warps(&self) -> u32 {
        if self.uses_wgmma { self.warps + PRODUCER_WARPS } else { self.warps }
    }

    /// The weights that one warp multiplies.
    pub(super) fn rows_of_warp(&self) -> u32 {
        if self.uses_wgmma { self.rows / self.warps } else { self.rows }
    }

    /// The 16 by 8 pieces of the tile that such a warp has sums of.
    pub(super) fn pieces_of_warp(&self) -> u32 {
        self.rows_of_warp() / SLAB_ROWS * (self.cols / STRIP_COLS)
    }

    /// The warps of a block that take different stages.
    pub(super) fn warps_along_k(&self) -> u32 {
        if self.uses_wgmma { 1 } else { self.warps }
    }

    /// Into how many shares K is cut.
    pub(super) fn k_shares(&self) -> u32 {
        self.k_splits * self.warps_along_k()
    }
}

impl fmt::Display for MixedTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { uses_wgmma, rows, cols, warps, k_splits, stages } = self;
        formatter.write_str(if *uses_wgmma { WGMMA_PREFIX } else { MMA_PREFIX })?;
        write!(formatter, "{rows}x{cols}_warps{warps}_stages{stages}")?;
        if *k_splits > 1 { write!(formatter, "_split{k_splits}") } else { Ok(()) }
    }
}
