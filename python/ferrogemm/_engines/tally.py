"""Which of a model's layers run where, as one line for the engine's log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

from .._errors import Error
from .._native import VERSION


def first_reason(obstacles: Mapping[str, object]) -> str | None:
    """Of those that apply."""
    return next((reason for reason, applies in obstacles.items() if applies), None)


class Tally:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._taken: Counter[str] = Counter()
        self._left: Counter[str] = Counter()

    def offer(self, kind: str, take: Callable[[], str]) -> bool:
        """`take` moves a layer and names its format, or raises why it changed nothing."""
        try:
            self._taken[f"{kind} ({take()})"] += 1
        except Error as reason:
            self._left[f"{kind} ({reason})"] += 1
        except AttributeError as missing:
            self._left[f"{kind} (this version of {self._engine} does not fit: {missing})"] += 1
        else:
            return True
        return False

    def __str__(self) -> str:
        taken, left = (
            ", ".join(f"{count} x {layers}" for layers, count in counts.items()) or "none"
            for counts in (self._taken, self._left)
        )
        return f"Layers on ferrogemm {VERSION}: {taken}. Left on {self._engine}: {left}."
