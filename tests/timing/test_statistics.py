import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from perflab.timing.statistics import Ratio, judged, median_interval, paired_ratio

times = st.floats(1e-9, 1e3)


@pytest.mark.parametrize("count", [8, 9, 12, 50, 1001, 100_000])
@pytest.mark.parametrize("confidence", [0.9, 0.99])
def test_the_interval_is_scipys(count, confidence):
    values = np.random.default_rng(count).lognormal(size=count)
    expected = stats.quantile_test(values).confidence_interval(confidence)
    assert median_interval(values, confidence) == (expected.low, expected.high)


def test_too_few_samples_bound_nothing():
    assert median_interval([1.0] * 7) == (-math.inf, math.inf)


@given(st.lists(st.tuples(times, times), min_size=8, max_size=40))
def test_swapping_the_sides_inverts_the_ratio(pairs):
    first, second = zip(*pairs, strict=True)
    ratio, inverse = paired_ratio(first, second), paired_ratio(second, first)
    assert ratio.low <= ratio.value <= ratio.high
    assert (ratio.low, ratio.value) == pytest.approx((1 / inverse.high, 1 / inverse.value))
    opposite = {"faster": "slower", "slower": "faster"}
    assert inverse.verdict == opposite.get(ratio.verdict, ratio.verdict)


def test_heavy_noise_alone_gives_a_verdict_at_most_once_in_a_hundred():
    noise = np.random.default_rng(0).pareto(1.5, size=(4000, 2, 20)) + 1
    assert sum(paired_ratio(a, b).verdict in ("faster", "slower") for a, b in noise) <= 40


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ((1.05, 1.01, 1.09), "slower"),
        ((0.95, 0.91, 0.99), "faster"),
        ((1.01, 1.005, 1.015), "same"),  # real, but too small to matter
        ((1.01, 1.005, 1.03), "inconclusive"),
        ((1.5, 0.99, 2.0), "inconclusive"),
    ],
)
def test_verdicts(figures, verdict):
    assert judged(*figures, margin=0.02).verdict == verdict


def test_a_bound_inside_the_interval_is_undecided():
    ratio = Ratio(3.0, 2.5, 3.5, "slower")
    assert [ratio.at_least(bound) for bound in (2, 3, 4)] == [True, None, False]
    assert [ratio.at_most(bound) for bound in (2, 3, 4)] == [False, None, True]
