"""Finding the arrays in a result, and waiting until they are computed.

Only frameworks that are already imported are looked at: a result cannot hold any other's arrays.
"""

import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
# These lead to the whole interpreter rather than to the result.
_OPAQUE = (type, types.ModuleType, types.BuiltinFunctionType, types.FrameType, types.CodeType)
_LARGE_RESULT = 64  # objects; searching more after every call would show in the times


def framework(value: object) -> str | None:
    """Whose array this is: "jax", "torch", "numpy", or None for anything else."""
    if isinstance(value, np.ndarray | np.generic):
        return "numpy"
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return "torch"
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        return "jax"
    return None


def on_gpu(array: Any) -> bool:
    if framework(array) == "jax":
        return any(device.platform != "cpu" for device in array.sharding.device_set)
    return framework(array) == "torch" and array.device.type != "cpu"


def arrays(value: object) -> list[Any]:
    """Every array that a value holds, in any container, registered with a framework or not."""
    return [item for item in _reachable(value) if framework(item)]


def _reachable(value: object) -> Iterator[Any]:
    seen: dict[int, object] = {}  # holds the objects too, so that no id is reused
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) in _SCALARS:
            yield item
        elif id(item) not in seen:
            seen[id(item)] = item
            yield item
            if isinstance(item, np.ndarray) and item.dtype == object:
                pending.extend(item.flat)
            elif isinstance(item, types.FunctionType):
                pending.extend(item.__closure__ or ())
            elif not framework(item) and not isinstance(item, _OPAQUE):
                pending.extend(gc.get_referents(item))


def wait(value: T) -> T:
    """Return the value once every array in it is computed, and torch's GPU is idle."""
    for array in arrays(value):
        if framework(array) == "jax":
            if not array.is_deleted():  # a donated input that the result still refers to
                array.block_until_ready()
        elif framework(array) == "torch" and array.device.type in ("cuda", "mps"):
            sys.modules["torch"].accelerator.synchronize(array.device)
    if synchronize := _torch_synchronize():
        synchronize()
    return value


def _torch_synchronize() -> Callable[[], None] | None:
    """Triton kernels and in-place operators return nothing to wait on, so the device is asked."""
    torch = sys.modules.get("torch")
    return torch.cuda.synchronize if torch and torch.cuda.is_initialized() else None


def torch_gpu_allocations() -> int:
    """A count that rises when torch uses its GPU, even inside a function of NumPy arrays."""
    if not _torch_synchronize():
        return 0
    return sys.modules["torch"].cuda.memory_stats().get("allocation.all.allocated", 0)


def waiter_for(example: object) -> Callable[[Any], object]:
    """The cheapest equivalent of `wait` for a function that has returned `example`."""
    kind: Any = type(example)
    held = list(_reachable(example))
    found = [item for item in held if framework(item)]
    in_jax = any(framework(array) == "jax" for array in found)
    synchronize = _torch_synchronize()

    if framework(example) == "jax" and not synchronize:
        return lambda result: result.block_until_ready() if type(result) is kind else wait(result)
    gpus = {array.device for array in found if framework(array) == "torch" and on_gpu(array)}
    if in_jax or 1 < len(held) <= _LARGE_RESULT or (len(held) == 1 and _may_grow(example)):
        return wait
    if gpus and not (synchronize and [gpu.index for gpu in gpus] == [_current_gpu()]):
        return wait
    if synchronize:
        return lambda result: synchronize() if type(result) is kind else wait(result)
    return lambda result: type(result) is kind or wait(result)


def _may_grow(example: object) -> bool:
    """An empty container may hold an array next time."""
    return type(example) not in _SCALARS and not framework(example)


def _current_gpu() -> int:
    return sys.modules["torch"].cuda.current_device()


def unfinished_jax_arrays() -> list[Any]:
    """Arrays anywhere in the process that JAX is still computing."""
    jax = sys.modules.get("jax")
    # Asking for live arrays would start JAX, which takes most of a GPU's memory.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if not jax or not getattr(bridge, "backends_are_initialized", lambda: False)():
        return []
    return [a for a in jax.live_arrays() if not a.is_deleted() and not a.is_ready()]
