"""`ferrogemm.sample` against torch and transformers."""

import pytest
import torch

import ferrogemm as fg


def new_state(rows, device):
    return torch.tensor([[seed, 0] for seed in range(rows)], device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_greedy_is_argmax(device, dtype):
    logits = torch.randn(3, 4, 5000, dtype=dtype, device=device)[:, -1]
    expected, state = logits.argmax(-1), new_state(3, device)
    for found in (
        fg.sample(logits),
        fg.sample(logits, temperature=0, top_k=5),
        fg.sample(logits, state, temperature=torch.zeros(3, device=device)),
        fg.sample(logits.exp().float(), state, top_k=1, probabilities=True),
    ):
        assert found.dtype == torch.int64
        assert torch.equal(logits.gather(1, found[:, None]), logits.amax(-1, keepdim=True))
    out = torch.empty(3, dtype=torch.int32, device=device)
    assert fg.sample(logits, out=out) is out
    assert out.tolist() == expected.tolist()
    assert state.tolist() == [[0, 2], [1, 2], [2, 2]]


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(12, 0.8, 0.0), (-1, 0.6, 0.0), (300, 0.7, 0.2), (9, 0.99, 0.3)]
)
def test_the_tokens_drawn_are_those_that_transformers_keeps(device, top_k, top_p, min_p):
    transformers = pytest.importorskip("transformers")
    logits = kept = 2 * torch.randn(1, 400, generator=torch.Generator().manual_seed(3))
    for warper in (
        transformers.TemperatureLogitsWarper(0.9),
        transformers.TopKLogitsWarper(top_k if top_k > 0 else 400),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        kept = warper(None, kept)
    options = {"temperature": 0.9, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    tokens = fg.sample(logits.to(device).expand(1000, -1), new_state(1000, device), **options)
    assert tokens.unique().tolist() == kept[0].isfinite().nonzero().flatten().tolist()


@pytest.mark.gpu
def test_a_replay_draws_what_the_cpu_draws_next():
    logits, state = torch.randn(4, 128256, dtype=torch.bfloat16), new_state(4, "cpu")
    on_gpu = logits.cuda(), state.cuda()
    fg.sample(on_gpu[0], on_gpu[1].clone(), top_p=0.9)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = fg.sample(*on_gpu, top_p=0.9)
    seen = set()
    for _ in range(3):
        graph.replay()
        assert tokens.tolist() == fg.sample(logits, state, top_p=0.9).tolist()
        seen.add(tuple(tokens.tolist()))
    assert len(seen) == 3


def test_errors_name_the_argument():
    logits, state = torch.ones(2, 4), new_state(2, "cpu")
    for name, call in [
        ("scores", lambda: fg.sample(logits[0])),
        ("state", lambda: fg.sample(logits, top_k=2)),
        ("state", lambda: fg.sample(logits, temperature=0.5)),
        ("state", lambda: fg.sample(logits, state[0])),
        ("top_k", lambda: fg.sample(logits, state, top_k=0.5)),
        ("top_p", lambda: fg.sample(logits, state, top_p=torch.ones(3))),
        ("min_p", lambda: fg.sample(logits, state, min_p="0.1")),
        ("out", lambda: fg.sample(logits, state, out=torch.ones(2))),
    ]:
        with pytest.raises((fg.InvalidArgumentError, fg.ArgumentTypeError), match=rf"\b{name}\b"):
            call()
    assert not state[:, 1].any()
