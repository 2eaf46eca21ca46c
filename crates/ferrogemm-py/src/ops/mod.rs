//! One file for each operation, named as its folder in the library.

// Python's keyword arguments are a function's parameters.
#![allow(clippy::too_many_arguments)]

use pyo3::prelude::*;

/// Declares each file, and adds its functions to the module.
macro_rules! operations {
    ($($file:ident { $($function:ident),* })*) => {
        $(mod $file;)*

        pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $($(module.add_function(wrap_pyfunction!($file::$function, module)?)?;)*)*
            Ok(())
        }
    };
}

operations! {
    gemm { gemm, deep_gemm_dense }
    grouped { grouped_gemm, deep_gemm_m_grouped }
    k_grouped { k_grouped_gemm, deep_gemm_k_grouped }
    linear { linear }
    layer { call_layer, run_layer }
    einsum { einsum, deep_gemm_einsum, deep_gemm_quantized_einsum }
    gapped { deep_gemm_skip_head_mid }
    prenorm { deep_gemm_prenorm, deep_gemm_dual_prenorm }
    quantize { quantize }
    dequantize { dequantize }
    pack_scales { pack_scales }
    indexer { indexer_logits, indexer_topk, deep_gemm_logits }
    rms_norm { rms_norm, call_norm }
    activate { activate }
    route { route }
    sampling { sample }
    mlp { call_mlp }
    moe { moe, moe_step }
    sublayer { sublayer }
    attention { attention, paged_attention, mla_attention, sparse_attention, attention_tilings }
    rope { rope, append_kv, rope_append_kv }
    embedding { embedding }
    delta_net { gated_delta_net }
}
