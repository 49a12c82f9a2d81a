"""The few calls that perflab makes to the CUDA runtime. Tests replace `bindings` with a fake."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perflab.errors import require


class CudaError(RuntimeError):
    """A CUDA runtime call failed."""


def bindings() -> Any:
    return require("cuda.bindings.runtime", extra="cuda")


def has_device() -> bool:
    try:
        return _call("cudaGetDeviceCount") > 0
    except (ImportError, RuntimeError):
        return False


def pinned_bytes(count: int) -> NDArray[np.uint8]:
    """Page-locked memory that is freed with its last view. Raises if it cannot be locked."""
    # Portable: every device sees it as pinned, not only the current one.
    address = int(_call("cudaHostAlloc", count, bindings().cudaHostAllocPortable))
    return np.asarray(_PinnedBlock(address, count))


def copy_from_device(out: NDArray[Any], address: int, device: int) -> None:
    """Fill a C-contiguous array from device memory, and return when the bytes have arrived."""
    kind = bindings().cudaMemcpyKind.cudaMemcpyDeviceToHost
    with _current_device(device):
        _call("cudaMemcpy", out.ctypes.data, address, out.nbytes, kind)


class _PinnedBlock:
    """Owns one allocation. NumPy keeps it alive, as the base of every view."""

    def __init__(self, address: int, count: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (count,),
            "typestr": "|u1",
        }
        # Not at exit: a view may still be in use then, and the system frees the pages anyway.
        weakref.finalize(self, bindings().cudaFreeHost, address).atexit = False


@contextmanager
def _current_device(device: int) -> Iterator[None]:
    previous = _call("cudaGetDevice")
    _call("cudaSetDevice", device)
    try:
        yield
    finally:
        if previous != device:
            _call("cudaSetDevice", previous)


def _call(name: str, *args: Any) -> Any:
    """The bindings return `(status, value)` or `(status,)`, and do not raise on a bad status."""
    cuda = bindings()
    status, *values = getattr(cuda, name)(*args)
    if status != cuda.cudaError_t.cudaSuccess:
        cuda.cudaGetLastError()  # clears it, or someone else's next check would report it
        raise CudaError(f"{name} failed with {status.name}.")
    return values[0] if values else None
