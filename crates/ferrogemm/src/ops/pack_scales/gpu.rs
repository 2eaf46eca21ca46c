//! The kernel that packs UE8M0 scales.

use super::{GroupAxis, Packing};
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::KernelCall;
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::strided::Strided;
use crate::{DType, Result, Settings};

const TILE: TileShape = TileShape { rows: 8, cols: 128, chunk: 4, threads: 256, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct Parameters {
        scales: Strided,
        out: Strided,
        entries: Strided,
        grid: TileGrid,
        k: u32,
        height: u32,
        groups: u32,
        /// Whether the groups divide the rows.
        groups_rows: u32,
        /// Whether they divide K.
        groups_k: u32,
        block: u32,
        /// Zero if the entries are sizes.
        alignment: u32,
    }
}

/// The kernel of `pack_scales/pack_scales.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PackScalesKernel;

impl KernelSpec for PackScalesKernel {
    fn name(&self) -> String {
        "ferrogemm_pack_scales".into()
    }

    fn source(&self) -> String {
        TILE.source::<Parameters>(
            &self.name(),
            ["pack_scales/pack_scales", "pack_scales"],
            ("Word", DType::I32),
            &[],
        )
    }
}

pub(crate) fn plan(
    job: &Packing,
    settings: Settings,
) -> Result<KernelCall<PackScalesKernel, Parameters>> {
    let (grid, launch) = TILE.cover(job.shape, settings)?;
    let parameters = Parameters {
        scales: job.scales.into(),
        out: job.out.into(),
        entries: job.entries.map(Strided::from).unwrap_or_default(),
        grid,
        k: job.k as u32,
        height: job.height as u32,
        groups: job.groups as u32,
        groups_rows: u32::from(job.axis == GroupAxis::Rows),
        groups_k: u32::from(job.axis == GroupAxis::K),
        block: job.block as u32,
        alignment: job.alignment.unwrap_or(0) as u32,
    };
    Ok(KernelCall { kernel: PackScalesKernel, launch, parameters })
}
