"""Device-to-host copies into pinned memory that can be reused."""

import math
import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perflab.display import byte_size
from perflab.errors import InputError, require
from perflab.gpu import runtime


def pinned_empty(shape: int | Sequence[int], dtype: Any) -> NDArray[Any]:
    """Like `np.empty`, in page-locked memory that lives as long as any view of it.

    `dtype` may be NumPy's, JAX's or torch's. Without a GPU the memory is ordinary. It is
    ordinary too, with a warning, when there is a GPU and pinning fails.

    >>> pinned_empty((2, 3), "float32").shape
    (2, 3)
    """
    return _allocate(_as_shape(shape), _as_dtype(dtype), pin=runtime.has_device())


def to_host(array: Any, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Copy a JAX array or a torch tensor into `out`, or into new memory, and wait for the copy.

    New memory is pinned if the array is on a GPU. Pinning is slow, so pass the result back as
    `out` once you have finished with it. Nothing but `out` is ever overwritten.

    >>> first = to_host(np.arange(3))
    >>> to_host(np.arange(3) * 2, out=first)
    array([0, 2, 4])
    """
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax and isinstance(array, jax.Array):
        if isinstance(array, jax.core.Tracer):
            raise InputError("to_host needs values, not a tracer: call it outside jit and grad.")
        if array.is_deleted():
            raise InputError("This array was deleted or donated: copy it before that happens.")
        copy, on_gpu = _copy_jax, any(map(_is_gpu, array.devices()))
    elif torch and isinstance(array, torch.Tensor):
        if array.is_meta:
            raise InputError("A tensor on the meta device has no values to copy.")
        copy, on_gpu = _copy_torch, array.is_cuda
    elif isinstance(array, np.ndarray | np.generic):
        copy, on_gpu = _copy_plainly, False
    else:
        raise InputError(
            f"to_host takes one JAX, torch or NumPy array, not {type(array).__name__}. "
            "For a container, use jax.tree.map(to_host, arrays)."
        )

    shape, dtype = tuple(array.shape), _as_dtype(array.dtype)
    if out is None:
        out = _allocate(shape, dtype, pin=on_gpu)
    else:
        _check_destination(out, shape, dtype)
    if out.size:
        copy(array, out)
    return out


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any], *, pin: bool) -> NDArray[Any]:
    count = math.prod(shape) * dtype.itemsize
    if count > sys.maxsize:
        raise InputError(f"An array of shape {shape} and dtype {dtype} is too big to address.")
    if pin and count:
        try:
            return runtime.pinned_bytes(count).view(dtype).reshape(shape)
        except (ImportError, runtime.CudaError) as error:
            message = f"Could not pin {byte_size(count)}, so copies will be slower. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return np.empty(shape, dtype)


def _check_destination(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        problem = f"is a {type(out).__name__}, not a NumPy array"
    elif out.shape != shape:
        problem = f"has shape {out.shape}, but the array has shape {shape}"
    elif out.dtype != dtype:
        problem = f"has dtype {out.dtype}, but the array has dtype {dtype}"
    elif not out.flags.c_contiguous:
        problem = "is not C-contiguous"
    elif not out.flags.writeable:
        problem = "is read-only"
    else:
        return
    raise InputError(f"out {problem}. Make it with pinned_empty({shape}, '{dtype}').")


def _copy_plainly(array: Any, out: NDArray[Any]) -> None:
    np.copyto(out, np.asarray(array))


def _copy_jax(array: Any, out: NDArray[Any]) -> None:
    if not (_is_one_row_major_gpu_buffer(array) and runtime.has_device()):
        _copy_plainly(array, out)
        return
    array.block_until_ready()  # XLA computes on streams that cudaMemcpy does not wait for
    (device,) = array.devices()
    runtime.copy_from_device(out, array.unsafe_buffer_pointer(), device.local_hardware_id)


def _is_gpu(device: Any) -> bool:
    return device.platform in ("gpu", "cuda")


def _is_one_row_major_gpu_buffer(array: Any) -> bool:
    """Whether the bytes behind the array's pointer are exactly those of the NumPy result."""
    device, *others = array.devices()
    if others or not _is_gpu(device) or array.sharding.memory_kind != "device":
        return False
    layout = array.format.layout
    return (
        layout is not None
        and layout.major_to_minor == tuple(range(array.ndim))
        and not layout.tiling
        and sys.modules["jax"].dtypes.itemsize_bits(array.dtype) >= 8  # int4 is packed
        and array.on_device_size_in_bytes() == array.nbytes
    )


def _copy_torch(array: Any, out: NDArray[Any]) -> None:
    # torch's own copy knows the tensor's stream and strides, and the driver knows that `out` is
    # pinned. Going through bytes serves the dtypes that from_numpy refuses, such as bfloat16.
    as_bytes = sys.modules["torch"].from_numpy(np.asarray(out).reshape(-1).view(np.uint8))
    as_bytes.view(array.dtype).view(array.shape).copy_(array.detach().to_dense())


def _as_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        if all(size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise InputError(f"shape must be whole numbers of 0 or more, such as (4, 3), not {shape!r}.")


def _as_dtype(dtype: Any) -> np.dtype[Any]:
    torch = sys.modules.get("torch")
    name = str(dtype).removeprefix("torch.") if torch and isinstance(dtype, torch.dtype) else dtype
    if isinstance(name, str) and name.startswith(("bfloat", "float8")):
        require("ml_dtypes")  # importing it teaches NumPy these names
    try:
        result = np.dtype(name)
    except TypeError:
        raise InputError(f"NumPy has no dtype for {dtype}. Convert the array first.") from None
    if result.hasobject or not result.itemsize or result.subdtype:
        raise InputError(f"dtype must be a plain type of a fixed size, not {result}.")
    return result
