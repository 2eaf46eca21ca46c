//! The one or two passes that find the largest finite magnitude of each matrix.

use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::is_column_major;
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors};
use crate::tensor::Matrices;
use crate::{DType, Result, Settings};

const TILE: TileShape = TileShape { rows: 32, cols: 256, chunk: 8, threads: 256, blocks_per_sm: 4 };
/// Up to this many tiles, one block is quicker than a second launch.
const TILES_OF_ONE_BLOCK: usize = 4;

kernel_struct! {
    pub(crate) struct Parameters {
        x: Strided,
        out: Strided,
        grid: TileGrid,
        /// Blocks for each matrix. Several each store their largest magnitude, and one the scale.
        parts: u32,
    }
}

/// The kernel of `quantize/tensor_scale.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TensorScaleKernel {
    /// The type of `x`.
    pub input: DType,
    /// Whether `x` has aligned, contiguous rows.
    pub vectors: bool,
}

impl KernelSpec for TensorScaleKernel {
    fn name(&self) -> String {
        format!(
            "ferrogemm_tensor_scale_{}{}",
            self.input,
            if self.vectors { "" } else { "_strided" }
        )
    }

    fn source(&self) -> String {
        let (function, input) = (["quantize/tensor_scale", "tensor_scale"], ("Input", self.input));
        TILE.source::<Parameters>(&self.name(), function, input, &[("VECTORS", &self.vectors)])
    }
}

/// How many blocks should share each matrix of a non-empty stack.
pub(crate) fn parts([batch, rows, cols]: [usize; 3], sms: u32) -> usize {
    let tiles = rows.div_ceil(TILE.rows) * cols.div_ceil(TILE.cols);
    let room = (sms * TILE.blocks_per_sm) as usize / batch;
    if tiles <= TILES_OF_ONE_BLOCK { 1 } else { tiles.min(room).max(1) }
}

pub(crate) fn plan(
    [batch, rows, cols]: [usize; 3],
    x: Matrices,
    out: Matrices,
    parts: usize,
    settings: Settings,
) -> Result<KernelCall<TensorScaleKernel, Parameters>> {
    let (x, rows, cols) =
        if is_column_major(&x) { (x.transposed(), cols, rows) } else { (x, rows, cols) };
    let kernel = TensorScaleKernel { input: x.dtype, vectors: has_vectors(&x, cols, TILE.chunk) };
    let (grid, mut launch) = TILE.cover([batch, rows, cols], settings)?;
    launch.grid[0] = (batch * parts) as u32;
    let parameters = Parameters { x: x.into(), out: out.into(), grid, parts: parts as u32 };
    Ok(KernelCall { kernel, launch, parameters })
}

/// # Safety
/// `x` and `out` must describe memory of the queue's device that outlasts the work.
pub(crate) unsafe fn run(
    queue: &Queue,
    settings: Settings,
    shape @ [batch, ..]: [usize; 3],
    x: Matrices,
    out: Matrices,
) -> Result<()> {
    let parts = parts(shape, queue.gpu.spec().sm_count);
    if parts == 1 {
        // SAFETY: passed on from the caller.
        return unsafe { plan(shape, x, out, 1, settings)?.enqueue(queue) };
    }
    let scratch = Scratch::new(queue, batch * parts * size_of::<f32>())?;
    let (address, dtype) = (scratch.address(), DType::F32);
    let maxima = Matrices { address, dtype, batch_stride: parts, row_stride: 0, col_stride: 1 };
    // SAFETY: passed on from the caller, and scratch is released in stream order.
    unsafe {
        plan(shape, x, maxima, parts, settings)?.enqueue(queue)?;
        plan([batch, 1, parts], maxima, out, 1, settings)?.enqueue(queue)
    }
}
