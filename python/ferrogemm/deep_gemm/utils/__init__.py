"""Helpers that prepare operands."""

from . import math as math
from .math import *
