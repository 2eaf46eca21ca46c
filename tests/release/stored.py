"""Where the releases' listings and files lie."""

from pathlib import Path

HERE = Path(__file__).parent
FILES = HERE / "files/0.1.0"


def listings(kind):
    paths = sorted(HERE.glob(f"listings/{kind}-*.txt"))
    assert paths, f"there is no {kind} listing"
    return paths
