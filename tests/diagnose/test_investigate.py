"""The investigate notebook on a user's own file."""

import json
import sys

import pytest

from perflab import OutputMismatch
from perflab.cli import main
from perflab.errors import InputError
from perflab.workloads import investigate

USERS_FILE = """
import jax, numpy as np, torch
from neighbour_of_model import SCALE

def inputs(): return (np.arange(1000, dtype=np.float32),)
def on_jax_inputs(size): return jax.numpy.asarray(inputs()[0])
def on_torch_inputs(device): return (torch.from_numpy(inputs()[0]).to(device),)

def plain(x): return x * SCALE
def in_place(x):
    x *= SCALE
    return x
on_jax = jax.jit(lambda x: x * SCALE, donate_argnums=0)
def on_torch(x): return x * SCALE
def wrong(x): return x + SCALE
def two(x, y): return x
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/model.py").write_text(USERS_FILE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "my code/neighbour_of_model.py").write_text("SCALE = 2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def load(functions, file="my code/model.py", inputs="inputs"):
    return investigate.load(file, functions, inputs, size="quick", device="cpu")


def test_the_notebook_runs_jax_torch_and_numpy_from_a_relative_path(folder):
    names = ["plain", "in_place", "on_jax", "on_torch"]
    parameters = {"file": "my code/model.py", "functions": ",".join(names), "budget_s": "0.05"}
    options = [word for pair in parameters.items() for word in ("-p", *pair)]
    assert main(["run", "investigate", *options, "--out", "out"]) == 0
    [notebook] = json.loads((folder / "out/summary.json").read_text())["notebooks"]
    assert [c["id"] for c in notebook["claims"]] == [f"investigate.faster.{n}" for n in names[1:]]


def test_one_function_is_measured_and_its_inputs_are_kept():
    contenders = load("in_place")
    timing = investigate.time_them(contenders, budget_s=0, check=True, rtol=None)
    assert timing.name == "in_place"
    assert contenders["in_place"].args[0][1] == 1


def test_wrong_output_stops_it():
    with pytest.raises(OutputMismatch):
        investigate.time_them(load("plain wrong"), budget_s=0, check=True, rtol=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"functions": "plain", "file": "model.py"}, "There is no file .*model.py"),
        ({"functions": "plain", "file": "my code"}, "There is no file"),
        ({"functions": "plain,fast"}, "no function 'fast'. model.py defines: .*plain, .*on_jax,"),
        ({"functions": ""}, "Name the functions"),
        ({"functions": "plain,plain"}, "twice"),
        ({"functions": "SCALE"}, "must be a function"),
        ({"functions": "two"}, "two cannot be called with 1 argument: missing"),
        ({"functions": "plain", "inputs": "data"}, "no function 'data'"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        load(**options)
