"""Lists the command's interface as `--help` gives it, and compares two such listings.

A line is `ferrogemm subcommands... [flag or #position]: facts...`. Run as a module, it prints the
listing.
"""

import re

from .command import ferrogemm


def entries(text, heading):
    """Each entry's first column and the rest of its text, under headings that match."""
    for title, body in re.findall(r"^(\w[^\n]*):\n((?: .*\n|\n)*)", text, re.MULTILINE):
        if re.fullmatch(heading, title):
            for entry in re.split(r"^ {2,6}(?=\S)", body, flags=re.MULTILINE)[1:]:
                yield re.split(r" {2,}|\n", entry, maxsplit=1)


def value_facts(help_text):
    default = re.search(r"\[default: ([^\s\]]+)\]", help_text)
    # Some defaults are described in words, which may change.
    if default and default[1] != "all":
        yield f"default={default[1]}"
    in_line = re.search(r"\[possible values: ([^\]]+)\]", help_text)
    in_list = re.findall(r"^ +- ([^\s:]+)", help_text, re.MULTILINE)
    yield from (f"accepts={value}" for value in (in_line[1].split(", ") if in_line else in_list))


def surface(*words):
    """The facts about a command and everything under it, by name."""
    text, name = ferrogemm(*words, "--help"), " ".join(["ferrogemm", *words])
    usage = re.search(r"^Usage: (.*)", text, re.MULTILINE)[1].split()
    found = {name: ["required"] if "<COMMAND>" in usage else []}
    for place, (label, help_text) in enumerate(entries(text, "Arguments"), 1):
        facts = ["required"] * label.startswith("<") + ["repeats"] * label.endswith("...")
        found[f"{name} #{place}"] = [*facts, *value_facts(help_text)]
    for label, help_text in entries(text, "(?!Arguments|Commands).*"):
        flags = re.findall(r"(?<![\w-])--?[\w-]+", label)
        facts = ["value" if "<" in label else "switch", *flags[:-1], *value_facts(help_text)]
        if flags[-1] != "--help":
            found[f"{name} {flags[-1]}"] = ["required"] * (flags[-1] in usage) + facts
    for subcommand, _ in entries(text, "Commands"):
        if subcommand != "help":
            found.update(surface(*words, subcommand))
    return found


def parse(listing):
    rows = (line.partition(":") for line in listing.splitlines())
    return {name: facts.split() for name, _, facts in rows}


def breaks(old, new):
    """Why a command line written for the old surface could fail with the new one."""
    for name, facts in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        lost = [fact for fact in facts if fact not in new[name] and fact != "required"]
        yield from (f"{name} lost {fact}" for fact in lost)
    for name, facts in new.items():
        owner = name if name in old else re.sub(r" [-#]\S+$", "", name)
        if owner in old and "required" in facts and "required" not in old.get(name, ()):
            yield f"{name} is newly required"


if __name__ == "__main__":
    for name, facts in surface().items():
        print(f"{name}:", *facts)
