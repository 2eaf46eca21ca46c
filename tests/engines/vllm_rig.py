"""Loads models with vLLM's own code, as any one rank of a group, with or without a GPU.

Without one, vLLM is told that the CPU is a Hopper card. Its kernels are then absent, and ours run
on their CPU back end.
"""

# ruff: noqa: E402

import contextlib
import gc
import os
import re
import sys
import types
from pathlib import Path

import torch

os.environ |= {"VLLM_USE_FERROGEMM": "1", "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1"}

import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class HopperOnTheCpu(Platform):
    _enum = PlatformEnum.CUDA
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **_):
        backend = (
            "mla.triton_mla.TritonMLA"
            if attn_selector_config.use_mla
            else "triton_attn.TritonAttention"
        )
        return f"vllm.v1.attention.backends.{backend}Backend"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132


def _silu_and_mul(result, input):
    gate, up = input.float().chunk(2, -1)
    result.copy_(torch.nn.functional.silu(gate) * up)


if DEVICE == "cpu":
    vllm.platforms.current_platform = HopperOnTheCpu()
    torch.accelerator.max_memory_allocated = lambda *_: 0
    torch.accelerator.empty_cache = lambda: None
    for _binary in "_vllm_fa2_C", "_vllm_fa3_C":
        sys.modules[f"vllm.vllm_flash_attn.{_binary}"] = types.ModuleType(_binary)
    _KERNELS = torch.library.Library("_C", "FRAGMENT")
    _KERNELS.define("silu_and_mul(Tensor! result, Tensor input) -> ()")
    _KERNELS.impl("silu_and_mul", _silu_and_mul, "CPU")
    # Its compiler's passes name many more kernels than a test meets.
    _passes = Path(vllm.__file__).parent.glob("compilation/passes/**/*.py")
    _named = re.findall(r"ops\._C\.(\w+)\.default", "".join(map(Path.read_text, _passes)))
    for _name in set(_named) - {"silu_and_mul", "scaled_fp4_quant"}:
        _KERNELS.define(f"{_name}() -> ()")
    for _question in (
        "scaled_mm_supports_fp8",
        "scaled_mm_supports_block_fp8",
        "group_gemm_supported",
        "scaled_mm_supports_fp4",
    ):
        _KERNELS.define(f"cutlass_{_question}(int capability) -> bool")
        _KERNELS.impl(
            f"cutlass_{_question}",
            lambda _, answer="fp4" not in _question: answer,
            "CompositeExplicitAutograd",
        )

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

# Each of these would take seconds for every model.
registry._run_in_subprocess = lambda inspect: inspect()
gc.freeze()


class Group:
    """Its reductions leave each rank's part for the test to add."""

    device = torch.device(DEVICE)
    is_first_rank = is_last_rank = True
    device_communicator = None

    def __init__(self, rank=0, size=1):
        self.rank = self.rank_in_group = self.local_rank = rank
        self.world_size, self.ranks = size, list(range(size))
        self.device_group = self

    def size(self):
        return self.world_size

    def all_reduce(self, part):
        return part


@contextlib.contextmanager
def loaded(folder, rank=0, ranks=1, **arguments):
    for name in "_PP", "_DP", "_PCP", "_DCP", "_WORLD":
        setattr(parallel_state, name, Group())
    parallel_state._TP = parallel_state._EP = Group(rank, ranks)
    usual = {"skip_tokenizer_init": True, "max_model_len": 256, "enforce_eager": True}
    usual |= {"max_num_batched_tokens": 256, "max_num_seqs": 4, "tensor_parallel_size": ranks}
    usual["distributed_executor_backend"] = "external_launcher"
    usual["compilation_config"] = {"custom_ops": ["none"]}
    config = EngineArgs(str(folder), **usual | arguments).create_engine_config()
    with set_current_vllm_config(config), torch.no_grad():
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            yield model


def attend_without_a_cache(layer, query, key, value, *_, **__):
    """Stands in for `Attention.forward`, for one prompt."""
    query, key, value = (
        x.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for x in (query, key, value)
    )
    attended = torch.nn.functional.scaled_dot_product_attention(
        query[None], key[None], value[None], is_causal=True, enable_gqa=True
    )
    return attended[0].transpose(0, 1).flatten(1)
