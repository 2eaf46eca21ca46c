"""One small call of every operation, for a number of rows that the test chooses.

Each entry gives a function and its tensors. The function returns all that it wrote.
"""

import torch

import ferrogemm as fg
from ferrogemm import deep_gemm as dg
from oracle import BLOCK, E4M3, TOKEN, each, integers, operands, scaled_integers, transposed

N, K, GROUPS = 144, 256, 3
HEADS, HEAD_SIZE, PAGE = 16, 128, 64
LIMITED = fg.Settings(sm_limit=7, batch_invariant=True)


def _stack(rows, block, device, k=K):
    parts = [scaled_integers(rows, k, block, "cpu") for _ in range(GROUPS)]
    values = torch.stack([part[0].view(torch.uint8) for part in parts]).view(E4M3)
    return values.to(device), torch.stack([part[1] for part in parts]).to(device)


def _ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def _floats(*shape, device):
    return integers(*shape, dtype=torch.float32, device=device)


def paged_cache(pages, device):
    """The cache, and its keys [pages, PAGE, D] times their scales."""
    keys = integers(pages, PAGE, HEAD_SIZE, dtype=E4M3)
    scales = 2.0 ** torch.randint(-2, 3, (pages, PAGE))
    cache = torch.cat([keys.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1)
    scaled = keys.float().double() * scales[..., None]
    return cache.view(pages, PAGE, 1, HEAD_SIZE + 4).to(device), scaled


def _ranged(m, device):
    q = integers(m, HEADS, HEAD_SIZE, dtype=E4M3, device=device)
    values = integers(3 * m, HEAD_SIZE, dtype=E4M3, device=device)
    bounds = _ints([1] * m, device), _ints(range(m + 1, 2 * m + 1), device)
    return q, _floats(m, HEADS, device=device), values, _floats(3 * m, device=device), *bounds


def _table(m, device):
    return _ints([[2, 0]] * m, device), _ints(range(60, 60 + m), device)


def _paged(m, device):
    q = integers(m, 2, HEADS, HEAD_SIZE, dtype=E4M3, device=device)
    table, lengths = _table(m, device)
    return q, _floats(2 * m, HEADS, device=device), paged_cache(3, device)[0], table, lengths


def _writing(call, *options, **keywords):
    """For a call whose third argument is its output."""

    def run(a, b, d, *tensors):
        call(a, b, d, *tensors, *options, **keywords)
        return d

    return run


def _norms(x, weight):
    out, total = fg.rms_norm(x, weight, 1e-6, residual=x, offset=1.0)
    fg.rms_norm(out, weight, 1e-6, residual=total, out=(out, total))
    return fg.rms_norm(x, weight, 1e-5), out, total


def _quantized_mlp(x, weight, gate_up):
    *rows, total = fg.rms_norm(x, weight, 1e-6, residual=x, format="token")
    gate, up = fg.linear(rows, gate_up).chunk(2, -1)
    return total, fg.activate(gate, up), *fg.activate(gate, up, "geglu", clamp=3.0, format="mxfp8")


def _ropes(qkv, table, positions, weight, cache):
    query, key, value = qkv.split([4, 2, 2], 1)
    turned = fg.rope(query, key, table, positions, key_weight=weight, eps=1e-6)
    fg.append_kv(turned[1], value, (cache[0], cache[1]), positions, cache_scale=(0.5, 2.0))
    out = fg.rope_append_kv(query, key, value, table, positions, (cache[2], cache[3]), positions)
    fg.rope(query, key, table, positions, interleaved=True, out=(query, key))
    return *turned, out, qkv, cache


def _delta_net(rows, gates, states, offsets, slots):
    tensors, (g, beta) = rows.split([1, 1, 2], 1), gates.sigmoid()
    options = {"g": -g, "beta": beta, "normalize": True, "offsets": offsets, "slots": slots}
    read = fg.gated_delta_net(*tensors, None, initial_states=states, **options)
    return read, fg.gated_delta_net(*tensors, states, **options), states


def _route_and_run(x, logits, gate_up, down):
    routing = fg.route(logits, 2, "sigmoid", scale=2.5)
    return fg.moe(x, *routing, gate_up, down, clamp=7.0), *routing


def _sample(logits, state, top_k):
    return fg.sample(logits), fg.sample(logits, state, top_k=top_k, top_p=0.9), state


def _moe_variants(x, logits, gate_up, down, bias):
    return fg.moe(
        x,
        *fg.route(logits, 2),
        fg.quantize(gate_up, "mxfp4"),
        down,
        activation="situ",
        situ_betas=(2.0, 9.0),
        interleaved=True,
        down_bias=bias,
        shared_gate_up=gate_up[0],
        shared_down=down[0],
    )


def _ragged_attention(x, offsets):
    options = {"query_offsets": offsets, "key_offsets": offsets, "return_lse": True}
    out, lse = fg.attention(x, x, x, **options)
    return out, lse, *fg.attention(out, x, x, **options, out=(out.clone(), lse.clone()))


def _paged_attention(query, cache, block_table, lengths, sinks):
    arguments = query, *cache.unbind(1), fg.PageTable(block_table, lengths)
    out, lse = fg.paged_attention(*arguments, sinks=sinks, value_scale=0.5, return_lse=True)
    return lse, fg.paged_attention(*arguments, out=out.clone()), out


def _mla_attention(query, cache, query_offsets, *csr):
    table = fg.PageTable.csr(*csr)
    return fg.mla_attention(query, cache, table, scale=0.01, query_offsets=query_offsets)


def _sparse_attention(query, rope, cache, indices, counts):
    options = {"query_rope": rope, "counts": counts, "return_lse": True}
    return fg.sparse_attention(query, cache, indices, scale=0.01, **options)


def _logits_by_page_table(q, weights, cache, *table):
    return fg.indexer_logits(q, weights, fg.PagedKeys(cache, fg.PageTable(*table)))


def _cast_into(x, values, scales):
    quantized = fg.quantize(x, "token", power_of_two=True, out=(values, scales))
    return *quantized, fg.dequantize(quantized, out_dtype=torch.float32)


def _other_formats(x, w):
    mx, nv = fg.quantize(w, "mxfp4"), fg.quantize(w, "nvfp4")
    product = fg.gemm(fg.quantize(x, "mxfp8", scale_rule="ceil"), mx.T)
    return product, fg.gemm(x, nv.T), fg.dequantize(mx.T), fg.dequantize(nv)


def _int4(x, w):
    plain, zeroed = fg.quantize(w, "int4"), fg.quantize(w, "int4_g32_zp")
    return fg.gemm(x, plain.T), fg.gemm(x, zeroed.T), fg.dequantize(zeroed.T), *zeroed[:3]


def _accumulate(a, b, d):
    dg.fp8_gemm_nt(a, b, d, d, (1, 1, 128), "nk", alpha=0.5)
    return d


def _einsums(a, b, d, a8, b8, d8):
    dg.einsum("bhr,hdr->bhd", a, b, d)
    dg.fp8_einsum("bhr,hdr->bhd", a8, b8, d8, use_128x4_sfd_layout=False)
    return d, d8


def _prenorm(a, b, d, sqr_sum):
    dg.tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits=2)
    return d, sqr_sum


def _dual_prenorm(a, b, d, d2, sqr_sum):
    dg.tf32_hc_prenorm_gemm_dual(a, b, -b, d, d2, sqr_sum)
    return d, d2, sqr_sum


def _quantized_einsum(a, b, values, words):
    dg.fp8_einsum("bhr,hdr->bhd", a, b, (values, words))
    return values, words


def _scheduled_logits(q, weights, values, scales, starts, ends):
    meta = dg.get_mqa_logits_metadata(starts, ends, values.shape[0], HEADS)
    return dg.fp8_fp4_mqa_logits(q, (values, scales), weights.bfloat16(), starts, ends, 0, meta)


def _k_grouped(a, b, d, sizes):
    dg.k_grouped_bf16_gemm_tn_contiguous(a, b, d, None, sizes, d)
    return d


def _k_grouped_packed(a, b, d, sizes):
    dg.k_grouped_fp8_gemm_nt_contiguous(a, b, d, [128, 0, 128], sizes, d)
    return d


def _paged_logits(q, weights, cache, table, lengths):
    meta = dg.get_paged_mqa_logits_metadata(lengths, PAGE, dg.get_num_sms())
    return dg.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, table, meta, 100, True)


def _helpers(x, sizes):
    values, scales = dg.per_token_cast_to_fp8(x, use_ue8m0=True)
    channel_scales = dg.per_channel_cast_to_fp8(x.T, True)[1]
    return (
        values,
        *dg.per_block_cast_to_fp8(x, False),
        *dg.per_custom_dims_cast_to_fp8(x, (0,), False),
        dg.pack_ue8m0_to_int(dg.ceil_to_ue8m0(x[:, :8])),
        dg.transform_sf_into_required_layout(scales, x.shape[0], K, (1, 128)),
        dg.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales),
        dg.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(channel_scales, sizes, None),
    )


def calls(m, device):
    def bf16(*shape):
        return integers(*shape, device=device)

    def floats(*shape):
        return _floats(*shape, device=device)

    (a, b), (a16, b16) = (operands(kind, m, N, K, device) for kind in ("fp8", "bf16"))
    experts, tokens = _stack(N, BLOCK, device), _stack(m, TOKEN, device)
    labels, sizes = _ints([0] * 3 + [2] * (m - 3), device), _ints([128, 0, 128], device)
    wgrad = operands("wgrad", m, N, K, device)
    return {
        "gemm": (
            lambda a, b, bias: fg.gemm(a, fg.Quantized(*b).T, bias=bias, alpha=0.5),
            (a, b, floats(N)),
        ),
        "linear layer": (lambda x, w: fg.gemm(fg.quantize(x), w.T), (a16, fg.Quantized(*b))),
        "linear": (lambda x, w, bias: fg.linear(x, w, bias), (a16, b, floats(N))),
        "gemm into c": (
            lambda a, b, c: fg.gemm(a, b.T, c=c, out=c, settings=LIMITED),
            (a16, b16, floats(m, N)),
        ),
        "gemm into a view": (
            lambda a, b, wide: (fg.gemm(a, b.T, out=wide[:, 8:-8]), wide),
            (a16, b16, bf16(m, N + 16)),
        ),
        "grouped_gemm": (
            lambda a, b, labels: fg.grouped_gemm(a, b, labels=labels, expected_rows=a[0].shape[0]),
            (a, transposed(experts), labels),
        ),
        "k_grouped_gemm": (
            lambda a, b, offsets: fg.k_grouped_gemm(a, b.T, offsets=offsets),
            (a16, b16, _ints([0, 64, K], device)),
        ),
        "einsum": (
            lambda a, b: fg.einsum("hbr,hdr -> bhd", a, b, out_dtype=torch.float32),
            (tokens, experts),
        ),
        "quantize": (
            lambda x: [fg.quantize(x, block) for block in ("token", "channel", "block", "row")],
            (a16,),
        ),
        "quantize into a pair": (_cast_into, (a16, *each(a, torch.clone))),
        "other formats": (_other_formats, (a16, b16)),
        "int4": (_int4, (a16, b16)),
        "rms_norm": (_norms, (a16, floats(K))),
        "quantized mlp": (_quantized_mlp, (a16, floats(K), fg.quantize(bf16(256, K), "block"))),
        "rope and appends": (
            _ropes,
            (
                bf16(m, 8, 64),
                floats(m, 32),
                _ints(range(m), device),
                floats(64),
                bf16(4, 3, 4, 2, 64),
            ),
        ),
        "embedding": (lambda tokens, table: fg.embedding(tokens, table), (labels, b16)),
        "gated_delta_net": (
            _delta_net,
            (
                bf16(m, 4, 64),
                floats(2, m, 2),
                floats(3, 2, 64, 64),
                *(_ints(values, device) for values in ([0, 2, m], [2, 0])),
            ),
        ),
        "route and moe": (
            _route_and_run,
            (a16, floats(m, GROUPS), _stack(256, BLOCK, device), _stack(K, BLOCK, device, 128)),
        ),
        "sample": (
            _sample,
            (a16, _ints([[7, 0]] * m, device).long(), _ints(range(m), device)),
        ),
        "moe variants": (
            _moe_variants,
            (
                a16,
                floats(m, GROUPS),
                *(integers(GROUPS, *shape, device=device) for shape in ((64, K), (K, 32), (K,))),
            ),
        ),
        "indexer_logits": (
            lambda q, weights, *keys: fg.indexer_logits(q, weights, fg.RangedKeys(*keys)),
            _ranged(m, device),
        ),
        "indexer_topk": (
            lambda q, weights, *keys: fg.indexer_topk(q, weights, fg.PagedKeys(*keys), 8),
            _paged(m, device),
        ),
        "indexer by page table": (_logits_by_page_table, _paged(m, device)),
        "attention": (
            lambda q, k, v: fg.attention(q, k, v, None, 0.0, True, scale=0.25, enable_gqa=True),
            (bf16(2, 4, m, 64), bf16(2, 2, 150, 64), bf16(2, 2, 150, 64)),
        ),
        "ragged attention": (_ragged_attention, (bf16(m, 2, 128), _ints([0, 3, m], device))),
        "paged_attention": (
            _paged_attention,
            (bf16(m, 4, 128), bf16(3, 2, PAGE, 2, 128), *_table(m, device), floats(4)),
        ),
        "mla_attention": (
            _mla_attention,
            (
                *(bf16(m, 8, 576), bf16(5, 16, 576), _ints([0, 1, m], device)),
                *(_ints(part, device) for part in ([0, 1, 4], [2, 0, 4, 1], [9, 12])),
            ),
        ),
        "sparse_attention": (
            _sparse_attention,
            (
                *(bf16(m, 8, 512), bf16(m, 8, 64), bf16(5, 16, 576)),
                *(_ints([[7, -1, 70, 3, 18, 9]] * m, device), _ints(range(m), device)),
            ),
        ),
        "dg fp8": (_accumulate, (*wgrad, floats(m, N))),
        "dg bf16": (_writing(dg.bf16_gemm_nn), (a16, torch.nn.Parameter(b16.T), bf16(m, N))),
        "dg cublaslt": (_writing(dg.cublaslt_gemm_nt), (a[0], b[0], bf16(m, N))),
        "dg skip_head_mid": (
            _writing(dg.fp8_gemm_nt_skip_head_mid, (128, 8, 16)),
            (a, b, bf16(m, N + 8)),
        ),
        "dg contiguous": (
            _writing(dg.m_grouped_fp8_gemm_nt_contiguous),
            (a, experts, bf16(m, N), labels),
        ),
        "dg masked": (
            _writing(dg.m_grouped_fp8_gemm_nt_masked, expected_m=4),
            (tokens, experts, bf16(GROUPS, m, N), _ints([3, 0, m], device)),
        ),
        "dg k_grouped": (_k_grouped, (bf16(K, m), bf16(K, N), floats(GROUPS, m, N), sizes)),
        "dg k_grouped packed": (_k_grouped_packed, (*wgrad, floats(GROUPS, m, N), sizes)),
        "dg einsum": (
            _einsums,
            (
                *(bf16(m, GROUPS, K), bf16(GROUPS, N, K), bf16(m, GROUPS, N)),
                *(each(tokens, lambda part: part.transpose(0, 1)), experts, bf16(m, GROUPS, N)),
            ),
        ),
        "dg prenorm": (_prenorm, (a16, floats(24, K), floats(2, m, 24), floats(2, m))),
        "dg dual prenorm": (
            _dual_prenorm,
            (a16, floats(24, K), floats(m, 24), floats(m, 24), floats(m)),
        ),
        "dg quantized einsum": (
            _quantized_einsum,
            (
                each(tokens, lambda part: part.transpose(0, 1)),
                _stack(128, BLOCK, device),
                integers(m, GROUPS, 128, dtype=E4M3, device=device),
                _ints([[0] * GROUPS] * m, device),
            ),
        ),
        "dg scheduled logits": (_scheduled_logits, _ranged(m, device)),
        "dg logits": (
            lambda q, weights, *keys: dg.fp8_mqa_logits(q, keys[:2], weights, *keys[2:], True, 0),
            _ranged(m, device),
        ),
        "dg paged logits": (_paged_logits, _paged(m, device)),
        "dg helpers": (_helpers, (a16, sizes)),
    }
