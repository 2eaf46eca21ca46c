//! Copies `i64` indices for the kernels that read only `i32`.

use super::KernelCall;
use super::elementwise::{TileGrid, TileShape};
use super::strided::Strided;
use crate::cuda::queue::Queue;
use crate::jit::{KernelSpec, kernel_struct};
use crate::tensor::Matrices;
use crate::{DType, Result, Settings};

const TILE: TileShape = TileShape { rows: 1, cols: 256, chunk: 1, threads: 256, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct Parameters {
        source: Strided,
        target: Strided,
        grid: TileGrid,
    }
}

/// The kernel of `common/narrow.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct NarrowKernel;

impl KernelSpec for NarrowKernel {
    fn name(&self) -> String {
        "ferrogemm_narrow_indices".into()
    }

    fn source(&self) -> String {
        let function = ["common/narrow", "narrow_indices"];
        TILE.source_with_types::<Parameters>(&self.name(), function, &[], &[])
    }
}

/// Points a matrix of `i64` indices at a saturated copy in `i32`. Any other stays as it is.
///
/// # Safety
/// The indices and the memory that `allocate` gives must be on the queue's device, and outlast the work.
pub(crate) unsafe fn narrow(
    queue: &Queue,
    settings: Settings,
    indices: &mut Matrices,
    [rows, cols]: [usize; 2],
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<()> {
    if indices.dtype != DType::I64 || rows == 0 || cols == 0 {
        return Ok(());
    }
    let shape = [1, rows, cols];
    let (grid, launch) = TILE.cover(shape, settings)?;
    let address = allocate(rows * cols * size_of::<i32>())?;
    let target = Matrices::rows(address, DType::I32, cols).window([0; 3], shape);
    let parameters = Parameters { source: (*indices).into(), target: target.into(), grid };
    *indices = target;
    // SAFETY: passed on from the caller.
    unsafe { KernelCall { kernel: NarrowKernel, launch, parameters }.enqueue(queue) }
}
