"""For each kind of case: random data, the call in DeepGEMM's terms, and the right answer.

Only torch makes the data, so that no contestant's mistake can hide in it.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from cases import LARGEST_SKEWED_GROUP, Case, draw_sizes

BLOCK = 128
MASKED_CAPACITY = 1024
HEADS, HEAD_SIZE, PAGE = 64, 128, 64

Inputs = Sequence[Tensor]
# An index into the result, and what it should select.
Expected = tuple[Any, Tensor]


def blocks(size: int, block: int = BLOCK) -> int:
    return -(-size // block)


def column_major(scales: Tensor) -> Tensor:
    """The layout that DeepGEMM takes without a pass of its own: columns padded to 16 bytes."""
    *groups, rows, cols = scales.shape
    return scales.new_zeros(*groups, cols, blocks(rows, 4) * 4).mT[..., :rows, :].copy_(scales)


def dequantized(values: Tensor, scales: Tensor) -> Tensor:
    if scales.shape[0] != values.shape[0]:
        scales = scales.repeat_interleave(BLOCK, 0)[: values.shape[0]]
    return values.float() * scales.repeat_interleave(BLOCK, 1)[:, : values.shape[1]]


def product(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    return dequantized(a, a_scales) @ dequantized(b, b_scales).T


def worst_error(result: Tensor, expected: Iterable[Expected]) -> float:
    """The largest relative L2 error of any row, or NaN."""
    errors = [
        ((result[index].float() - right).norm(dim=-1) / right.norm(dim=-1)).max()
        for index, right in expected
    ]
    return torch.stack(errors).max().item()


class Workload(ABC):
    function: str  # The call's name in DeepGEMM, or else in ferrogemm.
    inputs: Inputs  # The tensors that timing rotates through copies of.
    flops: int
    input_bytes: int  # Those of live rows only.
    output_bytes: int
    out: Tensor | None = None
    accumulates = False
    is_in_deep_gemm = True
    has_row_scales = True  # Block scales for each row, whose layout matters.
    cublas: Callable[[Inputs], Tensor] | None = None

    def __init__(self, device: str) -> None:
        self.device = device

    @abstractmethod
    def bind(self, api: Any) -> Callable[[Inputs], Any]:
        """Does the untimed preparation. The call that it returns gives logits, or fills `out`."""

    @abstractmethod
    def expected(self) -> Iterator[Expected]:
        """Parts of the right result, in FP32."""

    def gaussian(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def fp8(self, *shape: int) -> Tensor:
        """Values that fill E4M3's range as those of a quantized Gaussian do."""
        return self.gaussian(*shape).mul_(128).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def scales(self, *shape: int) -> Tensor:
        return (torch.rand(shape, device=self.device) + 0.5) / 128

    def activations(self, *shape: int) -> tuple[Tensor, Tensor]:
        return self.fp8(*shape), column_major(self.scales(*shape[:-1], blocks(shape[-1])))

    def weights(self, *shape: int) -> tuple[Tensor, Tensor]:
        return self.fp8(*shape), self.scales(*shape[:-2], *map(blocks, shape[-2:]))

    def int32(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def set_output(self, *shape: int) -> Tensor:
        dtype = torch.float32 if self.accumulates else torch.bfloat16
        self.out = torch.zeros(shape, dtype=dtype, device=self.device)
        return self.out

    def set_work(self, m: int, n: int, k: int, groups: int = 1, value_bytes: int = 1) -> None:
        """Counts the work of `m` live rows in all, and `groups` matrices of weights."""
        self.flops = 2 * m * n * k
        self.input_bytes = (m + groups * n) * k * value_bytes
        self.output_bytes = m * n * (8 if self.accumulates else 2)


class Fp8(Workload):
    function = "fp8_gemm_nt"

    def __init__(self, device: str, m: int, n: int, k: int) -> None:
        super().__init__(device)
        b = self.activations(n, k) if self.accumulates else self.weights(n, k)
        self.inputs = (*self.activations(m, k), *b)
        out = self.set_output(m, n)
        self.set_work(m, n, k)
        # cuBLAS wants whole 16-byte runs of scales, and torch gives it no way to accumulate.
        if m % 4 == 0 and k % (4 * BLOCK) == 0 and not self.accumulates:
            self.cublas = lambda x: torch._scaled_mm(
                x[0], x[2].T, x[1], x[3].T, out_dtype=torch.bfloat16, out=out
            )

    def bind(self, api: Any) -> Callable[[Inputs], Any]:
        options = {"c": self.out, "recipe": (1, 1, BLOCK)} if self.accumulates else {}
        return lambda x: api.fp8_gemm_nt((x[0], x[1]), (x[2], x[3]), self.out, **options)

    def expected(self) -> Iterator[Expected]:
        yield ..., product(*self.inputs)


class WeightGradient(Fp8):
    accumulates = True


class RowScales(Workload):
    """One scale for each token and each output channel."""

    function = "gemm"
    is_in_deep_gemm = False
    has_row_scales = False

    def __init__(self, device: str, m: int, n: int, k: int) -> None:
        super().__init__(device)
        self.inputs = (self.fp8(m, k), self.scales(m, 1), self.fp8(n, k), self.scales(1, n))
        out = self.set_output(m, n)
        self.set_work(m, n, k)
        if device == "cpu":
            # There `torch._scaled_mm` takes only one scale for a whole tensor.
            self.cublas = lambda x: out.copy_(self._product(x))
        else:
            self.cublas = lambda x: torch._scaled_mm(
                x[0], x[2].T, x[1], x[3], out_dtype=torch.bfloat16, use_fast_accum=False, out=out
            )

    @staticmethod
    def _product(x: Inputs) -> Tensor:
        return (x[0].float() @ x[2].float().T).mul_(x[1]).mul_(x[3])

    def bind(self, api: Any) -> Callable[[Inputs], Any]:
        return lambda x: api.gemm((x[0], x[1]), (x[2].T, x[3]), out=self.out)

    def expected(self) -> Iterator[Expected]:
        yield ..., self._product(self.inputs)


class Bf16(Workload):
    function = "bf16_gemm_nt"
    has_row_scales = False

    def __init__(self, device: str, m: int, n: int, k: int) -> None:
        super().__init__(device)
        self.inputs = (self.gaussian(m, k), self.gaussian(n, k))
        out = self.set_output(m, n)
        self.set_work(m, n, k, value_bytes=2)
        self.cublas = lambda x: torch.mm(x[0], x[1].T, out=out)

    def bind(self, api: Any) -> Callable[[Inputs], Any]:
        return lambda x: api.bf16_gemm_nt(x[0], x[1], self.out)

    def expected(self) -> Iterator[Expected]:
        yield ..., self.inputs[0].float() @ self.inputs[1].float().T


class Contiguous(Workload):
    function = "m_grouped_fp8_gemm_nt_contiguous"

    def __init__(self, device: str, groups: int, m: int, n: int, k: int, skew: float = 0) -> None:
        super().__init__(device)
        labels: list[int] = []
        self.rows = {}  # Of the groups that have any.
        for group, count in enumerate(draw_sizes(m, groups, skew)):
            if count:
                self.rows[group] = slice(len(labels), len(labels) + count)
            labels += [group] * count + [-1] * (-count % BLOCK)
        self.labels = self.int32(labels)
        self.inputs = (*self.activations(len(labels), k), *self.weights(groups, n, k))
        self.set_output(len(labels), n)
        self.set_work(len(labels) - labels.count(-1), n, k, len(self.rows))

    def bind(self, api: Any) -> Callable[[Inputs], Any]:
        call = getattr(api, self.function)
        return lambda x: call((x[0], x[1]), (x[2], x[3]), self.out, self.labels)

    def expected(self) -> Iterator[Expected]:
        a, a_scales, b, b_scales = self.inputs
        for group, rows in self.rows.items():
            yield rows, product(a[rows], a_scales[rows], b[group], b_scales[group])


class Masked(Workload):
    function = "fp8_m_grouped_gemm_nt_masked"

    def __init__(self, device: str, groups: int, m: int, n: int, k: int, skew: float = 0) -> None:
        super().__init__(device)
        self.mean, self.counts = m, draw_sizes(m, groups, skew)
        capacity = LARGEST_SKEWED_GROUP if skew else MASKED_CAPACITY
        if device == "cpu":  # Dead rows would be most of a dry run.
            capacity = blocks(max(self.counts)) * BLOCK
        self.inputs = (*self.activations(groups, capacity, k), *self.weights(groups, n, k))
        self.set_output(groups, capacity, n)
        self.set_work(sum(self.counts), n, k, groups - self.counts.count(0))

    def bind(self, api: Any, hint_factor: float = 1) -> Callable[[Inputs], Any]:
        expected_m = max(1, int(self.mean * hint_factor))
        call, counts = getattr(api, self.function), self.int32(self.counts)
        return lambda x: call((x[0], x[1]), (x[2], x[3]), self.out, counts, expected_m)

    def expected(self) -> Iterator[Expected]:
        a, a_scales, b, b_scales = self.inputs
        for group, count in enumerate(self.counts):
            if count:
                live = (group, slice(count))
                yield live, product(a[live], a_scales[live], b[group], b_scales[group])


class KGrouped(Workload):
    function = "k_grouped_fp8_gemm_nt_contiguous"
    accumulates = True

    def __init__(self, device: str, groups: int, m: int, n: int, k: int) -> None:
        super().__init__(device)
        self.depths = [blocks(depth) * BLOCK for depth in draw_sizes(k, groups)]
        total = sum(self.depths)
        # The flat values are read as the groups' [rows, depth] matrices, end to end.
        (a, a_scales), (b, b_scales) = self.activations(m, total), self.activations(n, total)
        self.inputs = (a.view(-1), a_scales, b.view(-1), b_scales)
        self.set_output(groups, m, n)
        self.set_work(m, n, total)
        self.output_bytes *= groups

    def bind(self, api: Any) -> Callable[[Inputs], Any]:
        call, depths = getattr(api, self.function), self.int32(self.depths)
        return lambda x: call((x[0], x[1]), (x[2], x[3]), self.out, self.depths, depths, self.out)

    def expected(self) -> Iterator[Expected]:
        bounds = [0, *itertools.accumulate(self.depths)]
        for group, (start, end) in enumerate(zip(bounds, bounds[1:])):
            operands = []
            for values, scales in (self.inputs[:2], self.inputs[2:]):
                rows = len(scales)
                operands.append(values[start * rows : end * rows].view(rows, -1))
                operands.append(scales[:, start // BLOCK : end // BLOCK])
            yield group, product(*operands)


class Indexer(Workload):
    """Logits are checked on a sample of rows, since all heads' scores would not fit in memory."""

    has_row_scales = False

    def set_queries(self, lengths: Sequence[int], keys: int) -> None:
        self.lengths = lengths
        self.queries = self.fp8(len(lengths), HEADS, HEAD_SIZE)
        self.head_weights = self.gaussian(len(lengths), HEADS).float()
        self.flops = 2 * sum(lengths) * HEADS * HEAD_SIZE
        self.input_bytes = self.queries.numel() + keys * (HEAD_SIZE + 4)
        self.output_bytes = 4 * sum(lengths)

    @abstractmethod
    def keys_of(self, row: int) -> tuple[Tensor, Tensor]:
        """Keys and scales, of which the row sees the first `lengths[row]`."""

    def expected(self) -> Iterator[Expected]:
        for row in {(len(self.lengths) - 1) * step // 23 for step in range(24)}:
            seen = slice(self.lengths[row])
            keys, scales = self.keys_of(row)
            scores = (self.queries[row].float() @ keys[seen].float().T).relu()
            yield (row, seen), self.head_weights[row] @ scores * scales[seen]


class IndexerPrefill(Indexer):
    function = "fp8_mqa_logits"

    def __init__(self, device: str, seq: int, kv: int) -> None:
        super().__init__(device)
        self.set_queries(range(kv - seq + 1, kv + 1), kv)
        self.inputs = (self.queries, self.fp8(kv, HEAD_SIZE), self.scales(kv), self.head_weights)

    def bind(self, api: Any) -> Callable[[Inputs], Any]:
        ends = self.int32(list(self.lengths))
        starts = torch.zeros_like(ends)
        call = getattr(api, self.function)
        return lambda x: call(x[0], (x[1], x[2]), x[3], starts, ends, clean_logits=False)

    def keys_of(self, row: int) -> tuple[Tensor, Tensor]:
        return self.inputs[1], self.inputs[2]


class IndexerDecode(Indexer):
    function = "fp8_paged_mqa_logits"

    def __init__(self, device: str, batch: int, next_n: int, kv: int) -> None:
        super().__init__(device)
        self.next_n, totals = next_n, draw_sizes(kv, batch)
        lengths = [total - next_n + step + 1 for total in totals for step in range(next_n)]
        self.set_queries(lengths, sum(totals))

        page_counts = [blocks(total, PAGE) for total in totals]
        pages = sum(page_counts)
        owned = torch.randperm(pages, dtype=torch.int32).split(page_counts)
        self.table = torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True).to(device)
        halves = (self.fp8(pages, PAGE * HEAD_SIZE), self.scales(pages, PAGE))
        self.cache = torch.cat([half.view(torch.uint8) for half in halves], dim=1)
        self.inputs = (
            self.queries.view(batch, next_n, HEADS, HEAD_SIZE),
            self.cache.view(pages, PAGE, 1, HEAD_SIZE + 4),
            self.head_weights,
        )

    def bind(self, api: Any) -> Callable[[Inputs], Any]:
        lengths = self.int32(self.lengths).view(-1, self.next_n)
        metadata = api.get_paged_mqa_logits_metadata(lengths, PAGE, api.get_num_sms())
        call, longest = getattr(api, self.function), self.table.shape[1] * PAGE
        return lambda x: call(*x, lengths, self.table, metadata, longest, clean_logits=False)

    def keys_of(self, row: int) -> tuple[Tensor, Tensor]:
        pages = self.cache[self.table[row // self.next_n].long()]
        keys, scales = pages[:, : PAGE * HEAD_SIZE], pages[:, PAGE * HEAD_SIZE :]
        return (
            keys.reshape(-1, HEAD_SIZE).view(torch.float8_e4m3fn),
            scales.flatten().view(torch.float32),
        )


_KINDS: dict[str, Callable[..., Workload]] = {
    "fp8": Fp8,
    "wgrad": WeightGradient,
    "rows": RowScales,
    "bf16": Bf16,
    "contiguous": Contiguous,
    "masked": Masked,
    "k_grouped": KGrouped,
    "mqa": IndexerPrefill,
    "paged_mqa": IndexerDecode,
}


def build(case: Case, device: str) -> Workload:
    torch.manual_seed(0)
    skew = {"skew": case.skew} if case.skew else {}
    return _KINDS[case.op](device, **case.sizes, **skew)
