//! The layout of an expert's gates and ups.

use crate::jit::kernel_struct;

kernel_struct! {
    /// Where an expert's two projections start among its outputs, and what clamps them.
    pub(crate) struct Gating {
        first_gate: u32,
        first_up: u32,
        has_limit: u32,
        limit: f32,
    }
}
