"""`measure` beside a hand-written waiting loop, timeit, torch.utils.benchmark and pyperf."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyperf
import torch
import torch.utils.benchmark

import perflab
from perflab.display import duration, table
from perflab.timing.statistics import paired_ratio


def by_hand(call: Callable[[], Any], budget_s: float) -> float:
    samples, end = [], time.perf_counter() + budget_s
    while (start := time.perf_counter()) < end:
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def against_a_loop(name: str, fn: Callable[[], Any], waiting: Callable[[], Any]) -> list[Any]:
    """Many short turns each, since this machine's speed may wander between long ones."""
    ours, theirs = zip(
        *((perflab.measure(fn, budget_s=0.03).median_s, by_hand(waiting, 0.03)) for _ in range(50)),
        strict=True,
    )
    ratio = paired_ratio(ours, theirs)
    what = f"measure over a waiting loop: {name}, {duration(statistics.median(theirs))}"
    return [what, "within 5%", ratio, abs(ratio.value - 1) <= 0.05]


def by_every_tool(setup: str, statement: str) -> list[str]:
    """Each tool gets the statement as a user would first write it, with no wait added."""
    names: dict[str, Any] = {}
    exec(setup, names)
    call = eval(f"lambda: {statement}", names)
    ours = perflab.measure(call, budget_s=0.5).median_s
    timer = timeit.Timer(statement, globals=names)
    number = timer.autorange()[0] if "jax" not in setup else 10
    plain = statistics.median(timer.repeat(3, number)) / number
    jax.block_until_ready(call())  # the next tool must not inherit a full queue
    in_torch = torch.utils.benchmark.Timer(
        statement, globals=names, num_threads=torch.get_num_threads()
    ).timeit(number)
    jax.block_until_ready(call())
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "result.json"))
        options = ["-p2", "-n3", f"-l{number}", "--copy-env", "-o", path, "-s", setup, statement]
        subprocess.run(
            [sys.executable, "-m", "pyperf", "timeit", *options], check=True, capture_output=True
        )
        in_pyperf = pyperf.Benchmark.load(path).median()
    return [duration(value) for value in (ours, plain, in_torch.median, in_pyperf)]


def main() -> None:
    perflab.suite.start("full", "cpu")
    values = np.random.default_rng(0).random(20_000)
    tensor = torch.rand(200, 200)
    rows = [
        against_a_loop("NumPy", *[lambda: np.sort(values)] * 2),
        against_a_loop("torch", *[lambda: tensor @ tensor] * 2),
    ]
    matmul = jax.jit(lambda x: x @ x)
    for x in (jnp.ones((160, 160)), jnp.ones((600, 600))):
        rows.append(
            against_a_loop("JAX", lambda x=x: matmul(x), lambda x=x: matmul(x).block_until_ready())
        )

    def empty() -> None:
        pass

    turns = [
        (perflab.measure(empty, budget_s=0.02).median_s, timeit.timeit(empty, number=10**5) / 10**5)
        for _ in range(20)
    ]
    ratio = paired_ratio(*zip(*turns, strict=True))
    rows.append(["measure over timeit: an empty call", "under 10×", ratio, ratio.at_most(10)])
    print(table(["what", "target", "measured", "met"], rows), end="\n\n")

    cases = {
        "an empty call": ("f = lambda: None", "f()"),
        "np.sort, 100,000": ("import numpy as np; x = np.random.rand(100_000)", "np.sort(x)"),
        "JAX matmul, 1024²": (
            "import jax; f = jax.jit(lambda x: x @ x); x = f(jax.numpy.ones((1024, 1024)))",
            "f(x)",
        ),
    }
    tools = ["perflab.measure", "timeit", "torch.utils.benchmark", "pyperf"]
    print(table(["call", *tools], [[name, *by_every_tool(*case)] for name, case in cases.items()]))


if __name__ == "__main__":
    main()
