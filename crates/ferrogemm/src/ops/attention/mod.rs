//! Fused attention: the forward pass, without the matrix of scores.

mod cpu;
mod gpu;
mod job;
mod kernel;
mod parameters;
mod plan;
pub(crate) mod sample;

use job::{AttentionJob, Heads, Offsets};

use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::tensor::check;
use crate::{DType, Device, Error, Result, Settings, Stream, Tensor, TensorMut};

pub(crate) mod internals {
    pub use super::kernel::{AttentionKernel, AttentionTiling};
}

/// Which corner of the matrix of scores a causal mask's diagonal passes through. The two agree
/// when there are as many queries as keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Causal {
    /// The first query sees only the first key, as in torch.
    TopLeft,
    /// The last query sees every key, as when the earlier keys come from a cache.
    BottomRight,
}

/// `softmax(scale * query @ key.T) @ value` for each head, summed in FP32.
///
/// A query that sees no key gets zeros, and a log-sum-exp of -inf.
///
/// ```
/// use ferrogemm::{Attention, Causal, Stream, Tensor, TensorMut, f16};
///
/// // Two tokens with equal scores. The first sees only itself.
/// let (zeros, value) = ([f16::ZERO; 128], [[f16::ONE; 64], [f16::ZERO; 64]].concat());
/// let (zeros, value) = (Tensor::from_slice(&zeros, &[2, 64])?, Tensor::from_slice(&value, &[2, 64])?);
/// let mut out = [f16::ZERO; 128];
/// Attention::new(zeros, zeros, value)
///     .causal(Causal::TopLeft)
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[2, 64])?)?;
/// assert_eq!([out[0].to_f32(), out[64].to_f32()], [1.0, 0.5]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention<'a> {
    query: Tensor<'a>,
    key: Tensor<'a>,
    value: Tensor<'a>,
    scale: Option<f32>,
    causal: Option<Causal>,
    offsets: Option<[Tensor<'a>; 2]>,
    lse_base2: bool,
}

impl<'a> Attention<'a> {
    /// All three are `[batch, heads, length, head size]` in FP16 or BF16 with any strides, and may
    /// lack the leading axes. The head size is 64 or 128. `key` and `value` may have a batch of
    /// one, and fewer heads, each of which then serves an equal run of the query's.
    pub fn new(query: Tensor<'a>, key: Tensor<'a>, value: Tensor<'a>) -> Self {
        Self { query, key, value, scale: None, causal: None, offsets: None, lse_base2: false }
    }

    /// Multiplies the scores. By default it is one over the square root of the head size.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides later keys from each query.
    pub fn causal(self, alignment: Causal) -> Self {
        Self { causal: Some(alignment), ..self }
    }

    /// Takes sequences of any lengths, packed as `[tokens, heads, head size]`. Sequence `i` has the
    /// tokens from `offsets[i]` up to `offsets[i + 1]`, in `i32` or `i64`. The results of tokens
    /// outside every sequence are left alone. Offsets that decrease give unspecified values, but
    /// no offset reaches outside the tensors.
    pub fn ragged(self, query_offsets: Tensor<'a>, key_offsets: Tensor<'a>) -> Self {
        Self { offsets: Some([query_offsets, key_offsets]), ..self }
    }

    /// Whether the log-sum-exp is a logarithm to base 2 instead of e. Off by default.
    pub fn lse_base2(self, lse_base2: bool) -> Self {
        Self { lse_base2, ..self }
    }

    /// Writes `out`, which has the shape and type of the query.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// Also writes the log-sum-exp of each query's scaled scores. `lse` is FP32, in the shape of
    /// the query without its last axis.
    pub fn run_with_lse(
        &self,
        stream: &Stream,
        out: TensorMut<'_>,
        lse: TensorMut<'_>,
    ) -> Result<()> {
        self.dispatch(stream, [out, lse])
    }

    fn job(
        &self,
        out: &Tensor<'_>,
        lse: Option<&Tensor<'_>>,
        device: Device,
    ) -> Result<AttentionJob> {
        let Self { query, key, value, .. } = self;
        check::input("query", query, device, &[DType::F16, DType::BF16])?;
        check::input("key", key, device, &[query.dtype()])?;
        check::input("value", value, device, &[query.dtype()])?;
        let (rank, is_ragged) = (query.shape().len(), self.offsets.is_some());
        if is_ragged {
            check::sizes::<3>("query", query, "[tokens, heads, head size]")?;
        } else if !(2..=4).contains(&rank) {
            let expected = "shape [batch, heads, length, head size], or its last two or three axes";
            return Err(check::wrong_shape("query", expected, query));
        }
        let head_size = query.shape()[rank - 1];
        if key.shape().len() != rank || key.shape()[rank - 1] != head_size {
            let expected = format!("{rank} axes and a head size of {head_size}, as query has");
            return Err(check::wrong_shape("key", expected, key));
        }
        check::shape("value", value, key.shape())?;
        let heads_of = |tensor: &Tensor<'_>| Heads::of(tensor, rank - 1, is_ragged);
        let ([batch, heads, _], [key_batch, key_heads, _]) =
            (heads_of(query).shape, heads_of(key).shape);
        if key_batch != batch && key_batch != 1 {
            return Err(check::wrong_shape("key", format!("a batch of {batch} or 1"), key));
        }
        if !heads.is_multiple_of(key_heads) {
            let expected = format!("a number of heads that divides the query's {heads}");
            return Err(check::wrong_shape("key", expected, key));
        }
        if ![64, 128].contains(&head_size) {
            let message =
                format!("attention takes head sizes of 64 and 128; query has {head_size}");
            return Err(Error::Unsupported(message));
        }
        let scale = self.scale.unwrap_or((head_size as f32).sqrt().recip());
        if !scale.is_finite() {
            return Err(Error::invalid("scale", "a finite number", scale));
        }
        let offsets =
            self.offsets.as_ref().map(|offsets| check_offsets(offsets, device)).transpose()?;

        let others = [
            ("query", Some(query)),
            ("key", Some(key)),
            ("value", Some(value)),
            ("query_offsets", self.offsets.as_ref().map(|offsets| &offsets[0])),
            ("key_offsets", self.offsets.as_ref().map(|offsets| &offsets[1])),
        ];
        check::output("out", out, device, &[query.dtype()])?;
        check::shape("out", out, query.shape())?;
        check::disjoint("out", out, &others)?;
        if let Some(lse) = lse {
            check::output("lse", lse, device, &[DType::F32])?;
            check::shape("lse", lse, &query.shape()[..rank - 1])?;
            check::disjoint("lse", lse, &others)?;
            check::disjoint("lse", lse, &[("out", Some(out))])?;
        }
        let [query, key, value, out] = [query, key, value, out].map(heads_of);
        let (lse, causal, lse_base2) = (lse.map(heads_of), self.causal, self.lse_base2);
        Ok(AttentionJob {
            query,
            key,
            value,
            out,
            lse,
            head_size,
            scale,
            causal,
            offsets,
            lse_base2,
        })
    }
}

impl Operation<1> for Attention<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        Ok([Output::new(self.query.dtype(), self.query.shape())])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(out, None, device)
    }
}

/// With the log-sum-exp.
impl Operation<2> for Attention<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let [out] = Operation::<1>::outputs(self)?;
        let lse = Output::new(DType::F32, &out.shape[..out.shape.len().saturating_sub(1)]);
        Ok([out, lse])
    }

    fn validate(&self, [out, lse]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        self.job(out, Some(lse), device)
    }
}

impl Job for AttentionJob {
    fn is_empty(&self) -> bool {
        self.out.shape.contains(&0)
            || self.offsets.is_some_and(|[offsets, _]| offsets.sequences == 0)
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(&self.with_groups_as_rows()) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::run(queue, settings, &self.with_groups_as_rows()) }
    }
}

fn check_offsets([queries, keys]: &[Tensor<'_>; 2], device: Device) -> Result<[Offsets; 2]> {
    check::input("query_offsets", queries, device, check::INDICES)?;
    check::input("key_offsets", keys, device, check::INDICES)?;
    if !matches!(queries.shape(), &[entries] if entries > 0) {
        return Err(check::wrong_shape("query_offsets", "shape [sequences + 1]", queries));
    }
    check::shape("key_offsets", keys, queries.shape())?;
    Ok([queries, keys].map(Offsets::of))
}
