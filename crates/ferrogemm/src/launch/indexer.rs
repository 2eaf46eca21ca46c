//! Launches the indexer's logits, alone or in turns with the selection of their top k.

use super::repack::{interleave, repack};
use super::restate::in_e4m3;
use super::tma;
use crate::cuda::driver::{Function, Launch};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::cuda::tensor_map::TensorMap;
use crate::jit::KernelSpec;
use crate::ops::indexer::scoring::{Logits, Scoring, Selection, Store};
use crate::ops::matrices::Matrices;
use crate::plan::gemm::problem::{LINE_BYTES, Resources};
use crate::plan::indexer::logits::{KeySource, LogitsKernel, LogitsProblem};
use crate::plan::indexer::parameters;
use crate::plan::indexer::top_k::{self, TopKKernel};
use crate::plan::plain_map::PlainMap;
use crate::plan::strided::Strided;
use crate::{DType, Result, Settings};

pub(crate) fn logits(
    queue: &Queue,
    settings: Settings,
    scoring: &Scoring,
    logits: &Logits,
) -> Result<()> {
    let (scoring, _copies) = &in_e4m3(queue, settings, scoring)?;
    Scorer::new(queue, settings, scoring, logits.out.dtype)?.launch(scoring, logits)
}

pub(crate) fn top_k(
    queue: &Queue,
    settings: Settings,
    scoring: &Scoring,
    selection: &Selection,
) -> Result<()> {
    let (scoring, _copies) = &in_e4m3(queue, settings, scoring)?;
    let scorer = Scorer::new(queue, settings, scoring, DType::F32)?;
    let is_paged = matches!(scoring.store, Store::Pages { .. });
    let function = queue.gpu.function(&TopKKernel { is_paged })?;
    let cols = scoring.scratch_cols();
    let scratch = Scratch::new(queue, selection.chunk_rows * cols * size_of::<f32>())?;
    let out = Matrices {
        address: scratch.address(),
        dtype: DType::F32,
        batch_stride: 0,
        row_stride: cols,
        col_stride: 1,
    };
    for (first_row, chunk) in scoring.chunks(selection.chunk_rows) {
        // No row has more keys than are wanted, so none needs its logits.
        if scoring.ranges.longest > selection.k {
            scorer.launch(&chunk, &Logits { out, cols, is_relative: true, fills: false })?;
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
        let launch = Launch::new(chunk.rows() as u32, top_k::THREADS, settings);
        // SAFETY: the views are validated, and the scratch holds a chunk and outlives the kernel.
        unsafe { queue.launch(function, &launch, &parameters)? };
    }
    Ok(())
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

/// The logits kernel, bound to the keys.
struct Scorer<'q> {
    queue: &'q Queue,
    settings: Settings,
    kernel: LogitsKernel,
    function: Function,
    blocks: u32,
    key_map: TensorMap,
    _repacked: Option<Scratch<'q>>,
}

impl<'q> Scorer<'q> {
    fn new(queue: &'q Queue, settings: Settings, scoring: &Scoring, output: DType) -> Result<Self> {
        let &Scoring { heads, head_size, .. } = scoring;
        let (mut keys, shape, source) = match scoring.store {
            Store::Matrix { values, .. } => {
                (values, [1, scoring.ranges.keys, head_size], KeySource::Matrix)
            }
            Store::Pages { address, step_bytes, size, count, .. } => {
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
        let resources = Resources::new(queue.gpu.spec(), &settings)?;
        let problem =
            LogitsProblem { heads, head_size, steps, source, output, path: resources.path };
        let kernel = LogitsKernel::new(&problem, resources.shared_bytes);
        let function = queue.gpu.function(&kernel)?;

        let (mut key_map, mut _repacked) = (TensorMap::default(), None);
        if scoring.ranges.longest > 0 && source != KeySource::Words {
            if !tma::is_addressable(&keys, shape[1], head_size) {
                let (scratch, copy) = repack(queue, settings, keys, shape)?;
                (_repacked, keys) = (Some(scratch), copy);
            }
            key_map = map(queue, &kernel, &keys, shape, kernel.box_keys())?;
        }
        Ok(Self { queue, settings, kernel, function, blocks: resources.sms, key_map, _repacked })
    }

    /// Scores some of the rows that this was made for.
    fn launch(&self, scoring: &Scoring, logits: &Logits) -> Result<()> {
        let &Self { queue, kernel, .. } = self;
        let (_repacked, q) = self.queries(scoring)?;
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

    /// The queries as one stack that the copy engine can address, copied if need be.
    fn queries(&self, scoring: &Scoring) -> Result<(Option<Scratch<'q>>, Matrices)> {
        let &Scoring { sequences, steps, heads, head_size, mut q, q_sequence_stride, .. } = scoring;
        if steps == 1 {
            q.batch_stride = q_sequence_stride;
        }
        if sequences > 1 && q_sequence_stride != steps * q.batch_stride {
            let step =
                |step| Matrices { batch_stride: q_sequence_stride, ..scoring.query(0, step) };
            let shape = [sequences, heads, head_size];
            let (scratch, copy) = interleave(self.queue, self.settings, steps, step, shape)?;
            return Ok((Some(scratch), copy));
        }
        if tma::is_addressable(&q, heads, head_size) {
            return Ok((None, q));
        }
        let (scratch, copy) =
            repack(self.queue, self.settings, q, [scoring.rows(), heads, head_size])?;
        Ok((Some(scratch), copy))
    }
}
