"""The notebooks' GPU-only cells, run on stand-ins to catch mistakes in them. No figure is kept."""

import importlib.util
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import pytest

import perflab
from perflab import environment, plots
from perflab.workloads import d2h
from perflab.workloads.gelu import contenders, problem
from tests.gpu.fake_cuda import FakeCuda


@pytest.fixture
def verdicts_of(monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setattr(environment, "gpus", lambda: [environment.Gpu("Fake", 2**34, "0", 4, 16)])
    monkeypatch.setattr(plots, "show", lambda: plt.close("all"))
    verdicts, claim = {}, perflab.claim

    def record(id, statement, holds, *figures):
        claim(id, statement, holds, *figures)
        verdicts[id] = holds

    monkeypatch.setattr(perflab, "claim", record)

    def run(name, device):
        settings = SimpleNamespace(full=False, on_gpu=True, device=device, device_name="Fake")
        monkeypatch.setattr(perflab.suite, "start", lambda *_: settings)
        notebook = Path(__file__).parents[2] / "notebooks" / f"{name}.ipynb"
        names = {}
        with jax.default_device(jax.devices("cpu")[0]):
            for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
                if cell["cell_type"] == "code":
                    exec("".join(cell["source"]), names)
                    names["budget_s"] = 0
        return verdicts

    return run


def test_d2h(verdicts_of, monkeypatch):
    FakeCuda().install(monkeypatch)
    make_bits = d2h.make_bits
    monkeypatch.setattr(d2h, "make_bits", lambda count, **options: make_bits(20_000, **options))
    monkeypatch.setattr(d2h, "sizes_that_fit", lambda sizes, on_gpu: sizes[:1])
    verdicts = verdicts_of("d2h", "cpu")
    assert len(verdicts) == 6
    assert "needs_gpu" not in verdicts.values()


def test_gelu_which_also_does_without_triton(verdicts_of, monkeypatch):
    find_spec, tensors = importlib.util.find_spec, contenders.tensors
    small = problem.make_problem(16, 16, 16, alpha=1.0)
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: n != "triton" and find_spec(n, *a)
    )
    monkeypatch.setattr(problem, "make_problem", lambda *sizes, **options: small)
    monkeypatch.setattr(contenders, "tensors", lambda given, device: tensors(given, "cpu"))
    monkeypatch.setattr(contenders, "_torch_compiled", lambda: contenders.torch_eager)
    monkeypatch.setattr(
        contenders, "_triton", lambda _, a, form: partial(contenders.torch_eager, *a)
    )
    verdicts = verdicts_of("gelu", "cuda")
    assert len(verdicts) == 8
    assert "needs_gpu" not in verdicts.values()
    assert verdicts["while-not-pipelined"] is None
