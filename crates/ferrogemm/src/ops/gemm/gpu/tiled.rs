//! Binds a product's addresses to a tiled GEMM.

use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::format::Factor;
use crate::jit::KernelSpec;
use crate::kernel::strided::Strided;
use crate::ops::gemm::job::Product;
use crate::ops::gemm::planner::{GemmPlan, PathKernel};
use crate::ops::gemm::tiled::locality::OperandReuse;
use crate::ops::gemm::tiled::maps::{Edge, Maps};
use crate::ops::gemm::tiled::microscales::as_words;
use crate::ops::gemm::tiled::parameters::{Extents, OperandHints, Parameters};
use crate::ops::gemm::tiled::problem::Problem;
use crate::ops::gemm::{sm80, sm90, sm100};
use crate::tensor::Matrices;
use crate::{Result, Settings};

pub(super) fn launch(plan: &GemmPlan, settings: Settings) -> Launch {
    Launch {
        cluster: plan.tiling.cluster.size(),
        shared_bytes: plan.kernel.shared_bytes(),
        ..Launch::new(plan.blocks, plan.kernel.threads(), settings)
    }
}

/// For addressable operands. What the schedule and a gated epilogue read is left empty.
pub(super) fn parameters(
    queue: &Queue,
    product: &Product,
    problem: &Problem,
    plan: &GemmPlan,
) -> Result<Parameters> {
    let swapped = plan.tiling.is_swapped.then(|| product.transposed());
    let product @ &Product { batch, m, n, .. } = swapped.as_ref().unwrap_or(product);
    let Maps { a_map, b_map, edges: [a_edge, b_edge], out_map, stage_bytes } = match &plan.kernel {
        PathKernel::Hopper(kernel) => sm90::maps(queue, product, problem, kernel)?,
        PathKernel::Blackwell(kernel) => sm100::maps(queue, product, problem, kernel)?,
        PathKernel::Portable(kernel) => sm80::maps(product, kernel),
    };
    let hints = |values: &Matrices, reuse: OperandReuse, edge: &Edge| OperandHints {
        has_batch: u32::from(values.batch_stride != 0),
        is_read_once: u32::from(reuse.is_read_once),
        prefetch_stages: reuse.prefetch_stages as i32,
        box_lines: edge.box_lines as i32,
        edge_lines: edge.lines as i32,
    };
    let scales = |factor: &Factor| match factor.scales {
        Some(scales) if problem.is_microscaled() => as_words(scales.entries).into(),
        Some(scales) => scales.entries.into(),
        None => Strided::default(),
    };
    Ok(Parameters {
        a_map,
        b_map,
        a_edge_map: a_edge.map,
        b_edge_map: b_edge.map,
        out_map,
        extents: Extents {
            batch: batch as i32,
            rows: m as i32,
            cols: n as i32,
            k_stages: problem.k_stages() as i32,
            band_height: plan.locality.band_height,
        },
        a: hints(&product.a.values, plan.locality.a, &a_edge),
        b: hints(&product.b.values, plan.locality.b, &b_edge),
        groups: Default::default(),
        gating: Default::default(),
        out_scales: Default::default(),
        k_groups: 0,
        k: product.k as u32,
        stage_bytes,
        alpha: product.alpha,
        a_scales: scales(&product.a),
        b_scales: scales(&product.b),
        out: product.out.into(),
        c: product.c.map(Strided::from).unwrap_or_default(),
        bias: product.bias.map(Strided::from).unwrap_or_default(),
    })
}
