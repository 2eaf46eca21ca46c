"""Products whose K comes in groups, through the native call and DeepGEMM's names."""

import pickle

import pytest
import torch
from torch.nn.functional import pad

import ferrogemm
from ferrogemm import deep_gemm
from oracle import (
    E4M3,
    assert_rounds_to,
    column_major,
    each,
    exact,
    integers,
    operands,
    product,
    transposed,
)

M, N = 80, 144


class Groups:
    """Each group's `a` as [M, K_g] and `b` as [N, K_g], and the ways to store them together."""

    def __init__(self, kind, sizes, device):
        self.device = device
        self.parts = [operands(kind, M, N, size, "cpu") for size in sizes]
        self.products = torch.stack([product(a, b) for a, b in self.parts])

    def joined(self, side, alignment=1, packed=False):
        """[rows, K] or a vector, with NaN in the padding. Scales are [rows, blocks]."""
        parts = [part[side] for part in self.parts]
        is_scaled = isinstance(parts[0], tuple)
        values = [part[0] if is_scaled else part for part in parts]
        padded = [pad(x.float(), (0, -x.shape[1] % alignment), value=torch.nan) for x in values]
        whole = torch.cat([x.flatten() for x in padded]) if packed else torch.cat(padded, 1)
        whole = whole.to(values[0].dtype).to(self.device)
        if not is_scaled:
            return whole
        return whole, torch.cat([part[1] for part in parts], 1).to(self.device)

    def tn(self, alignment=1):
        """Row-major [K, M] and [K, N]."""
        return [transposed(each(self.joined(side, alignment), column_major)) for side in (0, 1)]

    def int32(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@pytest.mark.parametrize("kind", ["wgrad", "fp8", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("name", "entries", "alignment"),
    [
        ("sizes", [130, 0, 7, 256], None),
        ("sizes", [130, -4, 7, 256], 32),
        ("offsets", [0, 130, 130, 137, 99999], None),
        ("ends", [130, 192, 199, 512], 64),
    ],
)
def test_every_description(device, kind, name, entries, alignment):
    groups = Groups(kind, [130, 0, 7, 256], device)
    a, b = groups.tn(alignment or 1)
    described = {name: groups.int32(entries), "alignment": alignment}
    result = ferrogemm.k_grouped_gemm(transposed(a), b, **described)
    assert result.dtype == torch.float32
    assert_rounds_to(result, groups.products)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_operands_accumulate(device, dtype):
    groups = Groups("wgrad", [128, 0, 23, 160], device)
    a, (b, b_scales) = groups.joined(0, packed=True), groups.joined(1, packed=True)
    out = integers(4, M, N, dtype=dtype, device=device)
    expected = groups.products + out.cpu()
    sizes = groups.int32([128, 0, 23, 160])
    assert ferrogemm.k_grouped_gemm(a, (b, b_scales.T), sizes=sizes, out=out, c=out) is out
    assert_rounds_to(out, expected)


@pytest.mark.parametrize("sizes", [[128, 0, 384], [100, 0, 29]])
@pytest.mark.parametrize("name", ["fp8_gemm_nt", "fp8_gemm_tn", "bf16_gemm_tn"])
def test_deep_gemm_calls(device, name, sizes):
    groups = Groups("bf16" if "bf16" in name else "wgrad", sizes, device)
    call = getattr(deep_gemm, f"k_grouped_{name}_contiguous")
    packed = name.endswith("nt")
    a, b = [groups.joined(side, packed=True) for side in (0, 1)] if packed else groups.tn()
    c = integers(3, M, N, dtype=torch.float32, device=device)
    dummy, layout = [sum(sizes), 0, 0], groups.int32(sizes)
    for arguments, keywords in [
        ((sizes, layout, c), {}),
        ((), {"ks": dummy, "ks_tensor": layout, "c": c, "compiled_dims": "mn"}),
        ((), {"ks_cpu": None, "grouped_layout": layout, "c": c}),
    ]:
        d = torch.empty_like(c)
        assert call(a, b, d, *arguments, **keywords) is None
        assert_rounds_to(d, groups.products + c.cpu())
    call(a, b, d, sizes, layout)
    assert_rounds_to(d, groups.products)
    assert pickle.loads(pickle.dumps(call)) is call


@pytest.mark.parametrize(("name", "kind"), [("fp8", "wgrad"), ("bf16", "bf16")])
def test_deep_gemm_prefix_sums(device, name, kind):
    groups = Groups(kind, [130, 0, 7], device)
    d = torch.zeros(3, M, N, device=device)
    call = getattr(deep_gemm, f"k_grouped_{name}_gemm_tn_contiguous")
    call(*groups.tn(128), d, None, groups.int32([130, 256, 263]), d, use_psum_layout=True)
    assert_rounds_to(d, groups.products)


def test_mxfp8_as_quantize_gives_it(device):
    dy, x = integers(224, M, device=device), integers(224, N, device=device)
    a, b = ferrogemm.quantize(dy.T, "mxfp8"), ferrogemm.quantize(x.T, "mxfp8_e5m2")
    offsets = torch.tensor([0, 160, 160, 224], dtype=torch.int32, device=device)
    parts = zip(exact(dy).split([160, 0, 64]), exact(x).split([160, 0, 64]))
    expected = torch.stack([left.T @ right for left, right in parts])
    assert_rounds_to(ferrogemm.k_grouped_gemm(a, b.T, offsets=offsets), expected)


@pytest.mark.parametrize("packs_scales", [False, True])
@pytest.mark.parametrize("has_ends", [False, True])
@pytest.mark.parametrize("gran_k", [32, 128])
def test_deep_gemm_recipes_of_blackwell(device, gran_k, has_ends, packs_scales):
    sizes = [130, 0, 7] if has_ends else [160, 0, 32]
    layout = torch.tensor([130, 256, 263] if has_ends else sizes, dtype=torch.int32, device=device)

    def operand(cols):
        groups = [integers(size, cols, dtype=E4M3).float() for size in sizes]
        scales = [2.0 ** torch.randint(-2, 2, (-(-size // gran_k), cols)) for size in sizes]
        numbers = [x * s.repeat_interleave(gran_k, 0)[: len(x)] for x, s in zip(groups, scales)]
        if has_ends:
            groups = [pad(x, (0, 0, 0, -len(x) % 128), value=torch.nan) for x in groups]
        scales = torch.cat(scales).to(device)
        if packs_scales:
            pack = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
            scales = pack(scales, layout, None if has_ends else sizes, gran_k, 128, has_ends)
        return (torch.cat(groups).to(E4M3).to(device), scales), numbers

    (a, a_numbers), (b, b_numbers) = operand(M), operand(N)
    d = torch.zeros(3, M, N, device=device)
    deep_gemm.k_grouped_fp8_gemm_tn_contiguous(
        a, b, d, None, layout, d, (1, 1, gran_k), use_psum_layout=has_ends
    )
    assert_rounds_to(
        d, torch.stack([x.double().T @ y.double() for x, y in zip(a_numbers, b_numbers)])
    )


def test_errors_name_the_argument(device):
    groups = Groups("wgrad", [256, 256], device)
    a, b = groups.joined(0), transposed(groups.joined(1))
    flat, sizes = groups.joined(0, packed=True), groups.int32([256, 256])
    out = torch.zeros(2, M, N, device=device)
    for name, changes in [
        ("sizes", {"sizes": None}),
        ("sizes", {"ends": sizes}),
        ("sizes", {"sizes": sizes[:1]}),
        ("sizes", {"sizes": sizes.float()}),
        ("offsets", {"sizes": None, "offsets": sizes}),
        ("alignment", {"alignment": 0}),
        ("a", {"a": (flat[0][1:], flat[1])}),
        ("a's scales", {"a": (a[0], a[1][:, :3])}),
        ("b", {"b": (b[0][1:], b[1])}),
        ("b", {"b": (b[0][1:], b[1]), "out": None}),
        ("b's scales", {"b": (b[0], b[1][:, 1:])}),
        ("c", {"c": out[0]}),
        ("out", {"out": out.mT}),
        ("out", {"a": flat, "out": None}),
    ]:
        with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{name}:"):
            ferrogemm.k_grouped_gemm(**{"a": a, "b": b, "sizes": sizes, "out": out, **changes})
    call = deep_gemm.k_grouped_fp8_gemm_tn_contiguous
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^grouped_layout:"):
        call(*groups.tn(), out, [512], sizes[:1])
    with pytest.raises(NotImplementedError, match="recipe"):
        call(*groups.tn(), out, [256, 256], sizes, recipe=(1, 1, 64))
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^a's scales:"):
        call(*groups.tn(), out, [256, 256], sizes, recipe=(1, 1, 32))
    assert not out.any()
