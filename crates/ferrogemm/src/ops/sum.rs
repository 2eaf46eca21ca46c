//! Partial results in FP32, and their way into an output.

use super::matrices::Matrices;
use crate::cuda::scratch::Scratch;
use crate::{DType, Error, Result, Stream, cpu, launch, plan};

/// A row-major FP32 stack on a stream's device, for the work that is enqueued while it lives.
pub(crate) struct Partials<'s> {
    pub matrices: Matrices,
    _host: Vec<f32>,
    _device: Option<Scratch<'s>>,
}

impl<'s> Partials<'s> {
    pub fn new(stream: &'s Stream, shape @ [batch, rows, cols]: [usize; 3]) -> Result<Self> {
        let bytes = (rows * cols).saturating_mul(batch).saturating_mul(size_of::<f32>());
        if bytes > isize::MAX as usize {
            return Err(Error::OutOfMemory { bytes });
        }
        let device = stream.queue().map(|queue| Scratch::new(queue, bytes)).transpose()?;
        let mut host = cpu::gemm::zeros(if device.is_some() { 0 } else { batch * rows * cols })?;
        let matrices = Matrices {
            address: device.as_ref().map_or(host.as_mut_ptr() as u64, Scratch::address),
            dtype: DType::F32,
            batch_stride: rows * cols,
            row_stride: cols,
            col_stride: 1,
        };
        Ok(Self { matrices: matrices.window([0; 3], shape), _host: host, _device: device })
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

impl Sum {
    /// # Safety
    /// The sum must describe memory of the stream's device that outlasts the work, with an output
    /// that nothing else uses.
    pub unsafe fn run(&self, stream: &Stream) -> Result<()> {
        if self.shape.contains(&0) {
            return Ok(());
        }
        // SAFETY: passed on from the caller.
        unsafe {
            match stream.queue() {
                Some(queue) => {
                    launch::cast::run(queue, &plan::sum::plan(self, stream.settings())?)?
                }
                None => cpu::sum::run(self),
            }
        }
        Ok(())
    }
}
