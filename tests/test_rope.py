"""RoPE against transformers, and each append against what reads that cache."""

import importlib

import pytest
import torch

import ferrogemm as fg
from oracle import E4M3, assert_same_bits

BF16 = torch.bfloat16
TOKENS, PAGE = 21, 16


def modeling(name):
    pytest.importorskip("transformers")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def table_of(rotary_embedding, positions):
    """The table, and the model's own cosines and sines at these positions."""
    like = torch.zeros(1)
    cos, sin = rotary_embedding(like, torch.arange(50)[None])
    half = cos.shape[-1] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], 1), *rotary_embedding(
        like, positions[None]
    )


def assert_near(found, expected):
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "prefix", "config", "options"),
    [
        ("llama", "Llama", "LlamaConfig", {}),
        ("qwen3", "Qwen3", "Qwen3Config", {"offset": 0.0}),
        ("gemma2", "Gemma2", "Gemma2Config", {"offset": 1.0}),
        ("gpt_neox", "GPTNeoX", "GPTNeoXConfig", {}),
        ("glm", "Glm", "GlmConfig", {"interleaved": True}),
    ],
)
@torch.no_grad()
def test_rope_matches_transformers(device, name, prefix, config, options):
    """GPT-NeoX and GLM turn part of a head."""
    model = modeling(name)
    config = getattr(model, config)(hidden_size=512, num_attention_heads=4, head_dim=128)
    positions = torch.randint(50, (TOKENS,))
    table, cos, sin = table_of(getattr(model, f"{prefix}RotaryEmbedding")(config), positions)
    projected = torch.randn(TOKENS, 8, 128)
    heads = projected.split([4, 2, 2], 1)[:2]
    if "offset" in options:
        norms = [getattr(model, f"{prefix}RMSNorm")(128, eps=0.01) for _ in heads]
        weights = [norm.weight.normal_().to(device) for norm in norms]
        options = {**options, "query_weight": weights[0], "key_weight": weights[1], "eps": 0.01}
        heads = [norm(x) for norm, x in zip(norms, heads)]
    expected = model.apply_rotary_pos_emb(*(x.transpose(0, 1)[None] for x in heads), cos, sin)
    query, key, _ = projected.to(device).split([4, 2, 2], 1)
    fg.rope(query, key, table.to(device), positions.to(device), **options, out=(query, key))
    for found, wanted in zip((query, key), expected):
        assert_near(found, wanted[0].transpose(0, 1))


def test_the_last_values_turn_as_in_deepseek(device):
    model, positions = modeling("deepseek_v3"), torch.randint(50, (TOKENS,))
    table, cos, sin = table_of(model.DeepseekV3RotaryEmbedding(model.DeepseekV3Config()), positions)
    query, key = torch.randn(TOKENS, 3, 192), torch.randn(TOKENS, 1, 64)
    query[0, 0, :3] = torch.tensor([torch.inf, 1, -0.0])
    parts = (x[..., -64:].transpose(0, 1)[None] for x in (query, key))
    expected = model.apply_rotary_pos_emb_interleave(*parts, cos, sin)
    inputs = (x.to(device) for x in (query, key, table, positions))
    turned = fg.rope(*inputs, interleaved=True, rotate_last=True)
    assert_same_bits(turned[0][..., :128].cpu(), query[..., :128])
    for found, wanted in zip(turned, expected):
        # transformers leaves the pairs sorted into halves.
        halves = torch.cat([found[..., -64::2], found[..., -63::2]], -1)
        assert_near(halves, wanted[0].transpose(0, 1))


class Sequence:
    """Tokens that fill pages 2 and 0 of three, and then one of padding."""

    def __init__(self, device):
        self.device = device
        self.positions = torch.arange(TOKENS + 1, device=device)
        self.slots = torch.where(
            self.positions < PAGE, self.positions + 2 * PAGE, self.positions - PAGE
        )
        self.slots[-1] = -1
        self.table = fg.PageTable(self.slots.new_tensor([[2, 0]]), self.slots.new_tensor([TOKENS]))
        angles = torch.randn(TOKENS + 1, 32, device=device)
        self.angles = torch.cat([angles.cos(), angles.sin()], 1)

    def tokens(self, *shape):
        return torch.randn(TOKENS + 1, *shape, dtype=BF16, device=self.device)

    def unused(self, *shape, dtype):
        """Every type reads these bytes as NaN."""
        size = (3, *shape[:-1], shape[-1] * dtype.itemsize)
        return torch.full(size, 255, dtype=torch.uint8, device=self.device).view(dtype)


def assert_attends(found, query, key, value, scale):
    """`found` is the last token's result. Keys and values are [tokens, heads, size]."""
    key, value = (
        x[:TOKENS].double().repeat_interleave(len(query) // x.shape[1], 1) for x in (key, value)
    )
    weights = (torch.einsum("hd,thd->ht", query.double(), key) * scale).softmax(-1)
    expected = torch.einsum("ht,thd->hd", weights, value)
    torch.testing.assert_close(found[0].double(), expected, rtol=1e-2, atol=5e-3)


def stored(x, dtype, scale):
    return (x.float() / scale).to(dtype).float() * scale


@pytest.mark.parametrize(("layout", "dtype"), [("NHD", BF16), ("HND", E4M3)])
def test_paged_attention_reads_what_was_appended(device, layout, dtype):
    new = Sequence(device)
    query, key, value = new.tokens(12, 128).split([8, 2, 2], 1)
    cache = new.unused(2, *((PAGE, 2) if layout == "NHD" else (2, PAGE)), 128, dtype=dtype).unbind(
        1
    )
    turning, options = (new.angles, new.positions), {"layout": layout, "cache_scale": (0.125, 0.5)}
    turned = fg.rope_append_kv(query, key, value, *turning, cache, new.slots, **options)
    expected, key = fg.rope(query, key, *turning)
    assert_same_bits(turned, expected)
    last = turned[TOKENS - 1]
    out = fg.paged_attention(
        last[None], *cache, new.table, layout=layout, key_scale=0.125, value_scale=0.5
    )
    assert_attends(out, last, stored(key, dtype, 0.125), stored(value, dtype, 0.5), 128**-0.5)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [([576], BF16), ([576], E4M3), ([512, 64], BF16), ([512, 64], E4M3), ([656], torch.uint8)],
)
def test_latent_attention_reads_what_was_appended(device, sizes, dtype):
    new = Sequence(device)
    query, (latent, rope) = new.tokens(4, 576), new.tokens(1, 576).split([512, 64], -1)
    caches = [new.unused(PAGE, size, dtype=dtype) for size in sizes]
    cache, cache_rope = (caches, caches[1]) if len(caches) == 2 else (caches[0], None)
    scale = 0.25 if dtype == E4M3 else 1.0
    turning, style = (new.angles, new.positions), {"interleaved": True, "rotate_last": True}
    turned = fg.rope_append_kv(
        query, rope, latent, *turning, cache, new.slots, **style, layout="MLA", cache_scale=scale
    )
    rope = fg.rope(query, rope, *turning, **style)[1]
    if dtype == torch.uint8:
        latent = fg.dequantize(fg.quantize(latent[:, 0], "token"), out_dtype=torch.float32)[:, None]
    else:
        latent, rope = stored(latent, dtype, scale), stored(rope, dtype, scale)
    last, options = (
        turned[TOKENS - 1],
        {"scale": 0.04, "cache_rope": cache_rope, "cache_scale": scale},
    )
    for out in (
        fg.mla_attention(last[None], caches[0], new.table, **options),
        fg.sparse_attention(last[None], caches[0], new.slots[None], **options),
    ):
        assert_attends(out, last, torch.cat([latent, rope], -1), latent, 0.04)


def test_latent_values_take_their_norm(device):
    new = Sequence(device)
    latent, rope = new.tokens(576).split([512, 64], -1)
    cache, weight = new.unused(PAGE, 576, dtype=BF16).flatten(0, 1), latent[0].clone()
    inputs = rope, rope, latent, new.angles, new.positions, cache, new.positions
    fg.rope_append_kv(*inputs, layout="MLA", value_weight=weight, eps=0.1)
    torch.testing.assert_close(cache[: TOKENS + 1, :512], fg.rms_norm(latent, weight, 0.1))


@pytest.mark.parametrize(
    ("layout", "size", "format", "options"),
    [
        ("indexer", 128, "row", {"power_of_two": True}),
        ("indexer", 32, "row", {}),
        ("indexer_mxfp8", 64, "mxfp8", {"scale_rule": "ceil"}),
        ("indexer_mxfp4", 128, "mxfp4", {"scale_rule": "ceil"}),
    ],
)
def test_the_indexer_reads_what_was_appended(device, layout, size, format, options):
    new = Sequence(device)
    key, weights = new.tokens(size), torch.rand(1, 4, device=device)
    quantized = fg.quantize(key[:TOKENS], format, **options)
    cache = new.unused(PAGE, 1, quantized[0].shape[1] + 4, dtype=torch.uint8)
    fg.append_kv(key, None, cache, new.slots, layout=layout, power_of_two="power_of_two" in options)
    q = torch.randint(-2, 3, (4, size), device=device).float()
    if format == "row":
        given = q.to(E4M3)[None, None]
    else:
        values, scales = fg.quantize(q, format)
        words = torch.nn.functional.pad(scales.view(torch.uint8), (0, 4 - size // 32))
        given = values[None, None], words.view(torch.int32).view(1, 1, 4)
    logits = fg.indexer_logits(given, weights, fg.PagedKeys(cache, new.table))
    expected = weights @ (q @ fg.dequantize(quantized, out_dtype=torch.float32).T).relu()
    torch.testing.assert_close(logits[:, :TOKENS], expected, rtol=1e-3, atol=1e-2)


def test_many_tokens_get_the_bits_of_few(device):
    """A GPU's warps then take several rounds of heads."""
    query, key, value = torch.randn(900, 19 + 9 + 9, 128, device=device).half().split([19, 9, 9], 1)
    table, weight = torch.randn(900, 128, device=device), torch.randn(128, device=device)
    at, cache = torch.randperm(900, device=device), key.new_zeros(2, 50, 16, 9, 128)
    norms = {"query_weight": weight, "key_weight": weight, "eps": 0.1}
    turned = fg.rope_append_kv(query, key, value, table, at, cache.unbind(0), at - 100, **norms)
    few = [
        fg.rope(q, k, table, p, **norms)
        for q, k, p in zip(*(x.split(90) for x in (query, key, at)))
    ]
    assert_same_bits(turned, torch.cat([pair[0] for pair in few]))
    for found, new in zip(cache.flatten(1, 2), (torch.cat([pair[1] for pair in few]), value)):
        assert_same_bits(found, new[at.argsort()[100:]])


def test_embedding_matches_torch(device):
    table, tokens = (
        torch.randn(50, 576, device=device).half(),
        torch.randint(50, (2, 7), device=device),
    )
    assert_same_bits(fg.embedding(tokens, table), table[tokens])


def test_errors_name_the_argument():
    x, cache = torch.ones(2, 1, 64, dtype=BF16), torch.ones(2, 1, 4, 1, 64, dtype=BF16).unbind(0)
    table, at = torch.ones(3, 64), torch.arange(2)
    for name, call in [
        ("eps", lambda: fg.rope(x, x, table, at, key_weight=table[0])),
        ("out", lambda: fg.rope(x, x, table, at, out=x)),
        ("cache", lambda: fg.append_kv(x, x, cache[0], at)),
        ("cache", lambda: fg.append_kv(x, x, cache * 2, at)),
        ("cache", lambda: fg.append_kv(x, None, cache, at, layout="indexer")),
        ("layout", lambda: fg.append_kv(x, x, cache, at, layout="DHN")),
        ("cache_scale", lambda: fg.append_kv(x, x, cache, at, cache_scale=table[0, 0])),
        ("value", lambda: fg.rope_append_kv(x, x, None, table, at, cache, at)),
        ("tokens", lambda: fg.embedding(table, table)),
    ]:
        with pytest.raises((fg.InvalidArgumentError, fg.ArgumentTypeError), match=rf"\b{name}\b"):
            call()
