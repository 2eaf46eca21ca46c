"""The rules of all operations, by the names of their native functions."""

from __future__ import annotations

import importlib
import pkgutil

from .. import _ops
from .._rules import Rule

OPERATIONS: dict[str, Rule] = {
    name: rule
    for found in pkgutil.iter_modules(_ops.__path__, f"{_ops.__name__}.")
    for name, rule in importlib.import_module(found.name).RULES.items()
}
