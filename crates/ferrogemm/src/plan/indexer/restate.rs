//! The kernels that restate FP4 queries and keys in E4M3.

use super::parameters::{Pages, Ranges};
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::scales::MX_BLOCK;
use crate::plan::source::Source;
use crate::plan::strided::Strided;

pub(crate) const THREADS: u32 = 256;
pub(crate) const BLOCKS_PER_SM: u32 = 6;

kernel_struct! {
    /// Each kernel reads one of the two groups of fields, and `target`.
    pub(crate) struct Parameters {
        /// By step, head and byte. Ranged keys count as the heads of one query.
        values: Strided,
        sequence_bytes: u64,
        /// Words by sequence, step and head.
        scales: Strided,
        /// At address zero for keys.
        weights: Strided,
        target_scales: u64,
        rows: u64,
        steps: u32,
        heads: u32,

        ranges: Ranges,
        pages: Pages,
        target_step_bytes: u64,
        /// Blocks for each sequence.
        parts: u32,

        target: u64,
    }
}

/// A kernel of `indexer/restate.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RestateKernel {
    /// Values in each row.
    pub head_size: usize,
    /// Whether it reads a cache of pages.
    pub is_paged: bool,
}

impl RestateKernel {
    pub(crate) fn rows_of_block(&self) -> usize {
        THREADS as usize * MX_BLOCK / self.head_size
    }

    fn function(&self) -> &'static str {
        if self.is_paged { "restate_pages" } else { "restate_rows" }
    }
}

impl KernelSpec for RestateKernel {
    fn name(&self) -> String {
        format!("ferrogemm_indexer_{}_{}", self.function(), self.head_size)
    }

    fn source(&self) -> String {
        Source::new()
            .declare::<Parameters>()
            .config("Config", &[], &[("HEAD_SIZE", &self.head_size), ("THREADS", &THREADS)], "")
            .include("indexer/restate")
            .finish(&self.name(), THREADS, BLOCKS_PER_SM, &format!("{}<Config>", self.function()))
    }
}
