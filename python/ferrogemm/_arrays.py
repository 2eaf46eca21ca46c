"""What the native module needs to know about arrays that are not torch's, such as CuPy's."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from ._errors import ArgumentTypeError, InvalidArgumentError, UnavailableError

# NumPy has these types only through ml_dtypes, and exports them only as plain integers.
_STAND_INS = {
    "bfloat16": "uint16",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "uint8",
    "float8_e8m0fnu": "uint8",
}
_CUDA_DEVICE_TYPES = (2, 13)
_DEFAULT_STREAM = 1


def _follows_numpy(array: Any) -> bool:
    return hasattr(array, "__array_function__")


def _exportable(array: Any) -> Any:
    stand_in = _follows_numpy(array) and array.dtype.isnative and _STAND_INS.get(array.dtype.name)
    return array.view(stand_in) if stand_in else array


def current_stream(array: Any) -> int | None:
    """The handle of the stream that the array's library is using, if it says."""
    stream: int | None = getattr(_exportable(array), "__cuda_array_interface__", {}).get("stream")
    return stream


def export(name: str, array: Any, stream: int) -> tuple[object, str | None]:
    """A DLPack capsule, and the name of the real type if the array has one."""
    try:
        plain = _exportable(array)
        is_on_gpu = plain.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES
        options = {"stream": stream or _DEFAULT_STREAM} if is_on_gpu else {}
        try:
            capsule = plain.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = plain.__dlpack__(**options)
    except (AttributeError, BufferError, TypeError) as error:
        expected = "an array that DLPack can describe"
        raise InvalidArgumentError(
            f"{name}: expected {expected}, got a refusal ({error})"
        ) from error
    return capsule, array.dtype.name if _follows_numpy(array) else None


def type_name(dtype: object) -> str:
    """ "float16" for `numpy.float16`, for its dtype and for that string."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def empty(like: Any, shape: list[int], name: str) -> Any:
    """A new row-major array of the library and the device of `like`."""
    if not _follows_numpy(like):
        found = type(like).__name__
        raise ArgumentTypeError(f"out: expected an array, since a new {found} cannot be made")
    try:
        types = importlib.import_module("ml_dtypes" if name in _STAND_INS else "numpy")
    except ImportError as error:
        raise UnavailableError(f"install {error.name} to get a new {name} array") from error
    # CuPy allocates on its current device.
    device = getattr(like, "device", None)
    with (
        device
        if isinstance(device, contextlib.AbstractContextManager)
        else contextlib.nullcontext()
    ):
        empty_like = importlib.import_module("numpy").empty_like
        return empty_like(like, dtype=getattr(types, name), order="C", shape=tuple(shape))
