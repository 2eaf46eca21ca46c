//! The kernel that scores MXFP8 queries and keys.

use super::job::{Logits, Scoring, Store, StoreKind};
use super::keys::MAX_HEADS;
use super::parameters::{Pages, Ranges};
use crate::cuda::driver::Launch;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, VECTOR_BYTES, has_vectors};
use crate::{DType, Settings};

/// Also the keys that a block scores at a time. With more, a thread would spill on Blackwell.
const THREADS: u32 = 192;
const BLOCKS_PER_SM: u32 = 2;
/// Lengths differ, so several waves of blocks share the work more evenly than one.
const WAVES: u32 = 4;

kernel_struct! {
    pub(crate) struct Parameters {
        /// By step, head and value.
        q: Strided,
        sequence_bytes: u64,
        /// Words by sequence, step and head.
        q_scales: Strided,
        weights: Strided,
        /// Ranged keys, and one row of their words.
        keys: Strided,
        key_scales: Strided,
        pages: Pages,
        ranges: Ranges,
        out: Strided,
        heads: u32,
        cols: u32,
        /// Blocks for each query.
        parts: u32,
        is_relative: u32,
        fills: u32,
    }
}

/// A kernel of `indexer/mxfp8.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mxfp8Kernel {
    pub head_size: usize,
    pub store: StoreKind,
    /// Whether every head and key is contiguous and aligned to 16 bytes.
    pub has_vectors: bool,
    pub output: DType,
}

impl KernelSpec for Mxfp8Kernel {
    fn name(&self) -> String {
        let keys = self.store.name();
        let access = if self.has_vectors { "" } else { "_strided" };
        format!("ferrogemm_indexer_mxfp8_{keys}{access}_{}_{}", self.head_size, self.output)
    }

    fn source(&self) -> String {
        self.store
            .source()
            .declare::<Parameters>()
            .config(
                "Config",
                &[("Output", Some(self.output))],
                &[
                    ("HEAD_SIZE", &self.head_size),
                    ("MAX_HEADS", &MAX_HEADS),
                    ("THREADS", &THREADS),
                    ("IS_PAGED", &(self.store != StoreKind::Ranged)),
                    ("VECTORS", &self.has_vectors),
                ],
                "",
            )
            .include("indexer/mxfp8")
            .finish(&self.name(), THREADS, self.blocks_per_sm(), "mxfp8_logits<Config>")
    }
}

impl Mxfp8Kernel {
    /// Single bytes need more registers on their way in.
    fn blocks_per_sm(&self) -> u32 {
        if self.has_vectors { BLOCKS_PER_SM } else { 1 }
    }
}

/// The scoring must have rows, and the logits columns.
pub(super) fn plan(
    scoring: &Scoring,
    logits: &Logits,
    sms: u32,
    settings: Settings,
) -> KernelCall<Mxfp8Kernel, Parameters> {
    let &Scoring { head_size, q_sequence_stride, .. } = scoring;
    let is_aligned = |bytes: usize| bytes.is_multiple_of(VECTOR_BYTES);
    let (keys, key_scales, keys_have_vectors) = match scoring.store {
        Store::Matrix { values, scales, .. } => {
            (values.into(), scales.into(), has_vectors(&values, head_size, VECTOR_BYTES))
        }
        Store::Pages { address, step_bytes, .. } => {
            (Strided::default(), Strided::default(), is_aligned(address as usize | step_bytes))
        }
    };
    let kernel = Mxfp8Kernel {
        head_size,
        store: scoring.store.kind(),
        has_vectors: keys_have_vectors
            && has_vectors(&scoring.q, head_size, VECTOR_BYTES)
            && is_aligned(q_sequence_stride),
        output: logits.out.dtype,
    };
    let (rows, cols) = (scoring.rows() as u32, logits.cols as u32);
    let parts = (WAVES * BLOCKS_PER_SM * sms).div_ceil(rows).min(cols.div_ceil(THREADS));
    let parameters = Parameters {
        q: scoring.q.into(),
        sequence_bytes: q_sequence_stride as u64,
        q_scales: scoring.q_scales.map(Strided::from).unwrap_or_default(),
        weights: scoring.weights.into(),
        keys,
        key_scales,
        pages: scoring.store.into(),
        ranges: scoring.into(),
        out: logits.out.into(),
        heads: scoring.heads as u32,
        cols,
        parts,
        is_relative: logits.is_relative.into(),
        fills: logits.fills.into(),
    };
    KernelCall { kernel, launch: Launch::new(rows * parts, THREADS, settings), parameters }
}
