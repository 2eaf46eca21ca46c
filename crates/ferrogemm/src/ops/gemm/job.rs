//! The form that validation reduces every product to.

use std::fmt::{self, Display, Formatter};

use super::feed::TokenFeed;
use super::gating::Gating;
use crate::Format;
use crate::format::{Factor, SCALE_BLOCK, Scales};
use crate::tensor::Matrices;

/// A product with all that steers its dispatch.
#[derive(Clone, Copy, Debug)]
pub struct GemmJob {
    pub(crate) product: Product,
    pub(crate) grouping: Grouping,
    /// The format that a dense product's `a` is still to be quantized to.
    pub(crate) quantizes_a: Option<Format>,
    /// Only the tuned paths have this epilogue, and only for block FP8 in groups of rows.
    pub(crate) gated: Option<GatedOutput>,
    /// Only Hopper's tiled kernel takes one, and only with block-FP8 or MXFP4 weights.
    pub(crate) tokens: Option<TokenFeed>,
    /// Whether it starts behind the activation of an MLP, as the first product ends.
    pub(crate) follows_activation: bool,
}

/// With groups, the product's batch counts them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Grouping {
    None,
    Rows(Groups),
    K(Split),
}

impl GemmJob {
    /// The entries that describe the groups, and how many there are.
    pub(crate) fn group_entries(&mut self) -> Option<(&mut Matrices, usize)> {
        let Product { batch, m, .. } = self.product;
        match &mut self.grouping {
            Grouping::None => None,
            Grouping::Rows(Groups { form: RowForm::Labels, entries, .. }) => Some((entries, m)),
            Grouping::Rows(Groups { form: RowForm::Offsets, entries, .. })
            | Grouping::K(Split { form: KForm::Offsets, entries, .. }) => {
                Some((entries, batch + 1))
            }
            Grouping::Rows(Groups { entries, .. }) | Grouping::K(Split { entries, .. }) => {
                Some((entries, batch))
            }
        }
    }

    /// Batch, M, N and K. Groups are known only on the device, so these describe a typical one.
    pub(crate) fn typical_sizes(&self) -> [usize; 4] {
        let Product { batch, m, n, k, .. } = self.product;
        match &self.grouping {
            Grouping::None => [batch, m, n, k],
            Grouping::Rows(groups) => {
                let (busy_groups, rows) = groups.typical(batch);
                [busy_groups, rows, n, k]
            }
            Grouping::K(_) => [batch, m, n, k.div_ceil(batch.max(1))],
        }
    }
}

/// `b` stacks gates and ups, and the output is their SwiGLU in E4M3, half as wide.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedOutput {
    pub gating: Gating,
    pub scales: Matrices,
}

/// A validated product: `out[i, m, n] = alpha * sum_k a[i, m, k] b[i, n, k] + bias + c`, added in
/// that order. `c` is either the same as `out` or disjoint from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Factor,
    pub b: Factor,
    pub c: Option<Matrices>,
    pub bias: Option<Matrices>,
    pub out: Matrices,
    pub alpha: f32,
}

impl Product {
    /// `out = a @ b` and no more.
    pub fn plain([batch, m, n, k]: [usize; 4], a: Factor, b: Factor, out: Matrices) -> Self {
        Self { batch, m, n, k, a, b, c: None, bias: None, out, alpha: 1.0 }
    }

    /// The product with no groups, and nothing before or after it.
    pub fn job(self) -> GemmJob {
        GemmJob {
            product: self,
            grouping: Grouping::None,
            quantizes_a: None,
            gated: None,
            tokens: None,
            follows_activation: false,
        }
    }

    /// Each factor with its batch, rows and K.
    pub fn factors(&self) -> [(&Factor, [usize; 3]); 2] {
        [(&self.a, [self.batch, self.m, self.k]), (&self.b, [self.batch, self.n, self.k])]
    }

    /// Whether the operands are anything but both BF16, both FP16 or both block FP8.
    pub fn is_mixed(&self) -> bool {
        self.a.values.dtype != self.b.values.dtype
            || !(self.a.is_plain_or_block_fp8() && self.b.is_plain_or_block_fp8())
    }

    pub fn is_empty(&self) -> bool {
        self.batch == 0 || self.m == 0 || self.n == 0
    }

    /// The same work, seen as the product of `b` and `a`.
    pub fn transposed(self) -> Self {
        Self {
            m: self.n,
            n: self.m,
            a: self.b,
            b: self.a,
            c: self.c.map(Matrices::transposed),
            bias: self.bias.map(Matrices::transposed),
            out: self.out.transposed(),
            ..self
        }
    }
}

/// The variants of [`RowGroups`](crate::RowGroups), numbered as in `gemm/schedule/segments.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowForm {
    Labels,
    Ends,
    Offsets,
    Counts,
}

/// Validated [`RowGroups`](crate::RowGroups), for a [`Product`] whose batch is the groups.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub form: RowForm,
    /// One row of `i32`s or `i64`s.
    pub entries: Matrices,
    /// The label of the first group. Only Hopper's tiled kernel takes any but zero.
    pub first_label: usize,
    pub alignment: usize,
    /// One if no padding is to be zeroed.
    pub zeros_alignment: usize,
    /// Live rows of all groups together, as a hint.
    pub expected_total: usize,
    /// Whether the entries were final before the previous kernel let this one start.
    pub is_settled: bool,
    /// Whether a group's rows may lie in another order on each run, which must change no bits.
    pub is_shuffled: bool,
}

impl Groups {
    /// How many of `count` groups are likely to have any rows, and how many each of those has.
    pub fn typical(&self, count: usize) -> (usize, usize) {
        let busy_groups = self.expected_total.clamp(1, count.max(1));
        (busy_groups, self.expected_total.div_ceil(busy_groups).max(1))
    }
}

/// How the scales of both operands divide K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Blocks {
    /// The K of one scale.
    pub k: usize,
    /// A group's scales start at a multiple of this.
    pub per_entry: usize,
}

impl Blocks {
    pub fn of(scales: Option<Scales>) -> Self {
        let plain = Self { k: SCALE_BLOCK, per_entry: 1 };
        scales
            .map_or(plain, |scales| Self { k: scales.k_per_scale(), per_entry: scales.per_entry() })
    }
}

impl Display for Blocks {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let packing = if self.per_entry > 1 { "packed" } else { "unpacked" };
        write!(formatter, "{packing} scales for blocks of {}", self.k)
    }
}

/// The variants of [`KGroups`](crate::KGroups), numbered as in `gemm/schedule/k_spans.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KForm {
    Sizes,
    Ends,
    Offsets,
}

/// Validated [`KGroups`](crate::KGroups), for a [`Product`] whose batch is the groups and whose K is all of theirs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    pub form: KForm,
    /// One row of `i32`s or `i64`s.
    pub entries: Matrices,
    pub alignment: usize,
    pub blocks: Blocks,
    /// How many blocks of K have scales.
    pub scale_blocks: usize,
    /// Of `a` and `b`. A packed operand's column stride is the vector's.
    pub is_packed: [bool; 2],
}
