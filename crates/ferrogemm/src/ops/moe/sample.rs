//! Sample calls of a mixture-of-experts layer.

use super::kernel::{StepKernel, Variant};
use super::rows::RowFormat;
use super::steps::MoeStep;
use super::validate::MAX_TOP_K;
use super::{Activation, Moe};
use crate::DType::{self, BF16, E4M3, F16, F32, I32, I64};
use crate::ops::gemm::internals::ProductKind;
use crate::ops::linear::sample::{LayerWeights, input_of};
use crate::sample::{Array, Rig, Sample};
use crate::{Format, Result};

pub(crate) const SAMPLES: &[Sample] = &[
    // The GPU's exponential is approximate, which can move an activation by one step of E4M3.
    Sample::within(0.03, "moe", |rig| in_chain(rig, "fused", 9)),
    Sample::within(0.03, "moe, gathering", |rig| in_chain(rig, "gathering", 9)),
    Sample::within(0.03, "moe, few tokens", |rig| in_chain(rig, "short", 2)),
    Sample::within(0.01, "moe, MXFP4 with biases", with_biases),
    Sample::within(0.01, "moe, BF16 with a shared expert", with_a_shared_expert),
    Sample::within(0.03, "moe, MXFP8 with weights on the input", with_weights_on_the_input),
    Sample::compiled("moe, every step", every_step),
    Sample::compiled("moe, the largest variants", largest_variants),
];

const RAGGED: MoeLayer = MoeLayer { local: 3, total: 3, top_k: 2, hidden: 160, intermediate: 96 };

/// A path that lacks the chain takes the nearest, so between them the paths check all.
fn in_chain(rig: &mut Rig, chain: &'static str, tokens: usize) -> Result<()> {
    rig.force(chain);
    let layer = MoeLayer { local: 3, total: 3, top_k: 2, hidden: 256, intermediate: 128 };
    let x = rig.reals(BF16, &[tokens, layer.hidden])?;
    let MoeLayer { local, hidden, intermediate, .. } = layer;
    let [ids, weights] = layer.routing(rig, tokens, I32)?;
    let gate_up = rig.quantized(Format::FP8_BLOCK, &[local], [2 * intermediate, hidden])?;
    let down = rig.quantized(Format::FP8_BLOCK, &[local], [hidden, intermediate])?;
    let layer = Moe::new(x.view(), ids.view(), weights.view(), gate_up.operand(), down.operand());
    rig.run(&layer).map(drop)
}

fn with_biases(rig: &mut Rig) -> Result<()> {
    let MoeLayer { local, hidden, intermediate, .. } = RAGGED;
    let (x, [ids, weights]) = (rig.reals(BF16, &[5, hidden])?, RAGGED.routing(rig, 5, I64)?);
    let gate_up = rig.quantized(Format::MXFP4, &[local], [2 * intermediate, hidden])?;
    let down = rig.quantized(Format::MXFP4, &[local], [hidden, intermediate])?;
    let first_bias = rig.reals(BF16, &[local, 2 * intermediate])?;
    let second_bias = rig.drawn(F32, &[local, hidden], &[-40.0, 10.0, 70.0])?;
    let layer = Moe::new(x.view(), ids.view(), weights.view(), gate_up.operand(), down.operand())
        .activation(Activation::SwiGluOai)
        .clamp(7.0)
        .interleaved(true)
        .gate_up_bias(first_bias.view())
        .down_bias(second_bias.view());
    rig.run(&layer).map(drop)
}

fn with_a_shared_expert(rig: &mut Rig) -> Result<()> {
    let MoeLayer { local, hidden, intermediate, .. } = RAGGED;
    let (x, [ids, weights]) = (rig.reals(BF16, &[5, hidden])?, RAGGED.routing(rig, 5, I32)?);
    let up = rig.reals(BF16, &[local, intermediate, hidden])?;
    let down = rig.reals(BF16, &[local, hidden, intermediate])?;
    let shared = [rig.reals(BF16, &[40, hidden])?, rig.reals(BF16, &[hidden, 40])?];
    let layer =
        Moe::new(x.view(), ids.view(), weights.view(), up.view().into(), down.view().into())
            .activation(Activation::Relu2)
            .shared_expert(shared[0].view(), shared[1].view());
    rig.run(&layer).map(drop)
}

fn with_weights_on_the_input(rig: &mut Rig) -> Result<()> {
    let MoeLayer { local, hidden, intermediate, .. } = RAGGED;
    let (x, [ids, weights]) = (rig.reals(BF16, &[5, hidden])?, RAGGED.routing(rig, 5, I32)?);
    let gate_up = rig.quantized(Format::MXFP8, &[local], [2 * intermediate, hidden])?;
    let down = rig.quantized(Format::MXFP8, &[local], [hidden, intermediate])?;
    let layer = Moe::new(x.view(), ids.view(), weights.view(), gate_up.operand(), down.operand());
    rig.run(&layer.activation("situ".parse()?).weights_on_input(true)).map(drop)
}

/// One device's share of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MoeLayer {
    /// Experts on this device.
    pub local: usize,
    /// Experts on all devices.
    pub total: usize,
    /// Experts for each token.
    pub top_k: usize,
    /// The width of a token.
    pub hidden: usize,
    /// The width inside an expert.
    pub intermediate: usize,
}

/// The formats and options of a [`MoeLayer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MoeVariant {
    /// Those of the two products.
    pub kinds: [ProductKind; 2],
    /// The model's 16-bit type.
    pub float: DType,
    /// The name of an [`Activation`].
    pub activation: &'static str,
    /// As for [`Moe::clamp`]. No kernel depends on the limit.
    pub clamps: bool,
    /// As for [`Moe::interleaved`].
    pub is_interleaved: bool,
    /// As for [`Moe::weights_on_input`].
    pub weighs_input: bool,
    /// Whether the stacks lie in memory as `[E, K, N]`.
    pub is_transposed: bool,
    /// The type of each product's bias, if it has one.
    pub biases: [Option<DType>; 2],
    /// As for [`Moe::shared_expert`].
    pub shared: Option<SharedExpertLayer>,
}

/// An expert that every token takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedExpertLayer {
    /// Those of its two products.
    pub kinds: [ProductKind; 2],
    /// The width inside it.
    pub intermediate: usize,
    /// As for [`Moe::shared_weights`].
    pub is_weighted: bool,
}

impl MoeLayer {
    /// Whether [`Moe`] takes this many experts for each token.
    pub fn takes_top_k(top_k: usize, has_shared_expert: bool) -> bool {
        top_k + usize::from(has_shared_expert) <= MAX_TOP_K
    }

    /// Calls that need all of the layer's kernels for this many tokens: with either type of id,
    /// with routing weights in FP32 or the model's type, and for block FP8 with FP8 tokens too.
    pub fn call(self, rig: &mut Rig, variant: MoeVariant, tokens: usize) -> Result<()> {
        let MoeVariant { kinds, float, is_transposed, biases, shared, .. } = variant;
        let activation: Activation = variant.activation.parse()?;
        let shapes =
            |width| [[activation.projections() * width, self.hidden], [self.hidden, width]];
        let (mut routed, mut bias, mut of_shared) = (Vec::new(), Vec::new(), Vec::new());
        for (index, shape) in shapes(self.intermediate).into_iter().enumerate() {
            routed.push(LayerWeights::new(rig, kinds[index], &[self.local], shape, is_transposed)?);
            let of_type = |dtype| rig.reals(dtype, &[self.local, shape[0]]);
            bias.push(biases[index].map(of_type).transpose()?);
            if let Some(SharedExpertLayer { kinds, intermediate, .. }) = shared {
                let shape = shapes(intermediate)[index];
                of_shared.push(LayerWeights::new(rig, kinds[index], &[], shape, false)?);
            }
        }
        let [(x_type, format), (_, second_format)] = kinds.map(|kind| input_of(kind, float));
        let plain = rig.reals(x_type, &[tokens, self.hidden])?;
        let takes_fp8 = kinds[0] == ProductKind::FP8 && shared.is_none();
        let quantized = rig.quantized(Format::FP8_TOKEN, &[], [tokens, self.hidden])?;
        let inputs = [Some(plain.view().into()), takes_fp8.then(|| quantized.operand())];

        let is_weighted = shared.is_some_and(|shared| shared.is_weighted);
        let weight_types =
            &[[F32, F32], [float, float], [F32, float]][..2 + usize::from(is_weighted)];
        for (id, [weight, shared_weight]) in
            weight_types.iter().flat_map(|&types| [(I32, types), (I64, types)])
        {
            let slots = [tokens, self.top_k];
            let (ids, weights) = (rig.integers(id, &slots)?, rig.reals(weight, &slots)?);
            let shared_weights = rig.reals(shared_weight, &[tokens])?;
            for x in inputs.into_iter().flatten() {
                let [gate_up, down] = [0, 1].map(|index| routed[index].operand());
                rig.run(&Moe {
                    total_experts: Some(self.total),
                    limit: variant.clamps.then_some(1.0),
                    activation,
                    activation_format: format.filter(|_| format == second_format),
                    is_interleaved: variant.is_interleaved,
                    weighs_input: variant.weighs_input,
                    gate_up_bias: bias[0].as_ref().map(Array::view),
                    down_bias: bias[1].as_ref().map(Array::view),
                    shared: shared.map(|_| [0, 1].map(|index| of_shared[index].operand())),
                    shared_weights: is_weighted.then(|| shared_weights.view()),
                    ..Moe::new(x, ids.view(), weights.view(), gate_up, down)
                })?;
            }
        }
        Ok(())
    }

    /// Ids and weights.
    fn routing(self, rig: &mut Rig, tokens: usize, id: DType) -> Result<[Array; 2]> {
        let shape = &[tokens, self.top_k];
        Ok([rig.drawn(id, shape, &[-1.0, 0.0, 1.0, 2.0])?, rig.powers_of_two(F32, shape)?])
    }
}

fn every_step(rig: &mut Rig) -> Result<()> {
    let steps = [
        (MoeStep::Sort, Some(I64), None, None),
        (MoeStep::SortAndGather, Some(I64), Some(BF16), None),
        (MoeStep::Gather, None, Some(BF16), None),
        (MoeStep::Gather, None, Some(F32), None),
        (MoeStep::Gather, None, Some(E4M3), None),
        (MoeStep::Activate, None, Some(BF16), None),
        (MoeStep::Activate, None, Some(F32), None),
        (MoeStep::Combine, None, Some(F32), Some(BF16)),
        (MoeStep::Combine, None, Some(BF16), Some(F32)),
        (MoeStep::Combine, Some(I64), Some(F32), Some(BF16)),
    ];
    rig.load(steps.into_iter().flat_map(|(step, id, input, output)| {
        [true, false].map(|has_vectors| StepKernel {
            id,
            input,
            output,
            has_vectors,
            clamps: true,
            is_sorted: step != MoeStep::Combine || id.is_none(),
            ..StepKernel::new(step)
        })
    }))
}

/// Each has every part that takes registers.
fn largest_variants(rig: &mut Rig) -> Result<()> {
    let activating = |activation: Activation, rows| Variant {
        rows,
        activation: Some(activation.type_name()),
        is_interleaved: true,
        ..Variant::usual(MoeStep::Activate)
    };
    let combining = Variant {
        rows: RowFormat::Plain(F16),
        adds_shared: true,
        ..Variant::usual(MoeStep::Combine)
    };
    let steps = [
        (MoeStep::Activate, None, activating(Activation::GeGlu, RowFormat::Fp8)),
        (MoeStep::Activate, None, activating("situ".parse()?, RowFormat::Mxfp8)),
        (MoeStep::Combine, Some(F32), combining),
    ];
    rig.load(steps.into_iter().flat_map(|(step, output, variant)| {
        [true, false].map(|has_vectors| StepKernel {
            id: Some(I64),
            input: Some(F32),
            output,
            has_vectors,
            clamps: true,
            variant: Variant { bias: Some(F32), weight: Some(F32), ..variant },
            ..StepKernel::new(step)
        })
    }))
}
