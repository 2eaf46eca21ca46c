//! Quantized entries, read whole and lent to the library.

use std::fs;

use ferrogemm::{Dequantize, Format, Stream, TensorMut, f16};
use ferrogemm_checkpoint::{Checkpoint, is_known_scheme};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A name, a type, a shape and the bytes.
type Stored<'a> = (&'a str, &'a str, &'a [usize], &'a [u8]);

fn open(scheme: Value, tensors: &[Stored]) -> (TempDir, Checkpoint) {
    let (folder, mut header, mut data) = (TempDir::new().unwrap(), json!({}), Vec::new());
    for &(name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        data.extend(bytes);
    }
    let header = header.to_string().into_bytes();
    let content = [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat();
    fs::write(folder.path().join("model.safetensors"), content).unwrap();
    let config = json!({"quantization_config": scheme}).to_string();
    fs::write(folder.path().join("config.json"), config).unwrap();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    (folder, checkpoint)
}

fn dequantized(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    let weight = checkpoint.get(name).unwrap().read_quantized().unwrap();
    let mut numbers = vec![0.0; weight.shape.iter().product()];
    let out = TensorMut::from_slice(&mut numbers, &weight.shape).unwrap();
    Dequantize::new(weight.operand().unwrap()).run(&Stream::cpu(), out).unwrap();
    numbers
}

#[test]
fn formats_may_differ_by_layer() {
    let factors = [3.0_f32, 0.25].map(f32::to_le_bytes).concat();
    let (_folder, checkpoint) = open(
        json!({"quant_algo": "MIXED_PRECISION"}),
        &[
            ("a.weight", "U8", &[2, 1, 1], &[0xf1, 0x42]),
            ("a.weight_scale", "F8_E4M3", &[2, 1, 1], &[0x38, 0x40]),
            ("a.weight_scale_2", "F32", &[2], &factors),
            ("b.weight", "F8_E4M3", &[1, 2], &[0x38, 0xc0]),
            ("b.weight_scale", "F32", &[], &factors[..4]),
            ("b.input_scale", "F32", &[], &factors[4..]),
        ],
    );
    assert_eq!(dequantized(&checkpoint, "a.weight"), [1.5, -18.0, 0.5, 1.0]);
    assert_eq!(dequantized(&checkpoint, "b.weight"), [3.0, -6.0]);

    let formats = Vec::from_iter(checkpoint.entries().map(|entry| entry.format()));
    assert_eq!(formats, [Some(Format::NVFP4), None, Some(Format::FP8_BLOCK)]);
    let error = checkpoint.get("b.input_scale").unwrap().read_quantized().unwrap_err();
    assert_eq!(error.problem, "it is not quantized");
}

#[test]
fn int4_is_described_as_it_is_given_out() {
    let scale = f16::from_f32(0.5).to_le_bytes();
    let (_folder, checkpoint) = open(
        json!({"quant_method": "gptq", "bits": 4, "group_size": -1}),
        &[
            ("qweight", "I32", &[1, 1], &0xf654_3210_u32.to_le_bytes()),
            ("qzeros", "I32", &[1, 1], &[1, 0, 0, 0]),
            ("scales", "F16", &[1, 1], &scale),
        ],
    );
    let entry = checkpoint.get("weight").unwrap();
    assert_eq!((entry.dtype(), entry.shape(), entry.bytes()), ("uint8", &[1, 4][..], 4));
    assert_eq!(entry.weight_shape(), [1, 8]);
    assert_eq!(entry.stored_names(), ["qweight", "scales", "qzeros"]);
    assert_eq!(dequantized(&checkpoint, "weight"), [-1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 6.5]);

    let mut weight = entry.read_quantized().unwrap();
    weight.scales.pop();
    assert!(weight.operand().is_err());
}

#[test]
fn a_scheme_is_known_by_its_text() {
    let mixed = |algorithm| {
        let layers = json!({"a": {"quant_algo": "FP8"}, "b": {"quant_algo": algorithm}});
        json!({"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}})
    };
    for (scheme, is_known) in [
        (json!({"quant_method": "fp8", "fmt": "float8_e4m3fn"}), true),
        (json!({"quant_method": "fp8", "fmt": "e4m3fnuz"}), false),
        (json!({"quant_method": "mxfp4"}), true),
        (json!({"quant_algo": "FP8"}), true),
        (mixed("W4A16_NVFP4"), true),
        (mixed("NVFP4_AWQ"), false),
        (json!({"quant_method": "gptq", "desc_act": true, "static_groups": true}), true),
        (json!({"quant_method": "awq", "bits": 4.0}), true),
        (json!({"quant_method": "bitsandbytes"}), false),
        (json!({}), false),
    ] {
        assert_eq!(is_known_scheme(&scheme.to_string()), is_known, "{scheme}");
    }
}
