"""From a profiler trace to the time that each instruction took."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from perflab.errors import InputError, require


class Span(NamedTuple):
    """One run of one instruction."""

    name: str
    start_ns: float
    end_ns: float


def record(run: Callable[[], object]) -> Any:
    """Call `run` under JAX's profiler, and give the trace."""
    profiler = require("jax").profiler
    options = profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory(prefix="perflab-trace-") as folder:
        try:
            profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise InputError(f"Cannot profile: {error} Stop the other trace first.") from error
        try:
            run()
        finally:
            profiler.stop_trace()
        return profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))


def spans(trace: Any, module_name: str | None = None) -> list[Span]:
    """The instructions that ran, of one module or all: on the devices if any, else on the host."""
    planes = list(trace.planes)
    with warnings.catch_warnings():
        # jaxlib's iterator types lack a __module__, which Python reports on their first use.
        warnings.filterwarnings("ignore", "builtin type", DeprecationWarning)
        devices = [plane for plane in planes if plane.name.startswith("/device:")]
        return list(_spans(devices, module_name)) or list(_spans(planes, module_name))


def _spans(planes: Iterable[Any], module_name: str | None) -> Iterator[Span]:
    # On a CPU, the event of an instruction that uses the thread pool covers only its launch.
    # A second event, "end: NAME", marks its completion, and shares an id with the first.
    launches: list[tuple[object, Span]] = []
    completions: dict[object, float] = {}
    for plane in planes:
        lines = list(plane.lines)
        streams = [line for line in lines if line.name.startswith("Stream")]
        for line in streams or lines:  # a GPU's other lines repeat what its streams hold
            for event in line.events:
                name = event.name
                if name.startswith(("ThreadpoolListener", "ThunkExecutor")):
                    continue
                stats = dict(event.stats)
                if name.startswith("end: "):
                    completions[stats.get("_c", name)] = event.start_ns
                elif "hlo_op" in stats and module_name in (
                    None,
                    stats.get("hlo_module", module_name),
                ):
                    span = Span(str(stats["hlo_op"]), event.start_ns, event.end_ns)
                    launches.append((stats.get("_p"), span))
    for key, span in launches:
        yield span._replace(end_ns=max(span.end_ns, completions.get(key, 0)))


def busy_ns(runs: Iterable[Span], containers: Collection[str]) -> dict[str, float]:
    """Give each moment to the instructions then running, so that the times add up to the whole.

    Instructions that overlap share the moment equally. A container, such as a loop, gets only the
    moments when no other instruction runs, and the innermost one gets those.
    """
    edges = sorted(
        edge
        for name, start, end in runs
        for edge in ((start, -1, name), (end, 1, name))  # at a tie, starts sort first
    )
    totals: dict[str, float] = dict.fromkeys((name for _, _, name in edges), 0.0)
    working: Counter[str] = Counter()
    waiting: Counter[str] = Counter()
    before = 0.0
    for now, ending, name in edges:
        if working:
            for each in working:
                totals[each] += (now - before) / len(working)
        elif waiting:
            totals[next(reversed(waiting))] += now - before
        before = now
        active = waiting if name in containers else working
        active[name] -= ending
        if not active[name]:
            del active[name]
    return totals
