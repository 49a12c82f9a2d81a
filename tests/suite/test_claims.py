import math

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from perflab import claim, environment
from perflab.errors import InputError
from perflab.suite import all_hold, compiled, interpreted, measured, quoted, settings
from perflab.suite.claims import MIME_TYPE
from perflab.timing.results import Timing
from perflab.timing.statistics import Ratio

FIGURE = compiled("spills", 0, "B", target="sm_89")
QUOTED = quoted("time", 18.07, "ms", device="A5000", source="https://example.org/report")


@pytest.fixture
def shell():
    yield InteractiveShell.instance()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    ("holds", "verdict"),
    [
        (True, "reproduced"),
        (np.False_, "not_reproduced"),
        (None, "inconclusive"),
        ("needs_gpu", "needs_gpu"),
    ],
)
def test_a_claim_is_recorded_in_the_cells_output(shell, holds, verdict):
    with capture_output() as captured:
        claim("id", "<b>A</b> is slow.", holds, FIGURE, QUOTED)
    [output] = captured.outputs
    assert output.data[MIME_TYPE]["verdict"] == verdict
    assert [f["evidence"] for f in output.data[MIME_TYPE]["figures"]] == ["compiled", "quoted"]
    assert "&lt;b&gt;A&lt;/b&gt;" in output.data["text/html"]


def test_figures_take_intervals_from_timings_and_ratios():
    timing = Timing("f", tuple(n / 1000 for n in range(1, 10)), 1.0, 1, "wall", "CPU", 0.99)
    assert str(measured("f", timing)) == "5 ms (1 to 9)"
    assert str(measured("f", timing, "µs")) == "5,000 µs (1,000 to 9,000)"
    assert measured("f", timing).device == "CPU"
    assert str(measured("r", Ratio(2, 1.5, 2.5, "slower"), device="CPU")) == "2× (1.5 to 2.5)"
    assert measured("r", Ratio(2, 0, math.inf, "inconclusive"), device="CPU").high is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: claim("c", "S", True), "needs a figure from this run"),
        (lambda: claim("c", "S", True, QUOTED), "needs a figure from this run"),
        (lambda: claim("c", "S", "yes", FIGURE), "holds must be"),
        (lambda: claim("c", "S", 1.5, FIGURE), "holds must be"),
        (lambda: claim("c", "S", True, 1.5), "must name their evidence"),
        (lambda: claim("c", "S", True, measured("x", 1.5)), "needs device="),
        (lambda: claim("c", "S", True, measured("x", math.nan, device="CPU")), "not a finite"),
        (lambda: claim("c", "S", None, quoted("x", 1, device="GPU", source="")), "its source"),
        (lambda: interpreted("time", 3, "ms"), "says nothing about a GPU"),
    ],
)
def test_a_claim_without_evidence_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_combining_undecided_answers():
    assert [all_hold(True, x) for x in (True, None, False)] == [True, None, False]
    assert all_hold(None, np.False_) is False


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        ([], {}, ("quick", "cpu")),
        ([], {"size": "full"}, ("full", "cpu")),
        (["gpu"], {}, ("full", "cuda")),
        (["gpu"], {"device": "cpu"}, ("quick", "cpu")),
        (["gpu"], {"size": "quick"}, ("quick", "cuda")),
    ],
)
def test_auto_suits_the_machine(monkeypatch, gpus, asked, expected):
    monkeypatch.setattr(environment, "gpus", lambda: gpus)
    resolved = settings.resolve(**asked)
    assert (resolved.size, resolved.device) == expected


def test_a_gpu_that_jax_cannot_see_stops_the_notebook(monkeypatch):
    monkeypatch.setattr(environment, "gpus", lambda: ["gpu"])
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    with pytest.raises(InputError, match=r'JAX cannot see the GPU. Run `pip install ".\[cuda\]"`'):
        settings.start()


def test_the_magic_measures_an_expression_in_the_users_namespace(shell):
    shell.run_cell("%load_ext perflab\ncalls = []\nn = 2")
    timing = shell.run_line_magic("measure", "calls.append({n}) if len(calls) < 3 else 0  # a set")
    assert len(timing.samples_s) >= 8
    assert shell.user_ns["calls"] == [{2}] * 3
    with pytest.raises(InputError, match="right: %measure f"):
        shell.run_line_magic("measure", "y = 1")
