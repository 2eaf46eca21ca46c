//! The indexer of sparse attention: a score for every key that a query sees, and the best of them.

mod cpu;
mod gpu;
mod job;
pub(crate) mod keys;
mod logits_kernel;
mod mxfp8;
mod parameters;
mod restate;
pub(crate) mod sample;
mod top_k_kernel;

use job::{Logits, Scoring, Selection, Store};
pub use keys::IndexerKeys;

use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::page_table::Pages;
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Operand, Result, Settings, Stream, Tensor, TensorMut};

pub(crate) mod internals {
    pub use super::logits_kernel::{KeySource, LogitsKernel, LogitsProblem};
    pub use super::sample::IndexerLayer;
}

/// For each query and each key that it sees: `scale * sum over heads of weight * relu(q . key)`.
///
/// ```
/// use ferrogemm::{E4M3, IndexerKeys, IndexerLogits, Stream, Tensor, TensorMut};
///
/// // One query with two heads, which sees the last two of three keys.
/// let (q, values) = ([E4M3::from_f32(1.0); 2 * 32], [E4M3::from_f32(1.0); 3 * 32]);
/// let keys = IndexerKeys::ranged(
///     Tensor::from_slice(&values, &[3, 32])?,
///     Tensor::from_slice(&[1.0_f32, 2.0, 4.0], &[3])?,
///     Tensor::from_slice(&[1], &[1])?,
///     Tensor::from_slice(&[3], &[1])?,
/// );
/// let weights = Tensor::from_slice(&[0.25_f32, 0.5], &[1, 2])?;
/// let mut logits = [0.0_f32; 3];
/// IndexerLogits::new(Tensor::from_slice(&q, &[1, 2, 32])?, weights, keys)
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut logits, &[1, 3])?)?;
/// assert_eq!(logits, [f32::NEG_INFINITY, 48.0, 96.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct IndexerLogits<'a> {
    q: Operand<'a>,
    weights: Tensor<'a>,
    keys: IndexerKeys<'a>,
    relative: bool,
    max_keys: Option<usize>,
    fill: bool,
}

impl<'a> IndexerLogits<'a> {
    /// `q` is E4M3 in the shape that `keys` names, with up to 128 heads of size 32, 64 or 128.
    /// `weights` is FP32, with a row for each query and a column for each head.
    ///
    /// For MXFP8 and FP4, `q` is [`Operand::scaled`] of E4M3 values, or of E2M1x2 or U8 pairs, and
    /// an `i32` of scales for each head.
    pub fn new(q: impl Into<Operand<'a>>, weights: Tensor<'a>, keys: IndexerKeys<'a>) -> Self {
        Self { q: q.into(), weights, keys, relative: false, max_keys: None, fill: true }
    }

    /// Whether column 0 is each row's first key, as it always is for paged keys. Off by default.
    pub fn relative(self, relative: bool) -> Self {
        Self { relative, ..self }
    }

    /// Makes the columns relative, and states how many there are.
    #[doc(hidden)]
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { relative: true, max_keys: Some(max_keys), ..self }
    }

    /// Whether to write -inf outside each row's range, or leave those elements alone. On by default.
    pub fn fill(self, fill: bool) -> Self {
        Self { fill, ..self }
    }

    /// Writes `out`, which has a row for each query, in FP32, BF16 or FP16 and any strides. It has
    /// a column for each ranged key. With relative columns it may have any number, and longer
    /// ranges are cut short.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }
}

impl Operation<1> for IndexerLogits<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let cols = self.max_keys.unwrap_or_else(|| self.keys.capacity());
        Ok([Output::new(DType::F32, &[rows(&self.weights), cols])])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let mut scoring = self.keys.validate(&self.q, &self.weights, out, device)?;
        check::output("out", out, device, check::FLOATS)?;
        let is_relative = self.relative || matches!(scoring.store, Store::Pages { .. });
        let [_, given] = check::sizes("out", out, "[queries, keys]")?;
        check_cols("max_keys", self.max_keys, given)?;
        let cols = if is_relative { given } else { scoring.ranges.keys };
        check::shape("out", out, &[scoring.rows(), cols])?;
        scoring.ranges.longest = scoring.ranges.keys.min(cols);
        let logits = Logits { out: Matrices::of(out), cols, is_relative, fills: self.fill };
        Ok(LogitsJob { scoring, logits })
    }
}

/// For each query, the `k` keys with the largest FP32 [`IndexerLogits`].
///
/// The choice is exact and repeatable: the earlier key wins a tie, and NaN counts as largest. A row
/// lists its keys in the order that they have in the sequence, then -1 if it sees fewer than `k`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct IndexerTopK<'a> {
    q: Operand<'a>,
    weights: Tensor<'a>,
    keys: IndexerKeys<'a>,
    k: Option<usize>,
    physical: bool,
    scratch_bytes: usize,
}

impl<'a> IndexerTopK<'a> {
    /// Takes what [`IndexerLogits::new`] takes.
    pub fn new(q: impl Into<Operand<'a>>, weights: Tensor<'a>, keys: IndexerKeys<'a>) -> Self {
        Self { q: q.into(), weights, keys, k: None, physical: false, scratch_bytes: 256 << 20 }
    }

    /// States how many columns the output has.
    #[doc(hidden)]
    pub fn k(self, k: usize) -> Self {
        Self { k: Some(k), ..self }
    }

    /// Whether to name a key by where it is stored: its row among ranged keys, or
    /// `page * page_size + offset`. By default it is named by its position in the query's range.
    pub fn physical(self, physical: bool) -> Self {
        Self { physical, ..self }
    }

    /// The most temporary memory for logits, 256 MiB by default. A row takes four bytes for each
    /// ranged key, or for each key that the page table can list for a sequence. One row,
    /// rounded up to 16 bytes, must fit.
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    /// Writes `out`, which is `[queries, k]` in `i32` and any strides.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }
}

impl Operation<1> for IndexerTopK<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        Ok([Output::new(DType::I32, &[rows(&self.weights), self.k.unwrap_or(0)])])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let scoring = self.keys.validate(&self.q, &self.weights, out, device)?;
        check::output("out", out, device, &[DType::I32])?;
        let [_, k] = check::sizes("out", out, "[queries, k]")?;
        check_cols("k", self.k, k)?;
        check::shape("out", out, &[scoring.rows(), k])?;
        if let Store::Pages { pages: Pages { size, count, .. }, .. } = scoring.store
            && self.physical
            && size * count > 1 << 31
        {
            let expected = "at most 2^31 keys, for physical indices";
            return Err(Error::invalid("cache", expected, size * count));
        }
        let row_bytes = scoring.scratch_cols() * size_of::<f32>();
        if self.scratch_bytes < row_bytes {
            let expected = format!("at least {row_bytes}, the logits of one row");
            return Err(Error::invalid("scratch_bytes", expected, self.scratch_bytes));
        }
        let fitting = self.scratch_bytes.checked_div(row_bytes).unwrap_or(usize::MAX);
        let selection = Selection {
            out: Matrices::of(out),
            k,
            is_physical: self.physical,
            chunk_rows: fitting.min(scoring.rows()),
        };
        Ok(TopKJob { scoring, selection })
    }
}

/// The rows that the weights imply.
fn rows(weights: &Tensor<'_>) -> usize {
    weights.shape().first().copied().unwrap_or(0)
}

/// An output has the columns that an option asks for, if one does.
fn check_cols(option: &'static str, asked: Option<usize>, cols: usize) -> Result<()> {
    match asked {
        Some(asked) if asked != cols => {
            Err(Error::invalid(option, format!("{cols}, the columns of out"), asked))
        }
        _ => Ok(()),
    }
}

struct LogitsJob {
    scoring: Scoring,
    logits: Logits,
}

impl Job for LogitsJob {
    fn is_empty(&self) -> bool {
        self.scoring.rows() == 0 || self.logits.cols == 0
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::logits(&self.scoring, &self.logits) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::logits(queue, settings, &self.scoring, &self.logits) }
    }
}

struct TopKJob {
    scoring: Scoring,
    selection: Selection,
}

impl Job for TopKJob {
    fn is_empty(&self) -> bool {
        self.scoring.rows() == 0 || self.selection.k == 0
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::top_k(&self.scoring, &self.selection) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::top_k(queue, settings, &self.scoring, &self.selection) }
    }
}
