"""Checks that an engine calls a plugin's methods with the arguments that they were written for."""

from __future__ import annotations

import inspect


def check_overrides(theirs: type, ours: type, *names: str) -> None:
    for name in names:
        expected, given = (
            list(inspect.signature(getattr(side, name)).parameters) for side in (ours, theirs)
        )
        if given != expected:
            raise TypeError(f"{theirs.__name__}.{name} takes ({', '.join(given[1:])})")
