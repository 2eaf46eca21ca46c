"""A solution for `ferrogemm trace pack`. The output is the last argument."""

from torch import Tensor

import ferrogemm

SETTINGS = ferrogemm.Settings(batch_invariant=True)


def run(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, out: Tensor) -> None:
    ferrogemm.gemm((a, a_scales), (b.T, b_scales.T), out=out, settings=SETTINGS)
