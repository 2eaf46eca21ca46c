//! The general path: copying an operand into a layout that TMA can address.

use super::elementwise::{TileGrid, TileShape};
use super::strided::Strided;
use super::{KernelCall, VECTOR_BYTES, has_vectors};
use crate::cuda::queue::Queue;
use crate::jit::{KernelSpec, kernel_struct};
use crate::tensor::Matrices;
use crate::{DType, Result, Settings};

/// TMA reads rows fastest when they start on a cache line.
const LINE_BYTES: usize = 128;

kernel_struct! {
    pub(crate) struct Parameters {
        source: Strided,
        target: Strided,
        grid: TileGrid,
    }
}

/// A kernel of `common/repack.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RepackKernel {
    /// 1 or 2.
    pub element_bytes: usize,
    /// Whether the source is column-major and aligned.
    pub transposing: bool,
}

impl RepackKernel {
    fn tile(&self) -> TileShape {
        let chunk = VECTOR_BYTES / self.element_bytes;
        if self.transposing {
            TileShape { rows: 8 * chunk, cols: 8 * chunk, chunk, threads: 64, blocks_per_sm: 8 }
        } else {
            TileShape { rows: 32, cols: 8 * chunk, chunk, threads: 256, blocks_per_sm: 4 }
        }
    }

    fn function(&self) -> &'static str {
        if self.transposing { "repack_transposing" } else { "repack_gathering" }
    }
}

impl KernelSpec for RepackKernel {
    fn name(&self) -> String {
        format!("ferrogemm_{}_{}bit", self.function(), 8 * self.element_bytes)
    }

    fn source(&self) -> String {
        // Only bits are moved, so one type stands for all of its size.
        let element = if self.element_bytes == 1 { DType::E4M3 } else { DType::BF16 };
        let function = ["common/repack", self.function()];
        self.tile().source::<Parameters>(&self.name(), function, ("Element", element), &[])
    }
}

/// Lays a copy out, at the address that `allocate` gives for its size. That size may have saturated.
pub(crate) fn target(
    source: &Matrices,
    [batch, rows, cols]: [usize; 3],
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<Matrices> {
    let size = source.dtype.size();
    let alignment = if cols * size > LINE_BYTES / 2 { LINE_BYTES } else { VECTOR_BYTES };
    let row_stride = (cols.max(1) * size).next_multiple_of(alignment) / size;
    let (copies, batch_stride) = match source.batch_stride {
        0 => (1, 0),
        _ => (batch, rows * row_stride),
    };
    let address = allocate((rows * row_stride * size).saturating_mul(copies))?;
    Ok(Matrices { address, batch_stride, row_stride, col_stride: 1, ..*source })
}

pub(crate) fn plan(
    source: &Matrices,
    target: &Matrices,
    [batch, rows, cols]: [usize; 3],
    settings: Settings,
) -> Result<KernelCall<RepackKernel, Parameters>> {
    let element_bytes = source.dtype.size();
    let transposing = has_vectors(&source.transposed(), rows, VECTOR_BYTES / element_bytes);
    let kernel = RepackKernel { element_bytes, transposing };
    let copies = if source.batch_stride == 0 { 1 } else { batch };
    let (source, shape) = match transposing {
        true => (source.transposed(), [copies, cols, rows]),
        false => (*source, [copies, rows, cols]),
    };
    let (grid, launch) = kernel.tile().cover(shape, settings)?;
    let parameters = Parameters { source: source.into(), target: (*target).into(), grid };
    Ok(KernelCall { kernel, launch, parameters })
}

/// Copies a view of 1- or 2-byte elements into memory that `allocate` gives, in [`target`]'s layout.
///
/// The copy has a column stride of one and a row stride that is a multiple of 16 bytes, even along
/// an axis of length one. A batch stride of zero stays zero.
///
/// # Safety
/// The source and the new memory must be on the queue's device, and outlast the work.
pub(crate) unsafe fn repack(
    queue: &Queue,
    settings: Settings,
    source: Matrices,
    shape: [usize; 3],
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<Matrices> {
    let target = target(&source, shape, allocate)?;
    if !shape.contains(&0) {
        // SAFETY: passed on from the caller.
        unsafe { plan(&source, &target, shape, settings)?.enqueue(queue)? };
    }
    Ok(target)
}
