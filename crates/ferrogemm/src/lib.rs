//! Tensor-core kernels for large language models, compiled on first use.

#![warn(missing_docs)]

mod cpu;
mod cuda;
mod dtype;
mod e4m3;
mod error;
mod jit;
mod launch;
mod memo;
mod narrow;
mod ops;
mod plan;
mod stream;
mod symbols;
mod tensor;

pub use cuda::buffer::Buffer;
pub use cuda::gpu::Gpu;
pub use dtype::{DType, Element};
pub use e4m3::E4M3;
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use narrow::{E5M2, E8M0};
pub use ops::attention::{Attention, Causal};
pub use ops::dequantize::Dequantize;
pub use ops::einsum::Einsum;
pub use ops::gapped::GappedGemm;
pub use ops::gemm::Gemm;
pub use ops::grouped::{GroupedGemm, RowGroups};
pub use ops::indexer::{IndexerKeys, IndexerLogits, IndexerTopK};
pub use ops::k_grouped::{KGroupedGemm, KGroups};
pub use ops::linear::Linear;
pub use ops::microscale::{ScaleRule, TensorScale};
pub use ops::moe::Moe;
pub use ops::operand::Operand;
pub use ops::prenorm::PrenormGemm;
pub use ops::quantize::{Block, Quantize};
pub use ops::route::Route;
pub use plan::device::DeviceSpec;
pub use stream::{Settings, Stream};
pub use tensor::{Device, Tensor, TensorMut};

/// What the command, the Python binding and the tests share with the library.
/// Any release may change it.
#[doc(hidden)]
pub mod internals {
    pub use crate::cuda::api::driver_version;
    pub use crate::cuda::driver::*;
    pub use crate::cuda::graph::Graph;
    pub use crate::cuda::recorder::{RecordedKernel, Recorder};
    pub use crate::cuda::scratch::ScratchAllocator;
    pub use crate::cuda::tensor_map::*;
    pub use crate::jit::*;
    pub use crate::ops::moe::steps::{MoeBuffers, MoeStep};
    pub use crate::ops::pack_scales::{Grouping, PackScales};
    pub use crate::plan::attention::kernel::{AttentionKernel, AttentionTiling};
    pub use crate::plan::decode::DecodeKernel;
    pub use crate::plan::dequantize::DequantizeKernel;
    pub use crate::plan::gemm::GemmPlan;
    pub use crate::plan::gemm::cost::CostModel;
    pub use crate::plan::gemm::paths::PathKernel;
    pub use crate::plan::gemm::tiling::{Cluster, Tiling};
    pub use crate::plan::gemm::tuning::Tuning;
    pub use crate::plan::indexer::logits::{KeySource, LogitsKernel, LogitsProblem};
    pub use crate::plan::indexer::restate::RestateKernel;
    pub use crate::plan::indexer::top_k::TopKKernel;
    pub use crate::plan::k_group_table::KGroupTableKernel;
    pub use crate::plan::label_runs::LabelRunsKernel;
    pub use crate::plan::microscale::MicroscaleKernel;
    pub use crate::plan::mixed::cost::MixedCostModel;
    pub use crate::plan::mixed::kernel::MixedKernel;
    pub use crate::plan::mixed::tiling::MixedTiling;
    pub use crate::plan::mixed::types::{MixedTypes, SideFormat};
    pub use crate::plan::mixed::{MixedPlan, MixedProblem};
    pub use crate::plan::moe::StepKernel;
    pub use crate::plan::pack_scales::PackScalesKernel;
    pub use crate::plan::path::KernelPath;
    pub use crate::plan::prenorm::PrenormKernel;
    pub use crate::plan::quantize::QuantizeKernel;
    pub use crate::plan::repack::RepackKernel;
    pub use crate::plan::route::RouteKernel;
    pub use crate::plan::sum::SumKernel;
    pub use crate::plan::tensor_scale::TensorScaleKernel;
    pub use crate::plan::unpack_scales::UnpackScalesKernel;
}
