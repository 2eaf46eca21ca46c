"""Classes that a whole model names, if it was loaded and pickled under release 0.1.0."""

from __future__ import annotations

from torch import Tensor
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from ..linear import linear


class Quantizer(FineGrainedFP8HfQuantizer):
    pass


class FP8Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, (self.weight.T, self.weight_scale_inv.T), self.bias)
