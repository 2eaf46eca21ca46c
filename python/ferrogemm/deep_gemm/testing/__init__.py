"""Helpers for tests and benchmarks."""

# The function `bench` takes the place of its module, as callers expect.
from .bench import *
from .numeric import *
from .utils import *
