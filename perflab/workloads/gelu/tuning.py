"""The tuned path: choose a kernel and a config once for each shape, then launch with no detours."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from perflab.timing.measuring import compare
from perflab.workloads.gelu import launch

Call = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]


def tuned(a: Tensor, b: Tensor, c: Tensor, alpha: float, beta: float, form: str) -> Tensor:
    """D = GELU(alpha * A @ B) + beta * C on the current GPU, for any M, N and K."""
    return _fastest(*launch.sizes(a, b, c, form), form, c.device)(a, b, c, alpha, beta)


def target_of(device: torch.device | str) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


@cache
def _fastest(m: int, n: int, k: int, form: str, device: torch.device) -> Call:
    shapes = ((m, k), (k, n), (m, n))
    random = torch.Generator(device)  # not the global one, whose sequence is the caller's
    matrices = [
        torch.randn(s, generator=random, dtype=torch.float16, device=device) for s in shapes
    ]
    args = (*matrices, 1.0, 1.0)
    calls = {name: _direct(name, args, form) for name in launch.tuned_forms(target_of(device))}
    if len(calls) == 1:
        return calls["tiled"]
    # By wall time, since TMA's descriptors cost the host more to make.
    timings = compare(calls, *args, check=False, budget_s=0.2).timings
    return calls[min(calls, key=lambda name: timings[name].median_s)]


def _direct(name: str, args: tuple[Any, ...], form: str) -> Call:
    """Autotune, then keep the compiled winner.

    Looking it up again through the autotuner and the JIT costs the host tens of microseconds a
    call, which shows at N = 2048. Skipping them is safe because the launch aligns every matrix,
    so that one shape always specialises in one way.
    """
    make = launch.LAUNCHES[name]
    first = make(*args, form)
    compiled = first.kernel[first.grid](*first.args, **first.keywords)
    config, names = first.kernel.best_config, first.kernel.arg_names
    chosen = first.keywords | config.kwargs
    constants = [chosen[name] for name in names[len(first.args) :]]
    start = compiled[(*first.grid(chosen), 1, 1)]

    def call(a: Tensor, b: Tensor, c: Tensor, alpha: float, beta: float) -> Tensor:
        this = make(a, b, c, alpha, beta, form)
        if config.pre_hook:
            config.pre_hook(dict(zip(names, this.args, strict=False), **chosen))
        start(*this.args, *constants)
        return this.result

    return call
