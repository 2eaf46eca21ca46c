//! `ferrogemm._native`: tensors in, errors out.
//!
//! An operation is one function in `ops/`. It reads its arguments through a [`call::Call`], hands
//! them to the library, and is listed below and in `python/ferrogemm/_native.pyi`.

mod arrays;
mod call;
mod checkpoint;
mod command;
mod dlpack;
mod error;
mod ops;
mod settings;
mod torch;
mod wheels;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::checkpoint::{Checkpoint, LayerPattern};
    #[pymodule_export]
    use crate::command::{compile_count, run_command};
    #[pymodule_export]
    use crate::ops::attention::{attention, attention_forced};
    #[pymodule_export]
    use crate::ops::deep_gemm::deep_gemm_dense;
    #[pymodule_export]
    use crate::ops::einsum::{deep_gemm_einsum, einsum};
    #[pymodule_export]
    use crate::ops::gemm::gemm;
    #[pymodule_export]
    use crate::ops::grouped::{deep_gemm_m_grouped, grouped_gemm};
    #[pymodule_export]
    use crate::ops::indexer::{deep_gemm_logits, indexer_logits, indexer_topk};
    #[pymodule_export]
    use crate::ops::k_grouped::{deep_gemm_k_grouped, k_grouped_gemm};
    #[pymodule_export]
    use crate::ops::linear::linear;
    #[pymodule_export]
    use crate::ops::moe::{moe, moe_forced, moe_step, route};
    #[pymodule_export]
    use crate::ops::pack_scales::pack_scales;
    #[pymodule_export]
    use crate::ops::projections::{deep_gemm_prenorm, deep_gemm_skip_head_mid};
    #[pymodule_export]
    use crate::ops::quantize::{dequantize, quantize};
    #[pymodule_export]
    use crate::settings::Settings;

    #[pymodule_export]
    const LOGITS_ROW_STEP: usize = crate::ops::indexer::DEEP_GEMM_ROW_STEP;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
