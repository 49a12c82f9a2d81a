"""Timing one benchmark in the present process."""

import inspect
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from perflab import environment
from perflab.bench.registry import RIGHT_USE, Benchmark, recordable
from perflab.bench.results import RegionPath
from perflab.errors import InputError
from perflab.timing import waiting
from perflab.timing.nested import Clock, Region, Timer

_WARM_UP_S = 0.05
_MOST_CALLS_IN_A_ROUND = 200  # keeps the file of a microsecond benchmark small


class Sampler:
    """Sets a benchmark up and warms it, then takes rounds of samples on request."""

    def __init__(self, entry: Benchmark, offered: Mapping[str, Any]) -> None:
        self._device = offered["device"]
        _reset_peaks()
        arguments = entry.arguments(offered)
        self._parameters = recordable({k: v for k, v in arguments.items() if k != "device"})
        self._step = _taking_a_timer(entry.setup(**arguments), entry.name)
        waiting.wait(self._step)  # JAX may still be making the inputs
        self._rounds: list[dict[RegionPath, tuple[float, ...]]] = []
        self._yardsticks_s: list[float] = []

        self._first_call_s = self._time("wall", 0.0, 1).samples_s[0]
        events = entry.clock == "auto" and self._device == "cuda" and _torch_cuda()
        self._clock: Clock = "cuda" if events or entry.clock == "cuda" else "wall"
        self._time(self._clock, _WARM_UP_S, None)

    def _time(self, clock: Clock, seconds: float, calls: int | None) -> Region:
        timer = Timer(clock)
        deadline = time.perf_counter() + seconds
        for _ in range(calls or _MOST_CALLS_IN_A_ROUND):
            with timer:
                timer.wait(self._step(timer))
            waiting.wait(None)  # every call starts on an idle GPU
            if not calls and time.perf_counter() >= deadline:
                break
        return timer.result()

    def round(self, seconds: float, calls: int | None) -> None:
        """Time this many calls or, given None, as many as fit in the seconds."""
        self._rounds.append(_flatten(self._time(self._clock, seconds, calls), ()))

    def yardstick(self) -> None:
        """Time a fixed loop, long enough to feel another program take the core."""
        start = time.perf_counter()
        sum(number * number for number in range(100_000))
        self._yardsticks_s.append(time.perf_counter() - start)

    def finish(self) -> dict[str, Any]:
        """Everything measured, as plain data that can leave this process."""
        paths = dict.fromkeys(path for samples in self._rounds for path in samples)
        return {
            "parameters": self._parameters,
            "clock": self._clock,
            "threads": {"cores": environment.cores(), **environment.threads()},
            "regions": {p: tuple(samples.get(p, ()) for samples in self._rounds) for p in paths},
            "first_call_s": self._first_call_s,
            "yardstick_s": fmean(self._yardsticks_s) if self._yardsticks_s else None,
            "peak_host_bytes": environment.peak_host_bytes(),
            "peak_device_bytes": _peak_device_bytes() if self._device == "cuda" else None,
        }


def _taking_a_timer(step: Any, name: str) -> Callable[[Timer], Any]:
    if not callable(step):
        raise InputError(
            f"{name} returned {type(step).__name__}, but it must return the step to time:\n"
            f"{RIGHT_USE}"
        )
    try:
        parameters = inspect.signature(step).parameters
    except ValueError:  # some compiled functions have no signature
        return lambda timer: step()
    if "timer" in parameters and parameters["timer"].kind != inspect.Parameter.POSITIONAL_ONLY:
        return lambda timer: step(timer=timer)
    try:
        inspect.signature(step).bind()
    except TypeError:
        return step
    return lambda timer: step()


def _flatten(region: Region, path: RegionPath) -> dict[RegionPath, tuple[float, ...]]:
    flat = {path: region.samples_s}
    for name, child in region.children.items():
        flat |= _flatten(child, (*path, name))
    return flat


def _torch_cuda() -> Any:
    """`torch.cuda` if torch has used the GPU, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _reset_peaks() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux's code for "reset the peak"
    if cuda := _torch_cuda():
        cuda.reset_peak_memory_stats()


def _peak_device_bytes() -> int | None:
    peak = cuda.max_memory_allocated() if (cuda := _torch_cuda()) else 0
    if jax := sys.modules.get("jax"):
        peak += (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return peak or None
