//! Prepares a tiled GEMM whose K comes in groups.

use super::tiled;
use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::kernel::{KernelCall, LINE_BYTES, VECTOR_BYTES, WARP_SIZE, has_vectors, tma};
use crate::ops::gemm::job::{Product, Split};
use crate::ops::gemm::planner::{GemmPlan, PathKernel};
use crate::ops::gemm::pre_pass::k_group_table::{
    self, BLOCKS_PER_SM, GroupedOperand, KGroupTableKernel, KGroupsView, WARPS,
};
use crate::ops::gemm::tiled::parameters::{KGroup, Parameters};
use crate::ops::gemm::tiled::problem::Problem;
use crate::tensor::Matrices;
use crate::{Result, Settings};

/// Enqueues the kernel that describes each group, and fills in the parameters of the GEMM after it.
///
/// # Safety
/// The product's memory and what `allocate` gives must be on the queue's device, and outlast the work.
pub(super) unsafe fn enqueue_table(
    queue: &Queue,
    settings: Settings,
    (product, split): (&Product, &Split),
    (problem, plan): (&Problem, &GemmPlan),
    gemm: &mut Parameters,
    mut allocate: impl FnMut(usize) -> Result<u64>,
) -> Result<()> {
    let table = allocate(product.batch * size_of::<KGroup>())?;
    let mut a = operand(product, split, problem, 0, &mut allocate)?;
    let mut b = operand(product, split, problem, 1, &mut allocate)?;
    tiled::bind(queue, &stand_in(product, problem, table), problem, plan, gemm)?;
    if plan.tiling.is_swapped {
        (a, b) = (b, a);
    }
    let capability = queue.gpu.spec().capability;
    let parameters = k_group_table::Parameters {
        a: GroupedOperand { map: gemm.a_map.for_small_tensor(capability), ..a },
        b: GroupedOperand { map: gemm.b_map.for_small_tensor(capability), ..b },
        table,
        groups: KGroupsView::new(product, split),
    };
    let kernel = KGroupTableKernel {
        element_bytes: product.a.values.dtype.size(),
        has_plain_maps: matches!(plan.kernel, PathKernel::Portable(_)),
    };
    let room = queue.gpu.spec().sm_count * BLOCKS_PER_SM;
    let may_copy = a.copies != 0 || b.copies != 0;
    let blocks = if may_copy { room } else { parameters.groups.count.div_ceil(WARPS).min(room) };
    let launch = Launch::new(blocks, WARPS * WARP_SIZE, settings);
    // SAFETY: the kernel clamps the groups, and the copies have room for any groups.
    unsafe { KernelCall { kernel, launch, parameters }.enqueue(queue)? };

    gemm.k_groups = table;
    // The maps exist only once the previous kernel has ended, so nothing can be fetched early.
    (gemm.a.prefetch_stages, gemm.b.prefetch_stages) = (0, 0);
    Ok(())
}

/// The product that the GEMM kernel is set up for. Its maps are only templates, so a K-major
/// operand becomes one that is addressable. A group's matrix of scales starts at its first block.
fn stand_in(product: &Product, problem: &Problem, any_address: u64) -> Product {
    let mut product = *product;
    let row_stride = product.k.next_multiple_of(VECTOR_BYTES);
    for (factor, side) in [(&mut product.a, problem.a), (&mut product.b, problem.b)] {
        if side.is_k_major {
            factor.values =
                Matrices { address: any_address, row_stride, col_stride: 1, ..factor.values };
        }
        if let Some(scales) = &mut factor.scales {
            scales.entries.batch_stride = scales.entries.col_stride;
        }
    }
    product
}

/// Describes `a` (0) or `b` (1), and finds room for its groups if any may need copying.
fn operand(
    product: &Product,
    split: &Split,
    problem: &Problem,
    which: usize,
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<GroupedOperand> {
    let (values, side) = [(product.a.values, problem.a), (product.b.values, problem.b)][which];
    let (len, k, size) = (side.len as usize, product.k, values.dtype.size());
    let is_packed = split.is_packed[which];
    let is_aligned = |elements: usize| (elements * size).is_multiple_of(VECTOR_BYTES);

    let is_addressable = tma::is_addressable(&values, len, k) && values.col_stride == 1;
    let may_stay = if is_packed { values.col_stride == 1 } else { is_addressable };
    let stays = is_addressable && is_aligned(split.alignment) && (!is_packed || is_aligned(k));
    let copies = if k == 0 || !side.is_k_major || stays {
        0
    } else {
        // Each group's rows are padded to whole lines.
        let lines = (k * size).div_ceil(LINE_BYTES as usize) + product.batch.min(k);
        let bytes = (lines * LINE_BYTES as usize).saturating_mul(len);
        allocate(bytes)?
    };
    let has_column_vectors = has_vectors(&values.transposed(), len, VECTOR_BYTES / size);
    Ok(GroupedOperand {
        map: Default::default(),
        values: values.into(),
        copies,
        len: side.len,
        is_packed: is_packed.into(),
        is_k_major: side.is_k_major.into(),
        may_stay: may_stay.into(),
        has_column_vectors: (has_column_vectors && !is_packed).into(),
    })
}
