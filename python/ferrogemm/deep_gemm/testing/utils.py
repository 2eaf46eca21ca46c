"""Decorators for tests that depend on the machine."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, Callable

import torch

__all__ = ["get_arch_major", "ignore_env", "test_filter"]

Test = Callable[..., Any]


def get_arch_major() -> int:
    """The current GPU's major compute capability: 9 on Hopper."""
    return torch.cuda.get_device_capability()[0]


def test_filter(condition: Callable[[], object]) -> Callable[[Test], Test]:
    """Skips a test with a note, unless `condition()` holds when it is called."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def filtered(*args: Any, **kwargs: Any) -> Any:
            if condition():
                return test(*args, **kwargs)
            print(f"Skipped {test.__name__}: its condition does not hold")
            return None

        return filtered

    return decorate


# pytest would take it for a test in every module that imports it.
vars(test_filter)["__test__"] = False


def ignore_env(name: str, condition: Callable[[], object]) -> Callable[[Test], Test]:
    """Hides an environment variable from a test, if `condition()` holds when it is called."""

    @contextlib.contextmanager
    def hidden() -> Iterator[None]:
        held = {name: os.environ.pop(name)} if condition() and name in os.environ else {}
        try:
            yield
        finally:
            os.environ.update(held)

    return hidden()
