//! Two projections of the same rows.

use super::PrenormGemm;
use crate::op::{Job, Operation, Output};
use crate::tensor::check;
use crate::{Device, Result, Tensor};

/// A [`PrenormGemm`], and the same with a second `b`. The outputs are the two products and the sums
/// of squares. Each product is one pass over `a`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DualPrenormGemm<'a>([PrenormGemm<'a>; 2]);

impl<'a> DualPrenormGemm<'a> {
    /// `second_b` takes the place of `first`'s `b` in the second product.
    pub fn new(first: PrenormGemm<'a>, second_b: Tensor<'a>) -> Self {
        Self([first, PrenormGemm { b: second_b, ..first }])
    }
}

impl Operation<3> for DualPrenormGemm<'_> {
    fn outputs(&self) -> Result<[Output; 3]> {
        let ([out, sqr_sum], [second_out, _]) = (self.0[0].outputs()?, self.0[1].outputs()?);
        Ok([out, second_out, sqr_sum])
    }

    fn validate(
        &self,
        [out, second_out, sqr_sum]: [&Tensor<'_>; 3],
        device: Device,
    ) -> Result<impl Job> {
        let [first, second] = &self.0;
        let jobs = (first.job(out, sqr_sum, device)?, second.job(second_out, sqr_sum, device)?);
        check::disjoint("out", out, &[("second_b", Some(&second.b))])?;
        check::disjoint("second_out", second_out, &[("b", Some(&first.b)), ("out", Some(out))])?;
        Ok(jobs)
    }
}
