//! Checks a layer's arguments.

use super::Moe;
use super::layer::{Layer, Projection, SharedExpert};
use super::rows::RowFormat;
use crate::format::{Accepted, Factor, Role};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Operand, Result, Tensor};

/// A token's slots, and its shared expert, fit the lanes of one warp.
pub(super) const MAX_TOP_K: usize = 32;
/// The sort keeps two counters for each in shared memory.
pub(super) const MAX_LOCAL_EXPERTS: usize = 4096;
/// Columns that kernels may step past the end of a row still count in 32 bits.
const MAX_WIDTH: usize = 1 << 24;

const fn role(values: &'static str, scales: &'static str) -> Role {
    Role { values, scales, k_is_last: true }
}

const TOKENS: Role = role("tokens", "tokens' scales");
const ROUTED: [Role; 2] = [role("gate_up", "gate_up's scales"), role("down", "down's scales")];
const SHARED: [Role; 2] = [
    role("shared_gate_up", "shared_gate_up's scales"),
    role("shared_down", "shared_down's scales"),
];

impl Moe<'_> {
    pub(super) fn layer(&self, out: &Tensor<'_>, device: Device) -> Result<Layer> {
        let [tokens, hidden] = check::sizes("tokens", &self.tokens.values, "[T, H]")?;
        let x = self.token_factor(device)?;
        let top_k = self.check_routing(tokens, device)?;
        self.check_activation()?;

        let routed = [&self.gate_up, &self.down];
        let intermediate = self.intermediate(routed, ROUTED, true, hidden)?;
        let experts = self.gate_up.values.shape()[0];
        let given = RowFormat::of_tokens(&x);
        let [mut gate_up, mut down] =
            self.projections(routed, ROUTED, [given, self.chosen_rows(given)?], device)?;
        let projected = self.activation.projections() * intermediate;
        gate_up.bias = floats("gate_up_bias", &self.gate_up_bias, &[experts, projected], device)?;
        down.bias = floats("down_bias", &self.down_bias, &[experts, hidden], device)?;
        let shared = self.shared([tokens, hidden], given, device)?;
        self.check_expert_range(experts)?;

        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[tokens, hidden])?;
        self.check_disjoint(out)?;
        let widest = shared.as_ref().map_or(0, |shared| shared.intermediate).max(intermediate);
        if experts > MAX_LOCAL_EXPERTS
            || tokens * (top_k + usize::from(shared.is_some())) > check::MAX_AXIS
            || hidden.max(widest) > MAX_WIDTH
        {
            return Err(Error::Unsupported(format!(
                "a layer may have up to {MAX_LOCAL_EXPERTS} local experts, {} slots and \
                 {MAX_WIDTH} columns; gate_up has shape {:?} and ids {:?}",
                check::MAX_AXIS,
                self.gate_up.values.shape(),
                self.ids.shape()
            )));
        }

        let total_experts = self.total_experts.unwrap_or(experts).max(1);
        Ok(Layer {
            tokens,
            top_k,
            hidden,
            intermediate,
            experts,
            first_expert: self.first_expert,
            expected_rows: (tokens * top_k * experts).div_ceil(total_experts),
            x,
            ids: Matrices::of(&self.ids),
            weights: Matrices::of(&self.weights),
            gate_up,
            down,
            out: Matrices::of(out),
            activation: self.activation,
            limit: self.limit,
            up_first: self.up_first,
            is_interleaved: self.is_interleaved,
            weighs_input: self.weighs_input,
            shared,
            is_dense: false,
            projected_type: DType::F32,
        })
    }

    /// For single matrices of weights, with the routing and the options left aside.
    pub(super) fn dense_layer(&self, out: &Tensor<'_>, device: Device) -> Result<Layer> {
        let [tokens, hidden] = check::sizes("tokens", &self.tokens.values, "[T, H]")?;
        let (x, weights) = (self.token_factor(device)?, [&self.gate_up, &self.down]);
        let intermediate = self.intermediate(weights, ROUTED, false, hidden)?;
        let [gate_up, down] =
            self.projections(weights, ROUTED, [RowFormat::of_tokens(&x), None], device)?;
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[tokens, hidden])?;
        self.check_disjoint(out)?;
        if hidden.max(intermediate) > MAX_WIDTH {
            let found = format!("shape {:?}", self.gate_up.values.shape());
            return Err(Error::unsupported("gate_up", format!("up to {MAX_WIDTH} columns"), found));
        }
        let unread = Matrices::rows(0, DType::I32, 0);
        Ok(Layer {
            tokens,
            top_k: 1,
            hidden,
            intermediate,
            experts: 1,
            first_expert: 0,
            expected_rows: tokens,
            x,
            ids: unread,
            weights: unread,
            gate_up,
            down,
            out: Matrices::of(out),
            activation: self.activation,
            limit: None,
            up_first: false,
            is_interleaved: false,
            weighs_input: false,
            shared: None,
            is_dense: true,
            projected_type: x.values.dtype,
        })
    }

    fn token_factor(&self, device: Device) -> Result<Factor> {
        let x = &self.tokens.values;
        if x.dtype() != DType::F32 || self.tokens.scales.is_some() {
            let tokens = Factor::new(&self.tokens, TOKENS, device, Accepted::All)?;
            return match tokens.scales.filter(|_| RowFormat::of_tokens(&tokens).is_none()) {
                Some(scales) => {
                    let taken = "block FP8, or MXFP8 with a byte for each scale";
                    Err(Error::unsupported("tokens", taken, scales.format))
                }
                None => Ok(tokens),
            };
        }
        check::input("tokens", x, device, check::FLOATS)?;
        self.tokens.check_stated_types(TOKENS)?;
        Ok(Factor::plain(Matrices::of(x)))
    }

    /// Returns `top_k`.
    fn check_routing(&self, tokens: usize, device: Device) -> Result<usize> {
        check::input("ids", &self.ids, device, check::INDICES)?;
        let most = MAX_TOP_K - usize::from(self.shared.is_some());
        let top_k = match *self.ids.shape() {
            [rows, top_k] if rows == tokens && top_k <= most => top_k,
            _ => {
                let expected = format!("shape [{tokens}, top_k] with top_k up to {most}");
                return Err(check::wrong_shape("ids", expected, &self.ids));
            }
        };
        check::input("weights", &self.weights, device, check::FLOATS)?;
        check::shape("weights", &self.weights, &[tokens, top_k])?;
        Ok(top_k)
    }

    fn check_activation(&self) -> Result<()> {
        self.activation.check(self.limit)?;
        if !self.activation.is_gated() && (self.up_first || self.is_interleaved) {
            let name = if self.up_first { "up_first" } else { "interleaved" };
            return Err(Error::invalid(name, "false for an activation without a gate", true));
        }
        Ok(())
    }

    fn check_expert_range(&self, experts: usize) -> Result<()> {
        if self.first_expert > check::MAX_AXIS {
            let expected = format!("at most {}", check::MAX_AXIS);
            return Err(Error::invalid("first_expert", expected, self.first_expert));
        }
        let end = self.first_expert + experts;
        if let Some(total) = self.total_experts.filter(|&total| total < end) {
            let expected = format!("at least {end}, where the local experts end");
            return Err(Error::invalid("total_experts", expected, total));
        }
        Ok(())
    }

    /// Checks the shapes of both weights, which are stacks or single matrices, and returns `I`.
    fn intermediate(
        &self,
        [gate_up, down]: [&Operand<'_>; 2],
        roles: [Role; 2],
        is_stack: bool,
        hidden: usize,
    ) -> Result<usize> {
        let (first, projections) = (&gate_up.values, self.activation.projections());
        let stored = gate_up.stored_depth(hidden, TOKENS.values, &self.tokens.values)?;
        let (experts, rows) = match (first.shape(), is_stack) {
            (&[experts, rows, cols], true) if cols == stored => (experts, Some(rows)),
            (&[rows, cols], false) if cols == stored => (1, Some(rows)),
            _ => (0, None),
        };
        let Some(rows) = rows.filter(|rows| rows.is_multiple_of(projections)) else {
            let stack = if is_stack { "E, " } else { "" };
            let rows = if projections == 2 { "2 I" } else { "I" };
            let expected = format!("shape [{stack}{rows}, {stored}]");
            return Err(check::wrong_shape(roles[0].values, expected, first));
        };
        let intermediate = rows / projections;
        let shape = [experts, hidden, down.stored_depth(intermediate, roles[0].values, first)?];
        check::shape(roles[1].values, &down.values, &shape[usize::from(!is_stack)..])?;
        Ok(intermediate)
    }

    /// What the caller has asked the routed experts' inputs to be quantized to.
    fn chosen_rows(&self, given: Option<RowFormat>) -> Result<Option<RowFormat>> {
        let Some(format) = self.activation_format else { return Ok(None) };
        let rows = RowFormat::of(format).filter(|&rows| given.is_none_or(|given| given == rows));
        let taken = if given.is_some() { "the format of the tokens" } else { "token or mxfp8" };
        rows.map(Some).ok_or_else(|| Error::unsupported("activation_format", taken, format))
    }

    /// Checks both weights, and settles the format of what each multiplies. `given` is that of
    /// quantized tokens.
    fn projections(
        &self,
        [gate_up, down]: [&Operand<'_>; 2],
        roles: [Role; 2],
        [given, chosen]: [Option<RowFormat>; 2],
        device: Device,
    ) -> Result<[Projection; 2]> {
        let x = &self.tokens.values;
        let float = if x.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
        let projection = |operand: &Operand<'_>, role: Role, chosen: Option<RowFormat>| {
            let found = || format!("type {}", operand.values.dtype());
            if operand.values.dtype() == DType::F32 && operand.scales.is_none() {
                return Err(Error::unsupported(role.values, "16 bits or fewer", found()));
            }
            let weights = Factor::new(operand, role, device, Accepted::All)?;
            if chosen.is_some_and(|rows| !rows.meets(&weights)) {
                let taken = "weights that go with FP8 activations";
                return Err(Error::unsupported(role.values, taken, found()));
            }
            let rows = chosen.unwrap_or_else(|| RowFormat::usual(&weights, float));
            Ok(Projection { weights, rows, bias: None })
        };
        let first = projection(gate_up, roles[0], given.or(chosen))?;
        check::same_floats("tokens", x, first.weights.values.dtype)?;
        if matches!(first.rows, RowFormat::Plain(dtype) if dtype != x.dtype()) {
            let taken = "bf16 or f16, unless they are quantized on the way";
            return Err(Error::unsupported("tokens", taken, format!("type {}", x.dtype())));
        }
        Ok([first, projection(down, roles[1], chosen)?])
    }

    fn shared(
        &self,
        [tokens, hidden]: [usize; 2],
        given: Option<RowFormat>,
        device: Device,
    ) -> Result<Option<SharedExpert>> {
        let Some(operands) = self.shared.as_ref().map(<[_; 2]>::each_ref) else {
            let expected = "none without a shared expert";
            return match self.shared_weights {
                Some(_) => Err(Error::invalid("shared_weights", expected, "a tensor")),
                None => Ok(None),
            };
        };
        let intermediate = self.intermediate(operands, SHARED, false, hidden)?;
        let [gate_up, down] = self.projections(operands, SHARED, [given, None], device)?;
        let weights = floats("shared_weights", &self.shared_weights, &[tokens], device)?;
        Ok(Some(SharedExpert { intermediate, gate_up, down, weights }))
    }

    /// An output shares no memory with any input.
    pub(super) fn check_disjoint(&self, out: &Tensor<'_>) -> Result<()> {
        let operands = [&self.tokens, &self.gate_up, &self.down].into_iter();
        let roles = [TOKENS].into_iter().chain(ROUTED).chain(SHARED);
        for (operand, role) in operands.chain(self.shared.iter().flatten()).zip(roles) {
            operand.check_disjoint(role, out)?;
        }
        let tensors = [
            ("ids", Some(&self.ids)),
            ("weights", Some(&self.weights)),
            ("gate_up_bias", self.gate_up_bias.as_ref()),
            ("down_bias", self.down_bias.as_ref()),
            ("shared_weights", self.shared_weights.as_ref()),
        ];
        check::disjoint("out", out, &tensors)
    }
}

fn floats(
    name: &'static str,
    tensor: &Option<Tensor<'_>>,
    shape: &[usize],
    device: Device,
) -> Result<Option<Matrices>> {
    let Some(tensor) = tensor else { return Ok(None) };
    check::input(name, tensor, device, check::FLOATS)?;
    check::shape(name, tensor, shape)?;
    Ok(Some(Matrices::of(tensor)))
}
