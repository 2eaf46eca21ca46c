//! The options and the checks that all forms of attention share.

use super::Causal;
use super::job::{AttentionJob, Axes, CacheFormat, Heads, KeyIndex};
use crate::kernel::VECTOR_BYTES;
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result, Tensor};

pub(super) const HALVES: &[DType] = &[DType::F16, DType::BF16];
/// Of queries and keys, and of values.
pub(super) const HEAD_SIZES: [[usize; 2]; 5] =
    [[64, 64], [96, 96], [128, 128], [192, 128], [256, 256]];

/// From here on a cap changes no weight, and dividing by it would lose the scale.
const IDLE_CAP: f32 = 1e18;

/// The results, and perhaps the log-sum-exp.
pub(super) type Outputs<'t> = (&'t Tensor<'t>, Option<&'t Tensor<'t>>);
type Named<'t> = (&'static str, &'t Tensor<'t>);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options<'a> {
    pub scale: Option<f32>,
    /// Of the keys, and of the values.
    pub cache_scales: [Option<f32>; 2],
    pub causal: Option<Causal>,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub sinks: Option<Tensor<'a>>,
    pub query_offsets: Option<Tensor<'a>>,
    pub lse_base2: bool,
}

/// What one form has checked for itself.
pub(super) struct Inputs<'t> {
    pub query: &'t Tensor<'t>,
    /// Of the query and of the outputs.
    pub axes: Axes,
    pub key: Heads,
    pub value: Heads,
    pub rope: Option<[Heads; 2]>,
    /// Of a head of keys, and of values.
    pub sizes: [usize; 2],
    pub format: CacheFormat,
    pub sequences: usize,
    pub keys: KeyIndex,
    /// Its other tensors, which no output may overlap.
    pub others: &'t [(&'static str, Option<&'t Tensor<'t>>)],
}

impl Options<'_> {
    /// How many sequences queries with this `batch` belong to.
    pub fn sequences(&self, batch: usize, device: Device) -> Result<usize> {
        let Some(offsets) = &self.query_offsets else { return Ok(batch) };
        check::input("query_offsets", offsets, device, check::INDICES)?;
        match *offsets.shape() {
            [entries] if entries > 0 => Ok(entries - 1),
            _ => Err(check::wrong_shape("query_offsets", "shape [sequences + 1]", offsets)),
        }
    }

    /// The axes of queries over a cache.
    pub fn cached_axes(&self, query: &Tensor<'_>) -> Result<Axes> {
        let expected = match (query.shape().len(), self.query_offsets) {
            (3, Some(_)) => return Ok(Axes::RowsFirst(2)),
            (3, None) => return Ok(Axes::OneRow),
            (4, None) => return Ok(Axes::RowsFirst(3)),
            (_, Some(_)) => "shape [tokens, heads, head size]",
            (_, None) => "shape [batch, heads, head size] or [batch, tokens, heads, head size]",
        };
        Err(check::wrong_shape("query", expected, query))
    }

    pub fn job(
        &self,
        inputs: Inputs<'_>,
        (out, lse): Outputs<'_>,
        device: Device,
    ) -> Result<AttentionJob> {
        let Inputs { query, axes, key, value, rope, format, sequences, keys, .. } = inputs;
        let [head_size, value_size] = inputs.sizes;
        let finite = |name, number: f32| match number.is_finite() {
            true => Ok(number),
            false => Err(Error::invalid(name, "a finite number", number)),
        };
        let scale = finite("scale", self.scale.unwrap_or((head_size as f32).sqrt().recip()))?;
        let [key_scale, value_scale] = self.cache_scales.map(|scale| scale.unwrap_or(1.0));
        let is_latent = rope.is_some();
        let scale = finite(if is_latent { "cache_scale" } else { "key_scale" }, scale * key_scale)?;
        let value_scale = finite("value_scale", value_scale)?;
        if let Some(cap) = self.soft_cap.filter(|cap| !(cap.is_normal() && *cap > 0.0)) {
            return Err(Error::invalid("soft_cap", "a positive, finite number", cap));
        }
        match self.window {
            Some(0) => return Err(Error::invalid("window", "at least 1", 0)),
            Some(_) if self.causal.is_none() => {
                return Err(Error::unsupported("window", "one with a causal mask", "a window"));
            }
            _ => {}
        }
        let queries = Heads::of(query, axes);
        if let Some(sinks) = &self.sinks {
            check::input("sinks", sinks, device, &[DType::F32, query.dtype()])?;
            check::shape("sinks", sinks, &[queries.shape[1]])?;
        }

        let own = [
            ("query", Some(query)),
            ("query_offsets", self.query_offsets.as_ref()),
            ("sinks", self.sinks.as_ref()),
        ];
        let rows = &query.shape()[..query.shape().len() - 1];
        check::output("out", out, device, &[query.dtype()])?;
        if out.shape().split_last() != Some((&value_size, rows)) {
            check::shape("out", out, &[rows, &[value_size]].concat())?;
        }
        if let Some(lse) = lse {
            check::output("lse", lse, device, &[DType::F32])?;
            check::shape("lse", lse, rows)?;
            check::disjoint("lse", lse, &[("out", Some(out))])?;
        }
        for (name, output) in [("out", Some(out)), ("lse", lse)] {
            let Some(output) = output else { continue };
            check::disjoint(name, output, &own)?;
            check::disjoint(name, output, inputs.others)?;
        }
        Ok(AttentionJob {
            query: queries,
            key,
            value,
            rope,
            out: Heads::of(out, axes),
            lse: lse.map(|lse| Heads::of(lse, axes)),
            head_size,
            value_size,
            format,
            sequences,
            query_offsets: self.query_offsets.as_ref().map(Matrices::of),
            keys,
            scale,
            value_scale,
            causal: self.causal,
            window: self.window.map(|window| window.min(check::MAX_AXIS)),
            soft_cap: self.soft_cap.filter(|&cap| cap < IDLE_CAP),
            sinks: self.sinks.as_ref().map(Matrices::of),
            lse_base2: self.lse_base2,
        })
    }
}

pub(super) fn last_size(tensor: &Tensor<'_>) -> usize {
    tensor.shape().last().copied().unwrap_or(0)
}

/// Keys have `rank` axes and the query's head size, and values differ from them in that size at most.
pub(super) fn check_keys(
    query: &Tensor<'_>,
    rank: usize,
    [(key_name, key), (value_name, value)]: [Named<'_>; 2],
) -> Result<()> {
    let head_size = last_size(query);
    if key.shape().len() != rank || last_size(key) != head_size {
        let expected = format!("{rank} axes, and the query's head size of {head_size}");
        return Err(check::wrong_shape(key_name, expected, key));
    }
    let listed = HEAD_SIZES.iter().find(|sizes| sizes[0] == head_size);
    let value_size = listed.map_or(last_size(value), |sizes| sizes[1]);
    let rows = &key.shape()[..rank - 1];
    // Equal sizes are sound, even where they have no kernel.
    match value.shape().split_last() {
        Some((size, found)) if found == rows && [value_size, head_size].contains(size) => Ok(()),
        _ => check::shape(value_name, value, &[rows, &[value_size]].concat()),
    }
}

/// The keys' heads divide the query's, and a kernel takes their size.
pub(super) fn check_heads(
    query: &Tensor<'_>,
    heads: usize,
    key_heads: usize,
    [(key_name, key), (_, value)]: [Named<'_>; 2],
) -> Result<()> {
    if !heads.is_multiple_of(key_heads) {
        let expected = format!("a number of heads that divides the query's {heads}");
        return Err(check::wrong_shape(key_name, expected, key));
    }
    let sizes @ [head_size, value_size] = [query, value].map(last_size);
    if !HEAD_SIZES.contains(&sizes) {
        return Err(Error::Unsupported(format!(
            "attention takes head sizes of 64, 96, 128 and 256, or 192 with values of 128; \
             query has {head_size}, and the values {value_size}"
        )));
    }
    Ok(())
}

/// A cache has the query's type or E4M3, and is too large to copy for a kernel's sake.
pub(crate) fn check_cache(
    (name, cache): Named<'_>,
    query: &Tensor<'_>,
    device: Device,
) -> Result<CacheFormat> {
    let name = cache.name_or(name);
    if cache.dtype() == DType::E5M2 {
        return Err(Error::unsupported(name, "E4M3 and 16-bit caches", "type e5m2"));
    }
    check::input(name, cache, device, &[query.dtype(), DType::E4M3])?;
    check_vectors((name, cache))?;
    Ok(if cache.dtype() == DType::E4M3 { CacheFormat::Fp8 } else { CacheFormat::Plain })
}

/// Every row is a run of aligned 16-byte pieces. The CPU needs only contiguous rows.
pub(super) fn check_vectors((name, cache): Named<'_>) -> Result<()> {
    let Some((&col_stride, strides)) = cache.strides().split_last() else { return Ok(()) };
    let steps = cache.shape().iter().zip(strides).filter(|(size, _)| **size > 1);
    let bits = steps.fold(cache.address() as usize, |bits, (_, stride)| {
        bits | stride.wrapping_mul(cache.dtype().size())
    });
    let is_aligned = bits.is_multiple_of(VECTOR_BYTES) || cache.device() == Device::Cpu;
    if !(cache.layout().is_empty() || (col_stride == 1 && is_aligned)) {
        let found = format!("strides {:?} at address {:#x}", cache.strides(), cache.address());
        let expected = "contiguous rows, on a GPU each aligned to 16 bytes";
        return Err(Error::invalid(cache.name_or(name), expected, found));
    }
    Ok(())
}

/// For a builder with the fields `query` and `options`, and the methods `value_size` and `job`.
macro_rules! shared_methods {
    ($builder:ident) => {
        impl<'a> $builder<'a> {
            /// A sliding window: of the keys that the causal mask leaves a query, it sees only the
            /// last `keys`, its own included.
            pub fn window(self, keys: usize) -> Self {
                Self { options: Options { window: Some(keys), ..self.options }, ..self }
            }

            /// Replaces each scaled score `s` by `cap * tanh(s / cap)`.
            pub fn soft_cap(self, cap: f32) -> Self {
                Self { options: Options { soft_cap: Some(cap), ..self.options }, ..self }
            }

            /// One more score for each head, whose value is zero. It is neither scaled nor capped,
            /// and counts in the log-sum-exp. `sinks` is `[heads]`, in FP32 or the query's type.
            pub fn sinks(self, sinks: Tensor<'a>) -> Self {
                Self { options: Options { sinks: Some(sinks), ..self.options }, ..self }
            }

            /// Whether the log-sum-exp is a logarithm to base 2 instead of e. Off by default.
            pub fn lse_base2(self, lse_base2: bool) -> Self {
                Self { options: Options { lse_base2, ..self.options }, ..self }
            }

            /// Writes `out`, which has the type and shape of the query but the values' head size.
            pub fn run(
                &self,
                stream: &$crate::Stream,
                out: $crate::TensorMut<'_>,
            ) -> $crate::Result<()> {
                $crate::op::Operation::dispatch(self, stream, [out])
            }

            /// Also writes the log-sum-exp of each query's scaled scores. `lse` is FP32, in the
            /// shape of the query without its last axis.
            pub fn run_with_lse(
                &self,
                stream: &$crate::Stream,
                out: $crate::TensorMut<'_>,
                lse: $crate::TensorMut<'_>,
            ) -> $crate::Result<()> {
                $crate::op::Operation::dispatch(self, stream, [out, lse])
            }
        }

        impl $crate::op::Operation<1> for $builder<'_> {
            fn outputs(&self) -> Result<[$crate::op::Output; 1]> {
                $crate::op::Operation::<2>::outputs(self).map(|[out, _]| [out])
            }

            fn validate(
                &self,
                [out]: [&Tensor<'_>; 1],
                device: Device,
            ) -> Result<impl $crate::op::Job> {
                self.job((out, None), device)
            }
        }

        /// With the log-sum-exp.
        impl $crate::op::Operation<2> for $builder<'_> {
            fn outputs(&self) -> Result<[$crate::op::Output; 2]> {
                let rows = self.query.shape().split_last().map_or(&[][..], |(_, rows)| rows);
                let shape = [rows, &[self.value_size()]].concat();
                let out = $crate::op::Output { dtype: self.query.dtype(), shape };
                Ok([out, $crate::op::Output::new($crate::DType::F32, rows)])
            }

            fn validate(
                &self,
                [out, lse]: [&Tensor<'_>; 2],
                device: Device,
            ) -> Result<impl $crate::op::Job> {
                self.job((out, Some(lse)), device)
            }
        }
    };
}

pub(super) use shared_methods;
