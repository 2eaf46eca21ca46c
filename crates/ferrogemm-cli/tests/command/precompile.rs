//! `ferrogemm precompile`.

use std::fs;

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
    let line = format!("precompile --gpu h100 --max-m 2 {options} --config");
    let (out, errors) = finish(command(folder.path(), &line).arg(folder.path()), status);
    out + &errors
}

fn layers(report: &str) -> Vec<&str> {
    report.lines().take_while(|line| !line.starts_with(' ')).collect()
}

#[test]
fn a_filled_folder_is_only_read() {
    let folder = TempDir::new().unwrap();
    let line = "precompile 136x256 --gpu h100 --max-m 9";
    let precompile = |cache: &std::path::Path, status| finish(&mut command(cache, line), status);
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
    expected.push("moe with 32 of 256 experts, top 8, 7168 by 2048".into());
    expected.push("indexer with 64 heads of 128".into());
    assert_eq!(layers(&report), expected);
    for kernel in ["_gemm_e4m3", "_grouped_gemm", "_quantize", "_moe_combine", "logits", "top"] {
        assert!(report.contains(kernel), "{kernel} is not in {report}");
    }
    // Few BF16 tokens need no gather, but few FP8 ones do, with either type of id.
    assert!(["i32", "i64"].iter().all(|id| report.contains(&format!("_moe_gather_{id}_e4m3\n"))));
    assert!(with_config(deepseek().to_string(), "--list --tp 8", 0).contains("fp8 256x512x7168\n"));
    assert!(with_config(qwen().to_string(), "", 0).contains("compiled"));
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
        let expected = ["bf16 512x4096", "bf16 1536x4096", "bf16 4096x256", "bf16 4096x768"];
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
        (changed("quantization_config", json!({"quant_method": "awq"})), "", "give --op"),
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
