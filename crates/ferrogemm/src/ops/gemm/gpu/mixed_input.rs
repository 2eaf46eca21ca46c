//! Binds a product's addresses to a mixed-input GEMM.

use crate::Settings;
use crate::cuda::driver::Launch;
use crate::jit::KernelSpec;
use crate::kernel::strided::Strided;
use crate::ops::gemm::job::Product;
use crate::ops::gemm::mixed_input::MixedPlan;
use crate::ops::gemm::mixed_input::kernel::{Parameters, SideView};
use crate::ops::gemm::mixed_input::types::STAGE_K;
use crate::ops::gemm::tiled::parameters::{Extents, RowGroupsView};

/// Rows of weights whose tiles are in flight together.
const BAND_ROWS: u32 = 2048;

pub(super) fn launch(plan: &MixedPlan, settings: Settings) -> Launch {
    Launch {
        cluster: plan.kernel.tiling.k_splits,
        shared_bytes: plan.kernel.shared_bytes(),
        ..Launch::new(plan.blocks, plan.kernel.threads(), settings)
    }
}

/// For operands whose rows are contiguous and start on 16 bytes.
pub(super) fn parameters(product: &Product, plan: &MixedPlan, groups: RowGroupsView) -> Parameters {
    let (&Product { batch, m, n, k, .. }, swapped) = (product, product.transposed());
    Parameters {
        weights: SideView::new(&product.b, n, k),
        tokens: SideView::new(&product.a, m, k),
        extents: Extents {
            batch: batch as i32,
            rows: n as i32,
            cols: m as i32,
            k_stages: (k as u32).div_ceil(STAGE_K) as i32,
            band_height: BAND_ROWS.min(n as u32).div_ceil(plan.kernel.tiling.rows),
        },
        alpha: product.alpha,
        out: swapped.out.into(),
        c: swapped.c.map(Strided::from).unwrap_or_default(),
        bias: swapped.bias.map(Strided::from).unwrap_or_default(),
        groups,
    }
}
