//! The rules about arguments that all products share.

use crate::format::Role;
use crate::tensor::check;
use crate::{DType, Operand, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Addend<'a> {
    None,
    Output,
    Tensor(Tensor<'a>),
}

impl<'a> Addend<'a> {
    /// The tensor to add, which is either `out` or disjoint from it.
    pub fn validate<'s>(&'s self, out: &'s Tensor<'a>) -> Result<Option<&'s Tensor<'a>>> {
        match self {
            Self::None => Ok(None),
            Self::Output => Ok(Some(out)),
            Self::Tensor(c) => {
                check::input("c", c, out.device(), check::FLOATS)?;
                check::shape("c", c, out.shape())?;
                check::disjoint("out", out, &[("c", Some(c).filter(|c| !c.is_same_view(out)))])?;
                Ok(Some(c))
            }
        }
    }
}

/// That of a plain `a`, and otherwise BF16.
pub(crate) fn usual_output_type(a: &Operand<'_>) -> DType {
    if a.values.dtype() == DType::F16 { DType::F16 } else { DType::BF16 }
}

/// A product's output shares no memory with its operands or their scales.
pub(crate) fn check_disjoint_from_operands(
    out: &Tensor<'_>,
    a: &Operand<'_>,
    b: &Operand<'_>,
) -> Result<()> {
    a.check_disjoint(Role::A, out)?;
    b.check_disjoint(Role::B, out)
}
