//! Binds a product's addresses to a tiled GEMM.

use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::format::Factor;
use crate::jit::KernelSpec;
use crate::kernel::strided::Strided;
use crate::ops::gemm::job::Product;
use crate::ops::gemm::planner::{GemmPlan, PathKernel};
use crate::ops::gemm::tiled::locality::OperandReuse;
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

/// Fills in blank parameters for addressable operands, but not what the schedule and a gated
/// epilogue read. They are a kilobyte, so they are not passed by value.
pub(super) fn bind(
    queue: &Queue,
    product: &Product,
    problem: &Problem,
    plan: &GemmPlan,
    parameters: &mut Parameters,
) -> Result<()> {
    let swapped = plan.tiling.is_swapped.then(|| product.transposed());
    let product @ &Product { batch, m, n, .. } = swapped.as_ref().unwrap_or(product);
    let hints = |values: &Matrices, reuse: OperandReuse| OperandHints {
        has_batch: u32::from(values.batch_stride != 0),
        is_read_once: u32::from(reuse.is_read_once),
        prefetch_stages: reuse.prefetch_stages as i32,
        ..OperandHints::default()
    };
    let in_words =
        |entries: Option<Matrices>| entries.map(as_words).map(Strided::from).unwrap_or_default();
    let scales = |factor: &Factor| in_words(factor.scales.map(|scales| scales.entries));
    parameters.extents = Extents {
        batch: batch as i32,
        rows: m as i32,
        cols: n as i32,
        k_stages: problem.k_slices().div_ceil(plan.tiling.slices()) as i32,
        band_height: plan.locality.band_height,
    };
    parameters.a = hints(&product.a.values, plan.locality.a);
    parameters.b = hints(&product.b.values, plan.locality.b);
    (parameters.k, parameters.alpha) = (product.k as u32, product.alpha);
    (parameters.a_scales, parameters.b_scales) = (scales(&product.a), scales(&product.b));
    if let (Some(scales), None) = (product.a.scales, product.b.scales) {
        parameters.b_scales = in_words(scales.zero_points.or(scales.of_tensor));
    }
    parameters.out = product.out.into();
    parameters.c = product.c.map(Strided::from).unwrap_or_default();
    parameters.bias = product.bias.map(Strided::from).unwrap_or_default();
    match &plan.kernel {
        PathKernel::Hopper(kernel) => {
            parameters.next_kernel_lead =
                sm90::next_kernel_lead(problem, &plan.tiling, plan.blocks);
            sm90::set_maps(queue, product, problem, kernel, parameters)?
        }
        PathKernel::Blackwell(kernel) => {
            sm100::set_maps(queue, product, problem, kernel, parameters)?
        }
        PathKernel::Portable(kernel) => sm80::set_maps(product, kernel, parameters),
    }
    Ok(())
}
