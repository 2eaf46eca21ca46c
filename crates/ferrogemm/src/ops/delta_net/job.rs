//! A validated call of the gated delta net.

use crate::Tensor;
use crate::kernel::{VECTOR_BYTES, has_vectors};
use crate::tensor::Matrices;

/// Is added to the sum of squares that a query or key is normalized by.
pub(super) const NORM_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub sequences: usize,
    /// Those of each sequence, or with offsets those of all.
    pub tokens: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

/// A row, or one number, for each token and head.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tokens {
    /// The first sequence, as a matrix of tokens for each head.
    pub heads: Matrices,
    pub sequence_stride: usize,
}

impl Tokens {
    /// `axes` are where the view has its sequences, tokens, heads and columns, if it has them.
    pub fn of(tensor: &Tensor<'_>, axes: [Option<usize>; 4]) -> Self {
        let [sequence_stride, row_stride, batch_stride, col_stride] =
            axes.map(|axis| stride(tensor, axis));
        let (address, dtype) = (tensor.address(), tensor.dtype());
        Self {
            heads: Matrices { address, dtype, batch_stride, row_stride, col_stride },
            sequence_stride,
        }
    }

    pub fn of_sequence(&self, sequence: usize) -> Matrices {
        moved(self.heads, sequence * self.sequence_stride)
    }
}

/// A pool of states, and where each sequence has its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pool {
    /// The first slot.
    pub heads: Matrices,
    pub slot_stride: usize,
    pub step_stride: usize,
    pub slots: usize,
    /// A row for each sequence, with a column for each step. Without them, a slot is its sequence's number.
    pub indices: Option<Matrices>,
}

impl Pool {
    pub fn of(states: &Tensor<'_>, indices: Option<&Tensor<'_>>) -> Self {
        Self {
            heads: Matrices::of(states),
            slot_stride: stride(states, Some(0)),
            step_stride: stride(states, (states.shape().len() == 5).then_some(1)),
            slots: states.shape()[0],
            indices: indices.map(by_sequence),
        }
    }

    pub fn at(&self, slot: usize, step: usize) -> Matrices {
        moved(self.heads, slot * self.slot_stride + step * self.step_stride)
    }
}

/// Indices whose first axis runs down the rows.
pub(super) fn by_sequence(indices: &Tensor<'_>) -> Matrices {
    let matrix = Matrices::of(indices);
    if indices.shape().len() == 1 { matrix.transposed() } else { matrix }
}

/// Zero wherever [`Matrices`] would have it so.
fn stride(tensor: &Tensor<'_>, axis: Option<usize>) -> usize {
    let moves = |&axis: &usize| tensor.shape()[axis] > 1 && !tensor.layout().is_empty();
    axis.filter(moves).map_or(0, |axis| tensor.strides()[axis])
}

fn moved(stack: Matrices, elements: usize) -> Matrices {
    Matrices { address: stack.address + (elements * stack.dtype.size()) as u64, ..stack }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Recurrence {
    pub sizes: Sizes,
    pub query: Tokens,
    pub key: Tokens,
    pub value: Tokens,
    pub out: Tokens,
    /// `g` and `beta`, or `a` and `b`.
    pub gates: [Tokens; 2],
    /// `a_log` and `dt_bias`, if the gates are raw.
    pub gate_weights: Option<[Tokens; 2]>,
    pub offsets: Option<Matrices>,
    pub source: Option<Pool>,
    pub target: Option<Pool>,
    /// The target gets the states after so many first tokens, in place of the last state.
    pub steps: Option<usize>,
    pub normalize: bool,
    pub scale: f32,
}

impl Recurrence {
    /// Whether all states have rows of aligned vectors.
    pub fn has_state_vectors(&self) -> bool {
        let chunk = VECTOR_BYTES / size_of::<f32>();
        [self.source, self.target].iter().flatten().all(|pool| {
            has_vectors(&pool.heads, self.sizes.key_size, chunk)
                && (pool.slot_stride | pool.step_stride).is_multiple_of(chunk)
        })
    }
}
