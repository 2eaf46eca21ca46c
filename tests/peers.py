"""Checkpoints as other tools read them."""

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

import ferrogemm as fg


def numbers(weight):
    is_plain = torch.is_tensor(weight)
    return weight.float() if is_plain else fg.dequantize(weight, out_dtype=torch.float32)


def read_by_compressed_tensors(tensors, config, like):
    """The weights of a model whose names start otherwise than those in its files."""
    model = torch.nn.Module()
    for name, weight in like.items():
        parent, *parts, last, _ = model, "renamed", *name.split(".")
        for part in parts:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, torch.nn.Linear(*weight.T.shape, bias=False))
    scheme = QuantizationConfig.model_validate(config)
    apply_quantization_config(model, scheme)
    compressor = ModelCompressor(quantization_config=scheme)
    compressor.compress_model(model)
    model.renamed.requires_grad_(False).load_state_dict(tensors, assign=True)
    compressor.decompress_model(model)
    return {name: model.renamed.get_parameter(name).float() for name in like}
