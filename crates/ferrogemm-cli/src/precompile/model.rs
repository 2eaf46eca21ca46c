//! The layers that one device holds of a decoder like Llama, Qwen, Mixtral or DeepSeek, with
//! projections joined and split as serving engines do it.

use ferrogemm::internals::{IndexerLayer, MoeLayer, MoeVariant, ProductKind};
use serde_json::{Value, json};

use super::config::Config;
use super::layer::{LARGEST_SIZE, Layer, MOST_EXPERTS, Weights};
use crate::Result;

#[derive(Clone, Copy)]
pub struct Parallelism {
    pub tensor: usize,
    pub expert: usize,
}

/// Without `ops`, the checkpoint's type chooses.
pub fn layers(
    config: &Config,
    ops: &[ProductKind],
    parallelism: Parallelism,
) -> Result<Vec<Layer>> {
    let hidden = config.size(&["hidden_size"])?;
    let ops = if ops.is_empty() { vec![checkpoint_op(config)?] } else { ops.to_vec() };
    let experts = experts(config, hidden, parallelism)?;
    let mut dense = attention(config, hidden, parallelism.tensor)?;
    dense.extend(feed_forward(config, hidden, experts.is_some(), parallelism)?);

    let mut layers = Vec::new();
    if let Some(heads) = config.optional(&["index_n_heads"])? {
        let head_size = config.size(&["index_head_dim"])?;
        layers.push(Layer::Indexer(IndexerLayer { heads, head_size }));
        let queries = config.optional(&["q_lora_rank"])?.unwrap_or(hidden);
        dense.extend([[heads * head_size, queries], [head_size, hidden]]);
    }
    let mut weights: Vec<_> = dense.iter().map(|&[n, k]| Weights { experts: None, n, k }).collect();
    if let Some(share @ MoeLayer { local, intermediate, .. }) = experts {
        let shapes = gated_pair(hidden, intermediate);
        weights.extend(shapes.map(|[n, k]| Weights { experts: Some(local), n, k }));
        let variant = MoeVariant {
            kinds: [ProductKind::FP8; 2],
            float: ferrogemm::DType::BF16,
            activation: "swiglu",
            clamps: false,
            is_interleaved: false,
            weighs_input: false,
            is_transposed: false,
            biases: [None; 2],
            shared: None,
        };
        layers.extend(ops.contains(&ProductKind::FP8).then_some(Layer::Moe(share, variant)));
    }
    for weights @ Weights { n, k, .. } in weights {
        if n.max(k) > LARGEST_SIZE {
            return Err(format!("{n}x{k} weights exceed {LARGEST_SIZE} on a side").into());
        }
        for &op in &ops {
            layers.push(Layer::product(op, weights)?);
        }
    }
    Ok(layers)
}

fn checkpoint_op(config: &Config) -> Result<ProductKind> {
    let Some(quantization) = config.get("quantization_config") else {
        return Ok(ProductKind::BF16);
    };
    let method = quantization.get("quant_method").and_then(Value::as_str).unwrap_or_default();
    let block = quantization.get("weight_block_size");
    if method.eq_ignore_ascii_case("fp8") && block == Some(&json!([128, 128])) {
        return Ok(ProductKind::FP8);
    }
    Err("quantization_config: expected \"fp8\" with a weight_block_size of [128, 128]. \
         To go on regardless, give --op"
        .into())
}

fn share(size: usize, what: &str, degree: usize, option: &str) -> Result<usize> {
    if !size.is_multiple_of(degree) {
        return Err(format!("{option} {degree} does not divide {what}, {size}").into());
    }
    Ok(size / degree)
}

fn attention(config: &Config, hidden: usize, tp: usize) -> Result<Vec<[usize; 2]>> {
    let all_heads = config.size(&["num_attention_heads"])?;
    let heads = share(all_heads, "the number of attention heads", tp, "--tp")?;
    let Some(kv_rank) = config.optional(&["kv_lora_rank"])? else {
        let size = config.optional(&["head_dim"])?.unwrap_or(hidden.div_ceil(all_heads));
        // Devices repeat key heads when there are too few to share out.
        let key_heads = config.optional(&["num_key_value_heads"])?.unwrap_or(all_heads).max(tp);
        let key_heads = share(key_heads, "the number of key heads", tp, "--tp")?;
        return Ok(vec![[(heads + 2 * key_heads) * size, hidden], [hidden, heads * size]]);
    };
    let (plain, rotary) =
        (config.size(&["qk_nope_head_dim"])?, config.size(&["qk_rope_head_dim"])?);
    let (value, queries) = (config.size(&["v_head_dim"])?, heads * (plain + rotary));
    let mut shapes = vec![
        [kv_rank + rotary, hidden],
        [heads * (plain + value), kv_rank],
        [hidden, heads * value],
    ];
    match config.optional(&["q_lora_rank"])? {
        // Engines differ on whether the two down projections are one product.
        Some(rank) => {
            shapes.extend([[rank, hidden], [rank + kv_rank + rotary, hidden], [queries, rank]])
        }
        None => shapes.push([queries, hidden]),
    }
    Ok(shapes)
}

fn gated_pair(hidden: usize, intermediate: usize) -> [[usize; 2]; 2] {
    [[2 * intermediate, hidden], [hidden, intermediate]]
}

/// The dense layers and the shared experts.
fn feed_forward(
    config: &Config,
    hidden: usize,
    has_experts: bool,
    parallelism: Parallelism,
) -> Result<Vec<[usize; 2]>> {
    let expert_size = config.optional(&["moe_intermediate_size"])?;
    let dense = match (has_experts, expert_size) {
        (false, _) => Some(config.size(&["intermediate_size"])?),
        (true, Some(_)) => config.optional(&["intermediate_size"])?,
        // That field is then the experts' size.
        (true, None) => None,
    };
    let counted = config.optional(&["n_shared_experts"])?.zip(expert_size);
    let shared = config.optional(&["shared_expert_intermediate_size"])?;
    let shared = shared.or(counted.map(|(count, size)| count * size));
    let mut sizes = Vec::new();
    for size in dense.into_iter().chain(shared) {
        sizes.push(share(size, "an intermediate size", parallelism.tensor, "--tp")?);
    }
    // Under expert parallelism, engines may give each device the whole of the shared experts.
    sizes.extend(shared.filter(|_| parallelism.expert > 1));
    Ok(sizes.into_iter().flat_map(|size| gated_pair(hidden, size)).collect())
}

fn experts(config: &Config, hidden: usize, parallelism: Parallelism) -> Result<Option<MoeLayer>> {
    let Parallelism { tensor, expert } = parallelism;
    let Some(total) = config.optional(&["n_routed_experts", "num_experts", "num_local_experts"])?
    else {
        return if expert > 1 { Err("--ep needs a model with experts".into()) } else { Ok(None) };
    };
    let local = share(total, "the number of experts", expert, "--ep")?;
    if local > MOST_EXPERTS {
        return Err(format!("a device may have {MOST_EXPERTS} experts, not {local}").into());
    }
    let whole = config.size(&["moe_intermediate_size", "intermediate_size"])?;
    let intermediate =
        share(whole, "the experts' size", if expert > 1 { 1 } else { tensor }, "--tp")?;
    let top_k = config.size(&["num_experts_per_tok"])?;
    Ok(Some(MoeLayer { local, total, top_k, hidden, intermediate }))
}
