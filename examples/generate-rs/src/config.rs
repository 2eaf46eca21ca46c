//! What config.json says, if this example can compute it.

use std::f64::consts::TAU;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::{Result, require};

pub struct Config {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub eps: f32,
    pub has_head_norms: bool,
    pub ties_embedding: bool,
    /// The experts of each token, and whether their weights sum to one.
    pub top_k: usize,
    pub renormalizes: bool,
    pub end_tokens: Vec<u32>,
    /// The angle by which each pair turns from one position to the next.
    frequencies: Vec<f64>,
}

fn number(json: &Value, name: &str) -> Result<f64> {
    let found = json[name].as_f64().filter(|&number| number > 0.0);
    found.ok_or_else(|| format!("this example needs a positive {name} in the config").into())
}

impl Config {
    /// Biases are refused later, as tensors that are left over.
    pub fn read(path: &Path) -> Result<Self> {
        let json: Value = serde_json::from_slice(&fs::read(path)?)?;
        let kind = json["model_type"].as_str().unwrap_or_default();
        require(["llama", "qwen3", "qwen3_moe"].contains(&kind), "Llama or Qwen3")?;
        require(json["hidden_act"].as_str().is_none_or(|it| it == "silu"), "the activation silu")?;
        let mut kinds = json["layer_types"].as_array().into_iter().flatten();
        let is_full = json["use_sliding_window"] != true && kinds.all(|it| it == "full_attention");
        require(is_full, "attention without a sliding window")?;

        let count = |name| number(&json, name).map(|number| number.ceil() as usize);
        let (hidden, heads) = (count("hidden_size")?, count("num_attention_heads")?);
        let head_size = count("head_dim").unwrap_or(hidden / heads);
        require(head_size <= 256, "heads of at most 256")?;
        let ends = &json["eos_token_id"];
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice);
        Ok(Self {
            layers: count("num_hidden_layers")?,
            hidden,
            heads,
            kv_heads: count("num_key_value_heads").unwrap_or(heads),
            head_size,
            eps: number(&json, "rms_norm_eps")? as f32,
            has_head_norms: kind != "llama",
            ties_embedding: json["tie_word_embeddings"] == true,
            top_k: if kind == "qwen3_moe" { count("num_experts_per_tok")? } else { 0 },
            renormalizes: json["norm_topk_prob"] == true,
            end_tokens: ends.iter().filter_map(Value::as_u64).map(|id| id as u32).collect(),
            frequencies: frequencies(&json, head_size)?,
        })
    }

    /// Each position's cosines, and then its sines.
    pub fn rope_table(&self, positions: usize) -> Vec<f32> {
        let row = |position: usize| {
            let angles = self.frequencies.iter().map(move |step| position as f64 * step);
            angles.clone().map(f64::cos).chain(angles.map(f64::sin))
        };
        (0..positions).flat_map(row).map(|value| value as f32).collect()
    }
}

fn frequencies(json: &Value, head_size: usize) -> Result<Vec<f64>> {
    let rope =
        json.get("rope_scaling").filter(|it| it.as_object().is_some_and(|it| !it.is_empty()));
    let rope = rope.unwrap_or(&json["rope_parameters"]);
    let either = |name| number(rope, name).or_else(|_| number(json, name));
    let kind = rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default");
    require(
        ["default", "llama3"].contains(&kind),
        &format!("plain RoPE or Llama 3's, not {kind}"),
    )?;
    require(either("partial_rotary_factor").unwrap_or(1.0) == 1.0, "RoPE over whole heads")?;
    let theta = either("rope_theta").unwrap_or(1e4);
    let plain = (0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_size as f64));
    if kind == "default" {
        return Ok(plain.collect());
    }
    // Pairs that turn only a few times in the trained context are slowed down by the factor.
    let (context, factor) = (either("original_max_position_embeddings")?, either("factor")?);
    let (low, high) = (either("low_freq_factor")?, either("high_freq_factor")?);
    let scaled = |frequency: f64| {
        let kept = ((frequency * context / TAU - low) / (high - low)).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / factor)
    };
    Ok(plain.map(scaled).collect())
}
