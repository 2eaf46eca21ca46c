//! A model's layer, at any number of tokens.

use super::Moe;
use crate::op::rehearsal::{LayerCall, Placeholders, activations, record, with_tokens};
use crate::{DType, Result, Stream};

#[derive(Debug)]
pub(super) struct MoeCall(Moe<'static>, DType);

impl MoeCall {
    pub fn new(call: &Moe<'_>, out: DType) -> Self {
        let place = &mut Placeholders::default();
        let layer = Moe {
            tokens: place.operand(call.tokens),
            ids: place.tensor(call.ids),
            weights: place.tensor(call.weights),
            gate_up: place.operand(call.gate_up),
            down: place.operand(call.down),
            first_expert: call.first_expert,
            total_experts: call.total_experts,
            up_first: call.up_first,
            limit: call.limit,
            activation: call.activation,
            activation_format: call.activation_format,
            is_interleaved: call.is_interleaved,
            weighs_input: call.weighs_input,
            gate_up_bias: call.gate_up_bias.map(|bias| place.tensor(bias)),
            down_bias: call.down_bias.map(|bias| place.tensor(bias)),
            shared: call.shared.map(|pair| pair.map(|weights| place.operand(weights))),
            shared_weights: call.shared_weights.map(|weights| place.tensor(weights)),
        };
        Self(layer, out)
    }
}

impl LayerCall for MoeCall {
    unsafe fn make(&self, stream: &Stream, tokens: usize) -> Result<()> {
        let resized = |tensor| with_tokens(tensor, tokens);
        let call = Moe {
            tokens: activations(self.0.tokens, tokens)?,
            ids: resized(self.0.ids)?,
            weights: resized(self.0.weights)?,
            shared_weights: self.0.shared_weights.map(resized).transpose()?,
            ..self.0
        };
        // SAFETY: passed on from the caller.
        unsafe { record(&call, stream, self.1) }
    }

    fn tokens_per_row(&self) -> Option<usize> {
        let experts = self.0.total_experts.or(self.0.down.values.shape().first().copied())?;
        experts.checked_div(self.0.ids.shape().iter().product())
    }
}
