"""Python programs that were written for a release keep working."""

import pytest

from .python_surface import breaks, describe
from .stored import listings


@pytest.mark.parametrize("listing", listings("python"), ids=lambda path: path.stem)
def test_the_surface_has_only_grown(listing):
    lines = {line.split()[0]: line for line in listing.read_text().splitlines()}
    assert "ferrogemm:gemm" in lines
    found = [f"{name}: {why}" for name in lines for why in breaks(lines[name], describe(name))]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", ["ferrogemm:gone", "ferrogemm:Settings.gone", "ferrogemm.gone:f"])
def test_a_missing_name_is_a_break(name):
    assert breaks(f"{name} value", describe(name)) == ["is gone"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("function (a, b)", "function (a)", "b is gone or has moved"),
        ("function (a, b)", "function (a, c)", "b is gone or has moved"),
        ("function (a, b)", "function (b, a)", "a is gone or has moved"),
        ("function (a, b=1)", "function (a, c=0, b=1)", "b is gone or has moved"),
        ("function (a, b)", "function (a, *, b)", "b is gone or has moved"),
        ("function (a, b)", "function (a, /, b)", "a is gone or has moved"),
        ("function (*, a=1)", "function (*, b=1)", "a is gone or has moved"),
        ("function (a=1)", "function (a=2)", "a no longer defaults to 1"),
        ("function (*, a=None)", "function (*, a)", "a no longer defaults to None"),
        ("function (a)", "function (a, b)", "b is newly required"),
        ("method (a)", "method (a, *, b)", "b is newly required"),
        ("function (a, **rest)", "function (a)", "no longer takes **rest"),
        ("function (a, *rest)", "function (a, b=1, *rest)", "*rest starts elsewhere"),
        ("value", "method ()", "was a value, and is a method"),
        ("class is:Error is:ValueError", "class is:Error", "lost is:ValueError"),
        ("class (a) unpacks:a", "class (a, b=1) unpacks:a,b", "lost unpacks:a"),
    ],
)
def test_breaks_are_found(old, new, reason):
    assert reason in breaks(f"m:f {old}", f"m:f {new}")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("function (a, *, b=(1, 2))", "function (a, c=0, *, d=None, b=(1, 2))"),
        ("function (a, /, *, b=1)", "function (renamed, b=1)"),
        ("function (a)", "function (a=None, *rest, **options)"),
        ("class is:Error", "class is:Error is:ValueError"),
    ],
)
def test_growth_is_allowed(old, new):
    assert breaks(f"m:f {old}", f"m:f {new}") == []
