"""DeepGEMM's interface on ferrogemm's kernels: `from ferrogemm import deep_gemm`.

Callers probe for features by name, so a call that ferrogemm lacks is absent.
"""

from . import testing as testing
from . import utils as utils
from ._dense import *
from ._einsum import *
from ._install import *
from ._k_grouped import *
from ._logits import *
from ._m_grouped import *
from ._projections import *
from ._schedules import *
from ._settings import *
from .utils import *

# The newest release of DeepGEMM whose interface this follows. Callers compare against it.
__version__ = "2.6.1"
