//! Launches the indexer's logits, alone or in turns with the selection of their top k.

use super::job::{Logits, Scoring, Selection, Store, StoreKind};
use super::logits_kernel::{KeySource, LogitsKernel, LogitsProblem};
use super::restate::in_e4m3;
use super::top_k_kernel::{self, TopKKernel};
use super::{mxfp8, parameters};
use crate::cuda::driver::{Function, Launch};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::{Scratch, Scratches};
use crate::cuda::tensor_map::TensorMap;
use crate::jit::KernelSpec;
use crate::kernel::narrow::narrow;
use crate::kernel::plain_map::PlainMap;
use crate::kernel::repack::{self, repack};
use crate::kernel::strided::Strided;
use crate::kernel::{LINE_BYTES, tma};
use crate::page_table::Pages;
use crate::tensor::Matrices;
use crate::{DType, Result, Settings};

/// # Safety
/// The arguments must describe memory of the queue's device that outlasts the work.
pub(super) unsafe fn logits(
    queue: &Queue,
    settings: Settings,
    scoring: &Scoring,
    logits: &Logits,
) -> Result<()> {
    // SAFETY: passed on from the caller, and the copies are released in stream order.
    unsafe {
        let (scoring, _indices) = &with_i32_indices(queue, settings, scoring)?;
        let (scoring, _copies) = &in_e4m3(queue, settings, scoring)?;
        Scorer::new(queue, settings, scoring, logits.out.dtype)?.launch(scoring, logits)
    }
}

/// # Safety
/// The arguments must describe memory of the queue's device that outlasts the work.
pub(super) unsafe fn top_k(
    queue: &Queue,
    settings: Settings,
    scoring: &Scoring,
    selection: &Selection,
) -> Result<()> {
    // SAFETY: passed on from the caller.
    let (scoring, _indices) = &unsafe { with_i32_indices(queue, settings, scoring)? };
    // SAFETY: likewise.
    let (scoring, _copies) = &unsafe { in_e4m3(queue, settings, scoring)? };
    // SAFETY: likewise, and the copies are released in stream order.
    let scorer = unsafe { Scorer::new(queue, settings, scoring, DType::F32)? };
    let function = queue.gpu.function(&TopKKernel { store: scoring.store.kind() })?;
    let cols = scoring.scratch_cols();
    let scratch = Scratch::new(queue, selection.chunk_rows * cols * size_of::<f32>())?;
    let out = Matrices::rows(scratch.address(), DType::F32, cols);
    for (first_row, chunk) in scoring.chunks(selection.chunk_rows) {
        // No row has more keys than are wanted, so none needs its logits.
        if scoring.ranges.longest > selection.k {
            // SAFETY: the chunk is part of the scoring, and the scratch holds its logits.
            unsafe {
                scorer.launch(&chunk, &Logits { out, cols, is_relative: true, fills: false })?
            };
        }
        let address = selection.out.address_of(0, first_row, 0);
        let parameters = parameters::top_k::Parameters {
            ranges: (&chunk).into(),
            pages: chunk.store.into(),
            logits: out.into(),
            out: Strided { address, ..selection.out.into() },
            k: selection.k as u32,
            is_physical: selection.is_physical.into(),
        };
        let launch = Launch::new(chunk.rows() as u32, top_k_kernel::THREADS, settings);
        // SAFETY: the views are validated, and the scratch holds a chunk and outlives the kernel.
        unsafe { queue.launch(function, &launch, &parameters)? };
    }
    Ok(())
}

/// The same scoring with indices as the kernels read them, and the memory of those that were copied.
///
/// # Safety
/// As for [`logits`].
unsafe fn with_i32_indices<'q>(
    queue: &'q Queue,
    settings: Settings,
    scoring: &Scoring,
) -> Result<(Scoring, Scratches<'q, 2>)> {
    let (mut scoring, mut copies) = (*scoring, Scratches::new(queue));
    let Scoring { sequences, steps, ranges, store, .. } = &mut scoring;
    // SAFETY: passed on from the caller.
    let mut narrow = |indices: &mut Matrices, shape| unsafe {
        narrow(queue, settings, indices, shape, |bytes| copies.allocate(bytes))
    };
    match store {
        Store::Matrix { bounds, .. } => {
            bounds.iter_mut().try_for_each(|side| narrow(side, [1, *steps]))?
        }
        Store::Pages { pages: Pages { table, listed, offsets: Some(_), .. }, .. } => {
            narrow(table, [1, *listed])?;
        }
        Store::Pages { pages: Pages { table, listed, lengths, .. }, .. } => {
            narrow(table, [*sequences, *listed])?;
            let rows = if ranges.shortfall.is_some() { 1 } else { *steps };
            lengths.iter_mut().try_for_each(|lengths| narrow(lengths, [rows, *sequences]))?;
        }
    }
    Ok((scoring, copies))
}

/// A map of the kind that the kernel reads, for boxes of `lines` lines.
fn map(
    queue: &Queue,
    kernel: &LogitsKernel,
    stack: &Matrices,
    shape @ [_, rows, cols]: [usize; 3],
    lines: u32,
) -> Result<TensorMap> {
    match kernel.is_portable() {
        true => Ok(PlainMap::encode(stack, rows, cols)),
        false => tma::encode(queue, stack, shape, lines, LINE_BYTES),
    }
}

/// The kernel for the inputs' format.
#[allow(clippy::large_enum_variant)]
enum Scorer<'q> {
    RowScaled(RowScaledScorer<'q>),
    Mxfp8 { queue: &'q Queue, settings: Settings, sms: u32 },
}

impl<'q> Scorer<'q> {
    /// # Safety
    /// As for [`logits`].
    unsafe fn new(
        queue: &'q Queue,
        settings: Settings,
        scoring: &Scoring,
        output: DType,
    ) -> Result<Self> {
        if scoring.q_scales.is_some() {
            let sms = queue.resources(&settings)?.sms;
            return Ok(Self::Mxfp8 { queue, settings, sms });
        }
        // SAFETY: passed on from the caller.
        unsafe { RowScaledScorer::new(queue, settings, scoring, output) }.map(Self::RowScaled)
    }

    /// Scores some of the rows that this was made for.
    ///
    /// # Safety
    /// As for [`logits`].
    unsafe fn launch(&self, scoring: &Scoring, logits: &Logits) -> Result<()> {
        // SAFETY: passed on from the caller, and the kernels clamp their indices.
        unsafe {
            match self {
                Self::RowScaled(scorer) => scorer.launch(scoring, logits),
                Self::Mxfp8 { queue, settings, sms } => {
                    mxfp8::plan(scoring, logits, *sms, *settings).enqueue(queue)
                }
            }
        }
    }
}

/// The logits kernel for keys with one scale each, bound to the keys.
struct RowScaledScorer<'q> {
    queue: &'q Queue,
    settings: Settings,
    kernel: LogitsKernel,
    function: Function,
    blocks: u32,
    key_map: TensorMap,
    _repacked: Scratches<'q, 1>,
}

impl<'q> RowScaledScorer<'q> {
    /// # Safety
    /// As for [`logits`].
    unsafe fn new(
        queue: &'q Queue,
        settings: Settings,
        scoring: &Scoring,
        output: DType,
    ) -> Result<Self> {
        let &Scoring { heads, head_size, .. } = scoring;
        let (mut keys, shape, source) = match scoring.store {
            Store::Matrix { values, .. } => {
                (values, [1, scoring.ranges.keys, head_size], KeySource::Matrix)
            }
            Store::Pages { address, step_bytes, pages: Pages { size, count, .. } } => {
                let pages = Matrices {
                    address,
                    dtype: DType::E4M3,
                    batch_stride: step_bytes,
                    row_stride: head_size,
                    col_stride: 1,
                };
                let has_map =
                    tma::is_addressable(&pages, size, head_size) && (count <= 1 || step_bytes > 0);
                let source = if has_map { KeySource::for_pages(size) } else { KeySource::Words };
                (pages, [count, size, head_size], source)
            }
        };
        let is_fixed = source != KeySource::Matrix && scoring.ids.is_none();
        let steps = is_fixed.then_some(scoring.steps);
        let resources = queue.resources(&settings)?;
        let is_csr = scoring.store.kind() == StoreKind::Csr;
        let problem =
            LogitsProblem { heads, head_size, steps, source, is_csr, output, path: resources.path };
        let kernel = LogitsKernel::new(&problem, resources.shared_bytes);
        let function = queue.gpu.function(&kernel)?;

        let (mut key_map, mut _repacked) = (TensorMap::default(), Scratches::new(queue));
        if scoring.ranges.longest > 0 && source != KeySource::Words {
            if !tma::is_addressable(&keys, shape[1], head_size) {
                // SAFETY: passed on from the caller.
                keys = unsafe {
                    repack(queue, settings, keys, shape, |bytes| _repacked.allocate(bytes))?
                };
            }
            key_map = map(queue, &kernel, &keys, shape, kernel.box_keys())?;
        }
        Ok(Self { queue, settings, kernel, function, blocks: resources.sms, key_map, _repacked })
    }

    /// # Safety
    /// As for [`logits`].
    unsafe fn launch(&self, scoring: &Scoring, logits: &Logits) -> Result<()> {
        let &Self { queue, kernel, .. } = self;
        let mut copy = Scratches::<1>::new(queue);
        // SAFETY: passed on from the caller.
        let q = unsafe { self.queries(scoring, |bytes| copy.allocate(bytes))? };
        let shape = [scoring.rows(), scoring.heads, scoring.head_size];
        let tiles_per_sequence = (scoring.steps as u32).div_ceil(kernel.tile_rows());
        let has_keys = scoring.ranges.longest > 0;
        let parameters = parameters::logits::Parameters {
            query_map: map(queue, &kernel, &q, shape, kernel.padded_heads())?,
            key_map: self.key_map,
            block_fraction: u64::MAX / u64::from(self.blocks),
            tiles: if has_keys { scoring.sequences as u32 * tiles_per_sequence } else { 0 },
            tiles_per_sequence,
            ranges: scoring.into(),
            pages: scoring.store.into(),
            ids: scoring.ids.map(Strided::from).unwrap_or_default(),
            scales: match scoring.store {
                Store::Matrix { scales, .. } => scales.into(),
                Store::Pages { .. } => Strided::default(),
            },
            weights: scoring.weights.into(),
            out: logits.out.into(),
            rows: scoring.rows() as u32,
            cols: logits.cols as i32,
            heads: scoring.heads as u32,
            query_step: u32::from(q.batch_stride != 0),
            is_relative: logits.is_relative.into(),
            fills: logits.fills.into(),
            keys_are_read_once: u32::from(tiles_per_sequence == 1),
        };
        let launch = Launch {
            shared_bytes: kernel.shared_bytes(),
            ..Launch::new(self.blocks, kernel.threads(), self.settings)
        };
        // SAFETY: the views are validated, the copies outlive the kernel, and it clamps its indices.
        unsafe { queue.launch(self.function, &launch, &parameters) }
    }

    /// The queries as one stack that TMA can address, copied if need be.
    ///
    /// # Safety
    /// As for [`logits`], also for the memory that `allocate` gives.
    unsafe fn queries(
        &self,
        scoring: &Scoring,
        allocate: impl FnOnce(usize) -> Result<u64>,
    ) -> Result<Matrices> {
        let &Self { queue, settings, .. } = self;
        let &Scoring { sequences, steps, heads, head_size, mut q, q_sequence_stride, .. } = scoring;
        if steps == 1 {
            q.batch_stride = q_sequence_stride;
        }
        if sequences == 1 || q_sequence_stride == steps * q.batch_stride {
            return match tma::is_addressable(&q, heads, head_size) {
                true => Ok(q),
                // SAFETY: passed on from the caller.
                false => unsafe {
                    repack(queue, settings, q, [scoring.rows(), heads, head_size], allocate)
                },
            };
        }
        // No one stride steps through all rows, so each step is copied by itself.
        let batch_stride = heads * head_size;
        let address = allocate(scoring.rows() * batch_stride)?;
        let whole = Matrices { batch_stride, ..Matrices::rows(address, q.dtype, head_size) };
        for step in 0..steps {
            let source = Matrices { batch_stride: q_sequence_stride, ..scoring.query(0, step) };
            let target = Matrices {
                address: whole.address_of(step, 0, 0),
                batch_stride: steps * batch_stride,
                ..whole
            };
            let copy = repack::plan(&source, &target, [sequences, heads, head_size], settings)?;
            // SAFETY: passed on from the caller.
            unsafe { copy.enqueue(queue)? };
        }
        Ok(whole)
    }
}
