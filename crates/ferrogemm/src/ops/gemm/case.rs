//! A product of any kind and size, on memory that the caller provides.

use std::fmt;

use super::dense::Gemm;
use super::dispatch::Planned;
use super::grouped::{GroupedGemm, RowGroups};
use super::job::GemmJob;
use super::k_grouped::{KGroupedGemm, KGroups};
use super::kind::{Input, ProductKind};
use crate::format::SCALE_BLOCK;
use crate::op::{Job, Operation, Output};
use crate::tensor::check::MAX_AXIS;
use crate::{DType, Device, Error, Operand, Result, Tensor};

/// `[M, K]` activations by `[N, K]` weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProductCase {
    /// The formats.
    pub kind: ProductKind,
    /// M, N and K. With groups, these are the mean group's.
    pub shape: [usize; 3],
    /// They divide K if the kind accumulates, and otherwise the rows.
    pub groups: Option<usize>,
}

/// One of a case's inputs. Sides are 0 for the activations and 1 for the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Of a side.
    Values(usize),
    /// Of a side.
    Scales(usize),
    /// Of a side whose format has them.
    ZeroPoints(usize),
    /// It must hold [`ProductCase::offsets`].
    Offsets,
}

impl ProductCase {
    /// M, N and K of all groups together.
    pub fn whole_shape(&self) -> [usize; 3] {
        let ([m, n, k], groups) = (self.shape, self.groups.unwrap_or(1));
        if self.kind.accumulates {
            [m, n, k.saturating_mul(groups)]
        } else {
            [m.saturating_mul(groups), n, k]
        }
    }

    /// Where each group starts, and the last one ends. Sizes are within about 30% of the mean, and
    /// groups along K start on a block of scales.
    pub fn offsets(&self) -> Vec<i32> {
        let (groups, [m, _, k]) = (self.groups.unwrap_or(1), self.shape);
        let (mean, step) = if self.kind.accumulates { (k, SCALE_BLOCK) } else { (m, 1) };
        let start = |group: usize| {
            let shift = if group == 0 {
                0.0
            } else {
                0.3 * (((group + mean) as f64 * 0.618_034).fract() - 0.5)
            };
            (((group as f64 + shift) * mean as f64 / step as f64).round() as usize * step)
                .min(groups * mean)
        };
        (0..groups).map(start).chain([groups * mean]).map(|offset| offset as i32).collect()
    }

    /// The tensors to make, with K as their last axis.
    pub fn inputs(&self) -> Result<Vec<(Part, Output)>> {
        let whole @ [m, n, k] = self.whole_shape();
        if self.groups.is_some_and(|groups| groups.max(m).max(k) > MAX_AXIS) {
            let expected = format!("axes of at most {MAX_AXIS}, over all groups");
            return Err(Error::invalid("groups", expected, format!("shape {whole:?}")));
        }
        let experts = self.groups.filter(|_| !self.kind.accumulates);
        let mut inputs = Vec::new();
        for (side, (batch, rows)) in [(None, m), (experts, n)].into_iter().enumerate() {
            let stack =
                |dtype, shape: [usize; 2]| Output::new(dtype, &[batch.as_slice(), &shape].concat());
            match self.kind.inputs[side] {
                Input::Plain(dtype) => inputs.push((Part::Values(side), stack(dtype, [rows, k]))),
                Input::Scaled(format)
                    if !k.is_multiple_of(format.element().values_per_element()) =>
                {
                    return Err(Error::invalid("K", "an even number, for pairs of FP4 or INT4", k));
                }
                Input::Scaled(format) => {
                    let blocks = format.scale_shape(rows, k);
                    inputs.extend([
                        (Part::Values(side), stack(format.element(), format.value_shape(rows, k))),
                        (Part::Scales(side), stack(format.scale(), blocks)),
                    ]);
                    if format.has_zero_points() {
                        inputs.push((Part::ZeroPoints(side), stack(DType::U8, blocks)));
                    }
                }
            }
        }
        inputs.extend(
            self.groups.map(|groups| (Part::Offsets, Output::new(DType::I32, &[groups + 1]))),
        );
        Ok(inputs)
    }

    /// The tensor that it writes, or adds to.
    pub fn output(&self) -> Output {
        let ([m, n, _], batch) =
            (self.whole_shape(), self.groups.filter(|_| self.kind.accumulates));
        Output::new(self.kind.output(), &[batch.as_slice(), &[m, n]].concat())
    }

    /// The call on `view`'s tensor for each of the [`ProductCase::inputs`].
    pub fn product<'a>(
        &self,
        mut view: impl FnMut(Part) -> Result<Tensor<'a>>,
    ) -> Result<AnyProduct<'a>> {
        let (a, b) = (self.operand(0, &mut view)?, self.operand(1, &mut view)?.t());
        let offsets = self.groups.map(|_| view(Part::Offsets)).transpose()?;
        Ok(match (offsets, self.kind.accumulates) {
            (None, false) => AnyProduct::Dense(Gemm::new(a, b)),
            (None, true) => AnyProduct::Dense(Gemm::new(a, b).accumulate()),
            (Some(offsets), false) => {
                AnyProduct::Rows(GroupedGemm::new(a, b, RowGroups::Offsets(offsets)))
            }
            (Some(offsets), true) => {
                AnyProduct::K(KGroupedGemm::new(a, b, KGroups::Offsets(offsets)).accumulate())
            }
        })
    }

    /// One of the product's two operands, with K last.
    pub fn operand<'a>(
        &self,
        side: usize,
        mut view: impl FnMut(Part) -> Result<Tensor<'a>>,
    ) -> Result<Operand<'a>> {
        let values = view(Part::Values(side))?;
        match self.kind.inputs[side] {
            Input::Plain(_) => Ok(values.into()),
            Input::Scaled(format) if format.runs_along_rows() => {
                let operand = Operand::scaled(values, view(Part::Scales(side))?);
                match format.has_zero_points() {
                    true => Ok(operand.zero_points(view(Part::ZeroPoints(side))?)),
                    false => Ok(operand),
                }
            }
            Input::Scaled(format) => {
                Err(Error::invalid("op", "formats whose blocks run along K", format))
            }
        }
    }
}

impl fmt::Display for ProductCase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [m, n, k] = self.shape;
        write!(formatter, "{} {m}x{n}x{k}", self.kind)?;
        self.groups.map_or(Ok(()), |groups| write!(formatter, " in {groups} groups"))
    }
}

/// A call of any of the three products.
#[derive(Clone, Copy, Debug)]
pub enum AnyProduct<'a> {
    /// Without groups.
    Dense(Gemm<'a>),
    /// In groups of rows.
    Rows(GroupedGemm<'a>),
    /// In groups along K.
    K(KGroupedGemm<'a>),
}

impl Operation<1> for AnyProduct<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        match self {
            Self::Dense(gemm) => gemm.outputs(),
            Self::Rows(gemm) => gemm.outputs(),
            Self::K(gemm) => gemm.outputs(),
        }
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(out, device)
    }
}

impl Planned for AnyProduct<'_> {
    fn job(&self, out: &Tensor<'_>, device: Device) -> Result<GemmJob> {
        match self {
            Self::Dense(gemm) => gemm.job(out, device),
            Self::Rows(gemm) => gemm.job(out, device),
            Self::K(gemm) => gemm.job(out, device),
        }
    }
}
