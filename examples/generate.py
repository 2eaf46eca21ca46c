"""Continues a prompt with a Llama or Qwen3 checkpoint: dense or MoE, in 16 bits or block FP8.

Every kernel is ferrogemm's. torch holds the memory, and replays one CUDA graph for each token.

    python examples/generate.py MODEL_FOLDER "The capital of France is"
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Union

import torch
from tokenizers import Tokenizer
from torch import Tensor

import ferrogemm as fg

PAGE = 16
BLOCK = 128
Weight = Union[Tensor, fg.Quantized]


def require(condition: object, expected: str) -> None:
    if not condition:
        raise ValueError(f"this example needs {expected}")


def check(config: Mapping[str, Any]) -> None:
    """Refuses what would be computed wrongly. Biases show later, as tensors that are left over."""
    require(config.get("model_type") in ("llama", "qwen3", "qwen3_moe"), "Llama or Qwen3")
    require(config.get("hidden_act", "silu") == "silu", "the activation silu")
    has_window = config.get("use_sliding_window")
    kinds = set(config.get("layer_types") or [])
    require(not has_window and kinds <= {"full_attention"}, "attention without a sliding window")


def rope_table(config: Mapping[str, Any], head_size: int, positions: int) -> Tensor:
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    require(kind in ("default", "llama3"), f"plain RoPE or Llama 3's, not {kind}")
    require(rope.get("partial_rotary_factor") in (None, 1), "RoPE over whole heads")
    exponents = torch.arange(0, head_size, 2, dtype=torch.float64) / head_size
    frequencies = rope.get("rope_theta", 1e4) ** -exponents
    if kind == "llama3":
        # Pairs that turn only a few times in the trained context are slowed down by the factor.
        turns = frequencies * rope["original_max_position_embeddings"] / math.tau
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).float()


class Loader:
    """Hands out a checkpoint's weights, and knows which are left."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.tensors = tensors
        self.left = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}

    def take(self, module: str) -> Any:
        name = f"{module}.weight"
        require(name in self.tensors, f"a tensor {name}")
        self.left.discard(name)
        return self.tensors[name]

    def fused(self, modules: Sequence[str], experts: int = 0) -> Weight:
        """Their rows one after the other, perhaps as a stack of equal parts."""
        weights = [self.take(module) for module in modules]

        def join(parts: Sequence[Tensor]) -> Tensor:
            rows = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
            return rows.unflatten(0, (experts, -1)) if experts else rows

        if all(isinstance(weight, Tensor) for weight in weights):
            return join(weights)
        for module, weight in zip(modules, weights):
            expected = f"16 bits, or FP8 in whole blocks of {BLOCK}x{BLOCK}, throughout {module}"
            require(isinstance(weight, fg.Quantized), expected)
            (rows, cols), dtype = weight.values.shape, weight.values.dtype
            grid = (rows / BLOCK, math.ceil(cols / BLOCK))
            require(dtype == torch.float8_e4m3fn and weight.scales.shape == grid, expected)
        return fg.Quantized(*(join(parts) for parts in zip(*weights)))


class Layer:
    def __init__(self, loader: Loader, name: str, has_head_norms: bool) -> None:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.attention_norm = loader.take(f"{name}.input_layernorm")
        self.qkv = loader.fused([f"{attention}.{part}_proj" for part in "qkv"])
        self.head_norms = [
            loader.take(f"{attention}.{part}_norm") for part in "qk" * has_head_norms
        ]
        self.projection = loader.fused([f"{attention}.o_proj"])
        self.mlp_norm = loader.take(f"{name}.post_attention_layernorm")
        self.router = loader.take(f"{mlp}.gate") if f"{mlp}.gate.weight" in loader.left else None
        require(self.router is None or isinstance(self.router, Tensor), "a router in 16 bits")
        experts = 0 if self.router is None else len(self.router)
        mlps = [f"{mlp}.experts.{expert}" for expert in range(experts)] or [mlp]
        gate_up = [f"{each}.{part}_proj" for each in mlps for part in ("gate", "up")]
        self.gate_up = loader.fused(gate_up, experts)
        self.down = loader.fused([f"{each}.down_proj" for each in mlps], experts)


class Model:
    """`config` is what config.json holds, and `tensors` what `load_checkpoint` gives."""

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Any], pages: int) -> None:
        check(config)
        self.config, self.eps, loader = config, config["rms_norm_eps"], Loader(tensors)
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        require(self.head_size <= 256, "heads of at most 256")
        table = rope_table(config, self.head_size, pages * PAGE)

        self.embedding = loader.take("model.embed_tokens")
        self.layers = [
            Layer(loader, f"model.layers.{index}", config["model_type"] != "llama")
            for index in range(config["num_hidden_layers"])
        ]
        self.norm = loader.take("model.norm")
        is_tied = config.get("tie_word_embeddings") and "lm_head.weight" not in tensors
        self.head = self.embedding if is_tied else loader.fused(["lm_head"])
        require(not loader.left, f"a model without {min(loader.left, default='')}")

        width = (self.heads + 2 * self.kv_heads) * self.head_size
        qkv = [
            layer.qkv if isinstance(layer.qkv, Tensor) else layer.qkv.values
            for layer in self.layers
        ]
        require(all(len(each) == width for each in qkv), "projections of the sizes in the config")

        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        require(self.dtype in (torch.bfloat16, torch.float16), "a model in BF16 or FP16")
        self.rope_table = table.to(self.device)
        self.zeros = self.embedding.new_zeros(config["hidden_size"])
        shape = (len(self.layers), 2, pages, PAGE, self.kv_heads, self.head_size)
        self.cache = self.embedding.new_zeros(shape)

    def __call__(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, table: fg.PageTable
    ) -> Tensor:
        """Takes the new `tokens` [batch, count] into the cache, and gives the last ones' logits.

        `positions` and `slots` are [batch * count], and the table's lengths count these tokens.
        """
        batch, count = tokens.shape
        x = fg.embedding(tokens, self.embedding).flatten(0, 1)
        residual = self.zeros.expand_as(x)
        for layer, (keys, values) in zip(self.layers, self.cache):
            x, residual = self.add_and_norm(x, residual, layer.attention_norm, layer.qkv)
            qkv = self.linear(x, layer.qkv).unflatten(1, (-1, self.head_size))
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
            norms = dict(zip(("query_weight", "key_weight"), layer.head_norms))
            q = fg.rope_append_kv(
                *(q, k, v, self.rope_table, positions, (keys, values), slots),
                **(norms and {**norms, "eps": self.eps}),
            )
            x = fg.paged_attention(q.unflatten(0, (batch, count)), keys, values, table)
            x = self.linear(x.view(batch * count, -1), layer.projection)
            reader = layer.gate_up if layer.router is None else layer.router
            x, residual = self.add_and_norm(x, residual, layer.mlp_norm, reader)
            x = self.mlp(x, layer)
        last = slice(count - 1, None, count)
        x, _ = self.add_and_norm(x[last], residual[last], self.norm, self.head)
        return fg.gemm(x, self.head.T, out_dtype=torch.float32)

    def mlp(self, x: Any, layer: Layer) -> Tensor:
        if layer.router is not None:
            logits = fg.gemm(x, layer.router.T, out_dtype=torch.float32)
            top_k, sums_to_one = (
                self.config["num_experts_per_tok"],
                self.config.get("norm_topk_prob"),
            )
            ids, weights = fg.route(logits, top_k, renormalize=bool(sums_to_one))
            return fg.moe(x, ids, weights, layer.gate_up, layer.down)
        gate, up = self.linear(x, layer.gate_up).chunk(2, 1)
        return self.linear(fg.activate(gate, up, format=input_format(layer.down)), layer.down)

    def linear(self, x: Any, weight: Weight) -> Tensor:
        if isinstance(weight, Tensor):
            return fg.gemm(x, weight.T)  # `fg.linear` would quantize it.
        return fg.linear(x, weight, out_dtype=self.dtype)

    def add_and_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, reader: Weight
    ) -> tuple[Any, Tensor]:
        """The norm of the sum, in the format that `reader` multiplies, and the sum itself."""
        format = input_format(reader)
        *normed, total = fg.rms_norm(x, weight, self.eps, residual=residual, format=format)
        return fg.Quantized(*normed) if format else normed[0], total


def input_format(weight: Weight) -> Any:
    return "token" if isinstance(weight, fg.Quantized) else None


def generate(
    model: Model, prompt: Sequence[int], temperature: float = 0.0, seed: int = 0
) -> Iterator[int]:
    """Tokens, until the cache is full. A temperature of 0 is greedy."""
    require(prompt, "a prompt of at least one token")
    vocabulary, pages = len(model.embedding), model.cache.shape[2]
    require(max(prompt) < vocabulary, "a tokenizer that suits the model")
    require(len(prompt) <= pages * PAGE, "room for the prompt in the cache")

    def integers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=model.device)

    # The one sequence has the pages in order, so a token's slot is its position.
    block_table, places = integers([range(pages)]), integers([len(prompt) - 1, len(prompt)])
    token, position, table = integers([[0]]), places[:1], fg.PageTable(block_table, places[1:])
    state = torch.tensor([[seed, 0]], device=model.device)

    def step(tokens: Tensor = token, positions: Tensor = position) -> None:
        logits = model(tokens, positions, positions, table)
        fg.sample(logits, state, temperature=temperature, out=token[0])

    step(integers([prompt]), integers(range(len(prompt))))
    yield int(token)

    graph = torch.cuda.CUDAGraph() if token.is_cuda else None
    if graph:
        with torch.cuda.graph(graph):
            step()
    for length in range(len(prompt), pages * PAGE):
        places.copy_(torch.tensor([length, length + 1], dtype=torch.int32))
        graph.replay() if graph else step()
        yield int(token)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="has config.json, tokenizer.json and weights")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(words)

    config = json.loads((options.folder / "config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids
    tensors = fg.load_checkpoint(options.folder, "cuda" if torch.cuda.is_available() else "cpu")
    model = Model(config, tensors, pages=(len(prompt) + options.tokens) // PAGE + 1)

    ends = config.get("eos_token_id")
    ends, tokens = ends if isinstance(ends, list) else [ends], []
    drawn = generate(model, prompt, options.temperature, options.seed)
    for _, token in zip(range(options.tokens), drawn):
        if token in ends:
            break
        tokens.append(token)
    print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    main()
