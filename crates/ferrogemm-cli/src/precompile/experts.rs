//! The calls that one device makes for a layer's routed experts.

use ferrogemm::Format;
use ferrogemm::internals::{
    Input, LinearLayer, MoeLayer, MoeVariant, ProductKind, RouteLayer, RouteScores,
    SharedExpertLayer,
};

use super::config::Config;
use super::layer::{Layer, MOST_EXPERTS};
use super::matrix::{Matrix, Model, Module, in_16_bits};
use super::projections::{Parallelism, product, share};
use crate::Result;

const GATES: [&str; 2] = ["gate_proj", "w1"];
const UPS: [&str; 4] = ["up_proj", "w3", "gate_up_proj", "input_linear"];
pub const DOWNS: [&str; 3] = ["down_proj", "w2", "output_linear"];
const TOP_K: [&str; 7] = [
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_top_k",
    "moe_topk",
];
const DEEPSEEK_V4: &str = "deepseek_v4 deepseek_ref";
/// They route by a biased sigmoid, though their configs may not say so.
const LIKE_DEEPSEEK_V3: &str = "axk1 deepseek_v3 deepseek_v32 dots1 exaone_moe glm4_moe \
    glm4_moe_lite glm4v_moe glm_moe_dsa hy_v3 kimi_k2 mimo_v2_flash minimax_m2 minimax_m3 \
    minimax_m3_vl nemotron_h";
const WITH_BIASED_SOFTMAX: &str = "ernie4_5_moe longcat_flash";

/// The two products of a feed-forward layer.
#[derive(Clone, Copy)]
struct FeedForward {
    gate_up: Matrix,
    down: Matrix,
}

impl FeedForward {
    fn of(module: &Module) -> Option<Self> {
        let find = |names: &[&str]| names.iter().find_map(|name| module.get(*name).copied());
        let (mut gate_up, down) = (find(&UPS)?, find(&DOWNS)?);
        if let Some(gate) = find(&GATES) {
            (gate == gate_up).then(|| gate_up.shape[0] *= 2)?;
        }
        let ([rows, outer], [_, inner]) = (gate_up.shape, down.shape);
        let fits = [inner, 2 * inner].contains(&rows) && down.shape[0] == outer;
        (fits && gate_up.experts == down.experts).then_some(Self { gate_up, down })
    }

    fn intermediate(&self) -> usize {
        self.down.shape[1]
    }

    fn is_gated(&self) -> bool {
        self.gate_up.shape[0] > self.intermediate()
    }

    fn kinds(&self) -> [ProductKind; 2] {
        [self.gate_up.kind, self.down.kind]
    }

    fn share(mut self, degree: usize) -> Result<Self> {
        self.down.shape[1] = share(self.intermediate(), "the experts' size", degree, "--tp")?;
        self.gate_up.shape[0] /= degree;
        Ok(self)
    }

    /// A block of scales that would cover gates and ups both is repeated for each row instead.
    fn with_row_scales(mut self) -> Option<Self> {
        let (block, weights) = (Format::FP8_BLOCK, &mut self.gate_up.kind.inputs[1]);
        let had_blocks =
            std::mem::replace(weights, Input::Scaled(Format::FP8_TOKEN)) == Input::Scaled(block);
        let straddles = self.is_gated() && !self.intermediate().is_multiple_of(block.block()[0]);
        self.gate_up.is_transposed = false;
        (had_blocks && straddles).then_some(self)
    }
}

/// The grouped products, `moe` and `route` for the experts in the module of this name.
pub fn layers(
    config: &Config,
    model: &Model,
    name: &str,
    Parallelism { tensor, expert }: Parallelism,
) -> Result<Vec<Layer>> {
    let unknown = || {
        let name = format!("{name:?}");
        format!("the experts in {name:.200} are of no known kind. Give their weights' shapes")
    };
    let whole = FeedForward::of(&model.modules[name]).ok_or_else(unknown)?;
    let total = whole.down.experts.ok_or_else(unknown)?;
    let local = share(total, "the number of experts", expert, "--ep")?;
    if local > MOST_EXPERTS {
        return Err(format!("a device may have {MOST_EXPERTS} experts, not {local}").into());
    }
    let degree = if expert > 1 { 1 } else { tensor };
    let (routed, top_k) = (whole.share(degree)?, config.size(&TOP_K)?);
    let (hidden, intermediate) = (routed.down.shape[0], routed.intermediate());

    let block = name.strip_suffix("experts").unwrap_or(name);
    let shared = ["shared_experts", "shared_expert", "shared_mlp"]
        .iter()
        .find_map(|last| FeedForward::of(model.modules.get(&format!("{block}{last}"))?))
        .filter(|shared| shared.down.shape[0] == hidden && shared.is_gated() == routed.is_gated())
        .filter(|shared| shared.down.bias.is_none() && MoeLayer::takes_top_k(top_k, true));
    let is_weighted = config.get("shared_expert_intermediate_size").is_some();
    let mut of_shared = vec![None];
    if let Some(shared) = shared.map(|shared| shared.share(degree)).transpose()? {
        let shared = shared.with_row_scales().unwrap_or(shared);
        let (kinds, intermediate) = (shared.kinds(), shared.intermediate());
        of_shared.push(Some(SharedExpertLayer { kinds, intermediate, is_weighted }));
    }

    let mut layers = routing(config, model, total)?;
    for routed in [routed].into_iter().chain(routed.with_row_scales()) {
        for matrix in [routed.gate_up, routed.down] {
            layers.push(product(Matrix { experts: Some(local), ..matrix })?);
            // Engines run DeepSeek V4's four-bit experts as W4A8.
            if config.is(DEEPSEEK_V4) && matrix.kind.inputs[1] == Input::Scaled(Format::MXFP4) {
                let kind = "fp8_fp4".parse()?;
                layers.push(product(Matrix { kind, experts: Some(local), ..matrix })?);
            }
        }
        // Where `moe` cannot run the layer, it takes the grouped products.
        if MoeLayer::takes_top_k(top_k, false) && routed.kinds().into_iter().all(LinearLayer::takes)
        {
            let sizes = MoeLayer { local, total, top_k, hidden, intermediate };
            for variant in variants(config, model, routed) {
                let with = |&shared| Layer::Moe(sizes, MoeVariant { shared, ..variant });
                layers.extend(of_shared.iter().map(with));
            }
        }
    }
    Ok(layers)
}

/// The model's activation if the library has it, and whether its layers clamp.
pub fn activation(config: &Config, is_gated: bool) -> Option<(&'static str, &'static [bool])> {
    let is_oai = config.is("gpt_oss") || config.get("swiglu_alpha").is_some();
    let name = config.text(&["mlp_hidden_act", "hidden_activation", "hidden_act"]);
    let activation = match (name.unwrap_or("silu"), is_gated) {
        ("relu2", false) => "relu2",
        (name, true) if is_oai || name == "swigluoai" => "swiglu_oai",
        ("silu" | "swish" | "swiglu", true) => "swiglu",
        ("gelu", true) => "geglu",
        ("gelu_pytorch_tanh" | "gelu_new", true) => "geglu_tanh",
        ("situ", true) => "situ",
        _ => return None,
    };
    let has_limit = config.get("swiglu_limit").and_then(|limit| limit.as_f64()) > Some(0.0);
    let clamps: &[bool] = match config.get("swiglu_limits") {
        // Each layer has its own, or none.
        Some(_) => &[false, true],
        None if has_limit || activation == "swiglu_oai" || config.is(DEEPSEEK_V4) => &[true],
        None => &[false],
    };
    Some((activation, clamps))
}

/// None if `moe` lacks the model's activation.
fn variants(config: &Config, model: &Model, experts: FeedForward) -> Vec<MoeVariant> {
    let Some((activation, clamps)) = activation(config, experts.is_gated()) else {
        return Vec::new();
    };
    let float = match experts.gate_up.kind.inputs[0] {
        Input::Plain(dtype) => dtype,
        Input::Scaled(_) => in_16_bits(model.float),
    };
    let variant = |clamps, is_transposed| MoeVariant {
        kinds: experts.kinds(),
        float,
        activation,
        clamps,
        is_interleaved: config.is("gpt_oss"),
        weighs_input: config.is("llama4"),
        is_transposed,
        biases: [experts.gate_up.bias, experts.down.bias],
        shared: None,
    };
    let layouts = experts.gate_up.layouts();
    clamps
        .iter()
        .flat_map(|&clamps| layouts.iter().map(move |&layout| variant(clamps, layout)))
        .collect()
}

/// None if `route` lacks the model's rule.
fn routing(config: &Config, model: &Model, experts: usize) -> Result<Vec<Layer>> {
    let method = config.text(&["topk_method"]);
    let has_bias = model.has_routing_bias
        || method == Some("noaux_tc")
        || config.has_set(&["use_routing_bias", "use_moe_router_bias"])
        || [LIKE_DEEPSEEK_V3, DEEPSEEK_V4, WITH_BIASED_SOFTMAX]
            .iter()
            .any(|types| config.is(types));
    let scores = match config.text(&[
        "scoring_func",
        "score_function",
        "moe_router_activation_func",
        "expert_selection_fn",
    ]) {
        _ if experts > RouteLayer::MOST_EXPERTS => return Ok(Vec::new()),
        Some("softmax") => RouteScores::Softmax,
        Some("sigmoid") => RouteScores::Sigmoid,
        Some("sqrtsoftplus") => RouteScores::SqrtSoftplus,
        Some(_) => return Ok(Vec::new()),
        None if config.is(DEEPSEEK_V4) => RouteScores::SqrtSoftplus,
        None if config.is("llama4") => RouteScores::SigmoidAfterTopK,
        None if has_bias && !config.is(WITH_BIASED_SOFTMAX) => RouteScores::Sigmoid,
        None => RouteScores::Softmax,
    };
    let groups =
        config.optional(&["n_group", "num_expert_group"])?.zip(config.optional(&["topk_group"])?);
    let groups = groups.filter(|(all, kept)| kept < all && method != Some("greedy"));
    let layer = RouteLayer {
        experts,
        scores,
        float: in_16_bits(model.float),
        has_bias,
        groups: groups.map_or([1, 1], Into::into),
        group_top_k: config.is("mistral4").then_some(2),
        is_chosen: false,
    };
    let hashed = RouteLayer { has_bias: false, groups: [1, 1], is_chosen: true, ..layer };
    Ok([layer]
        .into_iter()
        .chain(config.is(DEEPSEEK_V4).then_some(hashed))
        .map(Layer::Route)
        .collect())
}
