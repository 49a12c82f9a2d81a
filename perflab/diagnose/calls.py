"""Calling the user's function: safely, several times, and under watch."""

import inspect
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from perflab.diagnose.arguments import copy_arrays, is_donated
from perflab.errors import InputError
from perflab.timing.candidate import name_of
from perflab.timing.waiting import arrays, framework, on_gpu, wait

if TYPE_CHECKING:
    from perflab.diagnose.watch import Activity, Compiles

_LEAST_CALLS, _MOST_CALLS, _BUDGET_S = 3, 20, 0.2


class Call:
    """A function and its arguments, with partials opened so that their arrays are safe too."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        kwargs: dict[str, Any] = {}
        while isinstance(fn, partial):
            args, kwargs = (*fn.args, *args), fn.keywords | kwargs
            fn = fn.func
        self.fn: Any = fn
        self.args, self.kwargs = args, kwargs
        self._ready: partial[Any] | None = None
        self._copies: dict[int, Any] = {}

    def prepare(self) -> "partial[Any]":
        """The call on copies. They are kept, as a caller would keep them, until one is donated."""
        if self._ready is None or any(map(is_donated, self._copies.values())):
            self._copies = {}
            args, kwargs = copy_arrays((self.args, self.kwargs), self._copies)
            self._ready = partial(self.fn, *args, **kwargs)
        return self._ready

    def originals(self) -> dict[int, Any]:
        """The caller's arrays, by the id of their latest copies."""
        given = arrays((self.args, self.kwargs))
        return {id(self._copies[id(each)]): each for each in given if id(each) in self._copies}


@dataclass(frozen=True)
class Run:
    wall_s: float
    compiles: "Compiles | None"


@dataclass(frozen=True)
class Runs:
    first: Run
    later: list[Run]
    activity: "Activity | None"  # of one more call, which watching makes too slow to time
    result: Any  # of that call
    originals: dict[int, Any]
    frameworks: set[str | None]
    on_gpu: bool

    @property
    def median_s(self) -> float:
        return statistics.median(run.wall_s for run in self.later)

    @property
    def best_s(self) -> float:
        return min(run.wall_s for run in self.later)

    @property
    def uses_jax(self) -> bool:
        seen = self.activity
        return seen is not None and bool("jax" in self.frameworks or seen.executables or seen.error)


def run_repeatedly(call: Call) -> Runs:
    """A first call, a few timed ones, and one that is watched."""
    watch = import_module("perflab.diagnose.watch") if "jax" in sys.modules else None

    def timed() -> Run:
        ready = call.prepare()
        with watch.compiles() if watch else nullcontext() as compiles:
            start = time.perf_counter()
            result = wait(ready())
            wall_s = time.perf_counter() - start
        if isinstance(result, Iterator) or inspect.isawaitable(result):
            raise InputError(
                f"{name_of(call.fn)} returned a {type(result).__name__}, which does its work "
                "later. Explain a function that finishes it, such as lambda: list(f(x))."
            )
        return Run(wall_s, compiles)

    if any(map(is_donated, arrays((call.args, call.kwargs)))):
        raise InputError("An argument was deleted, as an earlier call donated it. Make a new one.")
    first = timed()
    try:
        later = [timed() for _ in range(_LEAST_CALLS)]
    except (RuntimeError, ValueError) as error:
        if "deleted" not in str(error):
            raise
        raise InputError(
            f"{name_of(call.fn)} donates an array that is not one of its arguments, so it cannot "
            "be called twice. Arguments are copied first, and so survive:\n"
            "  wrong: explain(lambda: step(state))\n"
            "  right: explain(step, state)"
        ) from error
    while len(later) < _MOST_CALLS and sum(run.wall_s for run in later) < _BUDGET_S:
        later.append(timed())

    ready = call.prepare()
    with watch.activity() if watch else nullcontext() as activity:
        result = ready()
    used = arrays((wait(result), call.args, call.kwargs))
    frameworks = set(map(framework, used))
    return Runs(
        first, later, activity, result, call.originals(), frameworks, any(map(on_gpu, used))
    )
