//! The RMSNorm kernel.

use super::Normalizing;
use super::rows::Rows;
use crate::cuda::driver::Launch;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::source::{Constants, Source};
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, VECTOR_BYTES, WARP_SIZE, has_vectors};
use crate::tensor::{Matrices, check};
use crate::{DType, Error, Result, Settings};

/// A block's threads where each row takes a warp or less.
const SHORT_ROW_THREADS: u32 = 128;
/// With more, a thread would have too few registers for its chunks.
const MOST_LANES: u32 = 512;

kernel_struct! {
    /// Where a tensor's rows lie. Axis 0 is the innermost.
    pub(crate) struct RowSteps {
        address: u64,
        col_bytes: u64,
        bytes_0: u64,
        bytes_1: u64,
        bytes_2: u64,
        bytes_3: u64,
    }
}

impl From<Rows> for RowSteps {
    fn from(Rows { first, strides }: Rows) -> Self {
        let bytes = |stride: usize| (stride * first.dtype.size()) as u64;
        let [bytes_0, bytes_1, bytes_2, bytes_3] = strides.map(bytes);
        let (address, col_bytes) = (first.address, bytes(first.col_stride));
        Self { address, col_bytes, bytes_0, bytes_1, bytes_2, bytes_3 }
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        x: RowSteps,
        weight: RowSteps,
        out: RowSteps,
        out_scales: RowSteps,
        residual: RowSteps,
        sum: RowSteps,
        rows: u32,
        size_0: u32,
        size_1: u32,
        size_2: u32,
        width: u32,
        inverse_width: f32,
        eps: f32,
        offset: f32,
        allows_next_early: u32,
    }
}

/// A kernel of `rms_norm/rms_norm.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NormKernel {
    input: DType,
    weight: DType,
    has_residual: bool,
    /// The type of the scales, if it quantizes.
    scale: Option<DType>,
    /// Whether every chunk is one aligned access.
    vectors: bool,
    /// The threads of one row: a power of two, or whole warps.
    lanes: u32,
    /// Chunks in each thread's registers.
    held: u32,
    /// Whether a row is more than that, and is read twice.
    is_long: bool,
}

impl NormKernel {
    fn threads(&self) -> u32 {
        if self.lanes > WARP_SIZE { self.lanes } else { SHORT_ROW_THREADS }
    }
}

impl KernelSpec for NormKernel {
    fn name(&self) -> String {
        let residual = if self.has_residual { "_residual" } else { "" };
        let fp8 = self.scale.map(|dtype| format!("_to_fp8_{dtype}")).unwrap_or_default();
        format!("ferrogemm_rms_norm{residual}_{}{fp8}_{}x{}", self.input, self.lanes, self.held)
    }

    fn source(&self) -> String {
        let types =
            [("Input", Some(self.input)), ("Weight", Some(self.weight)), ("Scale", self.scale)];
        let constants: &Constants<'_> = &[
            ("THREADS", &self.threads()),
            ("LANES", &self.lanes),
            ("CHUNK", &chunk_of(self.input)),
            ("HELD", &self.held),
            ("IS_LONG", &self.is_long),
            ("VECTORS", &self.vectors),
            ("HAS_RESIDUAL", &self.has_residual),
        ];
        // Two of the largest blocks hide each other's sums, where 64 registers are enough.
        let is_lean = self.vectors
            && !(self.has_residual || self.scale.is_some())
            && self.weight.size() <= self.input.size();
        let blocks_per_sm = if is_lean { (2 * MOST_LANES / self.threads()).min(16) } else { 1 };
        Source::new()
            .declare::<Strided>()
            .declare::<Parameters>()
            .config("Config", &types, constants, "")
            .include("rms_norm/rms_norm")
            .finish(&self.name(), self.threads(), blocks_per_sm, "rms_norm<Config>")
    }
}

fn chunk_of(dtype: DType) -> usize {
    VECTOR_BYTES / dtype.size()
}

/// The threads of a row and the chunks that each holds. They set the order of the row's sum, and
/// follow from its width and type alone.
fn lanes_and_held(job: &Normalizing) -> (u32, u32) {
    let chunks = job.width.div_ceil(chunk_of(job.x.first.dtype)) as u32;
    let held = if (MOST_LANES + 1..=4 * MOST_LANES).contains(&chunks) { 4 } else { 2 };
    let lanes = match chunks.div_ceil(held) {
        few @ ..=WARP_SIZE => few.next_power_of_two(),
        many => many.next_multiple_of(WARP_SIZE).min(MOST_LANES),
    };
    (lanes, held)
}

/// Whether neighbouring lanes hold each block of scales between them.
pub(super) fn holds_whole_blocks(job: &Normalizing, block: usize) -> bool {
    (lanes_and_held(job).0 as usize * chunk_of(job.x.first.dtype)).is_multiple_of(block)
}

pub(super) fn plan(
    job: &Normalizing,
    settings: Settings,
) -> Result<KernelCall<NormKernel, Parameters>> {
    let rows = job.axes.count();
    if rows > check::MAX_AXIS {
        let taken = format!("up to {} rows", check::MAX_AXIS);
        return Err(Error::unsupported("x", taken, format!("{rows} rows")));
    }
    let chunk = chunk_of(job.x.first.dtype);
    let (chunks, (lanes, held)) = (job.width.div_ceil(chunk) as u32, lanes_and_held(job));
    let is_aligned = |rows: &Rows| {
        let along = |&row_stride: &usize| Matrices { row_stride, ..rows.first };
        rows.strides.iter().all(|stride| has_vectors(&along(stride), job.width, chunk))
    };
    let kernel = NormKernel {
        input: job.x.first.dtype,
        weight: job.weight.first.dtype,
        has_residual: job.added.is_some(),
        scale: job.out_scales.map(|scales| scales.first.dtype),
        vectors: [job.x, job.weight, job.out]
            .iter()
            .chain(job.added.iter().flatten())
            .all(is_aligned),
        lanes,
        held,
        is_long: chunks > lanes * held,
    };
    let [size_0, size_1, size_2, _] = job.axes.sizes.map(|size| size as u32);
    let [residual, sum] = job.added.map(|added| added.map(RowSteps::from)).unwrap_or_default();
    let (rows, threads) = (rows as u32, kernel.threads());
    Ok(KernelCall {
        kernel,
        launch: Launch::new(rows.div_ceil(threads / lanes), threads, settings),
        parameters: Parameters {
            x: job.x.into(),
            weight: job.weight.into(),
            out: job.out.into(),
            out_scales: job.out_scales.map(RowSteps::from).unwrap_or_default(),
            residual,
            sum,
            rows,
            size_0,
            size_1,
            size_2,
            width: job.width as u32,
            inverse_width: (job.width as f32).recip(),
            eps: job.eps,
            offset: job.offset,
            allows_next_early: job.allows_next_early.into(),
        },
    })
}
