"""What `bench_kineto` makes of a profile, on made-up launches."""

from types import SimpleNamespace

import pytest
from torch.profiler import DeviceType

from ferrogemm.deep_gemm.testing._launches import Launch, launches_in, mean_times

FLUSH, COPY = "vectorized_elementwise_kernel<FillFunctor>", "elementwise_kernel<direct_copy_kernel>"


def repeated(*kernels, calls=3):
    """Each call launches these (name, start, end), 100 seconds after the last."""
    return [
        Launch(name, 100 * call + start, 100 * call + end)
        for call in range(calls)
        for name, start, end in [(FLUSH, -9, -1), *kernels]
    ]


@pytest.mark.parametrize(
    ("names", "times"),
    [
        (("gemm_",), (7,)),
        (("bmn_bnk_mn_gemm_impl",), (7,)),
        (("pack_fp32_into_ue8m0",), (7,)),
        (("paged_mqa_logits", "clean_logits"), (7, 0)),
        (("nvjet", "reduce"), (7, 0)),
        (("nvjet", "gemv", "gemm"), (7, 0, 0)),
        (("fp8_gemm", "nvjet"), (7, 0)),
        (("ferrogemm_repack", "ferrogemm_gemm", "FillFunctor"), (2, 6, 8)),
    ],
)
def test_our_overlapping_kernels_count_once(names, times):
    launches = repeated(("ferrogemm_repack", 0, 2), ("ferrogemm_gemm_bf16", 1, 7))
    assert mean_times(names, launches, 3) == pytest.approx(times)


def test_a_kernel_that_really_ran_keeps_its_name():
    launches = repeated(("ferrogemm_gemm_bf16", 0, 2), ("nvjet_tst_128x64", 2, 5))
    assert mean_times(("nvjet", "gemm"), launches, 3) == pytest.approx((3, 2))
    assert mean_times(("gemm", "nvjet"), repeated(("sm90_xmma_gemm", 0, 4)), 3) == (4, 0)


def test_transposing_scales_is_torchs_copy():
    assert mean_times(("transpose",), repeated((COPY, 0, 5)), 3) == (5,)
    assert mean_times(("transpose",), repeated(), 3) == (0,)


def test_a_lost_launch_does_not_shorten_the_call():
    launches = repeated(("ferrogemm_gemm_bf16", 0, 4), calls=29)
    assert mean_times(("gemm",), launches, 30) == pytest.approx((4,))


@pytest.mark.parametrize(("unit", "per_microsecond"), [("ns", 1000), ("us", 1)])
def test_records_keep_their_digits(unit, per_microsecond):
    def record(device_type, start, duration):
        times = {f"start_{unit}": (1_800_000_000_000_000 + start), f"duration_{unit}": duration}
        fields = {name: time * per_microsecond for name, time in times.items()}
        fields |= {"name": "kernel", "device_type": device_type}
        return SimpleNamespace(**{name: lambda v=value: v for name, value in fields.items()})

    records = [record(DeviceType.CPU, 0, 9), *(record(DeviceType.CUDA, at, 3) for at in (5, 12))]
    spans = [time for launch in launches_in(records) for time in launch[1:]]
    assert spans == pytest.approx([0, 3e-6, 7e-6, 10e-6], abs=1e-12)
