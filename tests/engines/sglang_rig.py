"""Loads models with SGLang's own code, as any one rank of a group.

SGLang is told that the CPU is a Hopper card. Its kernels are absent and fail when called, and ours
run on their CPU back end.
"""

# ruff: noqa: E402
import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path

import torch
import torch._inductor.compile_fx
import torch.utils.flop_counter
from torch.utils._triton import has_triton_package

os.environ["SGLANG_USE_FERROGEMM"] = "1"
# It would import hundreds of models.
_models = Path(importlib.util.find_spec("sglang").origin).parent.glob("srt/models/*.py")
_unused = {path.stem for path in _models} - {"qwen3_moe", "deepseek_v2", "gpt_oss"}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(_unused)

_ABSENT = {"deep_gemm", "deep_ep", "gguf", "sgl_kernel", "torchvision", "triton"}


class _Absent(types.ModuleType):
    """A package that only a GPU machine has, or any name in it."""

    __path__ = ()
    __version__ = "3.6.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *arguments, **named):
        if any(isinstance(argument, torch.Tensor) for argument in (*arguments, *named.values())):
            raise NotImplementedError(f"{self.__name__} needs a GPU")
        return self

    def __mro_entries__(self, bases):
        return ()

    def __or__(self, other):
        return self

    __ror__ = __add__ = __getitem__ = __or__


class _AbsentFinder:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self)

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        pass


# torch has by now seen the machine as it is.
has_triton_package()
sys.meta_path.insert(0, _AbsentFinder())

from sglang.srt import utils
from sglang.srt.plugins import load_plugins
from sglang.srt.utils import device

torch.cuda.get_device_capability = lambda *_: (9, 0)
for _module in utils, device:
    _module.is_cuda = lambda: True
    _module.is_cuda_alike = lambda: False
    _module.get_device = lambda *_: "cpu"
    _module.get_device_capability = torch.cuda.get_device_capability
    _module.get_device_sm = lambda: 90
    _module.get_nvgpu_memory_capacity = lambda: 80 << 10
torch.version.cuda = "13.0"
torch.cuda.Stream = torch.cpu.Stream
load_plugins()

from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config, topk
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.model_loader.loader import resolve_model_shared_experts
from sglang.srt.models.deepseek_v2 import MoEGate
from sglang.srt.runtime_context import SpawnRanks, get_model, get_parallel, publish, reset_context
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

# Where SGLang has its own version of a kernel in torch, that stands in.
torch.compiler.set_stance("force_eager")
SiluAndMul.forward_cuda = SiluAndMul.forward_native
topk.biased_grouped_topk = topk.biased_grouped_topk_impl
fp8_utils.scaled_fp8_quant = fp8_utils.input_to_float8
MoEGate.forward = lambda gate, x, *_: x.float() @ gate.weight.float().T
# Its operators are Python functions, but registered for CUDA alone.
_OPERATORS = torch.library.Library("sglang", "IMPL")
for _name in (
    "inplace_fused_experts",
    "outplace_fused_experts",
    "moe_forward_piecewise_cuda_graph_impl",
):
    _on_cuda = torch.library.get_kernel(f"sglang::{_name}", "CUDA")
    _OPERATORS.impl(_name, _on_cuda.call_boxed, "CPU", with_keyset=True)


class Group:
    """Its reductions leave each rank's part for the test to add."""

    is_first_rank = is_last_rank = True
    cpu_group = device_group = None

    def __init__(self, rank, size):
        self.rank = self.rank_in_group = rank
        self.world_size = size

    def all_reduce(self, part):
        return part


@contextlib.contextmanager
def loaded(folder, rank=0, ranks=1, **arguments):
    """Takes the steps of SGLang's scheduler and model runner."""
    reset_context()
    usual = {"skip_tokenizer_init": True, "device": "cuda", "attention_backend": "triton"}
    server = ServerArgs(model_path=str(folder), tp_size=ranks, **usual | arguments)
    publish(server, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=0))
    parallel = get_parallel()
    groups = {
        f"{name}_group": Group(*(getattr(parallel, f"{name}_{part}") for part in ("rank", "size")))
        for name in ("tp", "pp", "attn_tp", "attn_cp", "moe_ep", "moe_tp", "moe_dp")
    }
    parallel.override_permanently(world_group=groups["tp_group"], **groups)
    initialize_dp_attention(server)
    initialize_moe_config()
    fp8_utils.initialize_fp8_gemm_config()
    configs = {"model_config": ModelConfig.from_server_args(server), "load_config": LoadConfig()}
    shared_experts = resolve_model_shared_experts(*configs.values())
    with get_model().override(shared_experts=shared_experts):
        model = load_model_utils.load_model_with_memory_saver(
            **configs,
            device="cpu",
            gpu_id=0,
            memory_saver_adapter=TorchMemorySaverAdapter.create(enable=False),
            is_draft_worker=False,
        ).model
        with torch.no_grad():
            yield model


def use_triton_runner_on_the_cpu(monkeypatch):
    """Its own Python then chooses activations and applies factors, around these three kernels."""

    def multiply(
        x, stack, bias, out, _a, _b, _c, weights, ids, _d, _e, _f, weighs, top_k, *_, **__
    ):
        rows, ids = x.float().repeat_interleave(top_k, 0), ids.flatten()
        y = torch.einsum("snk,sk->sn", stack[ids].float(), rows)
        y += 0 if bias is None else bias[ids]
        out.copy_((y * weights.view(-1, 1) if weighs else y).view(out.shape))

    plan = {"BLOCK_SIZE_M": 16}, None, False, False, None, None, None
    stand_ins = {
        "_is_cuda": False,
        "_has_vllm_ops": False,
        "_prepare_fused_moe_run": lambda *_, **__: plan,
        "invoke_fused_moe_kernel": multiply,
        "moe_sum_reduce_triton": lambda parts, out, factor: out.copy_(parts.sum(1) * factor),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(fused_moe, name, value, raising=False)
