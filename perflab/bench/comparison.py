"""Matching old results with new ones, and saying what changed."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Any

from perflab import display
from perflab.bench import files, intervals
from perflab.bench.results import RegionPath, Result, Run, label, show
from perflab.errors import InputError
from perflab.timing.statistics import CONFIDENCE

Source = str | os.PathLike[str] | Run | Result | Iterable[Result]


@dataclass(frozen=True)
class Change:
    """One region of one benchmark. `ratio` is the new time over the old."""

    benchmark: str
    parameters: Mapping[str, Any]
    device: str
    region: str
    old_s: float
    new_s: float
    ratio: float
    low: float
    high: float
    verdict: str
    paired: bool


@dataclass(frozen=True, repr=False)
class Diff(display.Displayable):
    changes: tuple[Change, ...]
    notes: tuple[str, ...]
    problems: tuple[str, ...]  # what could not be read or compared

    def slower(self, by: float = 0.0) -> list[Change]:
        """The regions whose whole interval shows a slowdown of more than this fraction."""
        return [c for c in self.changes if c.verdict == "slower" and c.low > 1 + by]

    def to_json(self) -> str:
        changes = [
            asdict(c) | {"high": c.high if c.high < math.inf else None} for c in self.changes
        ]
        record = {"schema": 1, "changes": changes, "notes": self.notes, "problems": self.problems}
        return json.dumps(record, indent=2)

    def _blocks(self) -> Sequence[display.Block]:
        several_devices = len({change.device for change in self.changes}) > 1
        rows, last = [], None
        for c in self.changes:
            settings = [f"{key}={show(value)}" for key, value in c.parameters.items()]
            case = (c.benchmark, ", ".join(settings + [c.device] * several_devices))
            times = map(display.duration, (c.old_s, c.new_s))
            interval = f"{_ratio(c.low)} to {_ratio(c.high)}"
            lead = (None, None) if case == last else case
            rows.append([*lead, c.region, *times, _ratio(c.ratio), interval, c.verdict])
            last = case
        header = ["benchmark", "parameters", "region", "old", "new", "new/old"]
        table = display.Table([*header, f"{CONFIDENCE:.0%} interval", "verdict"], rows)
        return [*([table] if rows else []), *self.notes, *self.problems]


def _ratio(value: float) -> str:
    return f"{value:.3f}" if 0.1 <= value < 10 else display.number(value)


def diff(
    old: Source,
    new: Source,
    *,
    drift: float = intervals.DRIFT,
    results: str | os.PathLike[str] = files.DEFAULT_FOLDER,
) -> Diff:
    """Compare two runs, results, files, folders, or commits whose results are in `results`.

    `drift` is how far separate runs of the same code may differ beyond their visible spread.
    Raises `InputError`, and says what differs, when nothing can be compared.
    """
    if not 0 <= drift < math.inf:
        raise InputError(f"drift must be a fraction, 0 or more, such as 0.1, not {drift!r}.")
    found = compare(_find(old, Path(results)), _find(new, Path(results)), drift=drift)
    if not found.changes:
        reasons = found.problems or ("The two sides have no benchmark in common.", *found.notes)
        raise InputError("\n".join(reasons))
    return found


def _find(source: Source, store: Path) -> files.Found:
    if isinstance(source, str | os.PathLike):
        return files.find(source, store)
    if isinstance(source, Run):
        return files.Found(list(source.results), problems=list(source.failures))
    return files.Found([source] if isinstance(source, Result) else list(source))


def compare(old: files.Found, new: files.Found, *, drift: float = intervals.DRIFT) -> Diff:
    notes, problems = [*old.notes, *new.notes], [*old.problems, *new.problems]
    changes: list[Change] = []
    before, after = _cases(old.results, "OLD", notes), _cases(new.results, "NEW", notes)
    for key, runs in after.items():
        if key in before:
            changes += _changes(before[key], runs, drift, notes, problems)

    # A case with no partner is refused if a like case on the other side has none either.
    spare_old = [runs[-1] for key, runs in before.items() if key not in after]
    spare_new = [runs[-1] for key, runs in after.items() if key not in before]
    refused = set()
    for result in spare_new:
        if rivals := [r for r in spare_old if r.benchmark == result.benchmark]:
            gaps = (_differences(_identity(rival), _identity(result)) for rival in rivals)
            problems.append(_refusal(result, min(gaps, key=len)))
            refused.add(result.benchmark)
    for side, spare in (("OLD", spare_old), ("NEW", spare_new)):
        notes += [f"Only in {side}: {r._case()}." for r in spare if r.benchmark not in refused]
    if not all(change.paired for change in changes):
        notes.append(
            f"These runs were made apart, so the intervals allow for {drift * 100:g}% of drift. "
            "To see smaller changes, interleave them with `perflab bench --against REV`."
        )
    return Diff(tuple(changes), tuple(dict.fromkeys(notes)), tuple(dict.fromkeys(problems)))


def _identity(result: Result) -> dict[str, Any]:
    """What two results must share for their times to be comparable."""
    parameters = {f"parameter {name}": value for name, value in result.parameters.items()}
    device = f"{result.device.name} ({result.device.kind})"
    return {"benchmark": result.benchmark, "device": device, "clock": result.clock, **parameters}


def _cases(results: Sequence[Result], side: str, notes: list[str]) -> dict[str, list[Result]]:
    """For each case, its newest run and the earlier runs of the very same code, oldest first."""
    cases: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: datetime.fromisoformat(result.created)):
        runs = cases.setdefault(json.dumps(_identity(result), sort_keys=True), [])
        if result not in runs:  # a copied file is no second run
            runs.append(result)
    for key, runs in cases.items():
        *earlier, newest = runs
        repeats = [run for run in earlier if newest.code_digest and _code(run) == _code(newest)]
        cases[key] = [*repeats, newest]
        if left := len(earlier) - len(repeats):
            notes.append(
                f"{side} uses the newest code of {newest._case()}, {newest._commit()}. "
                f"Earlier runs left out, of other code or settings: {left}."
            )
    return cases


def _code(result: Result) -> object:
    return result.git, result.code_digest, result.versions, result.threads


def _changes(
    old: list[Result], new: list[Result], drift: float, notes: list[str], problems: list[str]
) -> Iterator[Change]:
    before, after = old[-1], new[-1]
    ids = {run.pairing.id if run.pairing else None for run in (before, after)}
    paired = len(ids) == 1 and None not in ids
    if paired:
        old, new = [before], [after]

    pools = before.threads.keys() & after.threads.keys()
    threads = _differences(
        *({f"threads of {pool}": run.threads[pool] for pool in pools} for run in (before, after))
    )
    if threads and not paired and after.device.kind == "cpu":
        problems.append(_refusal(after, threads))  # fewer cores make it another device
        return
    notes += [f"Changed: {gap}." for gap in threads + _differences(before.versions, after.versions)]
    machine = intervals.machine_ratio(old, new)
    if not paired and abs(math.log(machine)) > math.log(1.25):
        notes.append(
            f"A fixed loop took {machine:.2f}× as long during the new run of {after.benchmark}, so "
            "the machine itself changed. The interval is wider by as much."
        )

    old_paths, new_paths = ([p for run in runs for p in run._paths()] for runs in (old, new))
    for path in dict.fromkeys(new_paths + old_paths):
        if path not in old_paths or path not in new_paths:
            side = "OLD" if path in old_paths else "NEW"
            notes.append(f"Only in {side}: the region {label(path)} of {after.benchmark}.")
            continue
        if paired:
            estimate = intervals.paired(before, after, path)
        else:
            estimate = intervals.separate(old, new, path, drift=drift)
        yield Change(
            benchmark=after.benchmark,
            parameters=after.parameters,
            device=after.device.name,
            region=label(path),
            old_s=_median_s(old, path),
            new_s=_median_s(new, path),
            ratio=estimate.value,
            low=estimate.low,
            high=estimate.high,
            verdict=estimate.verdict,
            paired=paired,
        )


def _median_s(runs: Sequence[Result], path: RegionPath) -> float:
    return median(value for run in runs for p in run.processes for value in p.samples_s(path))


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def text(values: Mapping[str, Any], key: str) -> str:
        if key not in values:
            return "absent"
        return json.dumps(values[key], sort_keys=True, ensure_ascii=False)

    return [
        f"{key} was {text(old, key)} and is {text(new, key)}"
        for key in sorted(old.keys() | new.keys())
        if text(old, key) != text(new, key)
    ]


def _refusal(result: Result, differences: Sequence[str]) -> str:
    return (
        f"Cannot compare {result.benchmark}: {'; '.join(differences)}. "
        "Run both sides with the same options on the same device."
    )
