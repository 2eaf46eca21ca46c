//! Attention over plain tensors, dense or ragged.

use super::Causal;
use super::job::{AttentionJob, Axes, CacheFormat, Heads, KeyIndex};
use super::options::{self, Inputs, Options, shared_methods};
use crate::tensor::{Matrices, check};
use crate::{Device, Result, Tensor};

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
    key_offsets: Option<Tensor<'a>>,
    options: Options<'a>,
}

shared_methods!(Attention);

impl<'a> Attention<'a> {
    /// All three are `[batch, heads, length, head size]` in FP16 or BF16 with any strides, and may
    /// lack the leading axes. The head size is 64, 96, 128 or 256, or 192 with values of 128. `key`
    /// and `value` may have a batch of one, and fewer heads, each of which then serves an equal run
    /// of the query's.
    pub fn new(query: Tensor<'a>, key: Tensor<'a>, value: Tensor<'a>) -> Self {
        Self { query, key, value, key_offsets: None, options: Options::default() }
    }

    /// Multiplies the scores. By default it is one over the square root of the head size.
    pub fn scale(self, scale: f32) -> Self {
        Self { options: Options { scale: Some(scale), ..self.options }, ..self }
    }

    /// Hides later keys from each query.
    pub fn causal(self, alignment: Causal) -> Self {
        Self { options: Options { causal: Some(alignment), ..self.options }, ..self }
    }

    /// Takes sequences of any lengths, packed as `[tokens, heads, head size]`. Sequence `i` has the
    /// tokens from `offsets[i]` up to `offsets[i + 1]`, in `i32` or `i64`. The results of tokens
    /// outside every sequence are left alone. Offsets that decrease give unspecified values, but
    /// no offset reaches outside the tensors.
    pub fn ragged(self, query_offsets: Tensor<'a>, key_offsets: Tensor<'a>) -> Self {
        let options = Options { query_offsets: Some(query_offsets), ..self.options };
        Self { key_offsets: Some(key_offsets), options, ..self }
    }

    fn value_size(&self) -> usize {
        options::last_size(&self.value)
    }

    fn job(&self, outputs: options::Outputs<'_>, device: Device) -> Result<AttentionJob> {
        let Self { query, key, value, key_offsets, .. } = self;
        check::input("query", query, device, options::HALVES)?;
        check::input("key", key, device, &[query.dtype()])?;
        check::input("value", value, device, &[query.dtype()])?;
        let rank = query.shape().len();
        let axes = if key_offsets.is_some() {
            check::sizes::<3>("query", query, "[tokens, heads, head size]")?;
            Axes::RowsFirst(2)
        } else if (2..=4).contains(&rank) {
            Axes::HeadsFirst(rank - 1)
        } else {
            let expected = "shape [batch, heads, length, head size], or its last two or three axes";
            return Err(check::wrong_shape("query", expected, query));
        };
        options::check_keys(query, rank, [("key", key), ("value", value)])?;
        let ([batch, heads, _], keys) = (Heads::of(query, axes).shape, Heads::of(key, axes));
        if keys.shape[0] != batch && keys.shape[0] != 1 {
            return Err(check::wrong_shape("key", format!("a batch of {batch} or 1"), key));
        }
        options::check_heads(query, heads, keys.shape[1], [("key", key), ("value", value)])?;
        let sequences = self.options.sequences(batch, device)?;
        if let Some(offsets) = key_offsets {
            check::input("key_offsets", offsets, device, check::INDICES)?;
            check::shape("key_offsets", offsets, &[sequences + 1])?;
        }
        let inputs = Inputs {
            query,
            axes,
            key: keys,
            value: Heads::of(value, axes),
            rope: None,
            sizes: [options::last_size(query), self.value_size()],
            format: CacheFormat::Plain,
            sequences,
            keys: key_offsets.as_ref().map(Matrices::of).map_or(KeyIndex::Dense, KeyIndex::Ragged),
            others: &[
                ("key", Some(key)),
                ("value", Some(value)),
                ("key_offsets", key_offsets.as_ref()),
            ],
        };
        self.options.job(inputs, outputs, device)
    }
}
