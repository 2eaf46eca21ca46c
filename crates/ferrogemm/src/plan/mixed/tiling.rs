//! The ways to divide a mixed-format product among blocks and warps.

use std::fmt;

/// Rows and columns of one matrix instruction.
pub(super) const SLAB_ROWS: u32 = 16;
pub(super) const STRIP_COLS: u32 = 8;
pub(super) const MOST_COLS: u32 = 32;

/// The planner's free choices. The rest of a plan follows from them and the problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MixedTiling {
    /// The weights of a tile, in steps of 16.
    pub rows: u32,
    /// Its tokens, in steps of 8.
    pub cols: u32,
    /// The warps of a block, which divide K.
    pub warps: u32,
    /// The blocks of a cluster, which divide K too.
    pub k_splits: u32,
    /// The depth of each warp's pipeline.
    pub stages: u32,
}

impl MixedTiling {
    /// Every tiling of this width.
    pub(super) fn all(cols: u32) -> impl Iterator<Item = Self> {
        let divisions =
            [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (4, 2), (8, 2), (4, 4), (8, 4), (4, 8)];
        divisions.into_iter().flat_map(move |(warps, k_splits)| {
            [16, 32, 48, 64].into_iter().flat_map(move |rows| {
                [2, 3].map(|stages| Self { rows, cols, warps, k_splits, stages })
            })
        })
    }

    /// The 16 by 8 pieces of a tile.
    pub(super) fn pieces(&self) -> u32 {
        self.rows / SLAB_ROWS * (self.cols / STRIP_COLS)
    }
}

impl fmt::Display for MixedTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, cols, warps, k_splits, stages } = self;
        write!(formatter, "{rows}x{cols}_warps{warps}_stages{stages}")?;
        if *k_splits > 1 { write!(formatter, "_split{k_splits}") } else { Ok(()) }
    }
}
