//! How every kernel of the gated delta net is told of a job.

use super::job::{NORM_EPSILON, Pool, Recurrence, Tokens};
use crate::jit::kernel_struct;
use crate::kernel::strided::Strided;
use crate::tensor::{Matrices, check};
use crate::{DType, Error, Result};

kernel_struct! {
    pub(crate) struct TokenView {
        heads: Strided,
        sequence_bytes: u64,
    }
}

kernel_struct! {
    /// Gates are few, so their types are no reason for another kernel.
    pub(crate) struct GateView {
        address: u64,
        sequence_bytes: u64,
        head_bytes: u64,
        token_bytes: u64,
        is_f32: u32,
        is_f16: u32,
    }
}

kernel_struct! {
    /// Absent if its address is zero.
    pub(crate) struct IndexView {
        address: u64,
        row_bytes: u64,
        col_bytes: u64,
        is_i64: u64,
    }
}

kernel_struct! {
    /// An absent one has no slots.
    pub(crate) struct PoolView {
        heads: Strided,
        indices: IndexView,
        slot_bytes: u64,
        step_bytes: u64,
        slots: u64,
    }
}

kernel_struct! {
    pub(crate) struct Work {
        query: TokenView,
        key: TokenView,
        value: TokenView,
        out: TokenView,
        decay: GateView,
        beta: GateView,
        a_log: GateView,
        dt_bias: GateView,
        offsets: IndexView,
        source: PoolView,
        target: PoolView,
        sequences: u32,
        tokens: u32,
        /// The value heads of one key head.
        sharers: u32,
        value_heads: u32,
        stored_steps: u32,
        has_raw_gates: u32,
        normalizes: u32,
        norm_epsilon: f32,
        scale: f32,
    }
}

impl From<Tokens> for TokenView {
    fn from(Tokens { heads, sequence_stride }: Tokens) -> Self {
        Self { heads: heads.into(), sequence_bytes: (sequence_stride * heads.dtype.size()) as u64 }
    }
}

impl From<Tokens> for GateView {
    fn from(gate: Tokens) -> Self {
        let is = |dtype| u32::from(gate.heads.dtype == dtype);
        let TokenView { heads, sequence_bytes } = gate.into();
        Self {
            address: heads.address,
            sequence_bytes,
            head_bytes: heads.batch_bytes,
            token_bytes: heads.row_bytes,
            is_f32: is(DType::F32),
            is_f16: is(DType::F16),
        }
    }
}

fn index_view(indices: Option<Matrices>) -> IndexView {
    let Some(indices) = indices else { return IndexView::default() };
    let Strided { address, row_bytes, col_bytes, .. } = indices.into();
    IndexView { address, row_bytes, col_bytes, is_i64: (indices.dtype == DType::I64).into() }
}

fn pool_view(pool: Pool) -> PoolView {
    let bytes = |stride: usize| (stride * size_of::<f32>()) as u64;
    PoolView {
        heads: pool.heads.into(),
        indices: index_view(pool.indices),
        slot_bytes: bytes(pool.slot_stride),
        step_bytes: bytes(pool.step_stride),
        slots: pool.slots as u64,
    }
}

impl From<&Recurrence> for Work {
    fn from(job: &Recurrence) -> Self {
        let [decay, beta] = job.gates.map(GateView::from);
        let [a_log, dt_bias] =
            job.gate_weights.map(|pair| pair.map(GateView::from)).unwrap_or_default();
        Self {
            query: job.query.into(),
            key: job.key.into(),
            value: job.value.into(),
            out: job.out.into(),
            decay,
            beta,
            a_log,
            dt_bias,
            offsets: index_view(job.offsets),
            source: job.source.map(pool_view).unwrap_or_default(),
            target: job.target.map(pool_view).unwrap_or_default(),
            sequences: job.sizes.sequences as u32,
            tokens: job.sizes.tokens as u32,
            sharers: (job.sizes.value_heads / job.sizes.key_heads) as u32,
            value_heads: job.sizes.value_heads as u32,
            stored_steps: job.steps.unwrap_or(0) as u32,
            has_raw_gates: job.gate_weights.is_some().into(),
            normalizes: job.normalize.into(),
            norm_epsilon: NORM_EPSILON,
            scale: job.scale,
        }
    }
}

/// The product of the `counts`, if a grid can have so many blocks.
pub(super) fn blocks(counts: [usize; 3]) -> Result<u32> {
    let blocks = counts.into_iter().fold(1, usize::saturating_mul);
    if blocks > check::MAX_AXIS {
        let taken = format!("work for up to {} blocks", check::MAX_AXIS);
        return Err(Error::unsupported("value", taken, blocks.to_string()));
    }
    Ok(blocks as u32)
}
