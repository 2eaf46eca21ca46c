//! The form that validation reduces an attention call to.

use std::f32::consts::{LN_2, LOG2_E};

use super::Causal;
use crate::tensor::Matrices;
use crate::{DType, Tensor};

/// A matrix for each head of each batch. As in [`Matrices`], an axis of length one has stride zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub address: u64,
    pub dtype: DType,
    /// Batch, heads and rows. Ragged sequences share a batch of one.
    pub shape: [usize; 3],
    pub strides: [usize; 3],
    pub col_stride: usize,
}

impl Heads {
    /// A view whose first `axes` axes choose a row.
    pub fn of(tensor: &Tensor<'_>, axes: usize, is_ragged: bool) -> Self {
        let (mut shape, mut strides) = ([1; 3], [0; 3]);
        let is_empty = tensor.layout().is_empty();
        for (axis, (size, stride)) in (3 - axes..3).zip(tensor.layout().axes()) {
            shape[axis] = size;
            strides[axis] = if size > 1 && !is_empty { stride } else { 0 };
        }
        let col_stride = tensor.strides().get(axes).copied().filter(|_| !is_empty).unwrap_or(0);
        let heads =
            Self { address: tensor.address(), dtype: tensor.dtype(), shape, strides, col_stride };
        if is_ragged { heads.with_axes_swapped(1, 2) } else { heads }
    }

    pub fn with_axes_swapped(mut self, first: usize, second: usize) -> Self {
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        self
    }

    /// The heads of one batch.
    pub fn stack(&self, batch: usize) -> Matrices {
        let Self { dtype, strides: [outer_stride, batch_stride, row_stride], col_stride, .. } =
            *self;
        let address = self.address + (batch * outer_stride * dtype.size()) as u64;
        Matrices { address, dtype, batch_stride, row_stride, col_stride }
    }
}

/// Where each ragged sequence starts, and the last one ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offsets {
    /// One row.
    pub entries: Matrices,
    pub sequences: usize,
}

impl Offsets {
    pub fn of(tensor: &Tensor<'_>) -> Self {
        Self { entries: Matrices::of(tensor), sequences: tensor.shape()[0] - 1 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionJob {
    pub query: Heads,
    pub key: Heads,
    pub value: Heads,
    pub out: Heads,
    pub lse: Option<Heads>,
    pub head_size: usize,
    pub scale: f32,
    pub causal: Option<Causal>,
    /// Of the queries, and of the keys.
    pub offsets: Option<[Offsets; 2]>,
    pub lse_base2: bool,
}

impl AttentionJob {
    /// How many heads of queries share one of keys.
    pub fn gqa_group_size(&self) -> usize {
        self.query.shape[1] / self.key.shape[1]
    }

    /// The size of the scale, for powers of two. It is positive and finite, so that a hidden score
    /// stays -inf and the largest stays zero.
    pub fn log2_scale(&self) -> f32 {
        (self.scale.abs() * LOG2_E).clamp(f32::MIN_POSITIVE, f32::MAX)
    }

    /// Turns a logarithm to base 2 into the kind that was asked for.
    pub fn lse_factor(&self) -> f32 {
        if self.lse_base2 { 1.0 } else { LN_2 }
    }

    /// Where each head has one query and no key is hidden from it, the heads of a group become the
    /// rows of one matrix, so that their keys are read once.
    pub fn with_groups_as_rows(self) -> Self {
        let [batch, heads, rows] = self.query.shape;
        if rows > 1 || self.offsets.is_some() || self.causal == Some(Causal::TopLeft) {
            return self;
        }
        let group = self.gqa_group_size();
        let fold = |view: Heads| {
            let [batch_stride, head_stride, _] = view.strides;
            let group_stride = if heads > group { group * head_stride } else { 0 };
            let strides = [batch_stride, group_stride, if group > 1 { head_stride } else { 0 }];
            Heads { shape: [batch, heads / group, group], strides, ..view }
        };
        let (query, out, lse) = (fold(self.query), fold(self.out), self.lse.map(fold));
        Self { query, out, lse, causal: None, ..self }
    }
}
