//! A norm with the linear layer or gated MLP that follows it, as engines' models have them.
//!
//! What passes between the parts never leaves the call, so each writes it as the next one reads it.

mod job;
mod rehearsal;
pub(crate) mod sample;

use std::sync::Arc;

use job::{Body, SublayerJob};

use crate::op::rehearsal::LayerCall;
use crate::op::{Job, Operation, Output};
use crate::ops::gemm::Planned;
use crate::ops::linear::WEIGHT;
use crate::ops::moe::dense_layer;
use crate::ops::rms_norm::Written;
use crate::tensor::check;
use crate::{Device, Linear, Operand, Result, RmsNorm, Tensor};

/// [`Linear`], or `down @ swiglu(gate @ x, up @ x)`, perhaps of a normalized `x`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sublayer<'a> {
    x: Tensor<'a>,
    /// Its weight and epsilon.
    norm: Option<(Tensor<'a>, f32)>,
    weights: Weights<'a>,
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a warm call allocates nothing")]
enum Weights<'a> {
    Linear(Operand<'a>, Option<Tensor<'a>>),
    Mlp([Operand<'a>; 2]),
}

impl<'a> Sublayer<'a> {
    /// In batch-invariant mode it has the bits of [`Linear`].
    pub fn linear(x: Tensor<'a>, weight: Operand<'a>, bias: Option<Tensor<'a>>) -> Self {
        Self { x, norm: None, weights: Weights::Linear(weight, bias) }
    }

    /// One expert of a [`Moe`](crate::Moe), except that gates and ups may be rounded to the type of
    /// `x`. `gate_up` is `[2 I, H]` and `down` is `[H, I]`.
    pub fn mlp(x: Tensor<'a>, gate_up: Operand<'a>, down: Operand<'a>) -> Self {
        Self { x, norm: None, weights: Weights::Mlp([gate_up, down]) }
    }

    /// Takes the result of [`RmsNorm`], bit for bit, in place of `x`.
    pub fn normalized(self, weight: Tensor<'a>, eps: f32) -> Self {
        Self { norm: Some((weight, eps)), ..self }
    }

    /// The same for `x + residual`, which is the second output.
    pub fn added_and_normalized(
        self,
        residual: Tensor<'a>,
        weight: Tensor<'a>,
        eps: f32,
    ) -> impl Operation<2> + Sync {
        ResidualSublayer { sublayer: self.normalized(weight, eps), residual }
    }

    fn job(
        &self,
        out: &Tensor<'_>,
        added: Option<[&Tensor<'_>; 2]>,
        device: Device,
    ) -> Result<SublayerJob> {
        let body_into = |out: &Tensor<'_>| match self.weights {
            Weights::Linear(weight, bias) => {
                let layer = Linear::new(self.x, weight);
                bias.map_or(layer, |bias| layer.bias(bias)).job(out, device).map(Body::Linear)
            }
            Weights::Mlp(weights) => dense_layer(self.x, weights, out, device).map(Body::Mlp),
        };
        let body = body_into(out)?;
        let norm = self.norm.map(|(weight, eps)| {
            check::disjoint("out", out, &[("the norm's weight", Some(&weight))])?;
            RmsNorm::new(self.x, weight, eps).job(Written::Scratch, added, device)
        });
        if let Some([residual, sum]) = added {
            check::disjoint("out", out, &[("residual", Some(residual)), ("sum", Some(sum))])?;
            self.weights.check_disjoint(sum)?;
        }
        Ok(SublayerJob { norm: norm.transpose()?, body })
    }
}

impl Weights<'_> {
    fn check_disjoint(&self, sum: &Tensor<'_>) -> Result<()> {
        let (operands, bias) = match self {
            Self::Linear(weight, bias) => (std::slice::from_ref(weight), bias.as_ref()),
            Self::Mlp(weights) => (&weights[..], None),
        };
        check::disjoint("sum", sum, &[("bias", bias)])?;
        let sum = &sum.named("sum");
        operands.iter().try_for_each(|weight| weight.check_disjoint(WEIGHT, sum))
    }
}

impl Operation<1> for Sublayer<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        match self.weights {
            Weights::Linear(weight, _) => Linear::new(self.x, weight).outputs(),
            Weights::Mlp(_) => Ok([Output::new(self.x.dtype(), self.x.shape())]),
        }
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(out, None, device)
    }

    fn as_layer(&self, [out]: [&Tensor<'_>; 1]) -> Option<Arc<dyn LayerCall>> {
        Some(Arc::new(rehearsal::SublayerCall::new(self, None, out.dtype())))
    }
}

struct ResidualSublayer<'a> {
    sublayer: Sublayer<'a>,
    residual: Tensor<'a>,
}

impl Operation<2> for ResidualSublayer<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let ([out], x) = (self.sublayer.outputs()?, &self.sublayer.x);
        Ok([out, Output::new(x.dtype(), x.shape())])
    }

    fn validate(&self, [out, sum]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        self.sublayer.job(out, Some([&self.residual, sum]), device)
    }

    fn as_layer(&self, [out, _]: [&Tensor<'_>; 2]) -> Option<Arc<dyn LayerCall>> {
        Some(Arc::new(rehearsal::SublayerCall::new(
            &self.sublayer,
            Some(self.residual),
            out.dtype(),
        )))
    }
}
