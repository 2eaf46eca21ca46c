//! Divides a TF32 projection into tiles.

use super::{K_STEP, Prenorm};
use crate::cuda::driver::Launch;
use crate::cuda::tensor_map::TensorMap;
use crate::device::{KernelPath, Resources};
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::LINE_BYTES;
use crate::kernel::plain_map::PlainMap;
use crate::kernel::source::{Constants, Source};
use crate::kernel::strided::Strided;
use crate::kernel::wgmma::Wgmma;
use crate::{DType, Error, Result, Settings};

pub(crate) const TILE_ROWS: u32 = 128;
const WIDEST_TILE: usize = 32;
/// Eight warps multiply, four load `b` and one loads `a`.
const THREADS: u32 = 13 * 32;
/// A longer share of K is cut into pieces, so that few rows still occupy many multiprocessors.
/// The cut depends on neither M nor the GPU, and so neither do a row's bits.
const PIECE_STEPS: usize = 32;
/// Wider outputs have tiles enough, and their pieces would take too much memory.
const WIDEST_IN_PIECES: usize = 128;

kernel_struct! {
    pub(crate) struct Parameters {
        a_map: TensorMap,
        b: Strided,
        /// One matrix for each piece of each split.
        out: Strided,
        /// One row for each piece of each split.
        squares: Strided,
        rows: u32,
        cols: u32,
        depth: u32,
        splits: u32,
        pieces: u32,
        col_tiles: u32,
        tiles: u32,
        a_box_bytes: u32,
    }
}

/// The kernel of `prenorm/prenorm.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PrenormKernel {
    /// Columns of a tile: 8, 16, 24 or 32.
    pub cols: u32,
    /// 8, or 4 where those do not fit.
    pub stages: u32,
    /// Whether it keeps to the instructions of the portable path.
    pub is_portable: bool,
}

impl KernelSpec for PrenormKernel {
    fn name(&self) -> String {
        let path = if self.is_portable { "portable_" } else { "" };
        format!("ferrogemm_{path}prenorm_gemm_{TILE_ROWS}x{}", self.cols)
    }

    fn shared_bytes(&self) -> u32 {
        let barrier_bytes = 2 * size_of::<u64>() as u32;
        self.stages * ((TILE_ROWS + 2 * self.cols) * LINE_BYTES + barrier_bytes)
    }

    fn source(&self) -> String {
        let constants: &Constants<'_> = &[
            ("tile_rows", &TILE_ROWS),
            ("tile_cols", &self.cols),
            ("k_step", &K_STEP),
            ("stages", &self.stages),
            ("is_portable", &self.is_portable),
            ("threads", &THREADS),
            ("shared_bytes", &self.shared_bytes()),
        ];
        let mma = Wgmma {
            input: DType::F32,
            cols: self.cols,
            a_in_registers: true,
            a_is_k_major: true,
            b_is_k_major: true,
        };
        let members = if self.is_portable { String::new() } else { mma.member_function("mma") };
        Source::new()
            .declare::<PlainMap>()
            .declare::<Parameters>()
            .include("prenorm/prenorm")
            .config("Config", &[], constants, &members)
            .finish(&self.name(), THREADS, 1, "Prenorm<Config>::run")
    }
}

/// A kernel and its launch, with parameters that still lack the tensors.
pub(crate) fn plan(
    job: &Prenorm,
    resources: &Resources,
    settings: Settings,
) -> Result<(PrenormKernel, Launch, Parameters)> {
    // Without any column there are still squares to sum.
    let col_tiles = job.n.div_ceil(WIDEST_TILE).max(1);
    let cols = job.n.div_ceil(col_tiles).max(1).next_multiple_of(8) as u32;
    let is_portable = resources.path != KernelPath::Hopper;
    let mut kernel = PrenormKernel { cols, stages: 8, is_portable };
    if kernel.shared_bytes() > resources.shared_bytes {
        kernel.stages = 4;
    }
    let longest_share = job.share(0).len().div_ceil(K_STEP);
    let pieces =
        if job.n > WIDEST_IN_PIECES { 1 } else { longest_share.div_ceil(PIECE_STEPS).max(1) };
    let tiles =
        (job.m.div_ceil(TILE_ROWS as usize) * col_tiles).saturating_mul(job.splits * pieces);
    if i32::try_from(tiles).is_err() {
        return Err(Error::Unsupported("the product has too many tiles for one launch".into()));
    }
    let launch = Launch {
        shared_bytes: kernel.shared_bytes(),
        ..Launch::new(resources.sms.min(tiles as u32), THREADS, settings)
    };
    let parameters = Parameters {
        rows: job.m as u32,
        cols: job.n as u32,
        depth: job.k as u32,
        splits: job.splits as u32,
        pieces: pieces as u32,
        col_tiles: col_tiles as u32,
        tiles: tiles as u32,
        ..Parameters::default()
    };
    Ok((kernel, launch, parameters))
}
