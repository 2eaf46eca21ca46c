"""`ferrogemm.gated_delta_net` against transformers' own Qwen3-Next, and as engines call it."""

import inspect

import pytest
import torch

import ferrogemm as fg
from oracle import assert_same_bits

SIZE, KEY_HEADS, HEADS = 128, 2, 4


def assert_near(found, expected, bound):
    assert found.shape == expected.shape
    assert (found.double() - expected.double()).norm() <= bound * expected.double().norm()


def projected(*leading, device, dtype=torch.bfloat16):
    """Queries, keys and values as views of one projection, and raw gates."""
    rows = torch.randn(*leading, 2 * KEY_HEADS + HEADS, SIZE, dtype=dtype, device=device)
    a, b = torch.randn(*leading, 2 * HEADS, dtype=dtype, device=device).chunk(2, -1)
    a_log = torch.linspace(-5, 1, HEADS, device=device)
    gates = {"a": a, "b": b, "a_log": a_log, "dt_bias": torch.randn_like(a_log)}
    return rows.split([KEY_HEADS, KEY_HEADS, HEADS], -2), gates


def pool(slots, device):
    return torch.randn(slots, HEADS, SIZE, SIZE, device=device)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_in_a_qwen3_next_layer(device, monkeypatch, dtype, bound):
    """Each call of the layer's own functions is repeated by ours, for a prompt and two tokens."""
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    config = qwen.Qwen3NextConfig(
        hidden_size=32,
        num_hidden_layers=1,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=HEADS,
    )
    calls = []

    def record(own):
        def call(*tensors, **options):
            calls.append(
                (tensors, options, own(*tensors, **options | {"output_final_state": True}))
            )
            return calls[-1][-1]

        return call

    names = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
    # Wrapped, they would hand over to flash-linear-attention where that is installed.
    chunked, recurrent = (record(inspect.unwrap(getattr(qwen, name))) for name in names)
    monkeypatch.setattr(qwen, names[0], chunked)
    layer = qwen.Qwen3NextGatedDeltaNet(config, 0).to(device, dtype).requires_grad_(False)
    layer.A_log.copy_(torch.linspace(-5, 1, HEADS))
    layer(8 * torch.randn(2, 70, 32, dtype=dtype, device=device))
    ((prompt, gates, (_, state)),) = calls
    for token in range(2):
        at = slice(token, token + 1)
        _, state = recurrent(
            *(tensor[:, at] for tensor in prompt),
            g=gates["g"][:, at],
            beta=gates["beta"][:, at],
            initial_state=state.clone(),
            use_qk_l2norm_in_kernel=True,
        )

    # transformers keeps its states as [K, V].
    states = torch.zeros(2, HEADS, SIZE, SIZE, device=device)
    for tensors, options, (expected, expected_states) in calls:
        gates = {"g": options["g"], "beta": options["beta"]}
        assert_near(
            fg.gated_delta_net(*tensors, states.mT, **gates, normalize=True), expected, bound
        )
        assert_near(states, expected_states, bound)


def test_raw_gates_are_those_of_the_model(device):
    tensors, raw = projected(3, 5, device=device, dtype=torch.float32)
    g = -raw["a_log"].exp() * torch.nn.functional.softplus(raw["a"] + raw["dt_bias"])
    found, expected = (
        fg.gated_delta_net(*tensors, None, **gates, normalize=True)
        for gates in (raw, {"g": g, "beta": raw["b"].sigmoid()})
    )
    assert_near(found, expected, 1e-5)


def test_speculation_resumes_from_the_accepted_token(device):
    tensors, gates = projected(2, 3, device=device)
    slots = torch.tensor([[4, 1, 6], [0, 5, 2]], dtype=torch.int32, device=device)
    states = pool(7, device)
    stepped, kept = states.clone(), torch.zeros(7, 3, *states.shape[1:], device=device)
    options = {**gates, "normalize": True, "initial_slots": slots[:, 1]}
    read = fg.gated_delta_net(*tensors, kept, slots=slots[:, 0], initial_states=states, **options)
    found = fg.gated_delta_net(*tensors, states, slots=slots, **options)
    assert_same_bits(read, found)
    for token in range(3):
        one = {name: gates[name][:, token] for name in "ab"} | {"initial_slots": None}
        inputs = (tensor[:, token] for tensor in tensors)
        expected = fg.gated_delta_net(*inputs, stepped, slots=slots[:, 1], **options | one)
        assert_same_bits(found[:, token], expected)
        assert_same_bits(states[slots[:, token]], stepped[slots[:, 1]])
        assert_same_bits(kept[slots[:, 0], token], stepped[slots[:, 1]])


def test_invariant_bits_ignore_how_a_prompt_is_split(device):
    tensors, gates = projected(1, 90, device=device)
    whole, split = (torch.zeros(1, HEADS, SIZE, SIZE, device=device) for _ in range(2))
    options = {**gates, "normalize": True, "settings": fg.Settings(batch_invariant=True)}
    expected, found = fg.gated_delta_net(*tensors, whole, **options), torch.zeros_like(tensors[2])
    for bounds in [0, 70], [70, 71], [71, 90]:
        offsets = torch.tensor(bounds, device=device)
        fg.gated_delta_net(*tensors, split, offsets=offsets, out=found, **options)
    assert_same_bits(found, expected)
    assert_same_bits(split, whole)


@pytest.mark.gpu
def test_a_graph_follows_its_offsets_and_slots():
    (tensors, gates), first = projected(3000, device="cuda"), pool(4, "cuda")
    offsets, slots = torch.zeros(4, device="cuda").int(), torch.zeros(3, device="cuda").int()
    options = {**gates, "normalize": True, "offsets": offsets, "slots": slots}
    states, graph = first.clone(), torch.cuda.CUDAGraph()
    fg.gated_delta_net(*tensors, states, **options)
    with torch.cuda.graph(graph):
        found = fg.gated_delta_net(*tensors, states, **options)
    for bounds, places in ([0, 1, 2900, 3000], [3, 0, 1]), ([0, 1500, 1500, 3000], [2, -1, 0]):
        offsets.copy_(torch.tensor(bounds))
        slots.copy_(torch.tensor(places))
        states.copy_(first)
        graph.replay()
        stepped, by_token = first.clone(), fg.Settings(batch_invariant=True)
        assert_near(
            found, fg.gated_delta_net(*tensors, stepped, **options, settings=by_token), 1e-2
        )
        assert_near(states, stepped, 1e-2)


def test_errors_name_the_argument():
    (query, key, value), gates = projected(2, device="cpu")
    states = pool(3, "cpu")
    sound = {"query": query, "key": key, "value": value, "states": states[:2], **gates}
    for name, change in [
        ("gates", {"g": gates["a"]}),
        ("gates", {"dt_bias": None}),
        ("a_log", {"a_log": gates["a_log"][:1]}),
        ("scale", {"scale": float("inf")}),
        ("out", {"out": value}),
        ("states", {"initial_states": states[1:]}),
        ("initial_states", {"states": None, "slots": torch.zeros(2).int()}),
    ]:
        with pytest.raises(fg.InvalidArgumentError, match=rf"^{name}\b"):
            fg.gated_delta_net(**sound | change)
