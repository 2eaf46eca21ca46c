//! `ferrogemm precompile`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{command, finish, run};

/// The fields of DeepSeek-V3.2 that give its shapes.
fn deepseek() -> Value {
    json!({
        "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048, "index_n_heads": 64, "index_head_dim": 128,
        "model_type": "deepseek_v32", "n_group": 8, "topk_group": 4,
        "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    })
}

/// Those of Qwen3-8B.
fn qwen() -> Value {
    json!({
        "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128, "rope_scaling": null,
    })
}

/// Standard output and then standard error.
fn with_config(bytes: impl AsRef<[u8]>, options: &str, status: i32) -> String {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), bytes).unwrap();
    with_path(folder.path(), options, status)
}

fn with_path(path: &Path, options: &str, status: i32) -> String {
    let line = format!("precompile --gpu h100 --max-m 2 {options} --config");
    let (out, errors) = finish(command(TempDir::new().unwrap().path(), &line).arg(path), status);
    out + &errors
}

/// Each line of `tensors` has a name, a type and a shape such as `8x256`. All values are zero.
fn checkpoint(config: &Value, tensors: &str) -> TempDir {
    let (mut header, mut end) = (json!({}), 0);
    for line in tensors.lines() {
        let [name, dtype, shape] = Vec::from_iter(line.split_whitespace())[..] else { continue };
        let shape = Vec::from_iter(shape.split('x').map(|size| size.parse::<usize>().unwrap()));
        let bytes = match dtype {
            "F32" | "I32" => 4,
            "BF16" | "F16" => 2,
            _ => 1,
        };
        let offsets = [end, end + bytes * shape.iter().product::<usize>()];
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        end = offsets[1];
    }
    let (folder, header) = (TempDir::new().unwrap(), header.to_string());
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; end]].concat();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// `base` with more fields.
fn extended(mut base: Value, more: Value) -> String {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base.to_string()
}

#[track_caller]
fn assert_lists(report: &str, expected: &[&str]) {
    let listed = layers(report);
    for layer in expected {
        assert!(listed.contains(layer), "{layer} is not among {listed:#?}");
    }
}

fn layers(report: &str) -> Vec<&str> {
    report.lines().take_while(|line| !line.starts_with(' ')).collect()
}

#[test]
fn a_filled_folder_is_only_read() {
    let folder = TempDir::new().unwrap();
    let line = "precompile 136x256 --gpu h100 --max-m 9";
    let precompile = |cache: &Path, status| finish(&mut command(cache, line), status);
    assert!(!precompile(folder.path(), 0).0.contains("compiled 0 "));

    let mut permissions = fs::metadata(folder.path()).unwrap().permissions();
    let writable = permissions.clone();
    permissions.set_readonly(true);
    fs::set_permissions(folder.path(), permissions).unwrap();
    assert!(precompile(folder.path(), 0).0.contains("compiled 0 "));
    for m in [1, 9] {
        let mut explain = command(folder.path(), &format!("explain {m}x136x256 --gpu h100"));
        assert_eq!(finish(explain.env("DG_JIT_PRINT_COMPILER_COMMAND", "1"), 0).1, "");
    }
    fs::set_permissions(folder.path(), writable).unwrap();

    let file = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    assert!(precompile(&file, 1).1.contains("cannot add"));
}

#[test]
fn a_model_gives_its_layers_and_their_kernels() {
    let report = with_config(deepseek().to_string(), "--list --tp 8 --ep 8", 0);
    let products = [
        "64x7168",
        "128x7168",
        "512x7168",
        "576x7168",
        "1536x7168",
        "2112x7168",
        "3072x1536",
        "4096x512",
        "4096x7168",
        "4608x7168",
        "7168x256",
        "7168x2048",
        "7168x2304",
        "8192x1536",
        "32x4096x7168",
        "32x7168x2048",
    ];
    let mut expected = products.map(|shape| format!("fp8 {shape}")).to_vec();
    let others = [
        "gapped fp8 4096x512, heads of 128+64+128",
        "moe with 32 of 256 experts, top 8, 7168 by 2048",
        "moe with 32 of 256 experts, top 8, 7168 by 2048, 2048 shared in fp8",
        "route among 256 experts by sigmoid, biased, 4 of 8 groups",
        "indexer with 64 heads of 128",
        "attention with heads of 192",
        "mla_attention",
        "sparse_attention",
    ];
    expected.extend(others.map(String::from));
    assert_eq!(layers(&report), expected);
    for kernel in ["_gemm_e4m3", "_grouped_gemm", "_quantize", "_moe_combine", "logits", "top"] {
        assert!(report.contains(kernel), "{kernel} is not in {report}");
    }
    // Few BF16 tokens need no gather, but few FP8 ones do, with either type of id.
    assert!(["i32", "i64"].iter().all(|id| report.contains(&format!("_moe_gather_{id}_e4m3\n"))));
    assert!(with_config(deepseek().to_string(), "--list --tp 8", 0).contains("fp8 256x512x7168\n"));
    assert!(with_config(qwen().to_string(), "--tp 2", 0).contains("compiled"));
}

#[test]
fn a_config_may_be_saved_in_many_ways() {
    let plain = qwen().to_string();
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms = [
        format!("\u{feff}{plain}\r\n").into_bytes(),
        utf16,
        json!({"hidden_size": 64, "text_config": qwen()}).to_string().into_bytes(),
        plain.replace("null", "[NaN, -Infinity]").replace("4096", "4096.0").into_bytes(),
    ];
    for bytes in forms {
        let products = ["bf16 512x4096", "bf16 1536x4096", "bf16 4096x256", "bf16 4096x768"];
        let expected =
            [&products[..], &["attention with heads of 128", "paged_attention with heads of 128"]]
                .concat();
        assert_eq!(layers(&with_config(bytes, "--list --tp 16", 0)), expected);
    }
}

#[test]
fn mistakes_are_named() {
    let changed = |name: &str, value: Value| {
        let mut config = qwen();
        config[name] = value;
        config.to_string()
    };
    for (text, options, complaint) in [
        (String::new(), "", "not valid JSON"),
        ("[".repeat(100_000), "", "recursion limit"),
        (" ".repeat(17 << 20), "", "larger than 16 MiB"),
        ("[]".into(), "", "a JSON object"),
        (changed("hidden_size", Value::Null), "", "hidden_size is missing"),
        (changed("hidden_size", json!("4096")), "", "hidden_size: expected a whole number"),
        (changed("head_dim", json!(-1)), "", "head_dim: expected"),
        (changed("head_dim", json!(1 << 20)), "", "weights exceed"),
        (changed("quantization_config", json!({"quant_method": "hqq"})), "", "give --op"),
        (changed("model_type", json!("kimi_linear")), "", "\"kimi_linear\" are not known"),
        (changed("model_type", json!("\u{1b}[2J")), "--op fp8", "\"\\u{1b}[2J\" are not known"),
        (changed("model_type", json!("llama4_text")), "", "intermediate_size_mlp is missing"),
        (changed("num_experts_per_tok", json!(2)), "", "the number of experts is missing"),
        (qwen().to_string(), "--tp 3", "--tp 3 does not divide"),
        (qwen().to_string(), "--ep 2", "a model with experts"),
    ] {
        let report = with_config(text, options, 1);
        assert!(report.contains(complaint), "{complaint} is not in {report}");
    }
    for line in
        ["precompile", "precompile 0x8", "precompile 8x8 --tp 2", "precompile 8x8 --max-m 0"]
    {
        run(line, 2);
    }
    assert!(run("run -- true", 1).1.contains("python -m ferrogemm run"));
}

#[test]
fn models_unlike_llama_give_their_own_layers() {
    let moe = "moe with 16 of 16 experts, top 2, 4096 by";
    let cases: [(Value, &[&str]); 7] = [
        (
            json!({
                "model_type": "deepseek_v4", "num_attention_heads": 64, "head_dim": 512,
                "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64,
                "index_head_dim": 128, "moe_intermediate_size": 2048, "n_routed_experts": 16,
                "num_experts_per_tok": 2, "expert_dtype": "fp4", "hc_mult": 4, "rms_norm_eps": 1e-6,
                "quantization_config": deepseek()["quantization_config"],
            }),
            &[
                "fp8 1536x4096",
                "fp8 32768x1024",
                "fp8 4096x8192",
                "batched fp8 8x1024x4096",
                "fp8_fp4 16x4096x2048",
                &format!("{moe} 2048, mxfp4, clamped"),
                "route among 16 experts by sqrtsoftplus, already chosen",
                "swiglu into linear fp8 4096x12288, clamped",
                "prenorm 24x16384",
                "prenorm 4x16384",
                "rms_norm of 1024",
                "rms_norm of 4096",
            ],
        ),
        (
            json!({
                "model_type": "ernie4_5_moe", "moe_num_experts": 16, "moe_k": 2,
                "moe_intermediate_size": 1536, "moe_num_shared_experts": 2,
            }),
            &[
                "bf16 4096x3072",
                &format!("{moe} 1536, bf16, 3072 shared in bf16"),
                "route among 16 experts by softmax, biased",
            ],
        ),
        (
            json!({
                "model_type": "llama4_text", "num_local_experts": 16, "num_experts_per_tok": 2,
                "intermediate_size_mlp": 16384,
            }),
            &[
                "bf16 32768x4096",
                "bf16 4096x12288",
                &format!("{moe} 12288, bf16, weights on the input, transposed"),
                "route among 16 experts by sigmoid_after_top_k",
            ],
        ),
        (
            json!({
                "model_type": "qwen3_next", "linear_num_key_heads": 16, "linear_key_head_dim": 128,
                "linear_num_value_heads": 48, "linear_value_head_dim": 128, "num_experts": 16,
                "num_experts_per_tok": 2, "moe_intermediate_size": 512,
            }),
            &[
                "bf16 10240x4096",
                "bf16 16384x4096",
                "bf16 96x4096",
                "bf16 4096x6144",
                "gated_delta_net with heads of 128",
            ],
        ),
        (
            json!({
                "model_type": "gpt_oss", "num_local_experts": 16, "num_experts_per_tok": 2,
                "quantization_config": {"quant_method": "mxfp4"},
            }),
            &[
                "linear bf16 6144x4096, bf16 bias",
                &format!("{moe} 12288, mxfp4, swiglu_oai, clamped, interleaved, bf16 bias"),
            ],
        ),
        (
            json!({
                "model_type": "nemotron_h", "mamba_num_heads": 64, "mamba_head_dim": 64,
                "n_groups": 8, "ssm_state_size": 128, "n_routed_experts": 16,
                "num_experts_per_tok": 2, "moe_latent_size": 1024, "mlp_hidden_act": "relu2",
            }),
            &["bf16 10304x4096", "moe with 16 of 16 experts, top 2, 1024 by 12288, bf16, relu2"],
        ),
        (
            json!({
                "model_type": "gemma4_text", "hidden_size_per_layer_input": 0,
                "per_layer_config": {"05": {"head_dim": 512, "num_key_value_heads": 1}},
            }),
            &["bf16 6144x4096", "bf16 17408x4096", "bf16 512x4096", "bf16 4096x16384"],
        ),
    ];
    for (fields, expected) in cases {
        assert_lists(&with_config(extended(qwen(), fields), "--list", 0), expected);
    }
}

#[test]
fn attention_has_the_window_and_the_cap_of_its_model() {
    let plain = ["attention with heads of 128", "paged_attention with heads of 128"];
    let gemma = [
        "attention with heads of 256",
        "attention with heads of 256, capped",
        "attention with heads of 256, windowed, capped",
        "paged_attention with heads of 256, capped",
        "paged_attention with heads of 256, windowed, capped",
    ];
    let cases: [(Value, Value, &[&str]); 6] = [
        (
            qwen(),
            json!({"head_dim": 256, "sliding_window": 4096, "attn_logit_softcapping": 50.0}),
            &gemma,
        ),
        (qwen(), json!({"sliding_window": 4096, "use_sliding_window": false}), &plain),
        (qwen(), json!({"sliding_window": -1, "attn_logit_softcapping": null}), &plain),
        (qwen(), json!({"head_dim": 80}), &[]),
        (deepseek(), json!({"kv_lora_rank": 256}), &["attention with heads of 192"]),
        (
            deepseek(),
            json!({"model_type": "deepseek_v3", "index_n_heads": null, "v_head_dim": 64}),
            &["mla_attention"],
        ),
    ];
    for (base, fields, expected) in cases {
        let report = with_config(extended(base, fields), "--list --batch-invariant", 0);
        let listed = layers(&report).into_iter().filter(|line| line.contains("attention"));
        assert_eq!(Vec::from_iter(listed), expected);
    }
}

#[test]
fn a_scheme_gives_the_formats() {
    let packed = |weights: Value| {
        let groups = json!({"group_0": {"weights": weights}});
        json!({"quant_method": "compressed-tensors", "config_groups": groups})
    };
    for (scheme, kinds) in [
        (json!({"quant_method": "fp8"}), "fp8"),
        (json!({"quant_method": "mxfp8"}), "mxfp8:e4m3_f32_1x32"),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), "bf16 nvfp4"),
        (packed(json!({"type": "float", "num_bits": 8, "strategy": "channel"})), "token:row"),
        (packed(json!({"type": "float", "num_bits": 4, "group_size": 32})), "bf16 mxfp4"),
        (packed(json!({"type": "int", "num_bits": 4, "group_size": 32})), "bf16 bf16:int4_g32"),
        (json!({"quant_method": "awq", "group_size": 256}), "bf16 bf16:int4_f16_zp bf16:int4_zp"),
    ] {
        let config = extended(qwen(), json!({"quantization_config": scheme}));
        let report = with_config(config, "--list --tp 2", 0);
        let listed = layers(&report).into_iter().filter_map(|line| line.strip_suffix(" 4096x6144"));
        assert_eq!(Vec::from_iter(listed).join(" "), kinds);
    }
}

#[test]
fn tensors_give_the_layers_of_any_model() {
    let config = json!({
        "model_type": "unheard_of", "num_attention_heads": 4, "num_key_value_heads": 1,
        "hidden_size": 256, "num_experts_per_tok": 2, "hidden_act": "gelu",
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    });
    let mut tensors = String::from(
        "embed_tokens.weight BF16 1000x256
         lm_head.weight BF16 1000x256
         layers.0.mixer.conv1d.weight BF16 256x1x4
         layers.0.mixer.novel.weight F8_E4M3 640x256
         layers.0.mixer.novel.weight_scale F32 640x1
         layers.0.attn.q_proj.weight BF16 256x256
         layers.0.attn.k_proj.weight BF16 64x256
         layers.0.attn.v_proj.weight BF16 64x256
         layers.0.attn.v_proj.bias F32 64
         layers.0.mlp.gate.weight BF16 4x256
         layers.0.mlp.gate.e_score_correction_bias F32 4\n",
    );
    for expert in 0..4 {
        for (name, n, k) in [("w1", 96, 256), ("w3", 96, 256), ("w2", 256, 96)] {
            let name = format!("layers.0.mlp.experts.{expert}.{name}.weight");
            tensors += &format!("{name} U8 {n}x{}\n", k / 2);
            tensors += &format!("{name}_scale F8_E4M3 {n}x{}\n{name}_scale_2 F32 1\n", k / 16);
        }
    }
    let folder = checkpoint(&config, &tensors);
    let expected = [
        "bf16 64x256",
        "bf16 256x256",
        "bf16 384x256",
        "nvfp4 4x192x256",
        "nvfp4 4x256x96",
        "token:row 640x256",
        "linear bf16 64x256, f32 bias",
        "linear bf16 384x256, f32 bias",
        "moe with 4 of 4 experts, top 2, 256 by 96, nvfp4, geglu",
        "route among 4 experts by sigmoid, biased",
        "attention with heads of 64",
        "paged_attention with heads of 64",
    ];
    assert_eq!(layers(&with_path(folder.path(), "--list", 0)), expected);
    // Key heads repeat, and a projection of an unknown name may be split either way.
    let split = ["fp8 256x256", "fp8 320x256", "fp8 640x128", "fp8 640x256", "fp8 2x192x256"];
    assert_lists(&with_path(folder.path(), "--list --tp 2 --ep 2 --op fp8", 0), &split);
    assert!(with_path(&folder.path().join("config.json"), "--list", 1).contains("not known"));

    let file = fs::File::options().write(true).open(folder.path().join("model.safetensors"));
    file.unwrap().set_len(20_000).unwrap();
    assert!(with_path(folder.path(), "--list", 1).contains("model.safetensors"));
}

#[test]
fn stacked_experts_are_read_either_way_round() {
    let config = json!({"model_type": "gpt_oss", "num_experts_per_tok": 2});
    let biases = "mlp.experts.gate_up_proj_bias BF16 4x192\nmlp.experts.down_proj_bias BF16 4x64";
    let wide = "mlp.experts.gate_up_proj BF16 4x64x192\nmlp.experts.down_proj BF16 4x96x64";
    let packed = "mlp.experts.gate_up_proj_blocks U8 4x192x2x16
                  mlp.experts.gate_up_proj_scales U8 4x192x2
                  mlp.experts.down_proj_blocks U8 4x64x3x16
                  mlp.experts.down_proj_scales U8 4x64x3";
    for (tensors, kind, layout) in [(wide, "bf16", "transposed, "), (packed, "mxfp4", "")] {
        let folder = checkpoint(&config, &format!("{biases}\n{tensors}"));
        let options = format!("{kind}, swiglu_oai, clamped, interleaved, {layout}bf16 bias");
        let moe = format!("moe with 4 of 4 experts, top 2, 64 by 96, {options}");
        assert_lists(&with_path(folder.path(), "--list", 0), &[&format!("{kind} 4x192x64"), &moe]);
    }
    for (tensors, complaint) in [
        ("norm.weight BF16 64", "no tensor is the weight"),
        ("mlp.experts.fc1 BF16 4x64x64", "\"mlp.experts\" are of no known kind"),
        ("experts.mlp.w1 BF16 256x64", "\"experts.mlp.w1\": experts in this layout"),
        ("experts.0.w1.weight BF16 8x8\nexperts.1.w1.weight BF16 9x8", "of the other experts"),
    ] {
        let report = with_path(checkpoint(&config, tensors).path(), "--list", 1);
        assert!(report.contains(complaint), "{complaint} is not in {report}");
    }
}

#[test]
fn a_plan_that_is_tuned_for_one_count_is_listed() {
    let folder = TempDir::new().unwrap();
    let entry = "ferrogemm tuning 1\n132 50 3352 bf16 514 4096 7168 64x256\n";
    fs::write(folder.path().join("tuning.txt"), entry).unwrap();
    for (most, is_listed) in [(513, false), (516, true)] {
        let line = format!("precompile 4096x7168 --op bf16 --gpu h100 --max-m {most} --list");
        let (report, _) = finish(&mut command(folder.path(), &line), 0);
        assert_eq!(report.contains("_64x256\n"), is_listed, "{report}");
    }
}
