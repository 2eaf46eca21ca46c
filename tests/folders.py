"""Model folders in each FP8 dialect, written with the safetensors package."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrogemm import CheckpointError, _native, load_checkpoint

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WHOLE = 4096


def _compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    skipped = ["re:.*lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": skipped}


def _exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


# The config, the block, the name of the scales and how they are stored.
DIALECTS = {
    "standard": (FP8, (128, 128), "weight_scale_inv", lambda scales: scales),
    "bf16": (
        {**FP8, "ignored_layers": ["lm_head"]},
        (128, 128),
        "weight_scale_inv",
        torch.Tensor.bfloat16,
    ),
    "e8m0": (
        {**FP8, "scale_fmt": "ue8m0"},
        (128, 128),
        "scale",
        lambda scales: _exponents(scales).view(torch.float8_e8m0fnu),
    ),
    "four axes": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "ignore": ["lm_head"]},
        (128, 128),
        "weight_scale",
        lambda scales: scales[:, None, :, None],
    ),
    "compressed": (
        _compressed(block_structure=[128, 128]),
        (128, 128),
        "weight_scale",
        torch.Tensor.half,
    ),
    "32x32": ({**FP8, "weight_block_size": [32, 32]}, (32, 32), "weight_scale_inv", _exponents),
    "64x64": (_compressed(block_structure=[64, 64]), (64, 64), "weight_scale", _exponents),
    "mxfp8": (
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        (1, 32),
        "weight_scale_inv",
        _exponents,
    ),
    "row": ({"quant_method": "fbgemm_fp8"}, (1, WHOLE), "weight_scale", lambda scales: scales),
    "flat row": (_compressed(strategy="channel"), (1, WHOLE), "weight_scale", torch.flatten),
    "tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        (WHOLE, WHOLE),
        "weight_scale",
        torch.squeeze,
    ),
}


def in_dialect(dialect, tensors, is_chosen):
    """The tensors to store, and the numbers that they stand for."""
    _, (down, across), scale_name, store = DIALECTS[dialect]
    stored, numbers = dict(tensors), dict(tensors)
    for name in filter(is_chosen, tensors):
        weight = tensors[name].float()
        rows, cols = weight.shape
        block = min(down, rows), min(across, cols)
        padded = torch.nn.functional.pad(weight, (0, -cols % block[1], 0, -rows % block[0]))
        peaks = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).abs().amax((1, 3))
        # Powers of two, which every type holds, and which differ from block to block.
        scales = ((peaks / 448).log2().ceil() + torch.randint(3, peaks.shape)).exp2()
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :cols]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name.removesuffix("weight") + scale_name] = store(scales).contiguous()
        numbers[name] = stored[name].float() * spread
    return stored, numbers


def write(folder, tensors, config, shards=1):
    """With several shards, weights and their scales land in different ones."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = (
        [f"part{index}.safetensors" for index in range(shards)]
        if shards > 1
        else ["model.safetensors"]
    )
    homes = {name: files[index % shards] for index, name in enumerate(sorted(tensors))}
    for file in files:
        part = {name: tensors[name] for name, home in homes.items() if home == file}
        save_file(part, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def read(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def failure(folder):
    """The message of the error that loading it gives."""
    with pytest.raises(CheckpointError) as caught:
        dict(load_checkpoint(folder))
    return str(caught.value)


def convert(*arguments):
    """The exit status of `ferrogemm quantize`."""
    return _native.run_command(["ferrogemm", "quantize", *map(str, arguments)], "")
