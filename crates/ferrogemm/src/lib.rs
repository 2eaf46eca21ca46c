//! Tensor-core kernels for large language models, compiled on first use.

#![warn(missing_docs)]

mod ahead;
mod cpu;
mod cuda;
mod device;
mod dtype;
mod dylib;
mod error;
mod format;
mod jit;
mod kernel;
mod memo;
mod op;
mod ops;
mod page_table;
mod sample;
mod settings;
mod tensor;

pub use cuda::buffer::Buffer;
pub use cuda::copy::PendingRead;
pub use cuda::driver::RawStream;
pub use cuda::event::Event;
pub use cuda::gpu::Gpu;
pub use cuda::graph::Graph;
pub use cuda::scratch::ScratchAllocator;
pub use cuda::stream::Stream;
pub use device::DeviceSpec;
pub use dtype::{DType, E2M1x2, E4M3, E5M2, E8M0, Element};
pub use error::{Error, Result};
pub use format::{Format, Operand};
pub use half::{bf16, f16};
pub use ops::public::*;
pub use page_table::PageTable;
pub use settings::Settings;
pub use tensor::{Device, Tensor, TensorMut};

/// What the command, the Python binding and the tests share with the library.
/// Any release may change it.
#[doc(hidden)]
pub mod internals {
    pub use crate::ahead::Backlog;
    pub use crate::cuda::driver::*;
    pub use crate::cuda::recorder::{RecordedKernel, Recorder};
    pub use crate::cuda::scratch::ScratchAllocator;
    pub use crate::cuda::tensor_map::*;
    pub use crate::cuda::timer::Timer;
    pub use crate::device::KernelPath;
    pub use crate::dylib::driver_version;
    pub use crate::jit::*;
    pub use crate::op::rehearsal::is_rehearsing;
    pub use crate::op::{Operation, Output};
    pub use crate::ops::attention::internals::*;
    pub use crate::ops::attention::sample::{AttentionForm, AttentionLayer};
    pub use crate::ops::delta_net::sample::DeltaNetLayer;
    pub use crate::ops::gapped::sample::GappedLayer;
    pub use crate::ops::gemm::internals::*;
    pub use crate::ops::indexer::internals::*;
    pub use crate::ops::linear::gated::GatedLinear;
    pub use crate::ops::linear::rehearsal::rehearse_product;
    pub use crate::ops::linear::sample::{BlockDiagonalLayer, GatedLayer, LinearLayer};
    pub use crate::ops::linear::shared::QuantizedInput;
    pub use crate::ops::moe::internals::*;
    pub use crate::ops::pack_scales::sample::pack_scales_as_engines_do;
    pub use crate::ops::pack_scales::{Grouping, PackScales};
    pub use crate::ops::prenorm::DualPrenormGemm;
    pub use crate::ops::prenorm::sample::PrenormLayer;
    pub use crate::ops::quantize::{QuantizePacked, WordOrder};
    pub use crate::ops::rms_norm::sample::NormLayer;
    pub use crate::ops::route::sample::{RouteLayer, RouteScores};
    pub use crate::ops::samples;
    pub use crate::ops::sublayer::Sublayer;
    pub use crate::sample::{Array, Rig, Sample, Search, decode, encode};
}
