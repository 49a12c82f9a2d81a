"""How often `perflab bench --against` cries wolf, and how often it finds a 10% slowdown.

Each trial runs the real command, with its default settings and `--fail-slower 5%`, in a scratch
repository. `--separate` asks the first question of `perflab diff` instead.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from perflab import display
from perflab.bench import diff, run

# The slow version makes 11 passes over the same data for every 10, so the truth is known.
KERNEL = """
import numpy as np

def smooth(x, out):
    for _ in range({passes}):
        np.sin(x, out=out)
"""
BENCHMARK = """
import numpy as np
from kernel import smooth
from perflab.bench import benchmark

@benchmark
def light():
    x = np.linspace(0, 1, 4096)
    out = np.empty_like(x)
    return lambda: smooth(x, out)
"""
# A noisy neighbour: busy for up to a second, idle for up to a second, while its parent lives.
BURSTS = """
import os, random, time
parent = os.getppid()
while os.getppid() == parent:
    end = time.time() + random.random()
    while time.time() < end:
        bytes(bytearray(2**22))
    time.sleep(random.random())
"""
PASSES = {"unchanged": 30, "slower": 33}
COMMAND = [sys.executable, "-c", "import sys, perflab.cli; sys.exit(perflab.cli.main())", "bench"]


def make_repository(folder: Path) -> None:
    (folder / "kernel.py").write_text(KERNEL.format(passes=PASSES["unchanged"]))
    (folder / "light.py").write_text(BENCHMARK)
    who = ["-c", "user.name=perflab", "-c", "user.email=perflab@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add a kernel"]):
        subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True)


def trial(folder: Path, kind: str) -> dict:
    (folder / "kernel.py").write_text(KERNEL.format(passes=PASSES[kind]))
    options = ["--file", "light.py", "--device", "cpu", "--against", "HEAD"]
    start = time.perf_counter()
    done = subprocess.run(
        [*COMMAND, *options, "--fail-slower", "5%", "--format", "json"],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    took_s = time.perf_counter() - start
    if not done.stdout or not (changes := json.loads(done.stdout)["changes"]):
        sys.exit(done.stderr)
    change = changes[0]
    interval = f"{change['ratio']:.3f} ({change['low']:.3f} to {change['high']:.3f})"
    print(f"{kind}: {interval}, {change['verdict']}, {took_s:.1f} s", file=sys.stderr)
    return {"slower": change["verdict"] == "slower", "gate": done.returncode == 1, "s": took_s}


def against_rows(folder: Path, runs: int) -> list[list[object]]:
    trials = {kind: [] for kind in PASSES}
    for _ in range(runs):
        for kind, found in trials.items():
            found.append(trial(folder, kind))

    def rate(what: str, kind: str, sign: str) -> list[object]:
        count = sum(found[sign] for found in trials[kind])
        if kind == "unchanged":
            return [what, "at most 1 in 20", f"{count} in {runs}", count * 20 <= runs]
        return [what, "at least 18 in 20", f"{count} in {runs}", count * 20 >= 18 * runs]

    times_s = [one["s"] for found in trials.values() for one in found]
    took = f"median {statistics.median(times_s):.1f} s, longest {max(times_s):.1f} s"
    return [
        rate("unchanged code is called slower", "unchanged", "slower"),
        rate("a true 10% is called slower", "slower", "slower"),
        rate("a true 10% trips --fail-slower 5%", "slower", "gate"),
        ["time for one run", "under 60 s", took, max(times_s) < 60],
    ]


def separate_rows(folder: Path, runs: int) -> list[list[object]]:
    """Every run of unchanged code against every other, as `perflab diff` would judge them."""
    results = [run(folder / "light.py", device="cpu") for _ in range(runs)]
    changes = [diff(a, b).changes[0] for a in results for b in results if a is not b]
    count = sum(change.verdict == "slower" for change in changes)
    found = f"{count} in {len(changes)}; largest ratio {max(c.ratio for c in changes):.2f}"
    what = f"diff calls one of {runs} separate runs slower than another"
    return [[what, "at most 1 in 20", found, count * 20 <= len(changes)]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="trials of each kind (default: 20)")
    parser.add_argument("--load", type=int, default=0, help="busy processes to run alongside")
    parser.add_argument("--separate", action="store_true", help="test `perflab diff` instead")
    arguments = parser.parse_args()
    if arguments.runs < 1 + arguments.separate:
        parser.error("--runs is too small")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process compiles perflab afresh
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        for _ in range(arguments.load):
            stack.callback(subprocess.Popen([sys.executable, "-c", BURSTS]).kill)
        make_repository(Path(name))
        rows = (separate_rows if arguments.separate else against_rows)(Path(name), arguments.runs)
    rows = [[*row, "yes" if met else "no"] for *row, met in rows]
    print(display.table(["what", "target", "measured", "met"], rows))


if __name__ == "__main__":
    main()
