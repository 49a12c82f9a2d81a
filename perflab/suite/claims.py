"""A notebook's conclusions: statements, verdicts and the figures behind them."""

import math
import sys
from dataclasses import asdict, dataclass
from typing import Literal, get_args

import numpy as np

from perflab.display import Block, Displayable, Heading, Table, number, time_unit
from perflab.errors import InputError
from perflab.timing.results import Timing
from perflab.timing.statistics import Ratio

MIME_TYPE = "application/vnd.perflab.claim+json"
Verdict = Literal["reproduced", "not_reproduced", "inconclusive", "needs_gpu"]
Evidence = Literal["measured", "compiled", "interpreted", "quoted"]
VERDICT_NAMES = {
    "reproduced": "Reproduced",
    "not_reproduced": "Not reproduced",
    "inconclusive": "Inconclusive",
    "needs_gpu": "Needs a GPU",
}


@dataclass(frozen=True)
class Figure:
    """A number and where it came from. Without an interval, `low` and `high` are None."""

    label: str
    value: float
    low: float | None
    high: float | None
    unit: str
    evidence: Evidence
    device: str
    source: str | None = None

    def __post_init__(self) -> None:
        # JSON can hold neither NumPy's scalars nor an unbounded interval.
        object.__setattr__(self, "value", float(self.value))
        bounded = all(x is not None and math.isfinite(x) for x in (self.low, self.high))
        for end in ("low", "high"):
            object.__setattr__(self, end, float(getattr(self, end)) if bounded else None)

    def __str__(self) -> str:
        space = "" if self.unit in ("", "×", "%") else " "
        text = f"{number(self.value)}{space}{self.unit}"
        if self.low is None or self.high is None:
            return text
        return f"{text} ({number(self.low)} to {number(self.high)})"


@dataclass(frozen=True, repr=False)
class Claim(Displayable):
    id: str
    statement: str
    verdict: Verdict
    figures: tuple[Figure, ...]

    def _blocks(self) -> list[Block]:
        heading = Heading(f"{VERDICT_NAMES[self.verdict]}: {self.statement}")
        rows = [[f.label, f, f.evidence, f.device] for f in self.figures]
        return [heading, Table(["figure", "value", "evidence", "on"], rows)] if rows else [heading]


def claim(id: str, statement: str, holds: bool | Verdict | None, *figures: Figure) -> None:
    """Show a claim, and record it in the cell's output for `perflab run` to collect.

    `holds` is True, False, None for inconclusive (as `Ratio.at_least` gives), or a verdict's name.

    >>> claim("pcie", "Pinned memory reaches the line rate.", "needs_gpu")
    Needs a GPU: Pinned memory reaches the line rate.
    """
    for figure in figures:
        _check(figure)
    made = Claim(id, statement, _verdict(holds), figures)
    decided = made.verdict in ("reproduced", "not_reproduced")
    if decided and all(figure.evidence == "quoted" for figure in figures):
        raise InputError(f"The claim {id!r} needs a figure from this run to be {made.verdict}.")

    ipython = sys.modules.get("IPython")
    if ipython and ipython.get_ipython():
        bundle = {"text/plain": str(made), "text/html": made._repr_html_(), MIME_TYPE: asdict(made)}
        ipython.display.display(bundle, raw=True)
    else:
        print(made)


def _check(figure: object) -> None:
    if not isinstance(figure, Figure):
        raise InputError(
            "A claim's figures must name their evidence.\n"
            "  wrong: claim(id, statement, holds, timing)\n"
            '  right: claim(id, statement, holds, perflab.suite.measured("A", timing))'
        )
    if not math.isfinite(figure.value):
        raise InputError(f"The figure {figure.label!r} is {figure.value}, not a finite number.")
    if not figure.device:
        raise InputError(f"The figure {figure.label!r} needs device=, such as run.device_name.")
    if figure.evidence == "quoted" and not figure.source:
        raise InputError(f"The quoted figure {figure.label!r} must name its source.")


def _verdict(holds: object) -> Verdict:
    if holds is None:
        return "inconclusive"
    if isinstance(holds, bool | np.bool_):
        return "reproduced" if holds else "not_reproduced"
    for verdict in get_args(Verdict):
        if isinstance(holds, str) and holds == verdict:
            return verdict
    raise InputError(f"holds must be True, False, None or one of {get_args(Verdict)}: {holds!r}.")


def all_hold(*answers: bool | None) -> bool | None:
    """Combine answers that may be undecided: one False decides, and so do all True."""
    if any(answer is not None and not answer for answer in answers):
        return False
    return None if None in answers else True


def measured(
    label: str,
    value: Timing | Ratio | float,
    unit: str = "",
    *,
    device: str = "",
    low: float | None = None,
    high: float | None = None,
) -> Figure:
    """A figure from this run. A timing brings its own device, and a ratio its own interval."""
    if isinstance(value, Timing):
        factors = {"s": 1.0, "ms": 1e3, "µs": 1e6, "ns": 1e9}
        if unit and unit not in factors:
            raise InputError(f"A timing's unit is one of {[*factors]}, not {unit!r}.")
        factor, unit = (factors[unit], unit) if unit else time_unit(value.median_s)
        median, low, high = (x * factor for x in (value.median_s, value.low_s, value.high_s))
        return Figure(label, median, low, high, unit, "measured", device or value.device)
    if isinstance(value, Ratio):
        return Figure(label, value.value, value.low, value.high, "×", "measured", device)
    return Figure(label, value, low, high, unit, "measured", device)


def compiled(label: str, value: float, unit: str = "", *, target: str) -> Figure:
    """A figure read from the compiler's output for a target. Nothing ran."""
    return Figure(label, value, None, None, unit, "compiled", target)


def interpreted(label: str, value: float, unit: str = "") -> Figure:
    """A figure from Triton's interpreter, which can show correctness but never a time."""
    if unit in ("s", "ms", "µs", "us", "ns") or unit.endswith("/s"):
        raise InputError("The interpreter's speed says nothing about a GPU's. Give an error size.")
    return Figure(label, value, None, None, unit, "interpreted", "Triton interpreter")


def quoted(label: str, value: float, unit: str = "", *, device: str, source: str) -> Figure:
    """A public report's figure, with its hardware and its link."""
    return Figure(label, value, None, None, unit, "quoted", device, source)
