"""`ferrogemm.route`."""

import pytest
import torch

import ferrogemm
from oracle import exact


def best(scores, count):
    return scores.sort(descending=True, stable=True).indices[:, :count]


@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax_routing(device, renormalize):
    logits = torch.randn(300, 128).bfloat16()
    ids, weights = ferrogemm.route(logits.to(device), 8, renormalize=renormalize)
    assert (ids.dtype, ids.tolist()) == (torch.int32, best(logits, 8).tolist())
    scores = exact(logits).softmax(dim=1).gather(1, best(logits, 8))
    total = scores.sum(dim=1, keepdim=True) if renormalize else 1
    torch.testing.assert_close(weights.cpu(), (scores / total).float())


def test_deepseek_routing(device):
    logits, bias = torch.randn(300, 256), 0.1 * torch.randn(256)
    routing = ferrogemm.route(
        logits.to(device), 8, "sigmoid", bias=bias.to(device), groups=8, kept_groups=4, scale=2.5
    )
    scores = exact(logits).sigmoid()
    by_group = (scores + bias).view(300, 8, 32)
    is_kept = torch.zeros(300, 8, dtype=torch.bool)
    is_kept.scatter_(1, best(by_group.topk(2).values.sum(dim=2), 4), True)
    ids = best(by_group.where(is_kept[..., None], -torch.inf).flatten(1), 8)
    assert routing.ids.tolist() == ids.tolist()
    chosen = scores.gather(1, ids)
    weights = 2.5 * chosen / chosen.sum(dim=1, keepdim=True)
    torch.testing.assert_close(routing.weights.cpu(), weights.float())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("logits", {"logits": torch.zeros(64)}),
        ("top_k", {"top_k": 2**40}),
        ("top_k", {"top_k": 33}),
        ("top_k", {"top_k": None}),
        ("scores", {"scores": "tanh"}),
        ("bias", {"bias": torch.zeros(63)}),
        ("group_top_k", {"groups": 4, "kept_groups": 2, "group_top_k": 0}),
        ("chosen", {"chosen": torch.zeros(3, 4, dtype=torch.int64)}),
        ("chosen", {"chosen": torch.zeros(3, 2)}),
        ("groups", {"scores": "sigmoid", "groups": 5}),
        ("groups", {"scores": "sigmoid", "groups": 64}),
        ("kept_groups", {"scores": "sigmoid", "kept_groups": 2}),
    ],
)
def test_bad_routes_name_the_argument(name, change):
    with pytest.raises(ferrogemm.InvalidArgumentError, match=f"^{name}:"):
        ferrogemm.route(**{"logits": torch.zeros(3, 64), "top_k": 2, **change})


def test_the_limit_on_experts_names_its_argument():
    with pytest.raises(ferrogemm.InvalidArgumentError, match=r"^logits: .*1024"):
        ferrogemm.route(torch.zeros(3, 1025), 2)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("group_top_k", {"groups": 4, "kept_groups": 2, "group_top_k": 3}),
        ("bias", {"scores": "sigmoid_after_top_k", "bias": torch.zeros(64)}),
    ],
)
def test_missing_rules_are_unsupported(name, change):
    with pytest.raises(ferrogemm.UnsupportedError, match=f"^{name}:"):
        ferrogemm.route(**{"logits": torch.zeros(3, 64), "top_k": 2, **change})


def test_only_the_sigmoid_after_top_k_tells_saturated_logits_apart(device):
    logits = torch.tensor([[20.0, 30.0]], device=device)
    assert ferrogemm.route(logits, 1, "sigmoid").ids.item() == 0
    assert ferrogemm.route(logits, 1, "sigmoid_after_top_k").ids.item() == 1


def test_chosen_experts_compile(device):
    def weigh(logits, chosen):
        return ferrogemm.route(logits, 2, "sqrtsoftplus", chosen=chosen)

    logits = torch.zeros(2, 8, device=device)
    chosen = torch.tensor([[7, 2], [8, 3]], device=device)
    ids, weights = torch.compile(weigh, backend="aot_eager", fullgraph=True)(logits, chosen)
    assert (ids.tolist(), weights.tolist()) == ([[7, 2], [-1, 3]], [[0.5, 0.5], [0.0, 1.0]])
