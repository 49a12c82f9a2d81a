"""How fast `alarms.parse` streams a long training log, and in how much memory.

Run `python benchmarks/alarms.py`. It needs 2.2 GB of temporary disk space for a few seconds.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import perflab
from perflab import alarms
from perflab.display import duration, table

PREFIX = "2025-06-01 09:30:00.123456: E external/xla/xla/service/slow_operation_alarm.cc"
FOLDING = (
    "Constant folding an instruction is taking > 1s:\n\n"
    "  %reduce.{n} = f32[4096]{{0}} reduce(f32[4096,512]{{1,0}} %constant.1, f32[] %constant.2), "
    'dimensions={{1}}, to_apply=%region_0.4, metadata={{op_name="jit(step)/reduce_sum" '
    'source_file="/srv/train.py" source_line=80}}\n\n'
    "This isn't necessarily a bug; constant-folding is inherently a trade-off.\n"
)
ALARM = f"{PREFIX}:73] {FOLDING}{PREFIX}:140] The operation took 2.5s\n{FOLDING}"
NOISE = {
    "metrics": "2025-06-01 09:30:00,{n:03} INFO train: step {n} loss 2.{n:04} lr 3e-4 512 tok/s\n",
    "progress bars": "Epoch 3:  43%|████▎     | {n}/9000 [01:02<01:21, 62.10it/s, loss=2.{n:04}]\n",
    "near misses": "step {n}: operation done, algorithm adamw, initialization took a while\n",
}
# ru_maxrss would carry over the peak of the process that started this one.
PEAK_MEMORY = """
import resource, sys
from pathlib import Path
from perflab.cli import main
main(["alarms", "--json", sys.argv[1]])
status = Path("/proc/self/status")
if status.exists():
    print(int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024, file=sys.stderr)
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr)
"""


def write_log(path: Path, noise: str, megabytes: int) -> None:
    """A log with one alarm in each megabyte."""
    lines = "".join(noise.format(n=n) for n in range(20_000)).encode()
    block = lines[: lines.rindex(b"\n", 0, 10**6) + 1]
    with path.open("wb") as file:
        for n in range(megabytes):
            file.write(block + ALARM.format(n=n).encode())


def plain_loop(path: Path) -> None:
    with path.open(encoding="utf-8") as file:
        for _ in file:
            pass


def peak_memory_mb(path: Path, expected: int) -> float:
    command = [sys.executable, "-c", PEAK_MEMORY, str(path)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    if [alarm["seconds"] for alarm in json.loads(done.stdout)["alarms"]] != [2.5] * expected:
        raise SystemExit(f"The {expected} alarms in the log were misread.")
    return int(done.stderr.split()[-1]) / 1e6


def main() -> None:
    rows, first = [], None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        for kind, noise in NOISE.items():
            write_log(path, noise, 200)
            peak = peak_memory_mb(path, 200)
            candidates = {"parse": partial(alarms.parse, path), "loop": partial(plain_loop, path)}
            result = perflab.compare(candidates, budget_s=1.0, check=False)
            ratio, time_s = result.ratio("parse", "loop"), result.timings["parse"].median_s
            speed = f"{ratio.value:.2f}× [{ratio.low:.2f}, {ratio.high:.2f}], {duration(time_s)}"
            rows.append(
                [f"200 MB of {kind}, against a plain loop", "≤ 3×", speed, ratio.value <= 3]
            )
            rows.append(
                [f"200 MB of {kind}, peak memory", "< 200 MB", f"{peak:.0f} MB", peak < 200]
            )
            first = first or (time_s, peak)

        write_log(path, NOISE["metrics"], 2000)
        memory = peak_memory_mb(path, 2000) / first[1]
        time = perflab.measure(alarms.parse, path, budget_s=1.0).median_s / first[0]
        rows.append(["2 GB against 200 MB, time", "≤ 10×", f"{time:.2f}×", time <= 10])
        rows.append(["2 GB against 200 MB, peak memory", "≤ 10×", f"{memory:.2f}×", memory <= 10])
    shown = [[*row[:3], "yes" if row[3] else "no"] for row in rows]
    print(table(["what", "target", "measured", "met"], shown))


if __name__ == "__main__":
    main()
