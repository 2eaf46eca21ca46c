//! The ways to divide a product among blocks and warpgroups.

use std::fmt;

use crate::device::Resources;

/// Rows of one warpgroup's matrix instruction.
pub(crate) const SLAB_ROWS: u32 = 64;

/// What the blocks of a cluster do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cluster {
    /// No cluster.
    Single,
    /// Two tiles side by side load their common rows once.
    SharedRows,
    /// Two tiles one above the other load their common columns once.
    SharedCols,
    /// This many blocks divide the K of one tile.
    SplitK(u32),
}

impl Cluster {
    /// Blocks in the cluster.
    pub fn size(self) -> u32 {
        match self {
            Self::Single => 1,
            Self::SharedRows | Self::SharedCols => 2,
            Self::SplitK(blocks) => blocks,
        }
    }

    pub(crate) fn shares_an_operand(self) -> bool {
        matches!(self, Self::SharedRows | Self::SharedCols)
    }

    pub(crate) fn k_splits(self) -> u32 {
        if let Self::SplitK(blocks) = self { blocks } else { 1 }
    }
}

/// A cluster must lie within one group of about 16 multiprocessors, and a GPU's groups are uneven.
pub(crate) fn usable_sms(sms: u32, cluster_size: u32) -> u32 {
    if cluster_size <= 2 { sms } else { (sms * (16 / cluster_size) / 17).max(1) * cluster_size }
}

/// The planner's free choices. The rest of a plan follows from them and the problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Computes the transposed product, so that a short M lies along the tile's columns, which
    /// step by 8, instead of its rows, which step by 64.
    pub is_swapped: bool,
    /// Consumer warpgroups.
    pub warpgroups: u32,
    /// Slabs of 64 rows for each warpgroup.
    pub row_steps: u32,
    /// Columns of a tile.
    pub cols: u32,
    /// What a cluster shares.
    pub cluster: Cluster,
    /// Takes half of a multiprocessor, so that the next kernel can start up beside it.
    pub is_compact: bool,
    /// Stages a whole output tile at the cost of operand stages, which pays when K is short.
    pub stages_whole_output: bool,
    /// Cuts the tiles of a last wave that is at most half full along K (stream-K).
    pub splits_tail: bool,
    /// Takes two slices of four-bit rows in each stage, which halves what the stages themselves cost.
    pub is_deep: bool,
}

impl Tiling {
    /// Rows of a tile.
    pub fn rows(&self) -> u32 {
        self.warpgroups * self.row_steps * SLAB_ROWS
    }

    /// Rows and columns that one cluster covers.
    pub(crate) fn cluster_extent(&self) -> (u32, u32) {
        match self.cluster {
            Cluster::SharedRows => (self.rows(), 2 * self.cols),
            Cluster::SharedCols => (2 * self.rows(), self.cols),
            Cluster::Single | Cluster::SplitK(_) => (self.rows(), self.cols),
        }
    }

    /// The caller's rows among those.
    pub(crate) fn tokens_of_cluster(&self) -> u32 {
        let (rows, cols) = self.cluster_extent();
        if self.is_swapped { cols } else { rows }
    }

    /// The slices of K in a stage.
    pub(crate) fn slices(&self) -> u32 {
        1 + u32::from(self.is_deep)
    }

    pub(crate) fn blocks_per_sm(&self) -> u32 {
        if self.is_compact { 2 } else { 1 }
    }

    /// The clusters of one wave.
    pub(crate) fn resident_clusters(&self, resources: &Resources) -> u32 {
        resources.sms * resources.blocks_per_sm(self.blocks_per_sm()) / self.cluster.size()
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}", self.rows(), self.cols)?;
        match self.cluster {
            Cluster::Single => {}
            Cluster::SharedRows => formatter.write_str("_sharedrows")?,
            Cluster::SharedCols => formatter.write_str("_sharedcols")?,
            Cluster::SplitK(blocks) => write!(formatter, "_split{blocks}")?,
        }
        let flags = [
            (self.is_swapped, "_swapped"),
            (self.is_compact, "_compact"),
            (self.stages_whole_output, "_whole"),
            (self.is_deep, "_deep"),
            (self.splits_tail, "_tail"),
        ];
        flags
            .iter()
            .filter(|(is_set, _)| *is_set)
            .try_for_each(|(_, name)| formatter.write_str(name))
    }
}
