"""The environment variable that turns a plugin on."""

import os


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")
