//! The kernel that turns a K-grouped FP8 operand and its scales into BF16.

use super::k_group_table::{BLOCKS_PER_SM, KGroupsView, WARPS};
use crate::cuda::driver::Launch;
use crate::format::{Factor, MX_BLOCK};
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::scale_view::ScaleView;
use crate::kernel::source::Source;
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors};
use crate::tensor::Matrices;
use crate::{DType, DeviceSpec, Settings};

/// The rows that a thread takes, and those of a warp's tile.
const CHUNK: usize = 8;
const TILE_ROWS: usize = 128;

kernel_struct! {
    pub(crate) struct Parameters {
        /// Rows run along M or N, and columns along K.
        values: Strided,
        scales: ScaleView,
        out: Strided,
        groups: KGroupsView,
        len: u32,
        is_packed: u32,
        scales_per_entry: u32,
    }
}

/// A kernel of `gemm/pre_pass/dequantize_k_groups.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DequantizeKGroupsKernel {
    values: DType,
    scales: DType,
    /// Whether the columns divide into aligned vectors.
    column_vectors: bool,
}

impl KernelSpec for DequantizeKGroupsKernel {
    fn name(&self) -> String {
        let layout = if self.column_vectors { "_columns" } else { "" };
        format!("ferrogemm_dequantize_k_groups_{}_{}{layout}", self.values, self.scales)
    }

    fn source(&self) -> String {
        Source::new()
            .declare::<Parameters>()
            .config(
                "Config",
                &[("Values", Some(self.values)), ("Scale", Some(self.scales))],
                &[
                    ("CHUNK", &CHUNK),
                    ("TILE_ROWS", &TILE_ROWS),
                    ("TILE_K", &MX_BLOCK),
                    ("COLUMN_VECTORS", &self.column_vectors),
                ],
                "",
            )
            .include("gemm/pre_pass/dequantize_k_groups")
            .finish(&self.name(), 32 * WARPS, BLOCKS_PER_SM, "dequantize_k_groups<Config>")
    }
}

/// One operand's way into BF16.
pub(crate) struct GroupedDequantization {
    /// It must have scales.
    pub factor: Factor,
    /// M or N.
    pub len: usize,
    pub is_packed: bool,
    pub groups: KGroupsView,
    /// Its columns are contiguous and aligned.
    pub out: Matrices,
}

impl GroupedDequantization {
    pub fn plan(
        &self,
        device: &DeviceSpec,
        settings: Settings,
    ) -> KernelCall<DequantizeKGroupsKernel, Parameters> {
        let &Self { factor: Factor { values, scales }, len, is_packed, groups, out } = self;
        let scales = scales.expect("only quantized operands are dequantized");
        let kernel = DequantizeKGroupsKernel {
            values: values.dtype,
            scales: scales.dtype(),
            column_vectors: !is_packed && has_vectors(&values.transposed(), len, CHUNK),
        };
        let parameters = Parameters {
            values: values.into(),
            scales: scales.into(),
            out: out.into(),
            groups,
            len: len as u32,
            is_packed: is_packed.into(),
            scales_per_entry: scales.per_entry() as u32,
        };
        let most_tiles = (groups.k.div_ceil(MX_BLOCK as u32) + groups.count)
            .saturating_mul(len.div_ceil(TILE_ROWS) as u32);
        let blocks = most_tiles.div_ceil(WARPS).min(device.sm_count * BLOCKS_PER_SM);
        KernelCall { kernel, launch: Launch::new(blocks, 32 * WARPS, settings), parameters }
    }
}
