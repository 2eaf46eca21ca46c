"""DeepGEMM's helpers that lay out and pack scales."""

import pytest
import torch

from ferrogemm import InvalidArgumentError, deep_gemm
from ferrogemm.deep_gemm.utils import layout
from oracle import assert_same_bits, column_major, packed

pack = layout.get_mn_major_tma_aligned_packed_ue8m0_tensor
pack_k_groups = layout.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
transform = layout.transform_sf_into_required_layout


def powers(*shape):
    return 2.0 ** torch.randint(-126, 128, shape).double().float()


def test_the_names_are_in_all_three_places():
    assert "get_mk_alignment_for_contiguous_layout" in layout.__all__
    for name in layout.__all__:
        assert getattr(layout, name) is getattr(deep_gemm.utils, name) is getattr(deep_gemm, name)
    assert [layout.get_tma_aligned_size(17, size) for size in (1, 2, 4)] == [32, 24, 20]


@pytest.mark.parametrize("shape", [(133, 7), (8, 1), (1, 5), (3, 6, 9)])
def test_columns_are_contiguous_and_padded(shape, device):
    scales = powers(*shape)
    column = deep_gemm.align(shape[-2], 4)
    for sf in (scales.to(device), column_major(scales.to(device))):
        aligned = layout.get_mn_major_tma_aligned_tensor(sf)
        assert layout.get_mn_major_tma_aligned_tensor(aligned) is aligned
        for result, expected in [(aligned, scales), (pack(sf), packed(scales))]:
            assert_same_bits(result, expected)
            assert result.stride() == (column * result.shape[-1], 1, column)[-len(shape) :]


def test_a_scale_that_does_not_fit_becomes_nan(device):
    scales = [0.75, -1.0, torch.inf, torch.nan, 2.0**-128, 2.0**-127, 0.0, 0.5]
    codes = pack(torch.tensor([scales], device=device)).cpu().flatten().contiguous()
    assert codes.view(torch.uint8).tolist() == [255, 255, 255, 255, 255, 0, 0, 126]


def test_gaps_of_a_prefix_sum_layout_become_zeros(device):
    scales = powers(300, 5)
    expected = packed(scales)
    for gap in (slice(3, 128), slice(260, None)):
        scales[gap], expected[gap] = torch.nan, 0
    ends = torch.tensor([3, 128, 260], dtype=torch.int32, device=device)
    assert_same_bits(pack(scales.to(device), ends), expected)


@pytest.mark.parametrize("gran_k", [32, 128])
def test_each_k_group_starts_a_new_row(gran_k, device):
    ks, ends = [640, 0, 100, 1024], [640, 640, 740, 1792]
    groups = [powers(-(-k // gran_k), 10) for k in ks]
    expected = torch.cat([packed(group.T).T for group in groups if len(group)])
    sf = torch.cat(groups).to(device)
    sizes, ends = (torch.tensor(x, dtype=torch.int32, device=device) for x in (ks, ends))
    assert_same_bits(pack_k_groups(sf, sizes, ks, gran_k), expected)
    roomy = pack_k_groups(sf, ends, None, gran_k, 128, use_psum_layout=True)
    assert_same_bits(roomy[: len(expected)], expected)
    assert not roomy[len(expected) :].any()


@pytest.mark.parametrize("capability", [8, 9], indirect=True)
def test_transform_changes_no_value_and_leaves_weight_scales_alone(device, capability):
    weights, tokens = torch.rand(2, 3, 4, device=device), torch.rand(5, 4, device=device)
    assert transform(weights, 300, 512, (1, 128, 128), 2) is weights
    assert transform(weights, 300, 512, (128, 128), num_groups=2) is weights
    for result in (
        transform(tokens, 5, 512, (1, 128, 128), None, True),
        transform(tokens, 5, 512, (1, 128)),
    ):
        assert_same_bits(result, tokens)
        assert result.stride() == (1, 8)


on_blackwell = pytest.mark.parametrize("capability", [10, 12], indirect=True)


@on_blackwell
@pytest.mark.parametrize(
    ("groups", "recipe", "is_sfa", "block"),
    [
        (2, (1, 128, 128), False, (128, 128)),
        (None, (1, 128, 128), True, (1, 128)),
        (1, (1, 32, 32), False, (32, 32)),
        (3, (1, 32), None, (1, 32)),
        (None, (128, 32), None, (128, 32)),
    ],
)
def test_transform_packs_a_scale_for_each_row(device, capability, groups, recipe, is_sfa, block):
    mn, k = 301, 640
    scales = powers(*[groups] * bool(groups), -(-mn // block[0]), k // block[1])
    result = transform(scales.to(device), mn, k, recipe, groups, is_sfa)
    assert_same_bits(result, packed(scales.repeat_interleave(block[0], -2)[..., :mn, :]))
    assert result.stride()[-2:] == (1, 304)
    assert_same_bits(transform(scales.to(device), mn, k, recipe, groups, is_sfa, True), scales)
    assert transform(result, mn, k, (1, block[1]), groups) is result
    assert transform(result, mn, k, recipe, groups, is_sfa) is result


@on_blackwell
def test_transform_keeps_scales_that_packing_would_lose(device, capability):
    scales = torch.tensor([[0.5, 2.0], [4.0, 0.75]], device=device)
    with pytest.warns(RuntimeWarning, match="^sf: not all scales are powers of two"):
        assert transform(scales, 200, 256, (128, 128)) is scales
    # The second row lies in a gap, where anything may stand.
    ends = torch.tensor([1], dtype=torch.int32, device=device)
    assert transform(scales, 2, 256, (1, 128), psum_layout=ends).tolist() == [[0x807E], [0]]


@pytest.mark.skipif(not hasattr(torch.compiler, "substitute_in_graph"), reason="needs torch 2.5")
def test_a_compiled_transform_marks_what_it_cannot_pack(device, monkeypatch):
    # The compiler would reach for a GPU that torch only reports.
    monkeypatch.setattr(layout, "arch_major", lambda _: 10)
    torch.compiler.reset()
    compiled = torch.compile(transform, backend="aot_eager", fullgraph=True)
    scales = torch.tensor([[0.5, 0.75]], device=device)
    assert compiled(scales, 2, 256, (128, 128)).tolist() == [[0xFF7E]] * 2


@pytest.mark.gpu
@on_blackwell
def test_packing_can_be_captured(capability):
    scales, graph = torch.ones(1, 4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = transform(scales, 1, 512, (1, 128)), deep_gemm.pack_ue8m0_to_int(scales)
    scales.fill_(0.5)
    graph.replay()
    assert [result.item() for result in results] == [0x7E7E7E7E] * 2


def test_mistakes_name_the_argument(device):
    sf, sizes = torch.ones(4, 4, device=device), torch.ones(2, dtype=torch.int32, device=device)
    for name, call in [
        ("sf", lambda: pack(sf.double())),
        ("sf", lambda: layout.get_mn_major_tma_aligned_tensor(sf[0])),
        ("sf", lambda: transform(sf, 5, 512, (1, 128))),
        ("recipe", lambda: transform(sf, 4, 512, (128,))),
        ("psum_layout", lambda: pack(sf, sizes.float())),
        ("grouped_layout", lambda: pack_k_groups(sf, [256, 256], None)),
        ("ks_cpu", lambda: pack_k_groups(sf, sizes, [128, 128])),
        ("gran_k", lambda: pack_k_groups(sf, sizes, [256, 256], 0)),
        ("element_size", lambda: layout.get_tma_aligned_size(4, 3)),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"^{name}: expected"):
            call()
    with pytest.raises(NotImplementedError, match=r"^recipe: no kernel"):
        transform(sf, 4, 256, (1, 64))


@on_blackwell
def test_k_groups_refuse_scales_that_were_packed_as_one(device, capability):
    values, ks = torch.ones(8 * 256, device=device).to(torch.float8_e4m3fn), [128, 128]
    pair = values, transform(torch.ones(8, 2, device=device), 8, 256, (1, 128))
    d, sizes = torch.zeros(2, 8, 8, device=device), torch.tensor(ks, device=device)
    product = deep_gemm.k_grouped_fp8_gemm_nt_contiguous
    for recipe in ((1, 1, 128), [1, 128, 128]):
        with pytest.raises(InvalidArgumentError, match=r"^a's scales: expected 2 words"):
            product(pair, pair, d, ks, sizes, d, recipe)
    pair = values, pair[1].repeat(1, 2)
    product(pair, pair, d, [1024, 1024], sizes)
    assert (d == 128).all()
