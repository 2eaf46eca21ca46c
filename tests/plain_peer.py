"""DeepGEMM's calls from their definitions, as a peer for the race's dry run.

`PLAIN_PEER_FAULT` makes `bf16_gemm_nt` misbehave the way a bad kernel would.
"""

import os
import threading

import torch

from oracle import E4M3, exact, product


def set_pdl(enabled):
    pass


def get_num_sms():
    return 1


def bf16_gemm_nt(a, b, d):
    fault = os.environ.get("PLAIN_PEER_FAULT")
    if fault == "crash":
        os._exit(7)
    if fault == "hang":
        threading.Event().wait()
    d.copy_(product(a, b))
    if fault == "wrong":
        d[-1, -8:] = 0


def fp8_gemm_nt(a, b, d, c=None, recipe=None):
    d.copy_(product(a, b) + (0 if c is None else c))


def m_grouped_fp8_gemm_nt_contiguous(a, b, d, labels):
    for group, weights in enumerate(exact(b)):
        d[labels == group] = (exact(a)[labels == group] @ weights.T).to(d.dtype)


def fp8_m_grouped_gemm_nt_masked(a, b, d, counts, expected_m):
    for group, (result, count) in enumerate(zip(product(a, b), counts)):
        d[group, :count] = result[:count]


def k_grouped_fp8_gemm_nt_contiguous(a, b, d, ks, ks_tensor, c):
    def groups(values, scales):
        values = values.split([k * len(scales) for k in ks])
        scales = scales.split([k // 128 for k in ks], dim=1)
        return [(part.view(len(columns), -1), columns) for part, columns in zip(values, scales)]

    d.copy_(c + torch.stack(list(map(product, groups(*a), groups(*b)))))


def _logits(q, keys, scales, weights, starts, ends):
    scores = torch.einsum("shd,nd->shn", exact(q), exact(keys)).relu()
    logits = torch.einsum("shn,sh,n->sn", scores, exact(weights), exact(scales))
    columns = torch.arange(len(keys))
    return logits.where((starts[:, None] <= columns) & (columns < ends[:, None]), torch.nan).float()


def fp8_mqa_logits(q, kv, weights, starts, ends, clean_logits):
    return _logits(q, *kv, weights, starts, ends)


def get_paged_mqa_logits_metadata(lengths, page, sms):
    return torch.zeros(sms + 1, 2, dtype=torch.int32)


def fp8_paged_mqa_logits(q, cache, weights, lengths, table, metadata, longest, clean_logits):
    page, size = cache.shape[1], q.shape[-1]
    rows = []
    for queries, head_weights, ends, pages in zip(q, weights.chunk(len(q)), lengths, table):
        keys, scales = cache[pages.long()].flatten(1).split([page * size, page * 4], dim=1)
        keys, scales = keys.reshape(-1, size).view(E4M3), scales.flatten().view(torch.float32)
        rows.append(_logits(queries, keys, scales, head_weights, 0 * ends, ends)[:, :longest])
    return torch.cat(rows)
