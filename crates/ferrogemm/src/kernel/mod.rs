//! What the operations share on a GPU.

pub(crate) mod divisor;
pub(crate) mod elementwise;
pub(crate) mod narrow;
pub(crate) mod page_list;
pub(crate) mod plain_map;
pub(crate) mod repack;
pub(crate) mod scale_view;
pub(crate) mod source;
pub(crate) mod strided;
pub(crate) mod tcgen05;
pub(crate) mod tma;
pub(crate) mod wgmma;

use crate::Result;
use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::jit::{KernelField, KernelSpec};
use crate::tensor::Matrices;

pub(crate) const WARP_SIZE: u32 = 32;
/// The widest access to global memory.
pub(crate) const VECTOR_BYTES: usize = 16;
/// A swizzled row of shared memory, and so the bytes along K in one pipeline stage.
pub(crate) const LINE_BYTES: u32 = 128;
pub(crate) const BARRIER_BYTES: u32 = 8;

/// A kernel, its geometry and its parameters.
pub(crate) struct KernelCall<Kernel, Parameters> {
    pub kernel: Kernel,
    pub launch: Launch,
    pub parameters: Parameters,
}

impl<Kernel: KernelSpec, Parameters: KernelField> KernelCall<Kernel, Parameters> {
    /// Compiles the kernel if need be, and enqueues it.
    ///
    /// # Safety
    /// The parameters must be the kernel's own, and describe memory of the queue's device that
    /// stays allocated until the kernel ends.
    pub unsafe fn enqueue(&self, queue: &Queue) -> Result<()> {
        let function = queue.gpu.function(&self.kernel)?;
        // SAFETY: passed on from the caller.
        unsafe { queue.launch(function, &self.launch, &self.parameters) }
    }
}

/// Whether rows of `cols` elements split into aligned vectors of `chunk` contiguous elements.
pub(crate) fn has_vectors(matrices: &Matrices, cols: usize, chunk: usize) -> bool {
    let size = matrices.dtype.size();
    let alignment = VECTOR_BYTES.min(chunk * size);
    let steps =
        [matrices.address as usize, matrices.batch_stride * size, matrices.row_stride * size];
    matrices.col_stride == 1
        && cols.is_multiple_of(chunk)
        && steps.iter().all(|step| step.is_multiple_of(alignment))
}

/// Whether memory runs down the columns, so that a kernel had better see the transpose.
pub(crate) fn is_column_major(matrices: &Matrices) -> bool {
    matrices.row_stride == 1 && matrices.col_stride != 1
}
