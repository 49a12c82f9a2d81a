import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from perflab import OutputMismatch
from perflab.errors import InputError
from perflab.gpu import inspect_kernel
from perflab.workloads.gelu import contenders
from perflab.workloads.gelu.problem import FORMS, TOLERANCE, make_problem

pytest.importorskip("triton", reason="Triton is for Linux only")
pytestmark = pytest.mark.triton

from perflab.workloads.gelu import accuracy, launch, tuning  # noqa: E402
from perflab.workloads.gelu.accuracy import Case  # noqa: E402
from tests.gpu.fake_triton_driver import FakeDriver  # noqa: E402

CONFIGS = {
    "reported": len(launch.REPORTED_TILES),
    "tiled": len(launch.TUNED_TILES),
    "persistent": len(launch.PERSISTENT_TILES),
}


def half(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


def test_every_config_agrees_with_float64_in_the_interpreter():
    # The tall shape has a second, shorter group of tile rows.
    shapes = [(1, 1, 1), (131, 270, 77), (130, 32, 128)]
    cases = [Case(k, "fast", s, i) for k, n in CONFIGS.items() for i in range(n) for s in shapes]
    cases += [Case(name, "erf", (1030, 130, 16)) for name in accuracy.KERNELS]
    errors = accuracy.check_kernels("cpu", cases)
    assert max(errors.values()) < 1e-3
    # With exact GELU, the tuned kernels' only error is one rounding.
    assert max(errors[case] for case in cases[-2:]) <= 2**-11


def test_forms_strides_and_autotuning_in_the_interpreter():
    script = Path(__file__).with_name("gelu_interpreted.py")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout == "all right\n", done.stderr


@pytest.mark.parametrize("error", [0.1, float("inf"), float("nan")])
def test_a_wrong_kernel_raises(monkeypatch, error):
    monkeypatch.setattr(accuracy, "interpret", lambda cases: [error] * len(cases))
    with pytest.raises(OutputMismatch, match="kernel='reported'"):
        accuracy.check_kernels("cpu")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("target", "name"),
    [(t, name) for t in ("sm_80", "sm_89", "sm_90") for name in launch.tuned_forms(t)],
)
def test_every_tuned_config_is_pipelined_barely_spills_and_fits(target, name, form):
    report = launch.inspect(name, form, target)
    assert len(report.builds) == CONFIGS[name]
    for build in report.builds:
        assert build.tma_loads if name == "persistent" else build.async_copies, build
        assert (build.pipelined, build.fits) == (True, True), build
        assert build.spill_bytes < 1000, build


def test_the_programs_that_share_an_sm_fit_on_it():
    for build in launch.inspect("persistent", "fast", "sm_90").builds:
        programs = build.constants["PER_SM"]
        assert programs * (build.shared_bytes + 1024) <= 228 * 1024  # CUDA keeps 1 KiB a block
        assert programs * build.num_warps * 32 * build.registers <= 65536


def described(launched):
    """A launch, with its tensors reduced to what a GPU would be told about them."""

    def describe(arg):
        if hasattr(arg, "block_shape"):
            return describe(arg.base), tuple(arg.shape), tuple(arg.strides), arg.block_shape
        return (arg.shape, arg.stride(), arg.data_ptr() % 16) if torch.is_tensor(arg) else arg

    return *launched[:2], [describe(arg) for arg in launched[2]]


@pytest.mark.parametrize(
    ("capability", "winner", "name"),
    [(89, "persistent", "tiled"), (90, "tiled", "tiled"), (90, "persistent", "persistent")],
)
def test_the_direct_launch_is_the_one_that_triton_would_make(monkeypatch, capability, winner, name):
    driver = FakeDriver(capability).install(monkeypatch)

    def race(calls, *args, **options):
        return SimpleNamespace(timings={n: SimpleNamespace(median_s=n != winner) for n in calls})

    monkeypatch.setattr(tuning, "compare", race)
    monkeypatch.setattr(tuning, "_fastest", tuning._fastest.__wrapped__)
    for kernel in (launch._TILED, launch._PERSISTENT):
        monkeypatch.setattr(kernel, "cache", {})
        monkeypatch.setattr(kernel.fn, "device_caches", defaultdict(kernel.fn.create_binder))
        monkeypatch.setitem(vars(kernel), "do_bench", driver.get_benchmarker())

    a, b, c, *_ = contenders.tensors(make_problem(300, 250, 128), "cpu")
    result = tuning.tuned(a, b, c, 2, 0.5, "fast")
    direct = driver.launches[-1]
    launch.run(name, a, b, c, 2, 0.5, "fast")
    assert described(direct) == described(driver.launches[-1])
    pointers = [getattr(arg, "base", arg).data_ptr() for arg in direct[2][:4]]
    assert (pointers[0], pointers[3], result.shape) == (a.data_ptr(), result.data_ptr(), c.shape)
    # So inspect_kernel reads the very kernel that a launch runs.
    ptx = launch.inspect(name, "fast", f"sm_{capability}", only=-1).builds[0].ptx
    call = launch.LAUNCHES[name](a, b, c, 2, 0.5, "fast")
    assert call.kernel[call.grid](*call.args, **call.keywords).asm["ptx"] == ptx


def test_ragged_sizes_keep_the_pipeline():
    call = launch.tiled(half(999, 1000), half(1000, 1001), half(999, 1001), 1, 1, "fast").only(0)
    report = inspect_kernel(call.kernel, *call.args, **call.keywords)
    assert (report.pipelined, report.warnings, call.result.shape) == (True, (), (999, 1001))


def test_the_reported_kernel_has_the_reported_flaws():
    report = launch.inspect("reported", "fast", "sm_89", only=-1)
    (build,) = report.builds
    assert (build.async_copies, build.num_warps, build.num_stages) == (0, 4, 3)
    assert [warning.code for warning in report.warnings] == ["option_ignored", "not_pipelined"]
    assert "while loop" in report.warnings[1].message
    assert launch.inspect("both mended", "fast", "sm_89", only=-1).warnings == ()


@pytest.mark.parametrize("name", ["reported", "tiled", "persistent"])
@pytest.mark.parametrize(
    ("matrices", "form", "message"),
    [
        ((half(2, 3), half(4, 5), half(2, 5)), "erf", r"not \(2, 3\), \(4, 5\), \(2, 5\)"),
        ((half(2, 3), half(3, 5), half(5)), "erf", "must be"),
        ((half(0, 3), half(3, 5), half(0, 5)), "erf", "none empty"),
        ((half(2, 2), half(2, 2), half(2, 2).float()), "erf", "float16"),
        ((half(2, 2),) * 3, "tanh", "Choose from fast, erf"),
    ],
)
def test_bad_input_never_reaches_a_kernel(name, matrices, form, message):
    with pytest.raises(InputError, match=message):
        launch.LAUNCHES[name](*matrices, 1, 1, form)


@pytest.mark.gpu
def test_every_tuned_config_agrees_with_float64_on_a_gpu():
    # Enough tiles that each persistent program takes several, and a K that fills the pipeline.
    names = launch.tuned_forms(tuning.target_of("cuda"))
    cases = [Case(n, "fast", (4100, 2100, 512), i) for n in names for i in range(CONFIGS[n])]
    cases += [Case(name, "erf", (131, 200, 77)) for name in accuracy.KERNELS]
    assert max(accuracy.check_kernels("cuda", cases).values()) <= TOLERANCE


@pytest.mark.gpu
def test_autotuning_and_the_peers_agree_with_float64_on_a_gpu():
    problem = make_problem(512, 512, 512, beta=0.5)
    calls = {**contenders.tuned_contenders(problem, "cuda"), **contenders.in_jax(problem)}
    for name in (contenders.TUNED, "JAX fast", "JAX nn_exact", "torch eager", "cuBLASLt"):
        assert problem.error(calls[name]()) <= TOLERANCE, name
