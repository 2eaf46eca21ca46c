//! A model's sublayer, at any number of tokens.

use super::{ResidualSublayer, Sublayer, Weights};
use crate::op::rehearsal::{LayerCall, Placeholders, record, with_tokens};
use crate::{DType, Result, Stream, Tensor};

#[derive(Debug)]
pub(super) struct SublayerCall {
    sublayer: Sublayer<'static>,
    residual: Option<Tensor<'static>>,
    out: DType,
}

impl SublayerCall {
    pub fn new(call: &Sublayer<'_>, residual: Option<Tensor<'_>>, out: DType) -> Self {
        let place = &mut Placeholders::default();
        let weights = match call.weights {
            Weights::Linear(weight, bias) => {
                Weights::Linear(place.operand(weight), bias.map(|bias| place.tensor(bias)))
            }
            Weights::Mlp(weights) => Weights::Mlp(weights.map(|weight| place.operand(weight))),
        };
        let norm = call.norm.map(|(weight, eps)| (place.tensor(weight), eps));
        let sublayer = Sublayer { x: place.tensor(call.x), norm, weights };
        Self { sublayer, residual: residual.map(|residual| place.tensor(residual)), out }
    }
}

impl LayerCall for SublayerCall {
    unsafe fn make(&self, stream: &Stream, tokens: usize) -> Result<()> {
        let sublayer = Sublayer { x: with_tokens(self.sublayer.x, tokens)?, ..self.sublayer };
        let residual = self.residual.map(|residual| with_tokens(residual, tokens)).transpose()?;
        // SAFETY: passed on from the caller.
        unsafe {
            match residual {
                Some(residual) => {
                    record(&ResidualSublayer { sublayer, residual }, stream, self.out)
                }
                None => record(&sublayer, stream, self.out),
            }
        }
    }
}
