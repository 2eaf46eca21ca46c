"""Checkpoints whose files are odd, incomplete, or change after they are opened."""

import json
import math
import os
import resource

import pytest
import torch
from safetensors.torch import save_file

import ferrogemm as fg
from folders import DIALECTS, FP8, convert, failure, in_dialect, read, write

UP = "layers.0.up_proj.weight"


def numbers_of(weight):
    return fg.dequantize(weight, out_dtype=torch.float32)


@pytest.mark.parametrize("way", ["replaced", "rewritten", "rewritten with its old time", "pipe"])
def test_a_file_that_changes_after_opening_is_an_error(tmp_path, way):
    path = write(tmp_path / "old", {UP: torch.ones(4)}, {}) / "model.safetensors"
    other = write(tmp_path / "new", {UP: torch.zeros(4)}, {}) / "model.safetensors"
    before, opened = path.stat(), fg.load_checkpoint(path.parent)
    if way == "replaced":
        other.replace(path)
    elif way == "pipe":
        path.unlink()
        os.mkfifo(path)
    else:
        path.write_bytes(other.read_bytes())
    if way == "rewritten with its old time":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(fg.CheckpointError, match=f'{path}: tensor "{UP}": .* while it was open'):
        opened[UP]


@pytest.mark.parametrize("way", ["linked", "protected"])
def test_a_file_may_be_linked_or_protected_after_opening(tmp_path, way):
    path = write(tmp_path, {UP: torch.ones(4)}, {}) / "model.safetensors"
    content, opened = path.read_bytes(), fg.load_checkpoint(tmp_path)
    with path.open("r+b") as file:
        if way == "linked":
            os.link(path, tmp_path / "backup")
        else:
            path.chmod(0o400)
        assert opened[UP].sum() == 4
        file.write(content[:-4] + bytes(4))
    with pytest.raises(fg.CheckpointError, match="changed or replaced"):
        opened[UP]


def test_the_working_folder_may_change(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "old", {UP: torch.ones(4)}, {}))
    opened = [fg.load_checkpoint(path) for path in (".", "model.safetensors")]
    monkeypatch.chdir(write(tmp_path / "new", {UP: torch.zeros(4)}, {}))
    assert [checkpoint[UP].sum() for checkpoint in opened] == [4, 4]


def numbered(folder, numbers, count, pattern="model-{:05}-of-{:05}.safetensors"):
    for number in numbers:
        save_file({f"w{number}": torch.tensor(number)}, folder / pattern.format(number, count))
    return folder


def test_there_may_be_more_shards_than_descriptors(tmp_path):
    numbered(tmp_path, range(1, 501), 500)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        assert sum(fg.load_checkpoint(tmp_path).values()) == sum(range(501))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("pattern", ["model-{:05}-of-{:05}", "model.safetensors-{}-of-{:06}"])
@pytest.mark.parametrize(("present", "absent"), [([1, 2], 3), ([2, 3], 1), ([0, 1, 3], 2)])
def test_a_missing_shard_is_named_without_an_index(tmp_path, pattern, present, absent):
    pattern += ".safetensors"
    numbered(tmp_path, present, 3, pattern)
    assert failure(tmp_path) == f"{tmp_path / pattern.format(absent, 3)}: this shard is missing"
    assert len(fg.load_checkpoint(tmp_path / pattern.format(present[0], 3))) == 1
    assert len(fg.load_checkpoint(numbered(tmp_path, [absent], 3, pattern))) == len(present) + 1


def test_one_shard_opens_without_the_partners_of_its_tensors(tmp_path):
    tensors = {"a.weight": torch.ones(2, 16).char(), "b.scale": torch.ones(2, 1).byte()}
    path = write(tmp_path, tensors, {"quantization_config": FP8}) / "model.safetensors"
    assert "its scales are missing" in failure(tmp_path)
    shard = path.rename(tmp_path / "model-00001-of-00002.safetensors")
    assert list(fg.load_checkpoint(shard)) == list(tensors)


def test_a_file_name_is_escaped_in_errors(tmp_path):
    for name in ("\x1b[2J\n.safetensors", "é\u202e\x9b.safetensors"):
        save_file({UP: torch.ones(1)}, tmp_path / name)
    found = failure(tmp_path)
    assert found.isprintable()
    assert r"\u{1b}[2J\n.safetensors" in found
    assert r"é\u{202e}\u{9b}.safetensors" in found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_rewritten_config_keeps_every_value(tmp_path, encoding):
    config = {
        "numbers": [10**30, -(10**400), 2**64 - 1, 2**64, 1e30, 1.0, math.nan, -math.inf],
        "texts": ["é😀", "NaN", "\0NaN", "\0number 1", {}, [], None],
    }
    source = write(tmp_path / "in", {UP: torch.ones(2, 2)}, {})
    (source / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding)
    assert convert(source, tmp_path / "out") == 0
    written = json.loads((tmp_path / "out/config.json").read_text("ascii"))
    assert repr({name: written[name] for name in config}) == repr(config)


def test_e5m2_weights_and_tensors_without_scales(tmp_path):
    values, scales = torch.randn(130, 256).to(torch.float8_e5m2), torch.rand(2, 2)
    pairs = torch.arange(6).byte().view(2, 3).view(torch.float4_e2m1fn_x2)
    plain = {"table": values.clone(), "pairs": pairs}
    config = {"quantization_config": {**FP8, "fmt": "e5m2"}}
    tensors = {UP: values, UP + "_scale_inv": scales, **plain}
    loaded = fg.load_checkpoint(write(tmp_path / "e5m2", tensors, config))
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130]
    assert torch.equal(numbers_of(loaded[UP]), values.float() * spread)

    assert convert(write(tmp_path / "in", {UP: scales, **plain}, {}), tmp_path / "out") == 0
    for found in (loaded, read(tmp_path / "out")):
        for name, tensor in plain.items():
            assert found[name].dtype == tensor.dtype
            assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8))


def test_a_note_on_sparsity_does_not_matter_to_dense_weights(tmp_path):
    stored, numbers = in_dialect("flat row", {UP: torch.randn(8, 8)}, bool)
    scheme = {**DIALECTS["flat row"][0], "sparsity_config": {"format": "dense", "targets": ["up"]}}
    loaded = fg.load_checkpoint(write(tmp_path, stored, {"quantization_config": scheme}))
    assert torch.equal(numbers_of(loaded[UP]), numbers[UP])


def test_a_fused_projection_may_have_partial_blocks_for_each_kv_head(tmp_path):
    name, parts = "attn.qkv_proj.weight", fg.quantize(torch.randn(4, 192, 256), "block")
    tensors = {name: parts.values.flatten(0, 1), name + "_scale_inv": parts.scales.flatten(0, 1)}
    config = {"quantization_config": FP8, "num_key_value_heads": 4}
    loaded = fg.load_checkpoint(write(tmp_path, tensors, config))
    assert torch.equal(numbers_of(loaded[name]), numbers_of(parts).flatten(0, 1))
    # Eight parts of 96 rows have as many scales.
    for heads in ({"num_key_value_heads": 2}, {"swa_num_key_value_heads": 8}):
        assert "expected shape [6, 2]" in failure(write(tmp_path, tensors, {**config, **heads}))


def test_an_index_may_be_as_long_as_its_limit(tmp_path):
    index = write(tmp_path, {"a": torch.ones(1), "b": torch.ones(1)}, {}, 2)
    index /= "model.safetensors.index.json"
    os.truncate(index, 128 << 20)
    assert "not valid JSON" in failure(tmp_path)
    os.truncate(index, (128 << 20) + 1)
    assert "larger than 128 MiB" in failure(tmp_path)
