//! Every operation through the public API, on each kind of device. See the crate's documentation.

mod attention;
mod blackwell;
mod einsum;
mod faults;
mod gemm;
mod grouping;
mod indexer;
mod k_groups;
mod k_groups_mx;
mod kernels;
mod linear;
mod microscale;
mod mixed;
mod moe;
mod moe_case;
mod odd_views;
mod pack_scales;
mod portable;
mod prenorm;
mod quantize;
mod route;
mod row_groups;
mod settings;
mod streams;

use ferrogemm::DType;

const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
const INPUTS: [DType; 3] = [DType::E4M3, DType::BF16, DType::F16];

fn main() {
    let modules = [
        kernels::tests,
        gemm::tests,
        row_groups::tests,
        k_groups::tests,
        k_groups_mx::tests,
        quantize::tests,
        linear::tests,
        microscale::tests,
        mixed::tests,
        einsum::tests,
        prenorm::tests,
        portable::tests,
        pack_scales::tests,
        faults::tests,
        odd_views::tests,
        settings::tests,
        streams::tests,
        moe::tests,
        route::tests,
        indexer::tests,
        attention::tests,
        blackwell::tests,
    ];
    ferrogemm_suite::main(modules.into_iter().flat_map(|tests| tests()).collect())
}
