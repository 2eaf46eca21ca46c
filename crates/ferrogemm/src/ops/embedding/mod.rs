//! The look-up of tokens in a table of embeddings.

mod cpu;
mod gpu;
pub(crate) mod sample;

use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{Device, Result, Settings, Stream, Tensor, TensorMut};

/// The row of a table for each token. A token outside the table gets zeros.
///
/// ```
/// use ferrogemm::{Embedding, Stream, Tensor, TensorMut};
///
/// let table = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// let mut out = [9.0_f32; 4];
/// Embedding::new(Tensor::from_slice(&[1, -1], &[2])?, table)
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[2, 2])?)?;
/// assert_eq!(out, [3.0, 4.0, 0.0, 0.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Embedding<'a> {
    tokens: Tensor<'a>,
    table: Tensor<'a>,
}

impl<'a> Embedding<'a> {
    /// `tokens` is `[count]` or `[batch, count]`, in `i32` or `i64`. `table` is
    /// `[vocabulary, width]`, in BF16, FP16 or FP32.
    pub fn new(tokens: Tensor<'a>, table: Tensor<'a>) -> Self {
        Self { tokens, table }
    }

    /// Fills `out`, which has the table's type, and the shape of `tokens` followed by the width.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// The result's batch, rows and columns.
    fn shape(&self, device: Device) -> Result<[usize; 3]> {
        let Self { tokens, table } = self;
        check::input("tokens", tokens, device, check::INDICES)?;
        check::input("table", table, device, check::FLOATS)?;
        let [_, width] = check::sizes("table", table, "[vocabulary, width]")?;
        match *tokens.shape() {
            [count] => Ok([1, count, width]),
            [batch, count] => Ok([batch, count, width]),
            _ => Err(check::wrong_shape("tokens", "shape [count] or [batch, count]", tokens)),
        }
    }

    fn out_shape<'s>(&self, shape: &'s [usize; 3]) -> &'s [usize] {
        &shape[2 - self.tokens.shape().len()..]
    }
}

impl Operation<1> for Embedding<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let shape = self.shape(self.tokens.device())?;
        Ok([Output::new(self.table.dtype(), self.out_shape(&shape))])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let (Self { tokens, table }, shape) = (self, self.shape(device)?);
        check::output("out", out, device, &[table.dtype()])?;
        check::shape("out", out, self.out_shape(&shape))?;
        check::disjoint("out", out, &[("tokens", Some(tokens)), ("table", Some(table))])?;
        let vocabulary = table.shape()[0];
        let [tokens, table, out] = [tokens, table, out].map(Matrices::of);
        Ok(LookUp { shape, vocabulary, tokens, table, out })
    }
}

/// A validated [`Embedding`].
#[derive(Clone, Copy, Debug)]
struct LookUp {
    shape: [usize; 3],
    vocabulary: usize,
    /// A row for each batch.
    tokens: Matrices,
    table: Matrices,
    out: Matrices,
}

impl Job for LookUp {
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
