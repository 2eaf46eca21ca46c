//! Launches a product whose K comes in groups.

use super::gemm::{self, Prepared};
use super::{cast, repack, tma};
use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::check::MAX_AXIS;
use crate::ops::gemm::Product;
use crate::ops::k_grouped::{Blocks, Split};
use crate::ops::matrices::Matrices;
use crate::ops::operand::Factor;
use crate::plan::cast::{VECTOR_BYTES, has_vectors};
use crate::plan::gemm::problem::{LINE_BYTES, Problem, Schedule};
use crate::plan::k_group_table::{
    BLOCKS_PER_SM, GroupedOperand, KGroup, KGroupTableKernel, KGroupsView, Parameters, WARPS,
};
use crate::plan::path::KernelPath;
use crate::plan::widen_k_groups;
use crate::{DType, Result, Settings};

/// Describes a group of average length, since the real ones are known only on the device.
pub(crate) fn problem(product: &Product, split: &Split, path: KernelPath) -> Problem {
    let mut problem = gemm::problem(product, path);
    problem.schedule = Schedule::KGroups;
    problem.k = product.k.div_ceil(product.batch.max(1)) as u32;
    problem.a.is_k_major |= split.is_packed[0];
    problem.b.is_k_major |= split.is_packed[1];
    problem
}

pub(crate) fn k_grouped_gemm(
    queue: &Queue,
    settings: Settings,
    product: &Product,
    split: &Split,
) -> Result<()> {
    let problem = problem(product, split, KernelPath::of(queue.gpu.spec(), &settings));
    let table = Scratch::new(queue, product.batch * size_of::<KGroup>())?;
    let (mut a, a_copies) = operand(queue, product, split, &problem, 0)?;
    let (mut b, b_copies) = operand(queue, product, split, &problem, 1)?;

    let stand_in = stand_in(product, &problem, table.address());
    let mut prepared = Prepared::new(queue, settings, &stand_in, &problem)?;
    if prepared.is_swapped {
        (a, b) = (b, a);
    }
    let parameters = Parameters {
        a: GroupedOperand { map: prepared.parameters.a_map, ..a },
        b: GroupedOperand { map: prepared.parameters.b_map, ..b },
        table: table.address(),
        groups: KGroupsView::new(product, split),
    };
    let element_bytes = product.a.values.dtype.size();
    let kernel = KGroupTableKernel { element_bytes, has_plain_maps: prepared.has_plain_maps };
    let function = queue.gpu.function(&kernel)?;
    let room = queue.gpu.spec().sm_count * BLOCKS_PER_SM;
    let may_copy = a_copies.is_some() || b_copies.is_some();
    let blocks = if may_copy { room } else { parameters.groups.count.div_ceil(WARPS).min(room) };
    let launch = Launch::new(blocks, 32 * WARPS, settings);
    // SAFETY: the kernel clamps the groups, and the copies have room for any groups.
    unsafe { queue.launch(function, &launch, &parameters)? };

    prepared.parameters.k_groups = table.address();
    // The maps exist only once the previous kernel has ended, so nothing can be fetched early.
    prepared.parameters.a.prefetch_stages = 0;
    prepared.parameters.b.prefetch_stages = 0;
    // SAFETY: the table has been filled, and it and the copies outlive the kernel.
    unsafe { prepared.launch() }
}

/// For the formats that only the BF16 kernel can serve, once their scales are in their values.
pub(crate) fn widen_first(
    queue: &Queue,
    settings: Settings,
    product: &Product,
    split: &Split,
) -> Result<()> {
    let widen = |factor: Factor, len: usize, is_packed: bool| -> Result<_> {
        let like = Matrices { dtype: DType::BF16, ..factor.values };
        // With contiguous columns, the GEMM reads groups in place wherever they start.
        let (scratch, columns) = repack::room(queue, like, [1, product.k, len])?;
        let (out, groups) = (columns.transposed(), KGroupsView::new(product, split));
        let job = widen_k_groups::Job { factor, len, is_packed, groups, out };
        // SAFETY: the kernel clamps the groups, and the copy has room for all of K.
        unsafe { cast::run(queue, &job.plan(queue.gpu.spec(), settings))? };
        Ok((Factor { values: out, scales: None }, scratch))
    };
    let (a, _a_copy) = widen(product.a, product.m, split.is_packed[0])?;
    let (b, _b_copy) = widen(product.b, product.n, split.is_packed[1])?;
    let split =
        Split { blocks: Blocks::of(None), scale_blocks: MAX_AXIS, is_packed: [false; 2], ..*split };
    k_grouped_gemm(queue, settings, &Product { a, b, ..*product }, &split)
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
fn operand<'q>(
    queue: &'q Queue,
    product: &Product,
    split: &Split,
    problem: &Problem,
    which: usize,
) -> Result<(GroupedOperand, Option<Scratch<'q>>)> {
    let (values, side) = [(product.a.values, problem.a), (product.b.values, problem.b)][which];
    let (len, k, size) = (side.len as usize, product.k, values.dtype.size());
    let is_packed = split.is_packed[which];
    let is_aligned = |elements: usize| (elements * size).is_multiple_of(VECTOR_BYTES);

    let is_addressable = tma::is_addressable(&values, len, k) && values.col_stride == 1;
    let may_stay = if is_packed { values.col_stride == 1 } else { is_addressable };
    let stays = is_addressable && is_aligned(split.alignment) && (!is_packed || is_aligned(k));
    let copies = if k == 0 || !side.is_k_major || stays {
        None
    } else {
        // Each group's rows are padded to whole lines.
        let lines = (k * size).div_ceil(LINE_BYTES as usize) + product.batch.min(k);
        let bytes = (lines * LINE_BYTES as usize).saturating_mul(len);
        Some(Scratch::new(queue, bytes)?)
    };
    let has_column_vectors = has_vectors(&values.transposed(), len, VECTOR_BYTES / size);
    let operand = GroupedOperand {
        map: Default::default(),
        values: values.into(),
        copies: copies.as_ref().map_or(0, Scratch::address),
        len: side.len,
        is_packed: is_packed.into(),
        is_k_major: side.is_k_major.into(),
        may_stay: may_stay.into(),
        has_column_vectors: (has_column_vectors && !is_packed).into(),
    };
    Ok((operand, copies))
}
