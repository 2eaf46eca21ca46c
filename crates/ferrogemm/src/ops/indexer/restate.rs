//! The kernels that restate FP4 queries and keys in E4M3.

use super::job::{Scoring, Store, StoreKind};
use super::keys::SCALE_BYTES;
use super::parameters::{Pages, Ranges};
use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::format::MX_BLOCK;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::strided::Strided;
use crate::tensor::Matrices;
use crate::{DType, Error, Result, Settings};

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
pub(crate) struct RestateKernel {
    /// Values in each row.
    pub head_size: usize,
    /// Queries count as ranged.
    pub store: StoreKind,
}

impl RestateKernel {
    pub(crate) fn rows_of_block(&self) -> usize {
        THREADS as usize * MX_BLOCK / self.head_size
    }

    fn function(&self) -> &'static str {
        if self.store == StoreKind::Ranged { "restate_rows" } else { "restate_pages" }
    }
}

impl KernelSpec for RestateKernel {
    fn name(&self) -> String {
        let csr = if self.store == StoreKind::Csr { "_csr" } else { "" };
        format!("ferrogemm_indexer_{}{csr}_{}", self.function(), self.head_size)
    }

    fn source(&self) -> String {
        self.store
            .source()
            .declare::<Parameters>()
            .config("Config", &[], &[("HEAD_SIZE", &self.head_size), ("THREADS", &THREADS)], "")
            .include("indexer/restate")
            .finish(&self.name(), THREADS, BLOCKS_PER_SM, &format!("{}<Config>", self.function()))
    }
}

/// The same scoring on E4M3 inputs, and the memory of those that had to be made. It must have rows.
///
/// # Safety
/// The arguments must describe memory of the queue's device that outlasts the work.
pub(super) unsafe fn in_e4m3<'q>(
    queue: &'q Queue,
    settings: Settings,
    scoring: &Scoring,
) -> Result<(Scoring, Option<[Scratch<'q>; 2]>)> {
    let Some(q_scales) = scoring.q_scales.filter(|_| scoring.q.dtype == DType::E2M1x2) else {
        return Ok((*scoring, None));
    };
    let &Scoring { steps, heads, head_size, .. } = scoring;
    let restater = Restater { queue, settings, head_size };
    let (queries, q, weights) = restater.rows(Parameters {
        values: scoring.q.into(),
        sequence_bytes: scoring.q_sequence_stride as u64,
        scales: q_scales.into(),
        weights: scoring.weights.into(),
        rows: (scoring.rows() * heads) as u64,
        steps: steps as u32,
        heads: heads as u32,
        ..Default::default()
    })?;
    let (keys, store) = match scoring.store {
        Store::Matrix { values, scales, bounds } => {
            let (scratch, values, scales) = restater.rows(Parameters {
                values: values.into(),
                scales: scales.into(),
                weights: Strided::default(),
                rows: scoring.ranges.keys as u64,
                steps: 1,
                heads: scoring.ranges.keys as u32,
                ..Default::default()
            })?;
            (scratch, Store::Matrix { values, scales, bounds })
        }
        Store::Pages { pages, .. } => {
            let step_bytes = (pages.size * (head_size + SCALE_BYTES)).next_multiple_of(128);
            let scratch = restater.pages(scoring, pages.count, step_bytes)?;
            let address = scratch.address();
            (scratch, Store::Pages { address, step_bytes, pages })
        }
    };
    let scoring = Scoring {
        q: Matrices { batch_stride: heads * head_size, ..q },
        q_sequence_stride: steps * heads * head_size,
        q_scales: None,
        weights: Matrices { row_stride: heads, ..weights },
        store,
        ..*scoring
    };
    Ok((scoring, Some([queries, keys])))
}

/// Exists only within [`in_e4m3`], whose caller vouches for every access here.
#[derive(Clone, Copy)]
struct Restater<'q> {
    queue: &'q Queue,
    settings: Settings,
    head_size: usize,
}

impl<'q> Restater<'q> {
    /// Returns the values as one matrix, and the scales as one row.
    fn rows(self, parameters: Parameters) -> Result<(Scratch<'q>, Matrices, Matrices)> {
        let (rows, head_size) = (parameters.rows as usize, self.head_size);
        let scratch = Scratch::new(self.queue, rows.saturating_mul(head_size + SCALE_BYTES))?;
        let values = Matrices::rows(scratch.address(), DType::E4M3, head_size);
        let scales = Matrices::rows(values.address_of(0, rows, 0), DType::F32, 0);
        let kernel = RestateKernel { head_size, store: StoreKind::Ranged };
        let parameters =
            Parameters { target: values.address, target_scales: scales.address, ..parameters };
        self.launch(kernel, rows.div_ceil(kernel.rows_of_block()), &parameters)?;
        Ok((scratch, values, scales))
    }

    fn pages(self, scoring: &Scoring, count: usize, step_bytes: usize) -> Result<Scratch<'q>> {
        let scratch = Scratch::new(self.queue, count.saturating_mul(step_bytes))?;
        let kernel = RestateKernel { head_size: self.head_size, store: scoring.store.kind() };
        // Lengths differ, so several waves of blocks share the work more evenly than one.
        let room = 4 * (self.queue.gpu.spec().sm_count * BLOCKS_PER_SM) as usize;
        let parts = room
            .div_ceil(scoring.sequences)
            .min(scoring.ranges.longest.div_ceil(kernel.rows_of_block()));
        let parameters = Parameters {
            ranges: scoring.into(),
            pages: scoring.store.into(),
            target_step_bytes: step_bytes as u64,
            parts: parts as u32,
            target: scratch.address(),
            ..Default::default()
        };
        self.launch(kernel, scoring.sequences * parts, &parameters)?;
        Ok(scratch)
    }

    fn launch(self, kernel: RestateKernel, blocks: usize, parameters: &Parameters) -> Result<()> {
        let function = self.queue.gpu.function(&kernel)?;
        match i32::try_from(blocks) {
            Ok(0) => Ok(()),
            // SAFETY: the views are validated, the kernel clamps its indices, and scratch is
            // released in stream order.
            Ok(blocks) => unsafe {
                self.queue.launch(
                    function,
                    &Launch::new(blocks as u32, THREADS, self.settings),
                    parameters,
                )
            },
            Err(_) => Err(Error::Unsupported("too many FP4 queries to launch".into())),
        }
    }
}
