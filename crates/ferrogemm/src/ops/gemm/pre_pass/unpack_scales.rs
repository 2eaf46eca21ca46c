//! The kernel that turns E8M0 scales into FP32 ones.

use crate::format::Scales;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::KernelCall;
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::scale_view::ScaleView;
use crate::kernel::strided::Strided;
use crate::tensor::Matrices;
use crate::{DType, Format, Result, Settings};

const TILE: TileShape = TileShape { rows: 16, cols: 32, chunk: 1, threads: 256, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct Parameters {
        scales: ScaleView,
        out: Strided,
        grid: TileGrid,
    }
}

/// The kernel of `gemm/pre_pass/unpack_scales.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UnpackScalesKernel;

impl KernelSpec for UnpackScalesKernel {
    fn name(&self) -> String {
        "ferrogemm_unpack_scales".into()
    }

    fn source(&self) -> String {
        TILE.source::<Parameters>(
            &self.name(),
            ["gemm/pre_pass/unpack_scales", "unpack_scales"],
            ("Scale", DType::E8M0),
            &[],
        )
    }
}

/// The copies, rows and scales along K that a stack of this shape really has.
fn distinct_scales(scales: &Scales, [batch, rows, k]: [usize; 3]) -> [usize; 3] {
    let (entries, [down, count]) = (scales.entries, scales.format.scale_shape(rows, k));
    [
        if entries.batch_stride == 0 { 1 } else { batch },
        if entries.row_stride == 0 { 1 } else { down },
        count,
    ]
}

/// The FP32 scales, by column, at the address that `allocate` gives.
pub(super) fn target(
    scales: Scales,
    shape: [usize; 3],
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<Scales> {
    let distinct @ [copies, rows, count] = distinct_scales(&scales, shape);
    let address = allocate((rows * count).saturating_mul(copies * size_of::<f32>()))?;
    let (dtype, batch_stride) = (DType::F32, rows * count);
    let entries = Matrices { address, dtype, batch_stride, row_stride: 1, col_stride: rows };
    let format = Format::of(scales.format.element(), dtype, scales.format.block());
    Ok(Scales::of(entries.window([0; 3], distinct), format))
}

pub(super) fn plan(
    scales: Scales,
    target: Scales,
    shape: [usize; 3],
    settings: Settings,
) -> Result<KernelCall<UnpackScalesKernel, Parameters>> {
    let [copies, rows, count] = distinct_scales(&scales, shape);
    let (grid, launch) = TILE.cover([copies, count, rows], settings)?;
    let parameters = Parameters { scales: scales.into(), out: target.entries.into(), grid };
    Ok(KernelCall { kernel: UnpackScalesKernel, launch, parameters })
}
