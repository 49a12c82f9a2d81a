"""Intervals that assume nothing about the shape of the noise, and the verdicts they allow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from perflab.display import number
from perflab.errors import InputError

CONFIDENCE = 0.99
Verdict = Literal["faster", "slower", "same", "inconclusive"]


@dataclass(frozen=True, repr=False)
class Ratio:
    """One time over another, with a confidence interval."""

    value: float
    low: float
    high: float
    verdict: Verdict

    def at_least(self, bound: float) -> bool | None:
        """True or False if the whole interval says so, otherwise None."""
        return True if self.low >= bound else False if self.high < bound else None

    def at_most(self, bound: float) -> bool | None:
        """True or False if the whole interval says so, otherwise None."""
        return True if self.high <= bound else False if self.low > bound else None

    def __repr__(self) -> str:
        return f"{number(self.value)}× ({number(self.low)} to {number(self.high)}), {self.verdict}"


def rounds_needed(confidence: float = CONFIDENCE) -> int:
    """The fewest samples whose range holds the median with this confidence.

    >>> rounds_needed(0.99)
    8
    """
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, such as 0.99, not {confidence!r}.")
    return math.ceil(1 - math.log2(1 - confidence))


def median_interval(
    values: Sequence[float] | np.ndarray, confidence: float = CONFIDENCE
) -> tuple[float, float]:
    """The sign test's interval for the median: two order statistics, or unbounded if too few."""
    count = len(values)
    ranks = np.arange(1, count + 1)
    log_choose = np.concatenate([[0.0], np.cumsum(np.log((count - ranks + 1) / ranks))])
    tail = np.cumsum(np.exp(log_choose - count * math.log(2)))
    cut = int(np.searchsorted(tail, (1 - confidence) / 2, side="right"))
    if cut == 0:
        return -math.inf, math.inf
    ordered = np.sort(values)
    return float(ordered[cut - 1]), float(ordered[-cut])


def judged(value: float, low: float, high: float, margin: float, *, strict: bool = False) -> Ratio:
    """A difference must be real (its interval excludes 1) and matter (it is past the margin).

    `strict` wants the whole interval past the margin, for intervals whose confidence is nominal.
    """
    least, most = 1 / (1 + margin), 1 + margin
    if low > (most if strict else 1) and value > most:
        return Ratio(value, low, high, "slower")
    if high < (least if strict else 1) and value < least:
        return Ratio(value, low, high, "faster")
    return Ratio(value, low, high, "same" if least <= low and high <= most else "inconclusive")


def paired_ratio(
    first_s: Sequence[float],
    second_s: Sequence[float],
    *,
    margin: float = 0.02,
    confidence: float = CONFIDENCE,
) -> Ratio:
    """The median ratio of samples taken in the same rounds, which cancels slow changes in load."""
    tiny_s = 1e-12  # a coarse clock can read zero
    logs = np.log(np.maximum(first_s, tiny_s)) - np.log(np.maximum(second_s, tiny_s))
    low, high = map(math.exp, median_interval(logs, confidence))
    return judged(math.exp(np.median(logs)), low, high, margin)
