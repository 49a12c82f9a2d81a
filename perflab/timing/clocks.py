"""The two clocks. Each times a block of calls and returns its seconds."""

import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol

from perflab.errors import InputError, require


class Clock(Protocol):
    def __call__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        calls: int,
        finish: Callable[[Any], object],
    ) -> float: ...


def named(clock: str, *, flush_l2: bool) -> Clock:
    if clock == "cuda":
        return CudaClock(flush_l2=flush_l2)
    if clock != "wall":
        raise InputError(f'clock must be "wall" or "cuda", not {clock!r}.')
    if flush_l2:
        raise InputError('flush_l2 empties a GPU\'s cache, so it needs clock="cuda".')
    return wall_clock


def wall_clock(
    fn: Callable[..., Any], args: tuple[Any, ...], calls: int, finish: Callable[[Any], object]
) -> float:
    """Host time, waiting for each call before the next starts."""
    repeats = itertools.repeat(None, calls)
    start = time.perf_counter()
    for _ in repeats:
        finish(fn(*args))
    return time.perf_counter() - start


def cuda() -> Any:
    """`torch.cuda`, or an error if there is no GPU to record events on."""
    module = require("torch").cuda
    if not module.is_available():
        raise InputError('clock="cuda" needs a GPU that torch can see. Use clock="wall".')
    return module


class CudaClock:
    """Device time between two events on torch's current stream."""

    def __init__(self, *, flush_l2: bool) -> None:
        self._cuda = cuda()
        self._flush_buffer = None
        if flush_l2:
            torch = require("torch")
            l2_bytes = self._cuda.get_device_properties(self._cuda.current_device()).L2_cache_size
            # Twice the size, since replacement in the cache is not strictly oldest first.
            self._flush_buffer = torch.empty(2 * l2_bytes, dtype=torch.int8, device="cuda")

    def __call__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        calls: int,
        finish: Callable[[Any], object],
    ) -> float:
        # A flush goes before every call, so each call then needs its own pair of events.
        spans, calls_per_span = (1, calls) if self._flush_buffer is None else (calls, 1)
        events = [[self._cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(spans)]
        for start, end in events:
            if self._flush_buffer is not None:
                self._flush_buffer.zero_()
            start.record()
            for _ in range(calls_per_span):
                fn(*args)
            end.record()
        self._cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in events) / 1e3
