//! The form that validation reduces an attention call to.

use std::f32::consts::{LN_2, LOG2_E};

use super::Causal;
use crate::page_table::Pages;
use crate::tensor::Matrices;
use crate::{DType, Tensor};

/// The values of a latent key, and those with RoPE that follow them.
pub(crate) const LATENT_SIZE: usize = 512;
pub(crate) const ROPE_SIZE: usize = 64;
/// The latent values that share a scale in [`CacheFormat::ScaledFp8`].
pub(crate) const SCALED_VALUES: usize = 128;
pub(crate) const JOINED_SIZE: usize = LATENT_SIZE + ROPE_SIZE;
/// The scales of a key in that format, the byte at which its RoPE values start, and its size.
pub(crate) const KEY_SCALES: usize = LATENT_SIZE / SCALED_VALUES;
pub(crate) const SCALED_ROPE: usize = LATENT_SIZE + KEY_SCALES * size_of::<f32>();
pub(crate) const SCALED_BYTES: usize = SCALED_ROPE + ROPE_SIZE * size_of::<u16>();

/// The order of the axes before a tensor's last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Axes {
    /// `[batch, heads, rows]`, or so many of the last.
    HeadsFirst(usize),
    /// `[batch, rows, heads]`, or so many of the last.
    RowsFirst(usize),
    /// `[batch, heads]`.
    OneRow,
}

/// A matrix for each head of each batch. As in [`Matrices`], an axis of length one has stride zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub address: u64,
    pub dtype: DType,
    /// Batch, heads and rows. Ragged sequences share a batch of one, and a cache has pages for batches.
    pub shape: [usize; 3],
    pub strides: [usize; 3],
    pub col_stride: usize,
}

impl Heads {
    pub fn of(tensor: &Tensor<'_>, order: Axes) -> Self {
        let axes = match order {
            Axes::HeadsFirst(axes) | Axes::RowsFirst(axes) => axes,
            Axes::OneRow => 2,
        };
        let (mut shape, mut strides) = ([1; 3], [0; 3]);
        let is_empty = tensor.layout().is_empty();
        for (axis, (size, stride)) in (3 - axes..3).zip(tensor.layout().axes()) {
            shape[axis] = size;
            strides[axis] = if size > 1 && !is_empty { stride } else { 0 };
        }
        let col_stride = tensor.strides().get(axes).copied().filter(|_| !is_empty).unwrap_or(0);
        let heads =
            Self { address: tensor.address(), dtype: tensor.dtype(), shape, strides, col_stride };
        match order {
            Axes::HeadsFirst(_) => heads,
            Axes::RowsFirst(_) => heads.with_axes_swapped(1, 2),
            Axes::OneRow => heads.with_axes_swapped(0, 1).with_axes_swapped(1, 2),
        }
    }

    /// The view from column `col` on.
    pub fn skipping(self, col: usize) -> Self {
        Self { address: self.address + (col * self.col_stride * self.dtype.size()) as u64, ..self }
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

/// Where each sequence finds its keys.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KeyIndex {
    /// In its own batch.
    Dense,
    /// Between two offsets.
    Ragged(Matrices),
    Paged(Pages),
    /// The table lists slots, `page * size + offset`. Those outside the cache stand for no key.
    Sparse(Pages),
}

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheFormat {
    /// The queries' own type.
    Plain,
    /// E4M3.
    Fp8,
    /// A latent key of E4M3, followed by an FP32 scale for each 128 values. RoPE is BF16.
    ScaledFp8,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionJob {
    pub query: Heads,
    pub key: Heads,
    pub value: Heads,
    /// For latent attention, the further columns of the queries and of the keys.
    pub rope: Option<[Heads; 2]>,
    pub out: Heads,
    pub lse: Option<Heads>,
    /// With RoPE's columns.
    pub head_size: usize,
    pub value_size: usize,
    pub format: CacheFormat,
    pub sequences: usize,
    /// Without them, each sequence has its own batch of queries.
    pub query_offsets: Option<Matrices>,
    pub keys: KeyIndex,
    /// With the keys' own scale.
    pub scale: f32,
    pub value_scale: f32,
    pub causal: Option<Causal>,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub sinks: Option<Matrices>,
    pub lse_base2: bool,
}

impl AttentionJob {
    /// How many heads of queries share one of keys.
    pub fn gqa_group_size(&self) -> usize {
        self.query.shape[1] / self.key.shape[1]
    }

    /// The most keys that one sequence can have.
    pub fn capacity(&self) -> usize {
        match self.keys {
            KeyIndex::Dense | KeyIndex::Ragged(_) => self.key.shape[2],
            KeyIndex::Paged(pages) => pages.capacity(),
            KeyIndex::Sparse(slots) => slots.listed,
        }
    }

    /// What multiplies a score, or under a soft cap its tanh, for powers of two. It is positive and
    /// finite, so that a hidden score stays -inf and the largest stays zero.
    pub fn log2_scale(&self) -> f32 {
        (self.soft_cap.unwrap_or(self.scale.abs()) * LOG2_E).clamp(f32::MIN_POSITIVE, f32::MAX)
    }

    /// What multiplies a score before its tanh is taken.
    pub fn cap_factor(&self) -> Option<f32> {
        self.soft_cap.map(|cap| (self.scale / cap).clamp(f32::MIN, f32::MAX))
    }

    /// Whether the scores must change sign, which `log2_scale` cannot do.
    pub fn negates(&self) -> bool {
        self.scale < 0.0 && self.soft_cap.is_none()
    }

    /// Turns a logarithm to base 2 into the kind that was asked for.
    pub fn lse_factor(&self) -> f32 {
        if self.lse_base2 { 1.0 } else { LN_2 }
    }
}
