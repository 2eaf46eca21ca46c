//! Partial results in FP32, and their way into an output. Only other operations call it.

mod cpu;
mod gpu;
pub(crate) mod sample;

use crate::cuda::queue::Queue;
use crate::op::{Job, Temporary};
use crate::tensor::Matrices;
use crate::{DType, Result, Settings};

/// A row-major FP32 stack, for the work that is enqueued while it lives.
pub(crate) struct Partials<'q> {
    pub matrices: Matrices,
    _memory: Temporary<'q>,
}

impl<'q> Partials<'q> {
    pub fn new(queue: Option<&'q Queue>, shape @ [batch, rows, cols]: [usize; 3]) -> Result<Self> {
        let bytes = (rows * cols).saturating_mul(batch).saturating_mul(size_of::<f32>());
        let memory = Temporary::new(queue, bytes)?;
        let stack = Matrices {
            batch_stride: rows * cols,
            ..Matrices::rows(memory.address, DType::F32, cols)
        };
        Ok(Self { matrices: stack.window([0; 3], shape), _memory: memory })
    }
}

/// `out = terms[0] + terms[1] + ... + c`, added in that order and rounded once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sum {
    /// Batch, rows and columns.
    pub shape: [usize; 3],
    /// The first FP32 term.
    pub terms: Matrices,
    /// Elements from one term to the next.
    pub term_stride: usize,
    pub count: usize,
    /// The same as `out`, or disjoint from it.
    pub c: Option<Matrices>,
    pub out: Matrices,
}

impl Job for Sum {
    fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::plan(self, settings)?.enqueue(queue) }
    }
}
