//! The form that validation reduces a layer to.

use super::rows::RowFormat;
use super::{cpu, gpu};
use crate::cuda::queue::Queue;
use crate::format::Factor;
use crate::op::Job;
use crate::ops::gemm::Gating;
use crate::tensor::Matrices;
use crate::{Activation, DType, Result, Settings};

/// One of an expert's two products.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Projection {
    pub weights: Factor,
    /// What the weights multiply.
    pub rows: RowFormat,
    /// A row for each expert.
    pub bias: Option<Matrices>,
}

impl Projection {
    /// Whether it takes the FP8 kernel, whose loaders and epilogue can do the steps around it.
    pub fn is_block_fp8(&self) -> bool {
        self.rows == RowFormat::Fp8 && self.weights.is_plain_or_block_fp8()
    }
}

/// The expert that every token takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedExpert {
    pub intermediate: usize,
    pub gate_up: Projection,
    pub down: Projection,
    /// One row, with a factor for each token.
    pub weights: Option<Matrices>,
}

/// A validated [`Moe`](crate::Moe).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    pub tokens: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    pub first_expert: usize,
    /// Slots of all local experts together, as a hint.
    pub expected_rows: usize,
    pub x: Factor,
    pub ids: Matrices,
    pub weights: Matrices,
    pub gate_up: Projection,
    pub down: Projection,
    pub out: Matrices,
    pub activation: Activation,
    pub limit: Option<f32>,
    pub up_first: bool,
    pub is_interleaved: bool,
    pub weighs_input: bool,
    pub shared: Option<SharedExpert>,
    /// Whether there is one expert, which each token takes once. No id is read, and nothing is sorted.
    pub is_dense: bool,
    /// What gates and ups are rounded to where they go through memory.
    pub projected_type: DType,
}

impl Layer {
    pub fn slots(&self) -> usize {
        self.tokens * self.top_k
    }

    /// The columns of the first product.
    pub fn projected_cols(&self) -> usize {
        self.activation.projections() * self.intermediate
    }

    /// What each expert's result is rounded to.
    pub fn result_type(&self) -> DType {
        if self.down.rows == RowFormat::Plain(DType::F16) { DType::F16 } else { DType::BF16 }
    }

    pub fn gating(&self) -> Gating {
        let second =
            if self.is_interleaved { 1 } else { self.projected_cols() - self.intermediate } as u32;
        let (first_gate, first_up) = if self.up_first { (second, 0) } else { (0, second) };
        let limit = self.limit.unwrap_or(f32::INFINITY);
        Gating { first_gate, first_up, has_limit: self.limit.is_some().into(), limit }
    }

    /// Whether the FP8 kernel can take the first product and the activation after it.
    pub fn is_fp8_swiglu(&self) -> bool {
        self.gate_up.is_block_fp8()
            && self.down.rows == RowFormat::Fp8
            && self.activation == Activation::SwiGlu
            && !(self.is_interleaved || self.weighs_input || self.gate_up.bias.is_some())
    }

    /// The ids as one row, if they are evenly spaced.
    pub fn slot_ids(&self) -> Option<Matrices> {
        let Matrices { row_stride, col_stride, .. } = self.ids;
        let step = if self.top_k == 1 { row_stride } else { col_stride };
        (self.tokens == 1 || row_stride == self.top_k * step).then_some(Matrices {
            row_stride: 0,
            col_stride: step,
            ..self.ids
        })
    }

    /// Whether the tokens already are the rows of the first product.
    pub fn reads_tokens_in_place(&self) -> bool {
        self.is_dense && self.x.values.dtype == self.gate_up.rows.element()
    }

    /// The shared expert as a layer of its own.
    pub fn of_shared(&self, shared: &SharedExpert) -> Self {
        let &SharedExpert { intermediate, gate_up, down, .. } = shared;
        Self {
            top_k: 1,
            experts: 1,
            intermediate,
            gate_up,
            down,
            weighs_input: false,
            shared: None,
            is_dense: true,
            ..*self
        }
    }
}

impl Job for Layer {
    fn is_empty(&self) -> bool {
        self.tokens == 0 || self.hidden == 0
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self, settings) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::run(queue, settings, self) }
    }
}
