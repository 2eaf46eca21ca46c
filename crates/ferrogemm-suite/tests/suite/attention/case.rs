//! One attention call, and what float64 makes of it.

use std::ops::Range;

use ferrogemm::DType::{F16, F32, I32};
use ferrogemm::internals::AttentionTiling;
use ferrogemm::{Attention, Causal, DType, Stream, Tensor};
use ferrogemm_suite::oracle::round;
use ferrogemm_suite::{Array, Data, Layout, Placed, Rng, forcing};

/// Ragged tensors have this many tokens of NaN before the first sequence and after the last.
const MARGIN: usize = 3;

#[derive(Clone, Debug)]
pub struct Case {
    pub dtype: DType,
    pub head_size: usize,
    /// `None` for ragged sequences.
    pub batch: Option<usize>,
    /// Of queries, and of keys.
    pub heads: [usize; 2],
    /// Queries and keys of each ragged sequence, or of all the batch.
    pub lengths: Vec<[usize; 2]>,
    pub causal: Option<Causal>,
    pub scale: Option<f32>,
    /// Of the query, key, value and both outputs.
    pub layouts: [Layout; 4],
    pub tiling: Option<AttentionTiling>,
}

impl Case {
    pub fn dense(head_size: usize, lengths: [usize; 2]) -> Self {
        Self { batch: Some(1), ..Self::ragged(head_size, &[lengths]) }
    }

    pub fn ragged(head_size: usize, lengths: &[[usize; 2]]) -> Self {
        let (lengths, layouts) = (lengths.to_vec(), [Layout::ROWS; 4]);
        let (batch, causal, scale, tiling) = (None, None, None, None);
        Self {
            dtype: F16,
            head_size,
            batch,
            heads: [1, 1],
            lengths,
            causal,
            scale,
            layouts,
            tiling,
        }
    }

    /// Of the queries for side 0, and of the keys for side 1.
    fn offsets(&self, side: usize) -> Vec<usize> {
        let mut offsets = vec![if self.batch.is_none() { MARGIN } else { 0 }];
        self.lengths
            .iter()
            .for_each(|lengths| offsets.push(offsets.last().unwrap() + lengths[side]));
        offsets
    }

    /// The query, key and value. A dense batch and its heads share the first axis.
    pub fn generate(&self) -> [Array; 3] {
        let rng = &mut Rng::with_seed(0);
        [0, 1, 1].map(|side| {
            let (heads, end) = (self.heads[side], *self.offsets(side).last().unwrap());
            let shape = match self.batch {
                Some(batch) => [batch * heads, end, self.head_size],
                None => [end + MARGIN, heads, self.head_size],
            };
            let mut array = Array::random(self.dtype, &shape, Data::Gaussian, rng);
            if self.batch.is_none() {
                array.values[..MARGIN * heads * self.head_size].fill(f64::NAN);
                array.values[end * heads * self.head_size..].fill(f64::NAN);
            }
            array
        })
    }

    /// The shape and strides that give a dense tensor its batch axis back.
    fn unfolded(&self, tensor: &Tensor<'_>, side: usize) -> [Vec<usize>; 2] {
        let (mut shape, mut strides) = (tensor.shape().to_vec(), tensor.strides().to_vec());
        if let Some(batch) = self.batch {
            shape.splice(..1, [batch, self.heads[side]]);
            strides.insert(0, self.heads[side] * strides[0]);
        }
        [shape, strides]
    }

    /// The output and the log-sum-exp.
    pub fn run(&self, stream: &Stream, inputs: &[Array; 3]) -> [Array; 2] {
        let placed =
            [0, 1, 2].map(|index| Placed::input(stream, &inputs[index], self.layouts[index]));
        let [query, key, value] = [0, 1, 2].map(|index| {
            let tensor = placed[index].tensor();
            let [shape, strides] = self.unfolded(&tensor, index.min(1));
            tensor.as_strided(0, &shape, &strides).unwrap()
        });
        let offsets = [0, 1].map(|side| {
            let offsets = self.offsets(side);
            let array = Array::from_fn(I32, &[offsets.len()], |index| offsets[index] as f64);
            Placed::input(stream, &array, self.layouts[side])
        });
        let mut attention = Attention::new(query, key, value);
        if self.batch.is_none() {
            attention = attention.ragged(offsets[0].tensor(), offsets[1].tensor());
        }
        attention = self.causal.map_or(attention, |causal| attention.causal(causal));
        attention = self.scale.map_or(attention, |scale| attention.scale(scale));

        let mut outputs = [(self.dtype, 3), (F32, 2)].map(|(dtype, rank)| {
            Placed::blank(stream, dtype, &inputs[0].shape[..rank], self.layouts[3])
        });
        let [out, lse] = outputs.each_mut().map(|output| {
            let [shape, strides] = self.unfolded(&output.tensor(), 0);
            output.tensor_mut().as_strided(0, &shape, &strides).unwrap()
        });
        attention.run_with_lse(&forcing(stream, self.tiling), out, lse).unwrap();
        outputs.each_ref().map(Placed::read)
    }

    /// Each query, as the index of its row, with its head of keys and the keys that it sees.
    fn queries(&self) -> Vec<(usize, usize, Range<usize>)> {
        let (offsets, mut queries) = ([0, 1].map(|side| self.offsets(side)), Vec::new());
        for head in 0..self.batch.unwrap_or(1) * self.heads[0] {
            for (sequence, &[rows, keys]) in self.lengths.iter().enumerate() {
                queries.extend((0..rows).map(|row| {
                    let visible = match self.causal {
                        None => keys,
                        Some(Causal::TopLeft) => keys.min(row + 1),
                        Some(_) => (keys + row + 1).saturating_sub(rows),
                    };
                    let (index, first) =
                        (self.row_index(0, head, offsets[0][sequence] + row), offsets[1][sequence]);
                    (index, head / (self.heads[0] / self.heads[1]), first..first + visible)
                }));
            }
        }
        queries
    }

    fn row_index(&self, side: usize, head: usize, token: usize) -> usize {
        if self.batch.is_some() {
            head * self.lengths[0][side] + token
        } else {
            token * self.heads[side] + head
        }
    }

    /// The error may be twice that of rounding the weights and the result, and nothing else, to 16 bits.
    pub fn check(&self, stream: &Stream) {
        let (inputs, size) = (self.generate(), self.head_size);
        let ([out, lse], [query, key, value]) = (self.run(stream, &inputs), &inputs);
        let scale = self.scale.map_or((size as f64).powf(-0.5), f64::from);
        let (mut errors, mut rounding_errors) = (Vec::new(), Vec::new());
        let queries = self.queries();
        for (index, key_head, keys) in queries.iter().cloned() {
            let rows = keys.map(|token| self.row_index(1, key_head, token) * size);
            let dot = |at: usize| {
                key.values[at..][..size]
                    .iter()
                    .zip(&query.values[index * size..])
                    .map(|(a, b)| a * b)
                    .sum::<f64>()
            };
            let scores: Vec<_> = rows.clone().map(|at| scale * dot(at)).collect();
            let largest = scores.iter().copied().fold(f64::MIN, f64::max);
            let sum: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
            let (mut exact, mut rounded) = (vec![0.0; size], vec![0.0; size]);
            for (at, score) in rows.zip(scores) {
                let weight = (score - largest).exp();
                for (totals, share) in
                    [(&mut exact, weight / sum), (&mut rounded, round(weight, self.dtype) / sum)]
                {
                    totals
                        .iter_mut()
                        .zip(&value.values[at..])
                        .for_each(|(total, value)| *total += share * value);
                }
            }
            let (found, expected) = (lse.values[index], largest + sum.ln());
            let is_close =
                (found - expected).abs() <= 1e-4 * (1.0 + scale.abs()) && expected.is_finite();
            assert!(
                found == expected || is_close,
                "row {index} has a log-sum-exp of {found}, not {expected}"
            );
            for ((found, exact), rounded) in
                out.values[index * size..].iter().zip(exact).zip(rounded)
            {
                let tolerance = if self.dtype == F16 { 1e-3 } else { 8e-3 } * (1.0 + exact.abs());
                assert!((found - exact).abs() <= tolerance, "row {index} has {found}, not {exact}");
                errors.push(found - exact);
                rounding_errors.push(round(rounded, self.dtype) - exact);
            }
        }
        for power in [2, 16] {
            let norm = |errors: &[f64]| {
                errors
                    .iter()
                    .map(|error| error.powi(power))
                    .sum::<f64>()
                    .powf(1.0 / f64::from(power))
            };
            let (found, least) = (norm(&errors), norm(&rounding_errors));
            assert!(
                found <= 2.0 * least,
                "the error's {power}-norm is {found}; rounding gives {least}"
            );
        }
        let written = |array: &Array| array.values.iter().filter(|value| !value.is_nan()).count();
        assert_eq!([written(&out), written(&lse)], [queries.len() * size, queries.len()]);
    }
}
