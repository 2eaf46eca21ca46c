"""The results that torch.compile is told to expect are those of eager calls, on random shapes."""

import inspect
import random
from collections import defaultdict
from typing import get_args

import pytest
import torch

import ferrogemm as fg
from ferrogemm import _native
from ferrogemm._compiled.operations import OPERATIONS
from ferrogemm._ops.quantize import Block, Int4Name
from oracle import E4M3

NAMES = [*get_args(Block), "nvfp4"]
INT4 = get_args(Int4Name)
HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]
HEAD_SIZES = [(64, 64), (192, 128)]
ROUNDS = 150


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


class Draw(random.Random):
    """Each method with the name of a native function gives random arguments for it."""

    def size(self):
        return self.choice([0, 1, 1, 2, 3, 17, 32, 33, 130])

    def even(self):
        return 2 * self.size()

    def maybe(self, value):
        return self.choice([None, value])

    def batch(self):
        return self.choice([(), (1,), (3,)])

    def out_dtype(self):
        return {"out_dtype": self.choice([None, *FLOATS])}

    def floats(self, *shape, types=FLOATS):
        return zeros(*shape, dtype=self.choice(types))

    def quantized(self, *shape, names=NAMES, transposed=False):
        format = fg.Format(self.choice(names))
        operand = fg.quantize(self.floats(*shape), format)
        operand, format = (operand.T, format.T) if transposed else (operand, format)
        is_stated = isinstance(operand, fg.QuantizedInt4)
        return operand if is_stated else self.choice([operand, (*operand, format)])

    def factors(self, a_rows, b_rows, transposed=True):
        k, names = self.even(), [name for name in NAMES if name != "channel"]
        a = self.floats(*a_rows, k, types=HALVES)
        if self.random() < 0.3:
            b = zeros(*b_rows, k, dtype=a.dtype)
            return {"a": a, "b": b.mT if transposed else b}
        if self.random() < 0.2:
            return {"a": a, "b": self.quantized(*b_rows, k, names=INT4, transposed=transposed)}
        b = self.quantized(*b_rows, k, names=names, transposed=transposed)
        # Rows that may lie in different groups cannot share scales.
        if len(a_rows) == 1 and len(b_rows) == 2:
            names.remove("block")
        return {"a": self.choice([a, self.quantized(*a.shape, names=names)]), "b": b}

    def gemm(self):
        return self.factors((*self.batch(), self.size()), (self.size(),)) | self.out_dtype()

    def grouped_gemm(self):
        m = self.size()
        rows, groups = self.choice([((m,), {"labels": zeros(m)}), ((2, m), {"counts": zeros(2)})])
        return self.factors(rows, (2, self.size())) | groups | self.out_dtype()

    def k_grouped_gemm(self):
        k, dtype = self.size(), self.choice(HALVES)
        groups = {self.choice(["sizes", "ends", "offsets"]): zeros(self.randint(1, 4))}
        a, b = zeros(self.size(), k, dtype=dtype), zeros(k, self.size(), dtype=dtype)
        return {"a": a, "b": b} | groups | self.out_dtype()

    def einsum(self):
        expr = "hmk,hnk->" + self.choice(["hmn", "mhn", "mn"])
        factors = self.factors((2, self.size()), (2, self.size()), transposed=False)
        return {"expr": expr} | factors | self.out_dtype()

    def linear(self):
        k = self.even()
        weight = self.quantized(self.size(), k, names=["block", "mxfp8"])
        return {
            "x": self.floats(self.size(), k),
            "weight": weight,
            "activation_format": self.choice([None, "token", "mxfp8"]),
        } | self.out_dtype()

    def quantize(self):
        name = self.choice([*NAMES, *INT4[::5]])
        x = self.floats(*self.batch(), self.size(), self.even())
        given = self.maybe(torch.ones(())) if name == "nvfp4" else None
        return {"x": x, "block": self.choice([name, fg.Format(name)]), "tensor_scale": given}

    def dequantize(self):
        shape, names = (*self.batch(), self.size(), self.even()), [*NAMES, *INT4[::5]]
        x = self.quantized(*shape, names=names, transposed=self.random() < 0.5)
        return {"x": x} | self.out_dtype()

    def rms_norm(self):
        x = self.floats(*self.batch(), self.size(), self.size())
        options = {"residual": self.maybe(x), "format": self.choice([None, "token", "mxfp8"])}
        return {"x": x, "weight": self.floats(x.shape[-1]), "eps": 1e-6, **options}

    def activate(self):
        gate = self.floats(*self.batch(), self.size(), self.size())
        return {"gate": gate, "up": -gate, "format": self.choice([None, "token", "mxfp8"])}

    def rope(self):
        tokens, dtype = self.size(), self.choice(HALVES)
        query = zeros(tokens, *self.batch(), 64, dtype=dtype)
        key = zeros(tokens, *self.choice([(), (1,)]), 32, dtype=dtype)
        return {"query": query, "key": key, "table": self.floats(3, 32), "positions": zeros(tokens)}

    def rope_append_kv(self):
        named, cache = self.rope(), zeros(2, 4, 1, 36, dtype=torch.uint8)
        return named | {"cache": cache, "slots": named["positions"], "layout": "indexer"}

    def embedding(self):
        tokens = zeros(*self.batch(), self.size())
        return {"tokens": tokens, "table": self.floats(self.size(), self.size())}

    def route(self):
        logits = self.floats(self.size(), 8)
        return {"logits": logits, "top_k": self.randint(0, 8), "scores": "softmax"}

    def sample(self):
        rows = self.size()
        state = self.maybe(zeros(rows, 2, dtype=torch.int64))
        return {"scores": self.floats(rows, 1 + self.size()), "state": state}

    def moe(self):
        t, h, is_fp8 = self.size(), self.even(), self.random() < 0.5
        tokens = self.floats(t, h, types=FLOATS if is_fp8 else HALVES)
        tokens = self.choice([tokens, self.quantized(t, h, names=["token"])])
        experts = {
            name: self.quantized(2, *shape, names=["block"] if is_fp8 else ["mxfp4", "nvfp4"])
            for name, shape in (("gate_up", (8, h)), ("down", (h, 4)))
        }
        routing = {"ids": zeros(t, 2), "weights": self.floats(t, 2)}
        return {"tokens": tokens} | routing | experts | self.out_dtype()

    def attention(self):
        leading, dtype = self.choice([(), (2,), (1, 2)]), self.choice(HALVES)
        size, value_size = self.choice(HEAD_SIZES)
        query, key = (zeros(*leading, self.size(), size, dtype=dtype) for _ in range(2))
        value = key[..., :value_size]
        return {"query": query, "key": key, "value": value, "return_lse": self.maybe(True)}

    def cached_queries(self, size):
        batch, tokens = self.randint(0, 3), self.randint(0, 5)
        rows, offsets = self.choice(
            [((batch,), None), ((batch, tokens), None), ((tokens,), zeros(batch + 1))]
        )
        tables = (
            fg.PageTable(zeros(batch, 2), zeros(batch)),
            fg.PageTable.csr(zeros(batch + 1), zeros(3)),
        )
        return {
            "query": self.floats(*rows, 2, size, types=HALVES),
            "query_offsets": offsets,
            "page_table": self.choice(tables),
            "return_lse": self.maybe(True),
        }

    def paged_attention(self):
        size, value_size = self.choice(HEAD_SIZES)
        cache = zeros(3, 4, 1, size, dtype=E4M3)
        caches = {"key_cache": cache, "value_cache": cache[..., :value_size]}
        return self.cached_queries(size) | caches

    def latent(self, query):
        query, rope = self.choice([(query, None), query.split(512, -1)])
        cache = zeros(3, 4, 576, dtype=query.dtype)
        return {"query": query, "query_rope": rope, "cache": cache, "scale": 0.1}

    def mla_attention(self):
        named = self.cached_queries(576)
        return named | self.latent(named["query"])

    def sparse_attention(self):
        query = self.floats(self.randint(0, 3), 2, 576, types=HALVES)
        indices = zeros(len(query), self.randint(0, 3))
        return self.latent(query) | {"indices": indices, "return_lse": self.maybe(True)}

    def gated_delta_net(self):
        leading, dtype = (*self.batch(), self.randint(0, 3)), self.choice(FLOATS)
        query, value = zeros(*leading, 1, 8, dtype=dtype), zeros(*leading, 2, 4, dtype=dtype)
        tensors = {"query": query, "key": query, "value": value}
        states = self.maybe(torch.zeros(leading[0], 2, 4, 8))
        return tensors | {"states": states, "g": value[..., 0], "beta": value[..., 1]}

    def scoring(self):
        rows, count = self.size(), self.randint(1, 5)
        if self.random() < 0.5:
            q, stored = (rows, 4, 32), zeros(count, 32, dtype=E4M3)
            keys = False, (stored, torch.ones(count), zeros(rows), zeros(rows))
        else:
            q, cache = (rows, 1, 4, 32), zeros(2, 8, 1, 36, dtype=torch.uint8)
            dense, csr = (zeros(rows, count), zeros(rows)), (zeros(rows + 1), zeros(count))
            tables = dense, (fg.PageTable(*dense), None), (fg.PageTable.csr(*csr), None)
            keys = True, (cache, *self.choice(tables), None)
        return {"q": zeros(*q, dtype=E4M3), "weights": torch.ones(rows, 4), "keys": keys}

    def indexer_logits(self):
        options = {"max_keys": self.maybe(self.size()), "fill": True}
        return self.scoring() | options | self.out_dtype()

    def indexer_topk(self):
        return self.scoring() | {"k": self.size(), "physical": False}

    def deep_gemm_logits(self):
        options = {"cols": self.size(), "clean_logits": True, "settings": fg.Settings()}
        return self.scoring() | options | {"logits_dtype": self.choice(FLOATS)}


@pytest.mark.parametrize("name", [name for name, rule in OPERATIONS.items() if rule.results])
def test_a_rule_agrees_with_the_core(name):
    function, draw = getattr(_native, name), Draw(name)
    omitted = dict.fromkeys(inspect.signature(function).parameters)
    for round in range(ROUNDS):
        named = getattr(draw, name)()
        eager = function(**omitted | named)
        predicted = OPERATIONS[name].results(defaultdict(lambda: None, named))
        expected, found = (
            [(tensor.dtype, tensor.shape) for tensor in results]
            for results in (eager if isinstance(eager, tuple) else [eager], predicted)
        )
        assert found == expected, f"round {round}"
