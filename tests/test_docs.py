"""The docs' snippets run, their commands exist and their links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
PATTERNS = ["*.md", "docs/**/*.md", "benchmarks/*.md", "crates/*/*.md", "tests/release/*.md"]
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
# Its blocks are parts of the library's own files, not programs.
GUIDE = ROOT / "CONTRIBUTING.md"
FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
NEEDS_GPU = "# Needs a GPU.\n"
# Calls whose effects last for the process.
LASTING = re.compile(r"patch_transformers\(|deep_gemm\.(install|set_|use_)")


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{name_of(self.page)}:{self.line}"


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for match in FENCE.finditer(text):
        line = text.count("\n", 0, match.start(3)) + 1
        yield Block(page, line, match[2], re.sub(f"(?m)^{match[1]}", "", match[3]))


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


BLOCKS = [block for page in PAGES if page != GUIDE for block in blocks_of(page)]


def written_in(language):
    return [block for block in BLOCKS if block.language == language]


def test_no_block_escapes_the_checks_by_its_language():
    assert {block.language for block in BLOCKS} == {"python", "rust", "sh", "text"}


@pytest.mark.parametrize("block", written_in("python"), ids=str)
def test_python_block_runs(block, tmp_path, monkeypatch):
    # The blank lines make a traceback name the page's own line.
    source = "\n" * (block.line - 1) + block.text
    code = compile(source, str(block.page), "exec")
    if block.text.startswith(NEEDS_GPU) and not torch.cuda.is_available():
        pytest.skip("no CUDA device, so it was only compiled")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    if LASTING.search(source):
        subprocess.run([sys.executable, "-c", source], check=True, timeout=300)
    else:
        exec(code, {"__name__": "__main__"})


def test_rust_blocks_are_doctests():
    included = {
        (source.parent / path).resolve()
        for source in ROOT.glob("crates/*/src/lib.rs")
        for path in re.findall(r'include_str!\("(.+\.md)"\)', source.read_text(encoding="utf-8"))
    }
    assert {block.page for block in written_in("rust")} <= included


@cache
def help_of(*subcommands):
    command = [sys.executable, "-m", "ferrogemm", *subcommands, "--help"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def command_lines():
    for page in PAGES:
        for block in filter(lambda block: block.language == "sh", blocks_of(page)):
            text = block.text.replace("\\\n", " ")
            start = r"^(?:\w+=\S+ +)*(?:ferrogemm|cargo run --release --) (.+)"
            for line in re.findall(start, text, re.MULTILINE):
                yield pytest.param(shlex.split(line, comments=True), id=str(block))


@pytest.mark.parametrize("words", list(command_lines()))
def test_command_has_the_subcommands_and_flags(words):
    words, subcommands = words[: words.index("--")] if "--" in words else words, []
    for word in words:
        if word.startswith("-") or "\nCommands:" not in help_of(*subcommands):
            break
        assert re.search(rf"^  {re.escape(word)} ", help_of(*subcommands), re.MULTILINE), word
        subcommands.append(word)
    flags = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", help_of(*subcommands), re.MULTILINE)
    used = {word.partition("=")[0] for word in words if word.startswith("-")}
    assert used <= {flag for pair in flags for flag in pair}


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub("`[^`]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
