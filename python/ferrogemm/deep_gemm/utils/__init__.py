"""Helpers that prepare operands."""

from .._alignment import *
from . import math as math
from .math import *
