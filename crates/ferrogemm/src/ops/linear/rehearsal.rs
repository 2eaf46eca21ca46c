//! The products of a model's layers, at any number of tokens.

use std::sync::Arc;

use super::Linear;
use super::gated::GatedLinear;
use crate::op::rehearsal::{LayerCall, Placeholders, activations, note, record, with_tokens};
use crate::ops::gemm::GemmJob;
use crate::{DType, Gemm, GroupedGemm, Operand, Result, RowGroups, Stream, Tensor};

#[derive(Debug)]
pub(super) struct LinearCall(Linear<'static>, DType);

impl LinearCall {
    pub fn new(call: &Linear<'_>, out: DType) -> Self {
        Self(placed(call, &mut Placeholders::default()), out)
    }
}

fn placed(call: &Linear<'_>, place: &mut Placeholders) -> Linear<'static> {
    let (x, weight) = (place.operand(call.x), place.operand(call.weight));
    let bias = call.bias.map(|bias| place.tensor(bias));
    Linear { x, weight, bias, activation_format: call.activation_format }
}

impl LayerCall for LinearCall {
    unsafe fn make(&self, stream: &Stream, tokens: usize) -> Result<()> {
        let call = Linear { x: activations(self.0.x, tokens)?, ..self.0 };
        // SAFETY: passed on from the caller.
        unsafe { record(&call, stream, self.1) }
    }
}

#[derive(Debug)]
pub(super) struct GatedCall(GatedLinear<'static>, DType);

impl GatedCall {
    pub fn new(call: &GatedLinear<'_>, out: DType) -> Self {
        let place = &mut Placeholders::default();
        let (linear, up) = (placed(&call.linear, place), place.tensor(call.up));
        Self(GatedLinear { linear, up, activation: call.activation, limit: call.limit }, out)
    }
}

impl LayerCall for GatedCall {
    unsafe fn make(&self, stream: &Stream, tokens: usize) -> Result<()> {
        let linear = Linear { x: activations(self.0.linear.x, tokens)?, ..self.0.linear };
        let call = GatedLinear { linear, up: with_tokens(self.0.up, tokens)?, ..self.0 };
        // SAFETY: passed on from the caller.
        unsafe { record(&call, stream, self.1) }
    }
}

#[derive(Debug)]
struct ProductCall {
    a: Operand<'static>,
    b: Operand<'static>,
    labels: Option<Tensor<'static>>,
    out: DType,
}

impl LayerCall for ProductCall {
    unsafe fn make(&self, stream: &Stream, tokens: usize) -> Result<()> {
        let a = activations(self.a, tokens)?;
        let labels = self.labels.map(|labels| with_tokens(labels, tokens)).transpose()?;
        // SAFETY: passed on from the caller.
        unsafe {
            match labels.map(RowGroups::Labels) {
                Some(groups) => record(&GroupedGemm::new(a, self.b, groups), stream, self.out),
                None => record(&Gemm::new(a, self.b), stream, self.out),
            }
        }
    }

    fn tokens_per_row(&self) -> Option<usize> {
        self.b.values.shape().first()?.checked_div(*self.labels?.shape().first()?)
    }
}

/// Tells a rehearsal that the rows of `a` are tokens, in a [`Gemm`] without options or in a
/// [`GroupedGemm`] by `labels`. Nothing in those calls says so.
pub fn rehearse_product(
    stream: &Stream,
    [a, b]: [Operand<'_>; 2],
    labels: Option<Tensor<'_>>,
    out: DType,
) -> Result<()> {
    let place = &mut Placeholders::default();
    let (a, b) = (place.operand(a), place.operand(b));
    let call = ProductCall { a, b, labels: labels.map(|labels| place.tensor(labels)), out };
    note(stream, &None::<GemmJob>, Some(Arc::new(call)))
}
