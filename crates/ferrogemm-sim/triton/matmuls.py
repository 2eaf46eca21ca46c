"""Small matmuls for Triton to compile. They say what to compute; Triton chooses the descriptors,
the layouts in tensor memory and the instructions.

`a` is [M, K] and `b` is [N, K]. A `*_row` is the number of stored elements in a row.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell


@triton.jit
def plain(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
    depth: tl.constexpr,
    a_is_k_major: tl.constexpr,
    b_is_k_major: tl.constexpr,
) -> None:
    rows, cols = tl.arange(0, m)[:, None], tl.arange(0, n)[None, :]
    total = tl.zeros((m, n), tl.float32)
    for step in range(steps.to(tl.int32)):
        ks = step * depth + tl.arange(0, depth)
        left = tl.load(a + (rows * k + ks[None, :] if a_is_k_major else rows + ks[None, :] * m))
        right = tl.load(b + (cols * k + ks[:, None] if b_is_k_major else cols + ks[:, None] * n))
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + cols, total)


@triton.jit
def part_of_rows(
    matrix: tl.tensor, step: tl.tensor, rows: tl.constexpr, row: tl.constexpr, steps: tl.constexpr
) -> tl.tensor:
    width: tl.constexpr = row // steps
    columns = step * width + tl.arange(0, width)
    return tl.load(matrix + tl.arange(0, rows)[:, None] * row + columns[None, :])


@triton.jit
def scaled(
    a: tl.tensor,
    b: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    m: tl.constexpr,
    n: tl.constexpr,
    a_row: tl.constexpr,
    b_row: tl.constexpr,
    scale_row: tl.constexpr,
    a_format: tl.constexpr,
    b_format: tl.constexpr,
    steps: tl.constexpr,
) -> None:
    total = tl.zeros((m, n), tl.float32)
    for step in range(steps):
        total = tl.dot_scaled(
            part_of_rows(a, step, m, a_row, steps),
            part_of_rows(a_scales, step, m, scale_row, steps),
            a_format,
            part_of_rows(b, step, n, b_row, steps).T,
            part_of_rows(b_scales, step, n, scale_row, steps),
            b_format,
            total,
        )
    tl.store(out + tl.arange(0, m)[:, None] * n + tl.arange(0, n)[None, :], total)


@gluon.jit
def offsets(rows: gl.constexpr, row: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    down = gl.arange(0, rows, gl.SliceLayout(1, layout))
    return down[:, None] * row + gl.arange(0, row, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def to_shared(
    matrix: gl.tensor,
    rows: gl.constexpr,
    row: gl.constexpr,
    layout: gl.constexpr,
    split: gl.constexpr,
) -> gl.shared_memory_descriptor:
    # With more threads than rows, two warps would store the same values, which is a race.
    blocked: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0], split)
    values = gl.load(matrix + offsets(rows, row, blocked))
    return gl.allocate_shared_memory(values.dtype, [rows, row], layout, values)


@gluon.jit
def half_in_each_block(
    matrix: gl.tensor, rows: gl.constexpr, k: gl.constexpr, is_k_major: gl.constexpr
) -> gl.shared_memory_descriptor:
    split: gl.constexpr = [[1, 0]] if is_k_major else [[0, 1]]
    bits: gl.constexpr = matrix.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(128, bits, cga_layout=split)
    if is_k_major:
        operand = to_shared(matrix, rows, k, layout, split)
    else:
        operand = to_shared(matrix, k, rows, layout, split).permute((1, 0))
    return operand


@gluon.jit
def pair(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    m: gl.constexpr,
    n: gl.constexpr,
    k: gl.constexpr,
    a_is_k_major: gl.constexpr,
    b_is_k_major: gl.constexpr,
) -> None:
    left = half_in_each_block(a, m, k, a_is_k_major)
    right = half_in_each_block(b, n, k, b_is_k_major)
    layout: gl.constexpr = blackwell.TensorMemoryLayout([128, n], 1, [[1, 0]], True)
    total = blackwell.allocate_tensor_memory(gl.float32, [m, n], layout)
    done = blackwell.mbarrier.allocate_mbarrier()
    blackwell.mbarrier.init(done, count=1)
    blackwell.fence_async_shared()
    blackwell.cluster.barrier()
    blackwell.tcgen05_mma(left, right.permute((1, 0)), total, use_acc=False, mbarriers=[done])
    blackwell.mbarrier.wait(done, 0, deps=[left, right])
    registers: gl.constexpr = total.get_reg_layout()
    gl.store(out + offsets(m, n, registers), total.load(registers))


@gluon.constexpr_function
def operand_layout(is_padded: bool, split: list[list[int]]) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, 8, fp4_padded=is_padded, cga_layout=split)


@gluon.constexpr_function
def scale_layout(rows: int, row: int, split: list[list[int]]) -> gl.SharedLinearLayout:
    """Triton refuses the copy unless `tcgen05.cp` can make its scale layout out of this one."""
    bases = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    is_divided = [1, 0] in split
    if rows == 256 and not is_divided:
        bases.append([128, 0])
    if row == 8:
        bases.append([0, 4])
    return gl.SharedLinearLayout(bases, [[128, 0]] if is_divided else split)


@gluon.jit
def copied_scales(
    a: gl.tensor,
    b: gl.tensor,
    a_scales: gl.tensor,
    b_scales: gl.tensor,
    out: gl.tensor,
    m: gl.constexpr,
    n: gl.constexpr,
    a_row: gl.constexpr,
    b_row: gl.constexpr,
    scale_row: gl.constexpr,
    a_format: gl.constexpr,
    b_format: gl.constexpr,
    load_shape: gl.constexpr,
) -> None:
    """As the library works: scales go through `tcgen05.cp`, and 256 rows take a pair of blocks."""
    is_pair: gl.constexpr = m == 256
    divided: gl.constexpr = [[1, 0]] if is_pair else []
    whole: gl.constexpr = [[0, 0]] if is_pair else []
    left = to_shared(a, m, a_row, operand_layout(a_row < b_row, divided), divided)
    right = to_shared(b, n, b_row, operand_layout(b_row < a_row, divided), divided)
    staged_a = to_shared(a_scales, m, scale_row, scale_layout(m, scale_row, divided), divided)
    staged_b = to_shared(b_scales, n, scale_row, scale_layout(n, scale_row, whole), whole)

    layout: gl.constexpr = blackwell.TensorMemoryLayout([128, n], 1, divided, is_pair)
    total = blackwell.allocate_tensor_memory(gl.float32, [m, n], layout)
    of_a = blackwell.allocate_tensor_memory(
        gl.uint8, [m, scale_row], blackwell.TensorMemoryScalesLayout(divided)
    )
    of_b = blackwell.allocate_tensor_memory(
        gl.uint8, [n, scale_row], blackwell.TensorMemoryScalesLayout(whole)
    )
    done = blackwell.mbarrier.allocate_mbarrier()
    blackwell.mbarrier.init(done, count=1)
    blackwell.fence_async_shared()
    if is_pair:
        blackwell.cluster.barrier()
    blackwell.tcgen05_copy(staged_a, of_a)
    blackwell.tcgen05_copy(staged_b, of_b)
    blackwell.tcgen05_mma_scaled(
        left, right.permute((1, 0)), total, of_a, of_b, a_format, b_format, use_acc=False
    )
    blackwell.tcgen05_commit(done)
    blackwell.mbarrier.wait(done, 0, deps=[left, right, staged_a, staged_b])
    registers: gl.constexpr = total.get_reg_layout(instr_variant=load_shape)
    gl.store(out + offsets(m, n, registers), total.load(registers))
