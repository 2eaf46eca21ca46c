//! What an MLP does between its two products. `kernels/activate/activations.cuh` has the same formulas.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::str::FromStr;

use crate::jit::kernel_struct;
use crate::{Error, Result};

kernel_struct! {
    pub(crate) struct Betas {
        gate: f32,
        up: f32,
    }
}

/// How [`Activate`](crate::Activate) or an expert of a [`Moe`](crate::Moe) turns each gate and its up into one number.
///
/// It parses from the names in lower case, such as `"geglu_tanh"`. `"situ"` has Kimi K3's betas.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `gate * sigmoid(gate) * up`.
    #[default]
    SwiGlu,
    /// `gate * sigmoid(1.702 * gate) * (up + 1)`. gpt-oss also [clamps](crate::Moe::clamp) at 7.
    SwiGluOai,
    /// `gelu(gate) * up`, with the error function.
    GeGlu,
    /// The same with GELU's tanh approximation, as in Gemma.
    GeGluTanh,
    /// `max(up, 0)` squared, as in Nemotron. There is no gate, so `gate_up` is `[E, I, H]`.
    Relu2,
    /// `bound(gate) * sigmoid(gate) * bound(up)`, where `bound(x) = beta * tanh(x / beta)`.
    Situ {
        /// 4 in Kimi K3.
        gate_beta: f32,
        /// 25 in Kimi K3.
        up_beta: f32,
    },
}

const NAMED: [(&str, Activation); 6] = [
    ("swiglu", Activation::SwiGlu),
    ("swiglu_oai", Activation::SwiGluOai),
    ("geglu", Activation::GeGlu),
    ("geglu_tanh", Activation::GeGluTanh),
    ("relu2", Activation::Relu2),
    ("situ", Activation::Situ { gate_beta: 4.0, up_beta: 25.0 }),
];

impl FromStr for Activation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = NAMED.iter().find(|named| named.0 == text).map(|named| named.1);
        named.ok_or_else(|| {
            let names = NAMED.map(|named| named.0).join(", ");
            Error::unsupported("activation", names, format!("{text:?}"))
        })
    }
}

impl Activation {
    pub(crate) fn is_gated(self) -> bool {
        self != Self::Relu2
    }

    /// The first product's columns for each activation.
    pub(crate) fn projections(self) -> usize {
        1 + usize::from(self.is_gated())
    }

    /// Those of the gate and of the up, where it has any.
    pub(crate) fn betas(self) -> Option<Betas> {
        match self {
            Self::Situ { gate_beta, up_beta } => Some(Betas { gate: gate_beta, up: up_beta }),
            _ => None,
        }
    }

    /// Its struct in the kernels.
    pub(crate) fn type_name(self) -> &'static str {
        match self {
            Self::SwiGlu => "SwiGlu",
            Self::SwiGluOai => "SwiGluOai",
            Self::GeGlu => "GeGlu",
            Self::GeGluTanh => "GeGluTanh",
            Self::Relu2 => "Relu2",
            Self::Situ { .. } => "Situ",
        }
    }

    /// Its betas, and the `limit` that clamps its inputs.
    pub(crate) fn check(self, limit: Option<f32>) -> Result<()> {
        if let Some(limit) = limit.filter(|limit| limit.is_nan() || *limit <= 0.0) {
            return Err(Error::invalid("clamp", "a positive limit", limit));
        }
        let is_sound = |beta: &f32| beta.is_normal() && *beta > 0.0;
        match self.betas().map(|betas| [betas.gate, betas.up]) {
            Some(betas) if !betas.iter().all(is_sound) => {
                Err(Error::invalid("situ_betas", "positive, finite ones", format!("{betas:?}")))
            }
            _ => Ok(()),
        }
    }

    /// The results replace the gates.
    pub(crate) fn apply(self, limit: Option<f32>, gates: &mut [f32], ups: &[f32]) {
        let limit = limit.unwrap_or(f32::INFINITY);
        for (gate, up) in gates.iter_mut().zip(ups) {
            *gate = self.of(gate.clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit));
        }
    }

    fn of(self, gate: f32, up: f32) -> f32 {
        let times_sigmoid = |factor: f32, value: f32| factor / (1.0 + (-value).exp());
        let bounded = |value: f32, beta: f32| beta * (value / beta).tanh();
        match self {
            Self::SwiGlu => times_sigmoid(gate, gate) * up,
            Self::SwiGluOai => times_sigmoid(gate, 1.702 * gate) * (up + 1.0),
            Self::GeGlu => gate * (0.5 + 0.5 * libm::erff(gate * FRAC_1_SQRT_2)) * up,
            Self::GeGluTanh => {
                let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (gate + 0.044715 * gate.powi(3));
                times_sigmoid(gate, 2.0 * inner) * up
            }
            // `max` would drop a NaN.
            Self::Relu2 => up.clamp(0.0, f32::INFINITY).powi(2),
            Self::Situ { gate_beta, up_beta } => {
                times_sigmoid(bounded(gate, gate_beta), gate) * bounded(up, up_beta)
            }
        }
    }
}
