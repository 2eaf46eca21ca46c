"""The two examples that generate text, against transformers."""

import json
import os
import subprocess

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM

import ferrogemm as fg
import generate
from tiny_models import converted, tiny

pytestmark = pytest.mark.scripts

# Each character is a token.
ALPHABET = [chr(code) for code in range(33, 127)]
PROMPT = "Two_pages,_and_a_bit:0123456789ABCDEF"
LLAMA_3 = {
    **{"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
}
TINY = {
    "llama 3": ("llama", torch.float16, {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", torch.bfloat16, {}),
    "qwen3 fp8": ("qwen3", None, {}),
    "moe": ("qwen3_moe", torch.bfloat16, {"norm_topk_prob": False}),
    "moe fp8": ("qwen3_moe", None, {"norm_topk_prob": True, "mlp_only_layers": [1]}),
}


@pytest.fixture(params=["python", "rust"])
def run(request, capsys):
    """Returns what the example printed, or raises ValueError with its complaint."""

    def in_python(*words):
        generate.main([str(word) for word in words])
        return capsys.readouterr().out

    def in_rust(*words):
        done = subprocess.run([program, *map(str, words)], capture_output=True, encoding="utf-8")
        if done.returncode == 1:
            raise ValueError(done.stderr)
        assert done.returncode == 0, done.stderr
        return done.stdout

    program = os.environ.get("RUST_GENERATE")
    if request.param == "rust" and not program:
        pytest.skip("RUST_GENERATE does not name the built example")
    example = in_python if request.param == "python" else in_rust
    return lambda *words: example(*words).removesuffix("\n")


def write_tiny(path, kind, dtype, fields):
    """Returns the folder, and an FP32 model of the same numbers. Without a type it is FP8."""
    sizes = {"vocab_size": len(ALPHABET), "num_hidden_layers": 2, "num_attention_heads": 4}
    model = tiny(kind, **sizes, **fields, bos_token_id=None, eos_token_id=None)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5).mul_(torch.randn_like(weight).sign())
        elif name.endswith(("down_proj", "down_proj.weight")):
            weight.data *= 6  # Or else attention's average would soon repeat one token.
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            weight.data *= 3  # Positions must matter.
    model.to(dtype or torch.bfloat16)
    if dtype:
        model.save_pretrained(path)
    folder, plain = (path, path) if dtype else converted(model, path)
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(ALPHABET)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    made = {}

    def folder(name):
        if name not in made:
            torch.manual_seed(2)
            made[name] = write_tiny(tmp_path_factory.mktemp("model"), *TINY[name])
        return made[name]

    return folder


def edited(folder, path, **fields):
    for file in folder.iterdir():
        if file.name != "config.json":
            (path / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_text())
    (path / "config.json").write_text(json.dumps({**config, **fields}))
    return path


def regrets(reference, text):
    """How far each new token's logit is below the best, in the spread of its row."""
    ids = torch.tensor([ALPHABET.index(letter) for letter in text])
    with torch.no_grad():
        logits = reference(ids[None, :-1]).logits[0, len(PROMPT) - 1 :]
    chosen = logits.gather(1, ids[len(PROMPT) :, None])[:, 0]
    return (logits.amax(1) - chosen) / logits.std(1)


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_choose_as_transformers_does(run, tiny_folder, name):
    folder, reference = tiny_folder(name)
    text = run(folder, PROMPT, "--tokens", 30)
    assert text.startswith(PROMPT)
    assert len(text) == len(PROMPT) + 30
    assert len(set(text[len(PROMPT) :])) > 8
    # Near ties, in a router too, may spoil a few. A wrong option of RoPE or routing gives over 0.4.
    assert regrets(reference, text).quantile(0.8) < 0.05


def test_the_python_model_takes_a_batch_over_scattered_pages(tiny_folder):
    folder, reference = tiny_folder("llama 3")
    config = json.loads((folder / "config.json").read_text())
    model = generate.Model(config, dict(fg.load_checkpoint(folder)), pages=4)
    ids, pages = torch.randint(len(ALPHABET), (2, 21)), torch.tensor([[3, 0], [1, 2]])
    for start, end in [(0, 20), (20, 21)]:
        positions = torch.arange(start, end).repeat(2, 1)
        slots = pages.gather(1, positions // 16) * 16 + positions % 16
        table = fg.PageTable(pages, torch.tensor([end, end]))
        found = model(ids[:, start:end], positions.flatten(), slots.flatten(), table)
        expected = reference(ids[:, :end]).logits[:, -1]
        assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.fixture(scope="module")
def smollm():
    """The folder, a prompt, and transformers' greedy text up to the first near tie."""
    files = ["*.json", "*.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=files)
    tokenizer, prompt = Tokenizer.from_file(f"{folder}/tokenizer.json"), "The quick brown"
    ids = torch.tensor([tokenizer.encode(prompt).ids])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, max_new_tokens=4, **options)
    best, second = torch.cat(output.logits).topk(2).values.T
    clear = int((best - second > 0.2).cumprod(0).sum())
    return (
        folder,
        prompt,
        clear,
        tokenizer.decode(output.sequences[0, : ids.shape[1] + clear].tolist()),
    )


def test_smollm_continues_as_in_transformers(run, smollm):
    folder, prompt, tokens, expected = smollm
    assert tokens >= 3
    assert run(folder, prompt, "--tokens", tokens) == expected


def test_draws_follow_the_seed_and_stop_at_the_end_token(run, tiny_folder, tmp_path):
    folder, options = tiny_folder("qwen3")[0], ["A", "--tokens", 12, "--temperature", 2, "--seed"]
    first, other = run(folder, *options, 1), run(folder, *options, 2)
    assert first != other
    ending = edited(folder, tmp_path, eos_token_id=[500, ALPHABET.index(first[6])])
    assert run(ending, *options, 1) == first[: first.index(first[6], 1)]


def test_the_older_form_of_rope_scaling(run, tiny_folder, tmp_path):
    folder, scaling = tiny_folder("llama 3")[0], dict(LLAMA_3)
    theta = scaling.pop("rope_theta")
    older = edited(folder, tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=theta)
    expected = run(folder, PROMPT, "--tokens", 8)
    assert run(older, PROMPT, "--tokens", 8) == expected
    (tmp_path / "empty").mkdir()
    empty = edited(folder, tmp_path / "empty", rope_scaling={})
    assert run(empty, PROMPT, "--tokens", 8) == expected


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"model_type": "gemma3"}, "Llama or Qwen3"),
        ({"hidden_act": "gelu"}, "silu"),
        ({"use_sliding_window": True}, "sliding window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding window"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "not yarn"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "not linear"),
        ({"partial_rotary_factor": 0.5}, "whole heads"),
        ({"model_type": "llama"}, "without model.layers.0.self_attn.k_norm"),
        ({"num_hidden_layers": 3}, "a tensor model.layers.2"),
        ({"head_dim": 10**12}, "heads of at most"),
        ({"num_key_value_heads": 1}, "sizes in the config"),
    ],
)
def test_what_would_be_wrong_is_refused(run, tiny_folder, tmp_path, fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        run(edited(tiny_folder("qwen3")[0], tmp_path, **fields), "A")
