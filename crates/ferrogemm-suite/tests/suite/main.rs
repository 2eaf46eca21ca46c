//! Every operation through the public API, on each kind of device. See the crate's documentation.

use ferrogemm::DType;

const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
const INPUTS: [DType; 3] = [DType::E4M3, DType::BF16, DType::F16];

mod four_bit;
mod grouping;
mod machine_code;
mod moe_case;
mod moe_model;

/// Declares each module, and runs what its `tests` lists. The longest go first.
macro_rules! suite {
    ($($module:ident)*) => {
        $(mod $module;)*

        fn main() {
            ferrogemm_suite::main([$($module::tests()),*].into_iter().flatten().collect())
        }
    };
}

suite! {
    kernels
    gemm
    row_groups
    k_groups
    k_groups_mx
    quantize
    linear
    split_tail
    microscale
    mixed
    w4a16
    w4a8
    int4
    dispatch
    formats
    einsum
    prenorm
    portable
    pack_scales
    faults
    odd_views
    settings
    streams
    serving
    partitions
    moe
    moe_variants
    rms_norm
    activate
    quantized_rows
    rope
    embedding
    sublayer
    route
    sampling
    indexer
    attention
    delta_net
    blackwell
}
