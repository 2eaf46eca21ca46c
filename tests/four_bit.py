"""Random weights in each four-bit layout, packed in plain torch."""

from functools import partial

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _spread(scales, group, cols):
    return scales.float().repeat_interleave(group, -1)[..., :cols]


def _fp4(shape, scales, group):
    codes = torch.randint(16, shape)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return pairs, E2M1[codes] * _spread(scales, group, shape[-1])


def _grid(shape, group):
    return (*shape[:-1], -(-shape[-1] // group))


def mxfp4(shape, values="weight", scales="scale", value_type=torch.int8, scale_type=torch.uint8):
    exponents = torch.randint(118, 124, _grid(shape, 32), dtype=torch.uint8)
    powers = (exponents.float() - 127).exp2()
    pairs, numbers = _fp4(shape, powers, 32)
    stored = exponents.view(scale_type) if scale_type.itemsize == 1 else powers.to(scale_type)
    return {values: pairs.view(value_type), scales: stored}, numbers


def gpt_oss(shape):
    parts, numbers = mxfp4(shape, "weight_blocks", "weight_scales", torch.uint8)
    return {**parts, "weight_blocks": parts["weight_blocks"].unflatten(-1, (-1, 16))}, numbers


def nvfp4(shape, divides=False):
    scales = (torch.rand(_grid(shape, 16)) * 400).to(torch.float8_e4m3fn)
    pairs, numbers = _fp4(shape, scales, 16)
    factor = torch.randint(-16, -12, shape[:-2]).float().exp2()
    numbers *= factor[..., None, None]
    if divides:
        parts = {"weight_packed": pairs, "weight_global_scale": 1 / factor[..., None]}
    else:
        parts = {"weight": pairs, "weight_scale_2": factor}
    return {**parts, "weight_scale": scales}, numbers


def words(codes, order=range(8), less=0):
    """Eight to a word along the last axis. `order` has the code of each place, lowest first."""
    eights = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return ((eights[..., list(order)] << torch.arange(0, 32, 4)).sum(-1) - less).int()


def _int4(shape, group, dtype, has_zero_points=True):
    codes, grid = torch.randint(16, shape), _grid(shape, group)
    scales = (torch.rand(grid) / 50).to(dtype)
    zeros = torch.randint(16, grid) if has_zero_points else torch.full(grid, 8)
    numbers = (codes - _spread(zeros, group, shape[-1])) * _spread(scales, group, shape[-1])
    return codes, scales, zeros, numbers


def compressed_int4(shape, group, has_zero_points=False):
    codes, scales, zeros, numbers = _int4(shape, group, torch.bfloat16, has_zero_points)
    parts = {"weight_packed": words(codes), "weight_scale": scales}
    if has_zero_points:
        parts["weight_zero_point"] = words(zeros.mT).mT
    return {**parts, "weight_shape": torch.tensor(shape)}, numbers


def gptq(shape, group, less=0x11111111):
    codes, scales, zeros, numbers = _int4(shape, group, torch.float16)
    order = (torch.arange(shape[-1]) // group).int().expand(*shape[:-2], -1)
    parts = {"qweight": words(codes).mT, "qzeros": words(zeros.mT, less=less), "g_idx": order}
    return {**parts, "scales": scales.mT}, numbers


def awq(shape, group):
    codes, scales, zeros, numbers = _int4(shape, group, torch.float16)
    parts = {"qweight": words(codes.mT, AWQ_ORDER), "qzeros": words(zeros.mT, AWQ_ORDER)}
    return {**parts, "scales": scales.mT}, numbers


def compressed(kind, format, **weights):
    group = {"targets": ["Linear"], "weights": {"type": kind, "num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


_V4 = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "desc_act": False, "sym": False}
_PACKED = partial(compressed, "int", "pack-quantized")

# The scheme, the format that is given out, and what makes the tensors of a module of some shape.
LAYOUTS = {
    "gpt-oss": ({"quant_method": "mxfp4"}, "mxfp4", gpt_oss),
    "deepseek": (_V4, "mxfp4", partial(mxfp4, scale_type=torch.float8_e8m0fnu)),
    "deepseek saved": (_V4, "mxfp4", partial(mxfp4, scales="weight_scale_inv")),
    "float scales": (_V4, "mxfp4", partial(mxfp4, scale_type=torch.float32)),
    "typed F4": (_V4, "mxfp4", partial(mxfp4, value_type=torch.float4_e2m1fn_x2)),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", nvfp4),
    "compressed mxfp4": (
        compressed("float", "mxfp4-pack-quantized", group_size=32),
        "mxfp4",
        partial(mxfp4, values="weight_packed", scales="weight_scale", value_type=torch.uint8),
    ),
    "compressed nvfp4": (
        compressed("float", "nvfp4-pack-quantized", group_size=16),
        "nvfp4",
        partial(nvfp4, divides=True),
    ),
    "compressed int4": (_PACKED(group_size=32), "int4_g32", partial(compressed_int4, group=32)),
    "zero points": (
        _PACKED(group_size=256, symmetric=False),
        "int4_zp",
        partial(compressed_int4, group=256, has_zero_points=True),
    ),
    "channel": (_PACKED(strategy="channel"), "int4", partial(compressed_int4, group=4096)),
    "gptq": ({**_GPTQ, "group_size": 128}, "int4_f16_zp", partial(gptq, group=128)),
    "gptq v2": (
        {**_GPTQ, "group_size": 96, "checkpoint_format": "gptq_v2"},
        "int4_g32_f16_zp",
        partial(gptq, group=96, less=0),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
        "int4_g64_f16_zp",
        partial(awq, group=64),
    ),
}


def in_layout(layout, module, shape):
    """The tensors to store for this module, and the numbers that they stand for."""
    parts, numbers = LAYOUTS[layout][2](shape)
    return {f"{module}.{name}": part.contiguous() for name, part in parts.items()}, numbers
