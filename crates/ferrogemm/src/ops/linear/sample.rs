//! Sample calls of a linear layer.

use super::Linear;
use super::gated::GatedLinear;
use crate::DType::{self, BF16, F32};
use crate::ops::gemm::internals::{Input, ProductKind};
use crate::ops::gemm::sample::{Arrays, arrays, operand};
use crate::sample::{Array, Rig, Sample};
use crate::{Format, Gemm, Operand, Result};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("linear, MXFP8", microscaled),
    // Scales that are no powers of two round, and tensor cores then sum in their own way.
    Sample::within(1e-3, "linear, FP8, few tokens", few_tokens),
];

/// A model's `[N, K]` weights, as [`Linear`] multiplies by them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearLayer {
    /// What becomes of the input, and the weights' format.
    pub kind: ProductKind,
    /// N and K.
    pub shape: [usize; 2],
    /// The type of the result, and of an input that is to be quantized.
    pub float: DType,
    /// The type of the bias, if there is one.
    pub bias: Option<DType>,
    /// Whether the weights lie in memory as `[K, N]`.
    pub is_transposed: bool,
}

impl LinearLayer {
    /// Whether [`Linear`] and [`Moe`](crate::Moe) make products of this kind.
    pub fn takes(kind: ProductKind) -> bool {
        !kind.accumulates
            && match kind.inputs {
                [Input::Plain(x), Input::Plain(weights)] => x == weights,
                [Input::Plain(_), Input::Scaled(weights)] => {
                    weights.element().values_per_element() > 1
                }
                [Input::Scaled(Format::FP8_TOKEN | Format::MXFP8), Input::Scaled(weights)] => {
                    weights.element() != DType::I4x2
                }
                [Input::Scaled(_), _] => false,
            }
    }

    /// The call for `m` tokens.
    pub fn call(self, rig: &mut Rig, m: usize) -> Result<()> {
        self.with_call(rig, m, |rig, layer| rig.run_as(&layer, self.float))
    }

    fn with_call(
        self,
        rig: &mut Rig,
        m: usize,
        run: impl FnOnce(&mut Rig, Linear<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { kind, shape, float, bias, is_transposed } = self;
        let (x_type, activation_format) = input_of(kind, float);
        let x = rig.reals(x_type, &[m, shape[1]])?;
        let weights = LayerWeights::new(rig, kind, &[], shape, is_transposed)?;
        let bias = bias.map(|dtype| rig.reals(dtype, &shape[..1])).transpose()?;
        let bias = bias.as_ref().map(Array::view);
        run(rig, Linear { bias, activation_format, ..Linear::new(x.view(), weights.operand()) })
    }
}

/// A gated MLP's activation and down projection, as a fused model runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatedLayer {
    /// The projection.
    pub down: LinearLayer,
    /// The name of an [`Activation`](crate::Activation).
    pub activation: &'static str,
    /// Whether gates and ups are clamped first.
    pub clamps: bool,
}

impl GatedLayer {
    /// The call for `m` tokens.
    pub fn call(self, rig: &mut Rig, m: usize) -> Result<()> {
        let (activation, limit) = (self.activation.parse()?, self.clamps.then_some(3.0));
        self.down.with_call(rig, m, |rig, linear| {
            let gated = GatedLinear { linear, up: linear.x.values, activation, limit };
            rig.run_as(&gated, self.down.float)
        })
    }
}

/// A linear layer whose weights are `[N, K]` blocks on the diagonal, which makes a batched product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockDiagonalLayer {
    /// The formats.
    pub kind: ProductKind,
    /// How many blocks there are.
    pub blocks: usize,
    /// N and K.
    pub shape: [usize; 2],
}

impl BlockDiagonalLayer {
    /// The call for `m` tokens.
    pub fn call(self, rig: &mut Rig, m: usize) -> Result<()> {
        let Self { kind, blocks, shape } = self;
        let a = arrays(rig, kind.inputs[0], &[blocks], [m, shape[1]])?;
        let b = arrays(rig, kind.inputs[1], &[blocks], shape)?;
        rig.run_as(&Gemm::new(operand(&a), operand(&b).t()), kind.output())
    }
}

/// The type that a layer's input comes in, and the format that it is then quantized to.
pub(crate) fn input_of(kind: ProductKind, float: DType) -> (DType, Option<Format>) {
    match kind.inputs[0] {
        Input::Plain(dtype) => (dtype, None),
        Input::Scaled(format) => (float, Some(format)),
    }
}

/// `[N, K]` matrices, which may lie in memory as `[K, N]`.
pub(crate) struct LayerWeights {
    stored: Arrays,
    is_transposed: bool,
}

impl LayerWeights {
    pub fn new(
        rig: &mut Rig,
        kind: ProductKind,
        batch: &[usize],
        [n, k]: [usize; 2],
        is_transposed: bool,
    ) -> Result<Self> {
        let (input, shape) = match (kind.inputs[1], is_transposed) {
            (input, false) => (input, [n, k]),
            (Input::Scaled(format), true) => (Input::Scaled(format.t()), [k, n]),
            (input, true) => (input, [k, n]),
        };
        Ok(Self { stored: arrays(rig, input, batch, shape)?, is_transposed })
    }

    pub fn operand(&self) -> Operand<'_> {
        let stored = operand(&self.stored);
        if self.is_transposed { stored.t() } else { stored }
    }
}

fn few_tokens(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (5, 136, 1296);
    let (x, weight) = (rig.reals(BF16, &[m, k])?, rig.quantized(Format::FP8_BLOCK, &[], [n, k])?);
    rig.run_as(&Linear::new(x.view(), weight.operand()), F32)
}

/// Large enough for Hopper to dequantize both operands first.
fn microscaled(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (515, 520, 112);
    let (x, weight) = (rig.integers(BF16, &[m, k])?, rig.quantized(Format::MXFP8, &[], [n, k])?);
    rig.run_as(&Linear::new(x.view(), weight.operand()), F32)
}
