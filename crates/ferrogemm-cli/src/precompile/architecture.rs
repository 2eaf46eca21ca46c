//! The weights that a `config.json` implies, under the names that transformers gives them.

use ferrogemm::DType;
use serde_json::Value;

use super::config::{ADVICE, Config};
use super::matrix::{Matrix, Model, usual_kind};
use crate::Result;

const KEY_HEADS: &str = "num_key_value_heads";
const HEAD_SIZE: &str = "head_dim";
const EXPERTS: [&str; 4] =
    ["n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"];

pub const MINIMAX_M3: &str = "minimax_m3 minimax_m3_vl";
/// Their feed-forward layers have no gate.
const UNGATED: &str = "apertus arcee jais2 nemotron nemotron_h";

/// The types of model whose weights follow from the fields that are read here. With each come the
/// fields that it must state, since its defaults for them are not those of Llama.
const KNOWN: &[(&str, &[&str])] = &[
    (
        "llama cohere cohere2 diffllama granite hunyuan_v1_dense hyperclovax olmo olmo2 olmo3 phi3 \
         aquila baichuan internlm internlm2 internlm3 minicpm orion xverse Yi",
        &[],
    ),
    (
        "bitnet exaone4 glm4v granite_swa mimo ministral mistral qwen2 qwen2_vl qwen2_5_vl smollm3 \
         stablelm",
        &[KEY_HEADS],
    ),
    (
        "cwm ernie4_5 gemma gemma2 gemma3 glm glm4 helium ministral3 qwen3 qwen3_vl seed_oss \
         vaultgemma",
        &[KEY_HEADS, HEAD_SIZE],
    ),
    ("gemma4", &[KEY_HEADS, HEAD_SIZE, "hidden_size_per_layer_input"]),
    (UNGATED, &[KEY_HEADS]),
    ("qwen3_5", &[KEY_HEADS, HEAD_SIZE, "linear_num_value_heads"]),
    ("qwen3_5_moe qwen3_next", &[KEY_HEADS, HEAD_SIZE, "linear_num_value_heads", "num_experts"]),
    ("flex_olmo granitemoe granitemoe_swa granitemoeshared olmoe", &["num_experts_per_tok"]),
    ("mixtral phimoe", &[KEY_HEADS, "num_local_experts"]),
    (
        "deepseek dots1 ernie4_5_moe exaone_moe glm4_moe glm4v_moe qwen2_moe qwen3_moe qwen3_vl_moe",
        &[KEY_HEADS, "moe_intermediate_size"],
    ),
    (
        "cohere2_moe gpt_oss hy_v3 mellum mimo_v2_flash minimax_m2",
        &[KEY_HEADS, HEAD_SIZE, "num_experts_per_tok"],
    ),
    (MINIMAX_M3, &[KEY_HEADS, HEAD_SIZE, "dense_intermediate_size"]),
    ("llama4", &[KEY_HEADS, HEAD_SIZE, "intermediate_size_mlp", "num_local_experts"]),
    ("minicpm3 youtu", &["kv_lora_rank"]),
    ("axk1 deepseek_v2 deepseek_v3 glm4_moe_lite kimi_k2 mistral4", &["kv_lora_rank"]),
    ("deepseek_v32 glm_moe_dsa", &["kv_lora_rank", "index_n_heads"]),
    ("deepseek_v4 deepseek_ref", &["o_lora_rank", "index_n_heads"]),
];

/// Their queries, keys and values have biases unless the config says otherwise.
const WITH_BIASES: &str =
    "glm glm4 glm4v glm4v_moe gpt_oss internlm mimo qwen2 qwen2_moe qwen2_vl qwen2_5_vl seed_oss";

/// Every product is of the model's own float type. A config without a `model_type` is taken at its word.
pub fn model(config: &Config) -> Result<Model> {
    if let Some(name) = config.model_type() {
        let (_, fields) = KNOWN.iter().find(|known| config.is(known.0)).ok_or_else(|| {
            let name = format!("{name:?}");
            format!("the layers of model_type {name:.40} are not known. {ADVICE}")
        })?;
        if let Some(field) = fields.iter().find(|field| config.get(field).is_none()) {
            return Err(format!("{field} is missing, so the layers are not known. {ADVICE}").into());
        }
    }
    let mut model = Model::new(config.float().unwrap_or(DType::BF16));
    for (index, config) in config.of_each_layer()?.iter().enumerate() {
        let hidden = config.size(&["hidden_size"])?;
        Decoder { config, hidden, index, model: &mut model }.add_all()?;
    }
    Ok(model)
}

/// The heads of one kind of attention layer.
#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
}

/// The usual kind comes first.
pub fn heads_of_all_layers(config: &Config) -> Result<Vec<Heads>> {
    let of_each = config.of_each_layer()?.iter().map(heads).collect::<Result<Vec<_>>>()?;
    Ok(of_each.concat())
}

/// The usual kind, and then that of any layers with another reach.
fn heads(config: &Config) -> Result<Vec<Heads>> {
    let queries = config.size(&["num_attention_heads"])?;
    let size = config.optional(&[HEAD_SIZE, "attention_head_dim"])?;
    let size = size.unwrap_or(config.size(&["hidden_size"])? / queries).max(1);
    let keys = config.optional(&[KEY_HEADS])?.unwrap_or(queries);
    let value_size = config.optional(&["v_head_dim"])?.unwrap_or(size);
    let usual = Heads { queries, keys, size, value_size };
    let or = |name, usual| config.optional(&[name]).map(|size| size.unwrap_or(usual));
    let other = if config.is("gemma4") && config.get("per_layer_config").is_none() {
        let size = or("global_head_dim", 512)?;
        let has_own_keys = config.has_set(&["attention_k_eq_v"]);
        let keys = if has_own_keys { or("num_global_key_value_heads", keys)? } else { keys };
        Heads { queries, keys, size, value_size: size }
    } else if config.is("mimo_v2_flash") {
        Heads {
            queries: or("swa_num_attention_heads", queries)?,
            keys: or("swa_num_key_value_heads", 2 * keys)?,
            size: or("swa_head_dim", size)?,
            value_size: or("swa_v_head_dim", value_size)?,
        }
    } else {
        return Ok(vec![usual]);
    };
    Ok(vec![usual, other])
}

/// Adds the weights of one kind of layer.
struct Decoder<'a> {
    config: &'a Config,
    hidden: usize,
    index: usize,
    model: &'a mut Model,
}

impl Decoder<'_> {
    fn add_all(&mut self) -> Result<()> {
        if self.config.get("o_lora_rank").is_some() {
            self.compressed_attention()?;
        } else if self.config.get("kv_lora_rank").is_some() {
            self.latent_attention()?;
        } else {
            self.attention()?;
        }
        self.indexer()?;
        self.delta_net()?;
        self.mamba()?;
        self.feed_forward()?;
        self.per_layer_inputs()
    }

    fn matrix(&self, shape: [usize; 2], has_bias: bool) -> Matrix {
        let (kind, bias) =
            (usual_kind(None, self.model.float), has_bias.then_some(self.model.float));
        Matrix { kind, experts: None, shape, bias, is_transposed: false }
    }

    fn add(&mut self, module: &str, has_bias: bool, projections: &[(&str, [usize; 2])]) {
        for &(name, shape) in projections {
            self.model
                .insert(&format!("{}.{module}.{name}", self.index), self.matrix(shape, has_bias));
        }
    }

    fn sizes<const N: usize>(&self, names: [&str; N]) -> Result<[usize; N]> {
        let mut sizes = [0; N];
        for (size, name) in sizes.iter_mut().zip(names) {
            *size = self.config.size(&[name])?;
        }
        Ok(sizes)
    }

    fn attention(&mut self) -> Result<()> {
        let (config, hidden) = (self.config, self.hidden);
        let switches = ["attention_bias", "qkv_bias", "use_qkv_bias", "use_bias", "bias"];
        let is_unstated = switches.iter().all(|name| config.get(name).is_none());
        let has_bias = config.has_set(&switches)
            || config.is("qwen2 qwen2_vl qwen2_5_vl")
            || (is_unstated && config.is(WITH_BIASES));
        let has_output_bias = config.has_set(&["attention_out_bias"])
            || (has_bias && (config.is("gpt_oss internlm") || !config.is(WITH_BIASES)));
        // Each query comes with a gate for its head's result.
        let is_gated = config.get("linear_num_value_heads").is_some();
        for (index, Heads { queries, keys, size, value_size }) in
            heads(config)?.into_iter().enumerate()
        {
            let module = &format!("{index}.self_attn");
            let inputs = [
                ("q_proj", [(1 + usize::from(is_gated)) * queries * size, hidden]),
                ("k_proj", [keys * size, hidden]),
                ("v_proj", [keys * value_size, hidden]),
            ];
            self.add(module, has_bias, &inputs);
            self.add(module, has_output_bias, &[("o_proj", [hidden, queries * value_size])]);
        }
        Ok(())
    }

    fn latent_attention(&mut self) -> Result<()> {
        let [heads, kv_rank, plain, rotary, value] = self.sizes([
            "num_attention_heads",
            "kv_lora_rank",
            "qk_nope_head_dim",
            "qk_rope_head_dim",
            "v_head_dim",
        ])?;
        let (hidden, queries) = (self.hidden, heads * (plain + rotary));
        let mut outer = vec![
            ("kv_a_proj_with_mqa", [kv_rank + rotary, hidden]),
            ("o_proj", [hidden, heads * value]),
        ];
        let mut inner = vec![("kv_b_proj", [heads * (plain + value), kv_rank])];
        match self.config.optional(&["q_lora_rank"])? {
            Some(rank) => {
                outer.push(("q_a_proj", [rank, hidden]));
                inner.push(("q_b_proj", [queries, rank]));
            }
            None => inner.push(("q_proj", [queries, hidden])),
        }
        self.add("self_attn", self.config.has_set(&["attention_bias"]), &outer);
        self.add("self_attn", false, &inner);
        Ok(())
    }

    /// DeepSeek V4's.
    fn compressed_attention(&mut self) -> Result<()> {
        let [heads, size, query_rank, groups, output_rank, index_size] = self.sizes([
            "num_attention_heads",
            HEAD_SIZE,
            "q_lora_rank",
            "o_groups",
            "o_lora_rank",
            "index_head_dim",
        ])?;
        let hidden = self.hidden;
        let projections = [
            ("q_a_proj", [query_rank, hidden]),
            ("q_b_proj", [heads * size, query_rank]),
            ("kv_proj", [size, hidden]),
            ("o_a_proj", [groups * output_rank, heads * size / groups]),
            ("o_b_proj", [hidden, groups * output_rank]),
        ];
        self.add("self_attn", false, &projections);
        // A compressor whose windows overlap is twice as wide.
        for (index, width) in [size, 2 * size, 2 * index_size].into_iter().enumerate() {
            let projections = ["kv_proj", "gate_proj"].map(|name| (name, [width, hidden]));
            self.add(&format!("{index}.compressor"), false, &projections);
        }
        Ok(())
    }

    fn indexer(&mut self) -> Result<()> {
        let (config, hidden) = (self.config, self.hidden);
        let sparse = config.get("sparse_attention_config").and_then(Value::as_object);
        let sparse = sparse.map(|fields| Config(fields.clone()));
        if sparse.is_some() || (config.is(MINIMAX_M3) && config.get("index_n_heads").is_some()) {
            let fields = sparse.as_ref().unwrap_or(config);
            let heads = fields.size(&["sparse_num_index_heads", "index_n_heads"])?;
            let size = fields.size(&["sparse_index_dim", "index_head_dim"])?;
            self.add(
                "indexer",
                false,
                &[("q_proj", [heads * size, hidden]), ("k_proj", [size, hidden])],
            );
        } else if let Some(heads) = config.optional(&["index_n_heads"])? {
            let size = config.size(&["index_head_dim"])?;
            let queries = config.optional(&["q_lora_rank"])?.unwrap_or(hidden);
            let projections = [
                ("wq_b", [heads * size, queries]),
                ("weights_proj", [heads, hidden]),
                ("wk", [size, hidden]),
            ];
            // A compressor may make the keys.
            let count = if config.get("o_lora_rank").is_some() { 2 } else { 3 };
            self.add("indexer", false, &projections[..count]);
        }
        Ok(())
    }

    fn delta_net(&mut self) -> Result<()> {
        let Some(heads) = self.config.optional(&["linear_num_value_heads"])? else { return Ok(()) };
        let [key_heads, key_size, size] =
            self.sizes(["linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim"])?;
        let (hidden, keys, values) = (self.hidden, key_heads * key_size, heads * size);
        let inputs: &[_] = match self.config.is("qwen3_next") {
            true => &[("in_proj_qkvz", 2 * (keys + values)), ("in_proj_ba", 2 * heads)],
            false => &[
                ("in_proj_qkv", 2 * keys + values),
                ("in_proj_z", values),
                ("in_proj_b", heads),
                ("in_proj_a", heads),
            ],
        };
        for &(name, rows) in inputs {
            self.add("linear_attn", false, &[(name, [rows, hidden])]);
        }
        self.add("linear_attn", false, &[("out_proj", [hidden, values])]);
        Ok(())
    }

    fn mamba(&mut self) -> Result<()> {
        if !self.config.is("nemotron_h") {
            return Ok(());
        }
        let [heads, size, groups, state] =
            self.sizes(["mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size"])?;
        let (hidden, inner) = (self.hidden, heads * size);
        let projections = [
            ("in_proj", [2 * inner + 2 * groups * state + heads, hidden]),
            ("out_proj", [hidden, inner]),
        ];
        self.add("mixer", self.config.has_set(&["use_bias"]), &projections);
        Ok(())
    }

    fn feed_forward(&mut self) -> Result<()> {
        let config = self.config;
        let Some(experts) = config.optional(&EXPERTS)? else {
            if config.optional(&["num_experts_per_tok", "moe_k"])?.is_some()
                && !config.is("nemotron_h")
            {
                return Err(format!("the number of experts is missing. {ADVICE}").into());
            }
            let size = config.size(&["intermediate_size"])?;
            self.mlp("mlp", None, [self.hidden, size]);
            if config.has_set(&["use_double_wide_mlp"]) {
                self.mlp("wide.mlp", None, [self.hidden, 2 * size]);
            }
            return Ok(());
        };
        let expert_size = config.size(&["moe_intermediate_size", "intermediate_size"])?;
        let (hidden, latent) = (self.hidden, config.optional(&["moe_latent_size"])?);
        self.mlp("moe.experts", Some(experts), [latent.unwrap_or(hidden), expert_size]);
        if let Some(latent) = latent {
            let projections =
                [("fc1_latent_proj", [latent, hidden]), ("fc2_latent_proj", [hidden, latent])];
            self.add("moe", config.has_set(&["mlp_bias"]), &projections);
        }
        if let Some(size) = self.dense_size()? {
            self.mlp("mlp", None, [hidden, size]);
        }
        let stated = config.optional(&[
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
        ])?;
        let count = ["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"];
        let count = config.optional(&count)?.or(config.get("intermediate_size_mlp").map(|_| 1));
        if let Some(size) = stated.or(count.map(|count| count * expert_size)) {
            self.mlp("moe.shared_experts", None, [hidden, size]);
        }
        Ok(())
    }

    /// That of the layers without experts, in a model where others have them.
    fn dense_size(&self) -> Result<Option<usize>> {
        let config = self.config;
        let own = config.optional(&["intermediate_size_mlp", "dense_intermediate_size"])?;
        if config.is("cohere2_moe") {
            return config.optional(&["prefix_dense_intermediate_size", "intermediate_size"]);
        }
        let has_only_experts = config.get("mlp_only_layers").is_some_and(|layers| {
            layers.as_array().is_some_and(Vec::is_empty)
                && config.get("decoder_sparse_step").is_none_or(|step| step == 1)
        });
        // Without a size of their own, `intermediate_size` is that of the experts.
        match own.is_some() || has_only_experts || config.get("moe_intermediate_size").is_none() {
            true => Ok(own),
            false => config.optional(&["intermediate_size"]),
        }
    }

    fn mlp(&mut self, module: &str, experts: Option<usize>, [outer, inner]: [usize; 2]) {
        let config = self.config;
        let has_bias = match experts {
            Some(_) => config.is("gpt_oss"),
            None => {
                config.has_set(&["mlp_bias"])
                    || (config.has_set(&["use_bias"]) && config.is("ernie4_5 ernie4_5_moe"))
            }
        };
        let is_transposed = experts.is_some() && config.is("gpt_oss llama4");
        let projections = [
            ("gate_proj", [inner, outer]),
            ("up_proj", [inner, outer]),
            ("down_proj", [outer, inner]),
        ];
        let has_no_gate = config.is(UNGATED);
        for (name, shape) in projections.into_iter().skip(has_no_gate.into()) {
            let matrix = Matrix { experts, is_transposed, ..self.matrix(shape, has_bias) };
            self.model.insert(&format!("{}.{module}.{name}", self.index), matrix);
        }
    }

    /// Those of the smaller models of Gemma 4.
    fn per_layer_inputs(&mut self) -> Result<()> {
        if let Some(size) = self.config.optional(&["hidden_size_per_layer_input"])? {
            let (hidden, layers) = (self.hidden, self.config.size(&["num_hidden_layers"])?);
            let projections = [
                ("per_layer_model_projection", [layers * size, hidden]),
                ("per_layer_input_gate", [size, hidden]),
                ("per_layer_projection", [hidden, size]),
            ];
            self.add("model", false, &projections);
        }
        Ok(())
    }
}
