//! The forms of attention that a server of a model calls.

use ferrogemm::DType;
use ferrogemm::internals::{AttentionForm, AttentionLayer};
use serde_json::Value;

use super::architecture::heads_of_all_layers;
use super::config::Config;
use crate::Result;

/// Layers may repeat.
pub fn layers(config: &Config, float: DType) -> Result<Vec<AttentionLayer>> {
    let states = |name| config.get(name).and_then(Value::as_f64).is_some_and(|value| value > 0.0);
    let has_window =
        states("sliding_window") && config.get("use_sliding_window") != Some(&Value::Bool(false));
    let has_cap = states("attn_logit_softcapping");
    let mut layers = Vec::new();
    for form in forms(config)? {
        // Most models with a window also have layers without.
        let full = AttentionLayer { form, float, has_window: false, has_cap };
        let has_window = has_window && form != AttentionForm::Sparse;
        layers.extend([full, AttentionLayer { has_window, ..full }]);
        // What stands in for torch's attention is told of no cap.
        if let AttentionForm::Dense(_) = form {
            layers.push(AttentionLayer { has_cap: false, ..full });
        }
    }
    Ok(layers)
}

fn forms(config: &Config) -> Result<Vec<AttentionForm>> {
    // No kernel takes compressed attention.
    if config.get("o_lora_rank").is_some() {
        return Ok(Vec::new());
    }
    if config.get("kv_lora_rank").is_none() {
        let heads = heads_of_all_layers(config).into_iter().flatten();
        let taken = heads.filter(|heads| AttentionLayer::takes([heads.size, heads.value_size]));
        let forms = [AttentionForm::Dense, AttentionForm::Paged];
        return Ok(taken.flat_map(|heads| forms.map(|form| form(heads.size))).collect());
    }
    let size = |name| config.optional(&[name]).map(Option::unwrap_or_default);
    let rotary = size("qk_rope_head_dim")?;
    // Prefill may expand the latent keys into heads.
    let expanded = [size("qk_nope_head_dim")? + rotary, size("v_head_dim")?];
    let is_taken = [size("kv_lora_rank")?, rotary] == AttentionLayer::LATENT_SIZES;
    let forms = [
        AttentionLayer::takes(expanded).then_some(AttentionForm::Dense(expanded[0])),
        is_taken.then_some(AttentionForm::Latent),
        (is_taken && size("index_n_heads")? > 0).then_some(AttentionForm::Sparse),
    ];
    Ok(forms.into_iter().flatten().collect())
}
