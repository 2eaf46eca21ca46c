"""A pretrained model's perplexity in each precision, and some text that it generates.

The text is the prose of Python's own documentation. FP8 and MXFP8 are also run in a plain torch
simulation. Needs transformers, and downloads the model unless given a folder.
"""

from __future__ import annotations

import argparse
import copy
import math
import re
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferrogemm
from simulation import SimulatedLinear

PRECISIONS = ["bf16", "fp8", "mxfp8", "mxfp4", "nvfp4"]


def prose() -> str:
    """Each paragraph once, without headings, lists, tables and code."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    sentences = (" ".join(part.split()) for part in paragraphs if re.match(r"[A-Z][a-z]* ", part))
    return "\n\n".join(dict.fromkeys(text for text in sentences if text.endswith(".")))


def perplexity(model: Any, windows: Tensor) -> float:
    losses = [model(window, labels=window, use_cache=False).loss for window in windows.split(1)]
    return math.exp(torch.stack(losses).mean().item())


def simulated(original: Any, report: ferrogemm.ModelReport) -> Any:
    """The model with the same layers swapped for simulated ones."""
    model = copy.deepcopy(original)
    for layer in report.layers:
        if layer.precision:
            old = model.get_submodule(layer.name)
            weight = old.weight if isinstance(old, torch.nn.Linear) else old.weight.T
            model.set_submodule(layer.name, SimulatedLinear(weight, old.bias, layer.precision))
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--windows", type=int, default=8, help="pieces of text to score")
    parser.add_argument("--window", type=int, default=512, help="tokens in each")
    parser.add_argument("--prompt", default="The fastest way to multiply two matrices is")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    original: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    original = original.to(arguments.device)
    tokens = tokenizer(prose(), return_tensors="pt", verbose=False).input_ids[0]
    count = arguments.windows * arguments.window
    if arguments.windows < 1 or arguments.window < 2 or count > len(tokens):
        parser.error(f"expected windows of 2 tokens or more, and {len(tokens)} in all at most")
    windows = tokens[:count].view(arguments.windows, -1).to(arguments.device)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)

    def continuation(model: Any) -> str:
        options = {"do_sample": False, "no_repeat_ngram_size": 3, "pad_token_id": 0}
        ids = model.generate(**prompt, max_new_tokens=arguments.new_tokens, **options)
        return repr(tokenizer.decode(ids[0]))

    baseline = perplexity(original, windows)
    print(f"{arguments.model} on {arguments.device}, {count} tokens")
    print(f"fp32   perplexity {baseline:.3f}\n       {continuation(original)}", flush=True)
    for precision in arguments.precision:
        model = copy.deepcopy(original)
        report = ferrogemm.optimize_model(model, precision)
        ours = perplexity(model, windows)
        line = f"{precision:<6} perplexity {ours:.3f}, {ours / baseline - 1:+.2%} from fp32"
        if precision in ("fp8", "mxfp8"):
            plain = perplexity(simulated(original, report), windows)
            line += f", {ours / plain - 1:+.2%} from the simulation's {plain:.3f}"
        print(f"{line}; {report.bytes_after / 1e6:.0f} of {report.bytes_before / 1e6:.0f} MB")
        print(f"       {continuation(model)}", flush=True)


if __name__ == "__main__":
    main()
