//! The embedding kernel.

use super::LookUp;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::page_list::IndexRow;
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, VECTOR_BYTES, has_vectors};
use crate::{DType, Result, Settings};

kernel_struct! {
    pub(crate) struct Parameters {
        grid: TileGrid,
        tokens: IndexRow,
        token_batch_bytes: u64,
        table: Strided,
        out: Strided,
        vocabulary: u32,
    }
}

/// A kernel of `embedding/embedding.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EmbeddingKernel {
    element: DType,
    /// Whether every chunk is one aligned access.
    vectors: bool,
}

impl EmbeddingKernel {
    fn tile(element: DType) -> TileShape {
        let chunk = VECTOR_BYTES / element.size();
        TileShape { rows: 8, cols: 64 * chunk, chunk, threads: 128, blocks_per_sm: 4 }
    }
}

impl KernelSpec for EmbeddingKernel {
    fn name(&self) -> String {
        format!("ferrogemm_embedding_{}", self.element)
    }

    fn source(&self) -> String {
        Self::tile(self.element).source::<Parameters>(
            &self.name(),
            ["embedding/embedding", "embedding"],
            ("Element", self.element),
            &[("VECTORS", &self.vectors)],
        )
    }
}

pub(super) fn plan(
    job: &LookUp,
    settings: Settings,
) -> Result<KernelCall<EmbeddingKernel, Parameters>> {
    let (element, tile) = (job.table.dtype, EmbeddingKernel::tile(job.table.dtype));
    let vectors = [job.table, job.out].iter().all(|it| has_vectors(it, job.shape[2], tile.chunk));
    let (grid, launch) = tile.cover(job.shape, settings)?;
    let parameters = Parameters {
        grid,
        tokens: Some(job.tokens).into(),
        token_batch_bytes: Strided::from(job.tokens).row_bytes,
        table: job.table.into(),
        out: job.out.into(),
        vocabulary: job.vocabulary as u32,
    };
    Ok(KernelCall { kernel: EmbeddingKernel { element, vectors }, launch, parameters })
}
