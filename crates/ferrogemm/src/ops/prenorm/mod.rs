//! A thin projection of rows that are yet to be normalised.

mod cpu;
mod dual;
mod gpu;
mod plan;
pub(crate) mod sample;

use std::ops::Range;

pub use dual::DualPrenormGemm;

use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result, Settings, Stream, Tensor, TensorMut};

/// K is split at multiples of this.
pub(crate) const K_STEP: usize = 64;

/// `a @ b` and each row's sum of squares, in one pass over `a`, so that RMS normalisation can be
/// applied afterwards. Hyper-connections mix their residual streams with it.
///
/// `a` is `[M, K]` in BF16. `b` is `[K, N]` in FP32, and is rounded to the nearest TF32. Any
/// strides work; it is fastest when K is contiguous in both and N is at most 32.
///
/// ```
/// use ferrogemm::{PrenormGemm, Stream, Tensor, TensorMut, bf16};
///
/// let (a, b) = ([3.0, 4.0].map(bf16::from_f32), [1.0_f32, 10.0]);
/// let (mut out, mut squares) = ([0.0_f32], [0.0_f32]);
/// PrenormGemm::new(Tensor::from_slice(&a, &[1, 2])?, Tensor::from_slice(&b, &[2, 1])?).run(
///     &Stream::cpu(),
///     TensorMut::from_slice(&mut out, &[1, 1])?,
///     TensorMut::from_slice(&mut squares, &[1])?,
/// )?;
/// assert_eq!((out, squares), ([43.0], [25.0]));
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PrenormGemm<'a> {
    a: Tensor<'a>,
    b: Tensor<'a>,
    num_splits: Option<usize>,
}

impl<'a> PrenormGemm<'a> {
    /// Sums over all of K.
    pub fn new(a: Tensor<'a>, b: Tensor<'a>) -> Self {
        Self { a, b, num_splits: None }
    }

    /// Gives both outputs a leading axis of partial sums, for the caller to add up. K is dealt
    /// evenly in steps of 64, the longer shares first, and an empty share gives zeros.
    pub fn num_splits(self, num_splits: usize) -> Self {
        Self { num_splits: Some(num_splits), ..self }
    }

    /// Computes into `out`, which is `[M, N]`, and `sqr_sum`, which is `[M]`. Both are FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>, sqr_sum: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out, sqr_sum])
    }
}

impl Operation<2> for PrenormGemm<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let [m, _] = check::sizes("a", &self.a, "[M, K]")?;
        let [_, n] = check::sizes("b", &self.b, "[K, N]")?;
        let splits = self.num_splits.as_slice();
        Ok([&[m, n][..], &[m]].map(|shape| Output::new(DType::F32, &[splits, shape].concat())))
    }

    fn validate(&self, [out, sqr_sum]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        self.job(out, sqr_sum, device)
    }
}

impl PrenormGemm<'_> {
    fn job(&self, out: &Tensor<'_>, sqr_sum: &Tensor<'_>, device: Device) -> Result<Prenorm> {
        let (a, b) = (&self.a, &self.b);
        check::input("a", a, device, &[DType::BF16])?;
        check::input("b", b, device, &[DType::F32])?;
        let [m, k] = check::sizes("a", a, "[M, K]")?;
        let [_, n] = check::sizes("b", b, "[K, N]")?;
        check::shape("b", b, &[k, n])?;
        let splits = self.num_splits.unwrap_or(1);
        if splits == 0 {
            return Err(Error::invalid("num_splits", "at least 1", splits));
        }
        let (shape, first_axis) = ([splits, m, n], usize::from(self.num_splits.is_none()));
        check::output("out", out, device, &[DType::F32])?;
        check::shape("out", out, &shape[first_axis..])?;
        check::output("sqr_sum", sqr_sum, device, &[DType::F32])?;
        check::shape("sqr_sum", sqr_sum, &shape[first_axis..2])?;
        let inputs = [("a", Some(a)), ("b", Some(b))];
        check::disjoint("sqr_sum", sqr_sum, &inputs)?;
        check::disjoint("out", out, &[inputs[0], inputs[1], ("sqr_sum", Some(sqr_sum))])?;
        let [a, b, out, squares] = [a, &b.t(), out, sqr_sum].map(Matrices::of);
        Ok(Prenorm { splits, m, n, k, a, b, out, squares })
    }
}

/// A validated [`PrenormGemm`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prenorm {
    pub splits: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Matrices,
    /// `[N, K]`.
    pub b: Matrices,
    /// `[splits, M, N]`.
    pub out: Matrices,
    /// One matrix, `[splits, M]`.
    pub squares: Matrices,
}

impl Prenorm {
    /// The part of K that one split sums over.
    pub fn share(&self, split: usize) -> Range<usize> {
        let steps = self.k.div_ceil(K_STEP);
        let start = |split: usize| {
            self.k.min((split * (steps / self.splits) + split.min(steps % self.splits)) * K_STEP)
        };
        start(split)..start(split + 1)
    }
}

impl Job for Prenorm {
    fn is_empty(&self) -> bool {
        self.m == 0
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::run(queue, settings, self) }
    }
}
