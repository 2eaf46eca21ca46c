"""Helpers that prepare operands."""

from . import layout as layout
from . import math as math
from .layout import *
from .math import *
