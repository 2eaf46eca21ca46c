//! Dense, batched and grouped products in every format.
//!
//! The three builders validate into one [`GemmJob`], as do the operations that are built on
//! products. `dispatch` plans it and `gpu` enqueues that plan.

mod arguments;
mod case;
mod cpu;
mod dense;
mod dispatch;
mod feed;
mod fitted;
mod gating;
mod gpu;
mod grouped;
mod job;
mod k_grouped;
mod kind;
mod mixed_input;
mod plan;
mod planner;
mod pre_pass;
pub(crate) mod sample;
mod sm100;
mod sm80;
mod sm90;
mod tiled;
mod tuning;

pub(crate) use arguments::{Addend, check_disjoint_from_operands, usual_output_type};
pub use dense::Gemm;
pub(crate) use dispatch::Planned;
pub(crate) use feed::{Feed, MOST_QUANTIZED_TOKENS, TokenFeed};
pub(crate) use gating::Gating;
pub use grouped::{GroupedGemm, RowGroups};
pub(crate) use job::{GatedOutput, GemmJob, Grouping, Groups, Product, RowForm};
pub use k_grouped::{KGroupedGemm, KGroups};
pub(crate) use pre_pass::quantize::{quantize_rows, replace_a};

use crate::cuda::queue::Queue;
use crate::op::Job;
use crate::{Result, Settings};

pub(crate) mod internals {
    pub use super::case::{AnyProduct, Part, ProductCase};
    pub use super::dispatch::Planned;
    pub use super::kind::{Input, ProductKind};
    pub use super::mixed_input::kernel::MixedKernel;
    pub use super::mixed_input::tiling::MixedTiling;
    pub use super::mixed_input::types::{MixedTypes, SideFormat};
    pub use super::mixed_input::{MixedPlan, MixedProblem};
    pub use super::plan::{CostModels, GemmKernel, Plan, Pricing};
    pub use super::planner::{GemmPlan, PathKernel};
    pub use super::sample::GemmLayer;
    pub use super::tiled::tiling::{Cluster, Tiling};
    pub use super::tuning::Tuning;
}

impl Job for GemmJob {
    fn is_empty(&self) -> bool {
        self.product.is_empty()
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self, settings) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::run(self, queue, settings) }
    }
}
