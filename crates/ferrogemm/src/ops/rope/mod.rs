//! Rotary position embedding (RoPE), with the norms before it and the append to a cache after it.

mod cache;
mod cpu;
mod gpu;
mod job;
pub(crate) mod sample;

use cache::Append;
pub use cache::KvCache;
use job::{Norm, Part, RopeJob, Rotation, TokenHeads};

use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{Device, Error, Result, Stream, Tensor, TensorMut};

const WEIGHTS: [&str; 3] = ["query_weight", "key_weight", "value_weight"];

/// Turns pairs of values in each head of queries and keys by the angles of their token's position.
/// The same launch can take each head's RMSNorm first, and append to a [`KvCache`] afterwards.
///
/// The arithmetic is FP32, rounded once. A position outside the table turns its values into NaN.
///
/// ```
/// use ferrogemm::{Rope, Stream, Tensor, TensorMut};
///
/// // A row has cosines and then sines. Position 1 is a quarter turn.
/// let table = Tensor::from_slice(&[1.0_f32, 0.0, 0.0, 1.0], &[2, 2])?;
/// let x = Tensor::from_slice(&[3.0_f32, 4.0], &[1, 1, 2])?;
/// let (mut query, mut key) = ([0.0_f32; 2], [0.0_f32; 2]);
/// Rope::new(x, x, table, Tensor::from_slice(&[1], &[1])?).run(
///     &Stream::cpu(),
///     TensorMut::from_slice(&mut query, &[1, 1, 2])?,
///     TensorMut::from_slice(&mut key, &[1, 1, 2])?,
/// )?;
/// assert_eq!(query, [-4.0, 3.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rope<'a> {
    query: Tensor<'a>,
    key: Tensor<'a>,
    table: Tensor<'a>,
    positions: Tensor<'a>,
    interleaved: bool,
    rotates_last: bool,
    /// The weight and epsilon of the query, the key and the value.
    norms: [Option<(Tensor<'a>, f32)>; 3],
    norm_offset: f32,
}

impl<'a> Rope<'a> {
    /// `query` and `key` are `[tokens, heads, size]` or `[tokens, size]` in BF16, FP16 or FP32, and
    /// may differ in heads and size. `table` is `[positions, rotary size]` in any of those types: a
    /// row has its cosines and then its sines. `positions` is `[tokens]`, in `i32` or `i64`.
    pub fn new(
        query: Tensor<'a>,
        key: Tensor<'a>,
        table: Tensor<'a>,
        positions: Tensor<'a>,
    ) -> Self {
        let (interleaved, rotates_last) = (false, false);
        Self {
            query,
            key,
            table,
            positions,
            interleaved,
            rotates_last,
            norms: [None; 3],
            norm_offset: 0.0,
        }
    }

    /// Whether neighbours form the pairs, as in GPT-J. By default the two halves do, as in Llama.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// Whether the values that turn are a head's last, as in MLA. By default they are its first.
    pub fn rotate_last(self, rotates_last: bool) -> Self {
        Self { rotates_last, ..self }
    }

    /// Takes the [`RmsNorm`](crate::RmsNorm) of each query head first. `weight` is `[size]`.
    pub fn query_norm(self, weight: Tensor<'a>, eps: f32) -> Self {
        self.norm(0, weight, eps)
    }

    /// The same for each key head.
    pub fn key_norm(self, weight: Tensor<'a>, eps: f32) -> Self {
        self.norm(1, weight, eps)
    }

    /// The same for each value head that is appended, such as MLA's latent values.
    pub fn value_norm(self, weight: Tensor<'a>, eps: f32) -> Self {
        self.norm(2, weight, eps)
    }

    fn norm(mut self, part: usize, weight: Tensor<'a>, eps: f32) -> Self {
        self.norms[part] = Some((weight, eps));
        self
    }

    /// Is added to the weights of all norms in FP32. Gemma's is 1.
    pub fn norm_offset(self, norm_offset: f32) -> Self {
        Self { norm_offset, ..self }
    }

    /// Fills the outputs, which have the shapes and the type of their inputs.
    pub fn run(
        &self,
        stream: &Stream,
        query_out: TensorMut<'_>,
        key_out: TensorMut<'_>,
    ) -> Result<()> {
        self.dispatch(stream, [query_out, key_out])
    }

    /// Fills `query_out`, and stores the turned keys and `value` as [`KvCache::append`] would.
    pub fn run_and_append(
        &self,
        stream: &Stream,
        query_out: TensorMut<'_>,
        cache: KvCache<'_>,
        slots: Tensor<'_>,
        value: Option<Tensor<'_>>,
    ) -> Result<()> {
        self.appending(cache, slots, value).dispatch(stream, [query_out])
    }

    /// The operation of [`Rope::run_and_append`].
    #[doc(hidden)]
    pub fn appending(
        self,
        cache: KvCache<'a>,
        slots: Tensor<'a>,
        value: Option<Tensor<'a>>,
    ) -> impl Operation<1> + Sync {
        RopeAppend { rope: self, append: Append { cache, slots, key: self.key, value } }
    }

    /// All but the query and the key.
    fn constants(&self) -> [(&'static str, Option<&Tensor<'a>>); 5] {
        let weight = |part: usize| (WEIGHTS[part], self.norms[part].as_ref().map(|norm| &norm.0));
        [
            ("table", Some(&self.table)),
            ("positions", Some(&self.positions)),
            weight(0),
            weight(1),
            weight(2),
        ]
    }

    /// An input on its way to `out`, which may be that input but overlaps nothing else.
    fn part(
        &self,
        [(name, input), (out_name, out)]: [(&'static str, &Tensor<'_>); 2],
        others: &[(&'static str, Option<&Tensor<'_>>)],
        device: Device,
    ) -> Result<Part> {
        check::input("query", &self.query, device, check::FLOATS)?;
        let dtype = &[self.query.dtype()];
        let source = TokenHeads::checked(name, input, device, dtype)?;
        check::output(out_name, out, device, dtype)?;
        check::shape(out_name, out, input.shape())?;
        let unless_replaced = [(name, Some(input).filter(|input| !input.is_same_view(out)))];
        for others in [&unless_replaced[..], &self.constants(), others] {
            check::disjoint(out_name, out, others)?;
        }
        Ok(Part::copy(source, TokenHeads::checked(out_name, out, device, dtype)?.into()))
    }

    /// Adds the norms and the rotation to parts that were only copied.
    fn job(&self, mut parts: [Option<Part>; 3], device: Device) -> Result<RopeJob> {
        let Self { query, key, table, positions, norm_offset, .. } = self;
        let tokens = query.shape()[0];
        if key.shape()[0] != tokens {
            return Err(check::wrong_shape(
                "key",
                format!("{tokens} tokens, as the query has"),
                key,
            ));
        }
        check::input("table", table, device, check::FLOATS)?;
        let [table_rows, size] = check::sizes("table", table, "[positions, rotary size]")?;
        for part in parts[..2].iter_mut().flatten() {
            if size % 2 == 1 || !(1..=part.size()).contains(&size) {
                let expected = format!("an even rotary size from 2 to the head's {}", part.size());
                return Err(check::wrong_shape("table", expected, table));
            }
            part.rotates = true;
        }
        check::input("positions", positions, device, check::INDICES)?;
        check::shape("positions", positions, &[tokens])?;
        for ((name, norm), part) in WEIGHTS.into_iter().zip(&self.norms).zip(&mut parts) {
            let Some((weight, eps)) = norm else { continue };
            let part =
                part.as_mut().ok_or_else(|| Error::invalid(name, "none without values", "one"))?;
            check::input(name, weight, device, check::FLOATS)?;
            check::shape(name, weight, &[part.size()])?;
            if !(eps.is_finite() && *eps >= 0.0) {
                return Err(Error::invalid("eps", "a finite number that is not negative", eps));
            }
            part.norm = Some(Norm { weight: Matrices::of(weight), eps: *eps });
        }
        if !norm_offset.is_finite() {
            return Err(Error::invalid("offset", "a finite number", norm_offset));
        }
        let rotation = Rotation {
            table: Matrices::of(table),
            table_rows,
            size,
            positions: Matrices::of(positions),
            interleaved: self.interleaved,
            is_last: self.rotates_last,
        };
        let (dtype, rotation) = (query.dtype(), Some(rotation));
        Ok(RopeJob { tokens, dtype, parts, rotation, slots: None, norm_offset: *norm_offset })
    }
}

impl Operation<2> for Rope<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        check::input("query", &self.query, self.query.device(), check::FLOATS)?;
        Ok([self.query, self.key].map(|input| Output::new(self.query.dtype(), input.shape())))
    }

    fn validate(&self, [query_out, key_out]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        let Self { query, key, .. } = self;
        let others = [("key", Some(key))];
        let of_queries =
            self.part([("query", query), ("query_out", query_out)], &others, device)?;
        let others = [("query", Some(query)), ("query_out", Some(query_out))];
        let of_keys = self.part([("key", key), ("key_out", key_out)], &others, device)?;
        self.job([Some(of_queries), Some(of_keys), None], device)
    }
}

struct RopeAppend<'a> {
    rope: Rope<'a>,
    append: Append<'a>,
}

impl Operation<1> for RopeAppend<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        self.rope.outputs().map(|[query, _]| [query])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let Self { rope, append: append @ Append { key, value, slots, .. } } = self;
        let others = [("key", Some(key)), ("value", value.as_ref()), ("slots", Some(slots))];
        let of_queries =
            rope.part([("query", &rope.query), ("query_out", out)], &others, device)?;
        check::input("key", key, device, &[rope.query.dtype()])?;
        let [a, b, c, d, e] = rope.constants();
        let others = [("query", Some(&rope.query)), ("query_out", Some(out)), a, b, c, d, e];
        let RopeJob { parts: [_, of_keys, of_values], slots, .. } = append.job(&others, device)?;
        Ok(RopeJob { slots, ..rope.job([Some(of_queries), of_keys, of_values], device)? })
    }
}
