//! The kernel that goes token by token.

use super::job::Recurrence;
use super::parameters::{Work, blocks};
use crate::cuda::driver::Launch;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::source::{Constants, Source};
use crate::kernel::{KernelCall, has_vectors};
use crate::{DType, Result, Settings};

const THREADS: u32 = 128;
/// The rows of a state that one block has.
const BLOCK_ROWS: usize = 32;
/// The neighbouring columns that a thread has.
const PIECE: usize = 4;

kernel_struct! {
    pub(crate) struct Parameters {
        work: Work,
    }
}

/// The kernel of `delta_net/recurrent.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RecurrentKernel {
    element: DType,
    size: usize,
    /// Whether each piece of a query, key or value is one aligned access.
    token_vectors: bool,
    state_vectors: bool,
}

impl KernelSpec for RecurrentKernel {
    fn name(&self) -> String {
        format!("ferrogemm_delta_net_recurrent_{}_{}", self.element, self.size)
    }

    fn source(&self) -> String {
        let constants: &Constants<'_> = &[
            ("SIZE", &self.size),
            ("THREADS", &THREADS),
            ("BLOCK_ROWS", &BLOCK_ROWS),
            ("PIECE", &PIECE),
            ("TOKEN_VECTORS", &self.token_vectors),
            ("STATE_VECTORS", &self.state_vectors),
        ];
        let blocks_per_sm = if self.token_vectors && self.state_vectors { 5 } else { 2 };
        Source::new()
            .declare::<Parameters>()
            .config("Config", &[("Element", Some(self.element))], constants, "")
            .include("delta_net/recurrent")
            .finish(&self.name(), THREADS, blocks_per_sm, "recurrent<Config>")
    }
}

pub(super) fn plan(
    job: &Recurrence,
    settings: Settings,
) -> Result<KernelCall<RecurrentKernel, Parameters>> {
    let size = job.sizes.key_size;
    let kernel = RecurrentKernel {
        element: job.value.heads.dtype,
        size,
        token_vectors: [job.query, job.key, job.value].iter().all(|view| {
            has_vectors(&view.heads, size, PIECE) && view.sequence_stride.is_multiple_of(PIECE)
        }),
        state_vectors: job.has_state_vectors(),
    };
    let blocks = blocks([job.sizes.sequences, job.sizes.value_heads, size / BLOCK_ROWS])?;
    let launch = Launch::new(blocks, THREADS, settings);
    Ok(KernelCall { kernel, launch, parameters: Parameters { work: job.into() } })
}
